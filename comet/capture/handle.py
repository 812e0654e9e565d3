"""What autograd holds in place of a saved tensor."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from comet import internals
from comet.devices.host import Host
from comet.planning.sites import Place


class Perturbation(NamedTuple):
    """A probe's request to quantize some sites once more as they are restored."""

    multiples: Mapping[str, float]  # by site name
    seed: int
    reached: set[str]  # filled with those that backward did read
    only_rounds: bool = False  # their values move by about their own rounding error, whatever the multiples


class StoredForm(Protocol):
    """Several saves may share one. `restore` says which of them asks."""

    def load(self, restore: Any, perturbation: Perturbation | None, /) -> Tensor: ...
    def is_exact(self, restore: Any, /) -> bool: ...


class Handle:
    """Holds the tensor until `stored` takes its place. A node in it would be a cycle (invariant 8)."""

    __slots__ = ("region", "restore", "spec", "stored", "tensor", "version")
    region: Any  # that packed it, since all regions share one unpack hook. None in a backward pass
    spec: Any  # of the DTensor whose local tensor it has, or None
    stored: StoredForm
    restore: Any

    def __init__(self, tensor: Tensor, spec: object = None) -> None:
        self.tensor: Tensor | None = tensor
        self.version, self.spec = internals.version(tensor), spec

    @property
    def held(self) -> Tensor:
        assert self.tensor is not None, "the tensor has been replaced"
        return self.tensor

    def is_stale(self) -> bool:
        return self.tensor is not None and internals.version(self.tensor) != self.version

    @property
    def is_exact(self) -> bool:
        return self.tensor is not None or self.stored.is_exact(self.restore)

    def replace(self, stored: StoredForm, restore: Any = None) -> None:
        self.stored, self.restore, self.tensor = stored, restore, None

    def unpack(self, perturbation: Perturbation | None = None) -> Tensor:
        if (tensor := self.tensor) is None:
            return self.stored.load(self.restore, perturbation)
        internals.check_version(tensor, self.version)
        return tensor


class Activation(Handle):
    """The handle of a tensor that may be compressed."""

    __slots__ = ("__weakref__", "device", "entry", "number", "place")
    entry: object  # under a budget, the storage's bytes count for as long as any handle has this

    def __init__(self, tensor: Tensor, number: int, place: Place, device: Host, spec: object = None) -> None:
        """`number` counts the activations of its forward pass."""
        self.tensor = tensor.detach()  # the tensor itself would keep its node alive, and so this handle
        self.version, self.spec = internals.version(tensor), spec
        self.number, self.place, self.device = number, place, device
