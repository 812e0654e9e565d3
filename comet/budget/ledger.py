"""Counts the bytes that saved tensors hold, over all live forward passes, and keeps them within a budget.

It works as a cache does. Storages stay exact until the budget is reached, and then the oldest shrink: first
those that lose nothing by it. Once nothing can shrink, the oldest go to the offload tier. That needs no
forecast, and leaves exact and at hand what backward reads first.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from threading import RLock
from typing import NamedTuple
from weakref import ref

from comet.offload.scheduler import Parcel
from comet.planning.sites import Site

_IN_FLIGHT_SHARE = 16  # of the budget, beyond which the host waits to learn what a GPU's streams came to
_LEAVING_SHARE = 16  # of the budget, which starts for the tier before its room is needed


class Pool(IntEnum):
    LOSSLESS = 0  # exact so far, and it can be derived or coded without loss
    LOSSY = 1  # exact so far
    IN_FLIGHT = 2  # a GPU holds both its values and its stream
    FINAL = 3
    LEAVING = 4  # it is on its way to the offload tier
    AWAY = 5  # it holds nothing on the device


class PassTotals:
    """Leads a pass's entries to the ledger's totals. While it is alive, so is the pass or its graph."""

    def __init__(self, totals: list[int]) -> None:
        self.totals = totals


@dataclass
class Account:
    """The sites of one pass, by what the budget has made of them."""

    is_alive: ref[PassTotals]
    sites: list[Site]  # all but the queued
    is_eager: bool  # the pass stores everything, whatever room there is
    queued: dict[int, tuple[Site, Pool]] = field(default_factory=dict)  # by the number of the first save
    coded: list[Site] = field(default_factory=list)  # those of the lossy pool that are as small as they get

    def least(self, rate: float) -> Iterator[tuple[Site, float]]:
        """Each site with the fewest bytes that it could take, if Huffman coding leaves this share."""
        for site in self.sites:
            yield site, site.stored_bytes
        for site, pool in self.queued.values():
            yield site, site.stored_bytes * rate if pool is Pool.LOSSY else 0


class Entry:
    """The bytes of one storage, which count until its last handle is gone."""

    __slots__ = ("__weakref__", "_away", "_owner", "_work", "nbytes", "pool")

    def __init__(
        self, owner: PassTotals, pool: Pool, nbytes: int, work: "Callable[[Entry], None] | None" = None
    ) -> None:
        """`work` takes the storage out of its pool of exact ones."""
        self._owner, self.pool, self.nbytes, self._work = owner, pool, nbytes, work
        owner.totals[pool] += nbytes

    def __del__(self) -> None:
        self._owner.totals[self.pool] -= self.nbytes

    def move(self, pool: Pool, nbytes: int) -> None:
        self._owner.totals[self.pool] -= self.nbytes
        self._owner.totals[pool] += nbytes
        self.pool, self.nbytes = pool, nbytes

    def split_off(self, away: int) -> None:
        """These bytes have left the device, and the rest will not."""
        self._away = Entry(self._owner, Pool.AWAY, away)
        self.move(Pool.FINAL, self.nbytes - away)

    def shrink(self) -> None:
        work, self._work = self._work, None  # a measured step's leads to nodes (invariant 8)
        if work is not None:
            work(self)


class _Movable(NamedTuple):
    entry: ref[Entry]
    send: Callable[[], Sequence[Parcel | None]]  # None for a part that has found no room
    is_passing: bool  # only the first steps have it


def departure(entry: Entry, parcels: Sequence[Parcel | None]) -> Callable[[], None]:
    """A function that waits for the entry's copies, and then counts whatever has not got away."""
    return partial(_leave, ref(entry), [ref(parcel) for parcel in parcels if parcel])


def _leave(reference: ref[Entry], parcels: Sequence[ref[Parcel]]) -> None:
    alive = [parcel for each in parcels if (parcel := each()) is not None]
    for parcel in alive:
        parcel.evict()
    if (entry := reference()) is not None:
        entry.split_off(min(sum(parcel.nbytes for parcel in alive if parcel.has_left), entry.nbytes))


class Ledger:
    """What it decides follows from the order of the saves alone, and not from when a GPU's results arrive
    (invariant 11).
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.totals = [0] * len(Pool)
        self.reserved = 0  # for saves that have no entry, such as small tensors
        self.rate = 0.5  # the share of its bytes that Huffman coding has lately left of a tensor
        self.is_eager = False  # this step compresses everything, to learn that share
        self.has_spilled = False  # in this step, something that could shrink no further has gone to the tier
        self.lock = RLock()
        self._queues: tuple[deque[ref[Entry]], ...] = deque(), deque()  # of the two exact pools
        self._in_flight: deque[Callable[[], None]] = deque()  # each waits for an entry's streams or copies
        self._movable: deque[_Movable] = deque()

    @property
    def held(self) -> int:
        return sum(self.totals) - self.totals[Pool.AWAY] + self.reserved

    def room(self) -> int:
        return self.limit - self.held

    @property
    def least(self) -> float:
        """What would be held if everything shrank, and nothing were offloaded."""
        _, lossy, in_flight, *final = self.totals
        return (lossy + in_flight / 2) * self.rate + sum(final) + self.reserved

    def open(self, sites: list[Site], is_eager: bool) -> tuple[PassTotals, Account]:
        with self.lock:
            for queue in self._queues:
                alive = [reference for reference in queue if reference() is not None]
                queue.clear()
                queue.extend(alive)
            self._movable = deque(each for each in self._movable if each.entry() is not None)
        return (owner := PassTotals(self.totals)), Account(ref(owner), sites, is_eager)

    def offer(self, entry: Entry) -> None:
        """It may be made to shrink from now on."""
        self._queues[entry.pool].append(ref(entry))

    def offer_to_tier(
        self, entry: Entry, send: Callable[[], Sequence[Parcel | None]], is_passing: bool = False
    ) -> None:
        """`send` must not keep the entry alive."""
        self._movable.append(_Movable(ref(entry), send, is_passing))

    def expect(self, land: Callable[[], None]) -> None:
        self._in_flight.append(land)

    def land(self) -> None:
        """Waits until every entry is for its streams alone."""
        with self.lock:
            while self._in_flight:
                self._in_flight.popleft()()

    def make_room(self) -> None:
        with self.lock:
            while self.held > self.limit:
                queue, flights = self._queues[0] or self._queues[1], self._in_flight
                is_crowded = len(flights) > 2 and self.totals[Pool.IN_FLIGHT] * _IN_FLIGHT_SHARE > self.limit
                if flights and (is_crowded or not queue):
                    flights.popleft()()
                elif queue:
                    if (entry := queue.popleft()()) is not None:
                        entry.shrink()
                elif self._movable:
                    self._send_oldest()
                else:
                    return
            while self.has_spilled and self._movable and self._is_nearly_full():
                self._send_oldest()

    def _is_nearly_full(self) -> bool:
        return self.held - self.totals[Pool.LEAVING] > self.limit - self.limit / _LEAVING_SHARE

    def _send_oldest(self) -> None:
        reference, send, is_passing = self._movable.popleft()
        if (entry := reference()) is not None and any(parcels := send()):
            self.has_spilled |= not is_passing
            entry.move(Pool.LEAVING, entry.nbytes)
            self.expect(departure(entry, parcels))
