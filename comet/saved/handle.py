"""What autograd holds in place of a saved tensor."""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from comet.saved import internals
from comet.saved.needs import Need


class Disturbance(NamedTuple):
    """A probe's request: quantize these sites once more as they are unpacked."""

    multiples: Mapping[str, float]  # by site name
    seed: int
    reached: set[str]  # filled with those that backward did read


Source = Callable[[Disturbance | None], Tensor]


def check_version(tensor: Tensor, version: int) -> None:
    """Autograd's own check, which it leaves to the hooks once there are any."""
    if (now := internals.version(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version {now}; expected version "
            f"{version} instead."
        )


class Handle:
    """Holds the tensor until a `source` takes its place. It never holds a node, which would be a cycle."""

    __slots__ = (
        "__weakref__",
        "caller",
        "follower",
        "need",
        "needs_grad",
        "place",
        "reader",
        "source",
        "strided",
        "tensor",
        "version",
        "vouched",
    )

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = 0 if tensor.is_inference() else internals.version(tensor)
        self.needs_grad = tensor.requires_grad
        self.source: Source | None = None
        self.place = ("", 0)  # the module, and how many saves it had made before
        self.caller: object = None  # the code that called the op
        self.reader = ""  # op.slot
        self.need: Need | None = None
        self.vouched = False
        self.follower: weakref.ref[Handle] | None = None  # that may be computed again from it
        self.strided = False  # its reader asserts its strides

    @property
    def held(self) -> Tensor:
        assert self.tensor is not None, "a source has taken its place"
        return self.tensor

    def is_stale(self) -> bool:
        return self.tensor is not None and internals.version(self.tensor) != self.version

    def awaits_follower(self) -> bool:
        follower = None if self.follower is None else self.follower()
        return follower is not None and follower.tensor is not None and follower.need is None

    def replace(self, source: Source) -> None:
        self.source, self.tensor, self.need = source, None, None

    def unpack(self, disturbance: Disturbance | None = None) -> Tensor:
        tensor = self.tensor
        if tensor is None:
            assert self.source is not None
            return self.source(disturbance)
        check_version(tensor, self.version)
        return tensor
