"""A trace: a frozen record of each save that a forward pass has yet to store, the oldest first.

It holds no tensor, no module's name and no bound. So repeated layers and later steps give equal traces, and
the planner answers those from its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from comet.planning.geometry import Geometry
from comet.rules.reasons import Reason
from comet.rules.requirements import Integers, Requirement, Transform, Values


@dataclass(frozen=True, eq=False)
class Consumer:
    """The backward op that reads a save. `consumer()` interns them, so they are quick to compare."""

    name: str  # op.slot
    dtype: torch.dtype
    requirement: Requirement
    strided: bool  # a view with gaps must come back with them

    @cached_property
    def needs_extras(self) -> bool:
        """Whether storing the save takes more of its node than the op's arguments."""
        required = self.requirement
        if isinstance(required, Values):
            return required.transform is Transform.PROBABILITIES or any(s.operands for s in required.scales)
        return isinstance(required, Integers) and required.window is not None


@lru_cache(maxsize=4096)
def consumer(name: str, dtype: torch.dtype, requirement: Requirement, strided: bool, /) -> Consumer:
    return Consumer(name, dtype, requirement, strided)


class Formula(NamedTuple):
    """How derivable ops made a storage. If there are no ops, it repeats a part of itself."""

    ops: tuple[str, ...]  # autograd's nodes, the last one first, and without clones
    sources: tuple[int, ...]  # the saves that they read, by how much older those are than the storage's first
    version: int  # of the storage
    shape: tuple[int, ...]  # of the tensor that the saves are views of
    strides: tuple[int, ...]
    dtype: torch.dtype
    first_repeat: Geometry | None = None


class Remarks(NamedTuple):
    """What is known of a few saves only."""

    reason: Reason | None = None  # to keep it exact, whatever reads it
    hazard: Reason | None = None  # against any error in its values; a gate or a mask loses nothing
    is_safe: bool = False  # it is a softmax's result, and only an op of SAFE_BEFORE uses that
    is_awaited: bool = False  # it is the input of a checkpointed region that has not been searched yet
    is_callers: bool = False  # no op of this pass has made it


class Save(NamedTuple):
    age: int  # the saves since
    storage: int  # the index of the first save of the same memory
    consumer: Consumer | None  # with the requirement of its rule alone; None until its node has been found
    view: Geometry
    dtype: torch.dtype
    nbytes: int  # of the storage; 0 if that has been freed in place
    use_count: int  # of the storage: one for each tensor, the handles' own included, and one for the recorder
    is_resizable: bool = True  # if not, the memory is not torch's own, and its owner may still hold it
    cuda_stream: int = 0  # identifies the one on which it was saved
    is_changed: bool = False  # in place, since it was saved
    formula: Formula | None = None
    remarks: Remarks = Remarks()


Trace = tuple[tuple[Any, ...], ...]
"""Each has the fields of a Save. The planner needs their names only if its cache has no answer."""


def is_held(saves: Sequence[Save]) -> bool:
    """Whether anything but these saves' handles holds their storage."""
    return saves[0].use_count > len(saves) + 1
