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


class Tab:
    """What one pass's charges share. It lives for as long as the pass runs or any of its saves is alive."""

    __slots__ = ("__weakref__", "keys", "totals")

    def __init__(self, totals: list[int]) -> None:
        self.totals = totals
        self.keys: set[int] = set()  # of the storages that an idle pass has counted


@dataclass
class Account:
    """The sites of one pass, by what the budget has made of them."""

    tab: "ref[Tab]"
    sites: list[Site]  # all but the spared
    spared: dict[int, tuple[Site, Pool]] = field(default_factory=dict)  # by the number of the first save
    coded: list[Site] = field(default_factory=list)  # those of the lossy pool that are as small as they get
    is_eager: bool = False  # the pass stores everything, whatever room there is

    @property
    def lossless(self) -> int:
        """The fewest bytes that the pass could hold without any loss."""
        saved = sum([site.raw_bytes - site.stored_bytes for site in self.coded])
        spared = sum([site.stored_bytes for site, pool in self.spared.values() if pool is Pool.LOSSY])
        return sum([site.stored_bytes for site in self.sites]) + saved + spared

    def least(self, rate: float) -> Iterator[tuple[Site, float]]:
        """Each site with the fewest bytes that it could take, if Huffman coding leaves this share."""
        for site in self.sites:
            yield site, site.stored_bytes
        for site, pool in self.spared.values():
            yield site, site.stored_bytes * rate if pool is Pool.LOSSY else 0


class Charge:
    """The bytes of one storage, which count until its last handle is gone."""

    __slots__ = ("__weakref__", "_away", "_tab", "nbytes", "pool")

    def __init__(self, tab: Tab, pool: Pool, nbytes: int) -> None:
        self._tab, self.pool, self.nbytes = tab, pool, nbytes
        tab.totals[pool] += nbytes

    def __del__(self) -> None:
        self._tab.totals[self.pool] -= self.nbytes

    def move(self, pool: Pool, nbytes: int) -> None:
        self._tab.totals[self.pool] -= self.nbytes
        self._tab.totals[pool] += nbytes
        self.pool, self.nbytes = pool, nbytes

    def split_off(self, away: int) -> None:
        """These bytes have left the device, and the rest will not."""
        self._away = Charge(self._tab, Pool.AWAY, away)
        self.move(Pool.FINAL, self.nbytes - away)

    def shrink(self) -> None:
        """Takes the storage out of its pool of exact ones."""
        raise NotImplementedError


class _Movable(NamedTuple):
    charge: ref[Charge]
    send: Callable[[], Sequence[Parcel | None]]  # None for a part that has found no room
    is_passing: bool  # only the first steps have it


def departure(charge: Charge, parcels: Sequence[Parcel | None]) -> Callable[[], None]:
    """A function that waits for the charge's copies, and then counts whatever has not got away."""
    return partial(_leave, ref(charge), [ref(parcel) for parcel in parcels if parcel])


def _leave(reference: ref[Charge], parcels: Sequence[ref[Parcel]]) -> None:
    alive = [parcel for each in parcels if (parcel := each()) is not None]
    for parcel in alive:
        parcel.evict()
    if (charge := reference()) is not None:
        charge.split_off(min(sum(parcel.nbytes for parcel in alive if parcel.has_left), charge.nbytes))


class Ledger:
    """What it decides follows from the order of the saves alone, and not from when a GPU's results arrive
    (invariant 11).
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.totals = [0] * len(Pool)
        self.reserved = 0  # for saves that have no charge, such as small tensors
        self.rate = 0.5  # the share of its bytes that Huffman coding has lately left of a tensor
        self.is_eager = False  # this step compresses everything, to learn that share
        self.has_spilled = False  # in this step, something that could shrink no further has gone to the tier
        self.lock = RLock()
        self._queues: tuple[deque[ref[Charge]], ...] = deque(), deque()  # of the two exact pools
        self._in_flight: deque[Callable[[], None]] = deque()  # each waits for a charge's streams or copies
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

    def open(self, sites: list[Site]) -> tuple[Tab, Account]:
        with self.lock:
            for queue in self._queues:
                alive = [reference for reference in queue if reference() is not None]
                queue.clear()
                queue.extend(alive)
            self._movable = deque(each for each in self._movable if each.charge() is not None)
        return (tab := Tab(self.totals)), Account(ref(tab), sites)

    def offer(self, charge: Charge) -> None:
        """It may be made to shrink from now on."""
        self._queues[charge.pool].append(ref(charge))

    def offer_to_tier(
        self, charge: Charge, send: Callable[[], Sequence[Parcel | None]], is_passing: bool = False
    ) -> None:
        """`send` must not keep the charge alive."""
        self._movable.append(_Movable(ref(charge), send, is_passing))

    def expect(self, land: Callable[[], None]) -> None:
        self._in_flight.append(land)

    def land(self) -> None:
        """Waits until every charge is for its streams alone."""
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
                    if (charge := queue.popleft()()) is not None:
                        charge.shrink()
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
        if (charge := reference()) is not None and any(parcels := send()):
            self.has_spilled |= not is_passing
            charge.move(Pool.LEAVING, charge.nbytes)
            self.expect(departure(charge, parcels))
