"""Groups a trace's saves by storage, and decides which storages the forward pass is done with.

As a rule a storage waits until only handles hold it, since until then compressing it would save nothing, and
more consumers may come (invariant 1).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod

from comet.planning.derivation import allows
from comet.planning.trace import Save, is_held
from comet.rules.derivable import AWAITING, DERIVABLE
from comet.rules.requirements import Gate, Values

RECENT = 8
"""So many saves are recent. A tensor waits that long for a later save that may change how it is stored: a
softmax for its matmul, and a gate for its product, although an adapter's saves may come between.
"""

_QUIET = 2  # times its own values, after which later saves are unlikely to follow from a tensor
_LONGEST = 4 * RECENT  # that a tensor waits for its relatives, since a chain of them may have no end


class Status(Enum):
    EARLY = auto()  # more of it, or of what follows from it, may be saved
    LASTING = auto()  # the model holds it for longer, or its consumer is out of reach
    DUE = auto()


@dataclass(eq=False)
class Storage:
    members: list[int] = field(default_factory=list)  # the indices of its saves in the trace
    saves: list[Save] = field(default_factory=list)
    sources: list[int] | None = None  # the indices of the saves that its formula reads, if it can be used
    status: Status = Status.EARLY

    @property
    def is_held(self) -> bool:
        return is_held(self.saves)

    @property
    def is_read(self) -> bool:
        """Whether the graph has shown all that it will of its consumers."""
        return all(save.consumer is not None and not save.remarks.is_awaited for save in self.saves)


def schedule(trace: Sequence[Save], is_end: bool) -> dict[int, Storage]:
    """By the index of their first save, and the latest first, so that each comes before its sources."""
    storages: dict[int, Storage] = {}
    by_age: dict[int, int] = {}
    for index, save in enumerate(trace):
        if save.nbytes and save.is_resizable:
            by_age[save.age] = index
            storage = storages.setdefault(save.storage, Storage())
            storage.members.append(index)
            storage.saves.append(save)
    storages = dict(reversed(storages.items()))
    followed: set[int] = set()  # by a formula
    blocked: set[int] = set()  # by that of a storage which goes on waiting
    for first, storage in storages.items():
        storage.sources = _sources_of(storage, trace, by_age)
        homes = [trace[index].storage for index in storage.sources or ()]
        waits_for_others = storage.saves[-1].age < _LONGEST and not blocked.isdisjoint([first, *homes])
        if is_end:  # the caller is likely to drop what the pass made, such as a key-value cache
            is_callers = storage.is_held and storage.saves[0].remarks.is_callers
            storage.status = Status.LASTING if is_callers else Status.DUE
        elif not waits_for_others:
            storage.status = _status(storage, first in followed, trace[storage.members[-1] + 1 :])
        followed.update(homes)
        if storage.status is Status.EARLY:
            blocked.update(homes)
    return storages


def _sources_of(storage: Storage, trace: Sequence[Save], by_age: dict[int, int]) -> list[int] | None:
    """None if there is no formula that its consumers allow, or if a source has been stored already."""
    first = storage.saves[0]
    if first.formula is None or not all(
        allows(first.formula.ops, s.consumer) for s in storage.saves if s.consumer
    ):
        return None
    ages = [first.age + distance for distance in first.formula.sources]
    if not all(age > first.age and age in by_age for age in ages):
        return None
    sources = [by_age[age] for age in ages]
    # A gate gives no values, so nothing need wait for such a formula.
    is_gate = [(found := trace[n].consumer) and isinstance(found.requirement, Gate) for n in sources]
    is_clamp = bool(sources) and DERIVABLE[first.formula.ops[0]].kind == "clamp"  # whose gate comes last
    return None if any(is_gate[:-1] if is_clamp else is_gate) else sources


def _status(storage: Storage, is_followed: bool, later: Sequence[Save]) -> Status:
    is_recent = storage.saves[-1].age < RECENT
    if storage.is_held or not storage.is_read:
        return Status.EARLY if is_recent else Status.LASTING
    awaits_more = (
        _may_become_safe(storage)
        or _may_get_siblings(storage)
        or (not is_followed and _may_be_source(storage, later))
    )
    return Status.EARLY if is_recent and awaits_more else Status.DUE


def _may_become_safe(storage: Storage) -> bool:
    required = [
        save.consumer.requirement for save in storage.saves if save.consumer and not save.remarks.is_safe
    ]
    return any(isinstance(each, Values) and each.if_safe is not None for each in required)


def _may_get_siblings(storage: Storage) -> bool:
    """Its formula passes through a tensor that nothing has saved, from which more may follow. The adapters of
    q, k and v each apply their own dropout to a norm's output.
    """
    formula = storage.saves[0].formula if storage.sources else None
    return formula is not None and len(formula.ops) > 1 and DERIVABLE[formula.ops[0]].kind != "clamp"


def _may_be_source(storage: Storage, later: Sequence[Save]) -> bool:
    """Of a save that is still to come."""
    last = storage.saves[-1]
    is_quiet = sum(prod(save.view[0]) for save in later) > _QUIET * prod(last.view[0])
    name = last.consumer.name if last.consumer else ""
    return (name in AWAITING or name.endswith(".tensors")) and not is_quiet  # the latter is a Function's
