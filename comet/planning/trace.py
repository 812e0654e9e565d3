"""A trace: the tensors that one forward pass saved, in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch

from comet.planning.geometry import View
from comet.planning.sites import Place
from comet.rules.requirements import Exact, Requirement

# The last uses that are no save's index: the end of the pass, and after it, as for a tensor that it returns.
END, AFTER_END = 1 << 30, 1 << 31

CHANGED = Exact("it was changed in place, or viewed as two dtypes")


@dataclass(frozen=True, eq=False)
class Consumer:
    """The backward op that reads a save. `consumer()` interns them, so a guard is an `is`."""

    name: str  # op.slot
    dtype: torch.dtype
    requirement: Requirement
    strided: bool  # a view with gaps must come back with them


@lru_cache(maxsize=4096)
def consumer(name: str, dtype: torch.dtype, requirement: Requirement, strided: bool, /) -> Consumer:
    return Consumer(name, dtype, requirement, strided)


class Kind(Enum):
    PARAMETER = "a parameter"
    FOREIGN = "not plain memory"
    SMALL = "small"
    CAST = "a parameter's cast"
    ACTIVATION = "activation"


class Formula(NamedTuple):
    """How a storage was made, without any size. If there are no ops, it repeats a part of itself."""

    ops: tuple[str, ...]  # autograd's nodes, the last one first, and without clones
    version: int  # of the storage
    clamp: tuple[float, ...] = ()  # the thresholds of the last op, if it has any
    leak: float = 0.0  # its slope beyond them, if it is a leaky ReLU
    has_offers: bool = False  # an origin is the save of an op that is not among these


class Route(NamedTuple):
    """The way through autograd's graph to a node that holds earlier saves."""

    start: int  # the number of a save, for its `grad_fn`; or ~i, for the end of the same save's route i
    edges: tuple[int, ...]  # indices into `next_functions`
    op: type
    slots: tuple[Any, ...]  # those to read there


class Save(NamedTuple):
    number: int  # its place in the trace
    kind: Kind
    place: Place = "", 0
    consumer: Consumer | None = None
    view: View = View((), (), 0)
    storage: int = -1  # the number of the first save of the same storage
    last_use: int | None = None  # the save by which the pass had let go of it; None if the caller holds it
    formula: Formula | None = None  # of the first save of a storage that is approved or derived
    origins: tuple[int, ...] = ()  # the saves that its formula reads
    approved_at: int | None = None  # the save at which it let go of them, if that was before it was dropped
    is_derived: bool = False
    is_new: bool = True  # the pass has not dropped or encoded this storage before
    made_here: bool = False
    caller: CodeType | tuple[object, ...] = ()  # the code that called the op, or else what the stack showed
    routes: tuple[Route, ...] = ()  # to the consumers that came within reach at this save


Trace = Sequence[Save]
