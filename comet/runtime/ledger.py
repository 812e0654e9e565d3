"""Counts the bytes that saved tensors hold, over all live forward passes, and keeps them within a budget.

It works as a cache does. Storages stay exact until the budget is reached, and then the oldest shrink: first
those that lose nothing by it. That needs no forecast, and leaves exact what backward reads first.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from threading import RLock
from weakref import ref

from comet.planning.sites import Site

_IN_FLIGHT_SHARE = 16  # of the budget, beyond which the host waits to learn what a GPU's streams came to


class Pool(IntEnum):
    LOSSLESS = 0  # exact so far, and it can be derived or coded without loss
    LOSSY = 1  # exact so far
    IN_FLIGHT = 2  # a GPU holds both its values and its stream
    FINAL = 3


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
    bitpacked: list[Site] = field(default_factory=list)

    @property
    def lossless(self) -> int:
        """The fewest bytes that the pass could hold without any loss."""
        saved = sum([site.raw_bytes - site.stored_bytes for site in (*self.coded, *self.bitpacked)])
        spared = sum([site.stored_bytes for site, pool in self.spared.values() if pool is Pool.LOSSY])
        return sum([site.stored_bytes for site in self.sites]) + saved + spared

    def least(self, rate: float) -> Iterator[tuple[Site, float]]:
        """Each site with the fewest bytes that it could take, if Huffman coding leaves this share."""
        bitpacked = set(map(id, self.bitpacked))
        for site in self.sites:
            yield site, site.raw_bytes * rate if id(site) in bitpacked else site.stored_bytes
        for site, pool in self.spared.values():
            yield site, site.stored_bytes * rate if pool is Pool.LOSSY else 0


class Charge:
    """The bytes of one storage, which count until its last handle is gone."""

    __slots__ = ("__weakref__", "_tab", "nbytes", "pool")

    def __init__(self, tab: Tab, pool: Pool, nbytes: int) -> None:
        self._tab, self.pool, self.nbytes = tab, pool, nbytes
        tab.totals[pool] += nbytes

    def __del__(self) -> None:
        self._tab.totals[self.pool] -= self.nbytes

    def move(self, pool: Pool, nbytes: int) -> None:
        self._tab.totals[self.pool] -= self.nbytes
        self._tab.totals[pool] += nbytes
        self.pool, self.nbytes = pool, nbytes

    def shrink(self) -> None:
        """Takes the storage out of its pool of exact ones."""
        raise NotImplementedError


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
        self.bitpack_room = 0  # the bytes that this step's bitpacked streams may still take
        self.lock = RLock()
        self._queues: tuple[deque[ref[Charge]], ...] = deque(), deque()  # of the two exact pools
        self._in_flight: deque[Callable[[], None]] = deque()  # each waits for a charge's streams

    @property
    def held(self) -> int:
        return sum(self.totals) + self.reserved

    @property
    def least(self) -> float:
        """What would be held if everything shrank."""
        _, lossy, in_flight, final = self.totals
        return (lossy + in_flight / 2) * self.rate + final + self.reserved

    def open(self, sites: list[Site]) -> tuple[Tab, Account]:
        with self.lock:
            for queue in self._queues:
                alive = [reference for reference in queue if reference() is not None]
                queue.clear()
                queue.extend(alive)
        return (tab := Tab(self.totals)), Account(ref(tab), sites)

    def offer(self, charge: Charge) -> None:
        """It may be made to shrink from now on."""
        self._queues[charge.pool].append(ref(charge))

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
                elif not queue:
                    return
                elif (charge := queue.popleft()()) is not None:
                    charge.shrink()
