"""What an action needs besides the plan: a storage's handles, and what their nodes have shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from comet.capture.graph.cross_entropy import Shortcut
from comet.capture.handle import Activation

Reference = ref[Activation]
"""A pass holds its handles weakly, so that a graph which is dropped frees them (invariant 8)."""

Term = tuple[Callable[..., Tensor], list[Any], dict[str, Any]]
"""A function, its operands and its keywords. An operand may be another term, or an Activation."""


class Expression(NamedTuple):
    """This step's operands for a formula."""

    term: Term
    sources: list[Activation]  # the saves that the term reads
    nbytes: int  # of the term's own copies of small operands


@dataclass(slots=True)
class Operands:
    """The other tensors of a node that a scale is measured from. The node's saves share this."""

    tensors: list[Tensor | None]
    tables: tuple[Tensor, ...] = ()  # once they have been measured


@dataclass(slots=True)
class Extras:
    """What a few kinds of consumer need from their node, which is not kept."""

    operands: Operands | None = None
    lines: Tensor | None = None  # a batch or group norm's scale and shift for each channel
    shortcut: Shortcut | None = None  # of cross-entropy
    plane: tuple[int, ...] = ()  # the size of the plane that max pooling's indices point into


_NO_EXTRAS = Extras()


@dataclass(slots=True)
class SavedStorage:
    handles: list[Activation]
    extras: Mapping[int, Extras]  # by the number of a save
    expression: Expression | None = None
    sources: Sequence[str] = ()  # the names of their sites, if it is derived
    is_source: bool = False
    is_familiar: bool = False  # the pass has so far been the same as an earlier one
    is_new: bool = True  # if not, it has been stored before in this pass, and the report has counted it
    is_held: bool = False  # it is stored at the end of the pass, although the caller still has it

    def extras_of(self, handle: Activation) -> Extras:
        return self.extras.get(handle.number, _NO_EXTRAS)
