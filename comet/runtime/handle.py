"""What autograd holds in place of a saved tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from comet import internals
from comet.codec.lines import GapLayout
from comet.planning.derivation import Derivation
from comet.planning.sites import Place
from comet.planning.trace import Consumer, Formula
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import Host


class Perturbation(NamedTuple):
    """A probe's request to quantize some sites once more as they are restored."""

    multiples: Mapping[str, float]  # by site name
    seed: int
    reached: set[str]  # filled with those that backward did read
    only_rounds: bool = False  # their values move by about their own rounding error, whatever the multiples


class Restorer(Protocol):
    @property
    def is_exact(self) -> bool: ...
    def load(self, restore: Any, perturbation: Perturbation | None, /) -> Tensor: ...


class _Spared:
    """Stands for a tensor that the budget still has room for. Its `restore` is the tensor and its version."""

    is_exact = True

    def load(self, restore: tuple[Tensor, int], perturbation: Perturbation | None) -> Tensor:
        internals.check_version(*restore)
        return restore[0]


SPARED = _Spared()


@dataclass(slots=True)
class Operands:
    """The other tensors of a node that a scale is measured from. Saves that need the same ones share this."""

    tensors: list[Tensor | None]
    tables: tuple[Tensor, ...] = ()  # once they have been measured


Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""A view's shape, strides and offset."""

TensorLayout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

Term = tuple[Callable[..., Tensor], list[Any], dict[str, Any]]
"""A function, its operands and its keywords. An operand may be another term, or an Activation."""


@dataclass(slots=True)
class Approval:
    """What is left of a derivation once its origins need wait no longer."""

    consumers: tuple[Consumer, ...]  # that were expected
    decision: Derivation
    large: tuple[bool, ...]  # for each origin
    compute: Callable[[Perturbation | None], Tensor]
    is_wrong: Tensor | None  # the check's result, if there was one
    checksum: Tensor | None  # of the values that were checked, if they are dropped only later
    names: list[str]  # of the origins' sites, once they have them


@dataclass(slots=True)
class Provenance:
    """How derivable ops made a storage."""

    formula: Formula
    is_checked: bool  # a traced pass has checked this formula in this place
    term: Term
    origins: "list[Activation]"  # the saves that the term reads
    layout: TensorLayout  # of the tensor that the saves are views of
    nbytes: int  # of the term's copies
    first_repeat: tuple[int, ...] | None = None  # the shape of the part that the rest repeats
    approval: Approval | None = None


class Handle:
    """Holds the tensor until `stored` takes its place. A node in it would be a cycle (invariant 8)."""

    __slots__ = ("region", "restore", "stored", "tensor", "version")
    region: Any  # that packed it, since all regions share one unpack hook
    stored: Restorer
    restore: Any  # what `stored` needs to know of this save

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.version = internals.version(tensor)

    @property
    def held(self) -> Tensor:
        assert self.tensor is not None, "the tensor has been replaced"
        return self.tensor

    def is_stale(self) -> bool:
        return self.tensor is not None and internals.version(self.tensor) != self.version

    @property
    def is_exact(self) -> bool:
        return self.tensor is not None or self.stored.is_exact

    def replace(self, stored: Restorer, restore: Any = None) -> None:
        self.stored, self.restore, self.tensor = stored, restore, None

    def unpack(self, perturbation: Perturbation | None = None) -> Tensor:
        tensor = self.tensor
        if tensor is None:
            return self.stored.load(self.restore, perturbation)
        if internals.version(tensor) != self.version:
            internals.check_version(tensor, self.version)
        return tensor


class Activation(Handle):
    """The handle of a tensor that may be compressed, with what the forward pass has learned of it."""

    __slots__ = (
        *(
            "__weakref__",
            "caller",
            "charge",
            "consumer",
            "device",
            "extra",
            "followers",
            "gate",
            "lines",
            "made_here",
            "needs_grad",
        ),
        *("number", "operands", "provenance", "place", "reason", "sought_by", "token", "unrelaxed"),
        "uncounted",
    )
    charge: object  # under a budget, the storage's bytes count for as long as any handle has this

    def __init__(
        self, tensor: Tensor, number: int, place: Place, device: Host, caller: CodeType | None
    ) -> None:
        self.tensor = tensor.detach()  # the tensor itself would keep its node alive, and so this handle
        self.version = internals.version(tensor)
        self.needs_grad = tensor.requires_grad
        self.number, self.place, self.device = number, place, device
        self.caller = caller  # the code that called the op
        self.made_here = False
        self.reason = ""  # why it must stay exact, whoever reads it
        self.sought_by: object = None  # the token of the graph walk that has yet to find its consumer
        self.token: object = None  # that of the pass that saved it; unlike `sought_by`, it is never cleared
        self.consumer: Consumer | None = None
        self.unrelaxed: Consumer | None = None  # its consumer before that was marked safe
        self.operands: Mapping[tuple[str, ...], Operands] | None = None
        self.provenance: Provenance | None = None  # until it is decided whether to derive it
        # For each tensor that is derived from this one, the list that receives this site's name.
        self.followers: tuple[list[str], ...] = ()
        self.lines: Tensor | None = None  # of the norm that it is the input of
        self.uncounted = 0  # their bytes, until the first tensor that is derived from this one counts them
        # Until it is encoded, the gate that its stream is to give too, and the values that show that gate.
        self.gate: tuple[GapLayout, Tensor] | None = None
        # Cross-entropy's shortcut, or the size of the plane that max pooling's indices point into.
        self.extra: Shortcut | tuple[int, ...] | None = None

    def operands_named(self, names: tuple[str, ...]) -> Operands:
        assert self.operands is not None
        return self.operands[names]
