"""Turns a trace into a plan: an action for each storage that is to be derived or stored now."""

from collections import defaultdict
from functools import lru_cache
from math import prod
from typing import NamedTuple

from comet.codec.layout import is_dense
from comet.planning.actions import Derive, DerivedUse, Store
from comet.planning.buffers import BROADCAST, lay_out
from comet.planning.derivation import demand_on_sources, serves_repeats
from comet.planning.geometry import Geometry
from comet.planning.requirement import consumer_of
from comet.planning.schedule import Status, Storage, schedule
from comet.planning.sites import Scope
from comet.planning.trace import Consumer, Formula, Save, Trace
from comet.rules.requirements import Shape, Values


class Task(NamedTuple):
    """An action, and the storage that it is for. Saves are given by their indices in the trace."""

    action: Store | Derive
    members: tuple[int, ...]
    is_held: bool  # by the model too
    is_source: bool
    sources: tuple[tuple[int, str], ...]  # the save and the consumer that name each source's site


class Plan(NamedTuple):
    tasks: tuple[Task, ...]  # in order: a storage is derived while its sources are still exact
    waiting: tuple[int, ...]  # the saves that belong in the next trace too
    lasting: tuple[tuple[int, ...], ...]  # the saves of each storage that need not, until it is let go of


@lru_cache(maxsize=256)
def plan(trace: Trace, is_end: bool, scope: Scope, /) -> Plan:
    return _Planner(list(map(Save._make, trace)), is_end, scope).plan()


@lru_cache(maxsize=256)
def store(consumers: tuple[Consumer, ...], views: tuple[Geometry, ...], nbytes: int, /) -> Store:
    buffers = lay_out(consumers, views)
    return Store(consumers, views, nbytes, buffers[-1].lead, buffers[-1].consumers, buffers)


class _Planner:
    def __init__(self, trace: list[Save], is_end: bool, scope: Scope) -> None:
        self._trace, self._is_end, self._scope = trace, is_end, scope
        self._storages = schedule(trace, is_end)
        self._demands: dict[int, list[Values]] = defaultdict(list)  # on a save, by what is derived from it
        self._sources: set[Storage] = set()

    def plan(self) -> Plan:
        actions = {
            storage: action for storage in self._storages.values() if (action := self._action(storage))
        }
        derived = [storage for storage, action in actions.items() if type(action) is Derive]
        tasks = []
        for storage in [*derived, *(storage for storage in reversed(actions) if storage not in derived)]:
            action = actions[storage]
            homes = dict.fromkeys(map(self._home, storage.sources or ())) if type(action) is Derive else {}
            names = tuple((home.members[actions[home].lead], actions[home].names[0]) for home in homes)
            tasks.append(
                Task(action, tuple(storage.members), storage.is_held, storage in self._sources, names)
            )
        left = [storage for storage in self._storages.values() if storage not in actions]
        waiting = sorted(
            index for storage in left if storage.status is Status.EARLY for index in storage.members
        )
        lasting = tuple(tuple(storage.members) for storage in left if storage.status is Status.LASTING)
        return Plan(tuple(tasks), tuple(waiting), lasting)

    def _home(self, index: int) -> Storage:
        return self._storages[self._trace[index].storage]

    def _consumer(self, index: int) -> Consumer:
        return consumer_of(self._trace[index], self._home(index).saves, self._demands[index])

    def _action(self, storage: Storage) -> Store | Derive | None:
        """A source is stored even if the model holds it, so that no change in place can reach what is derived
        from it.
        """
        is_source = storage in self._sources
        if not (is_source or self._is_end or (storage.status is not Status.EARLY and storage.is_read)):
            return None
        consumers, views = tuple(map(self._consumer, storage.members)), tuple(s.view for s in storage.saves)
        if (derived := self._derive(storage, consumers, views)) is not None:
            return derived
        return (
            store(consumers, views, storage.saves[0].nbytes)
            if is_source or storage.status is Status.DUE
            else None
        )

    def _can_be_source(self, index: int) -> bool:
        save, home = self._trace[index], self._home(index)
        is_callers = home.is_held and home.saves[0].remarks.is_callers  # who may change it at any time
        return not (is_callers or save.is_changed) and (self._is_end or home.is_read)

    def _derive(
        self, storage: Storage, consumers: tuple[Consumer, ...], views: tuple[Geometry, ...]
    ) -> Derive | None:
        """If the storage can be derived, this notes what that demands of its sources."""
        first, sources = storage.saves[0], storage.sources
        if (formula := first.formula) is None or sources is None or not _is_worth_deriving(storage, formula):
            return None
        if formula.first_repeat is not None:
            if formula.version or not serves_repeats(consumers):
                return None
            repeat = store(consumers[:1], (formula.first_repeat,), first.nbytes)
            return _derive_action(consumers, views, first.nbytes, formula, (0,), repeat)

        if not all(
            self._can_be_source(index) and self._trace[index].cuda_stream == first.cuda_stream
            for index in sources
        ):
            return None
        theirs = tuple(map(self._consumer, sources))
        sizes = [prod(self._trace[index].view[0]) for index in sources]
        large = [n for n, size in enumerate(sizes) if BROADCAST * size > prod(formula.shape)]
        lossy = tuple(n for n in large if isinstance(theirs[n].requirement, Values))
        demand = demand_on_sources(formula.ops, formula.version, consumers, theirs, len(lossy), self._scope)
        if demand is None or not large:
            return None
        for index in sources:
            self._demands[index].append(demand)
            self._sources.add(self._home(index))
        return _derive_action(consumers, views, first.nbytes, formula, lossy, None)


def _is_worth_deriving(storage: Storage, formula: Formula) -> bool:
    """The formula must give the whole storage. A small part of that is cheaper to store than to compute."""
    size, first = prod(formula.shape), storage.saves[0]
    return (
        size * formula.dtype.itemsize == first.nbytes
        and is_dense(formula.shape, formula.strides)
        and 2 * prod(first.view[0]) >= size
        and all(save.dtype is formula.dtype for save in storage.saves)
        and not all(save.consumer and isinstance(save.consumer.requirement, Shape) for save in storage.saves)
    )


def _derive_action(
    consumers: tuple[Consumer, ...],
    views: tuple[Geometry, ...],
    nbytes: int,
    formula: Formula,
    lossy: tuple[int, ...],
    repeat: Store | None,
) -> Derive:
    whole = formula.shape, formula.strides, 0
    # A convolution's own buffers make its backward the peak, so nothing stays decoded beside them.
    uses = tuple(
        DerivedUse(None if view == whole else view, len(views) > 1, not found.name.startswith("Convolution"))
        for found, view in zip(consumers, views, strict=True)
    )
    names = tuple(dict.fromkeys(found.name for found in consumers))
    return Derive(consumers, views, nbytes, 0, names, formula, uses, lossy, repeat)
