"""Decides which offloaded bytes are on the device: a window of those last sent, or next to be read.

Bytes start for the tier as soon as they are sent, and leave the device when newer ones push them out of the
window. In backward the window moves through them in the order in which the last backward pass read them. No
decision depends on how far a copy has come, so a step's memory is the same in every run.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import RLock
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor

from comet import internals
from comet.offload import room
from comet.offload.link import Link
from comet.offload.tiers import FileTier, PinnedTier, Tier, Transfer
from comet.planning.sites import Site

# The window, in parcels of the pass's mean size. A wider one absorbs longer bursts, and adds to the peak.
# Exact tensors are too many for a copy to hide behind compute anyway.
_WINDOW, _EXACT_WINDOW = 8, 1
_KEPT_BACK = 1 / 50  # of a pass's bytes, which backward reads at once

_NO_ROOM = (
    "the offload tier has no room, since {}. What does not fit stays on the device: steps that should be "
    "exact are compressed at the starting bounds, and a budget may be exceeded. Give a larger "
    "offload_budget, or give offload= a folder with more space. To measure the bounds on a small batch "
    "instead, call compressor.calibrate() before training."
)


class TierOptions(NamedTuple):
    is_requested: bool  # every step is to use it, and not only those that need it
    folder: Path | None
    capacity: int | None  # None for a share of what is free


class Device(Protocol):
    where: torch.device
    cuda: torch.cuda.Stream | None  # on which it computes

    def active(self) -> AbstractContextManager[object]: ...
    def borrow(self, tensor: Tensor) -> None: ...


class Shipment:
    """The parcels of one forward pass. It holds them weakly, so that backward frees each as it goes."""

    def __init__(self, scheduler: "Scheduler", is_exact: bool) -> None:
        self.scheduler, self.is_exact = scheduler, is_exact
        self.parcels: list[ref[Parcel]] = []  # as they were sent, and later as they are expected to be read
        self.numbers: list[int] = []
        self.nbytes = 0
        self.reads: dict[int, int] = {}  # the rank of each number's first read
        self.cursor: int | None = None  # the position of the latest read, once the parcels are in that order

    @property
    def window(self) -> float:
        return (_EXACT_WINDOW if self.is_exact else _WINDOW) * self.nbytes / max(len(self.numbers), 1)


class Parcel:
    """Bytes that have a place in a tier. `data` is the device's copy, while there is one."""

    def __init__(self, shipment: Shipment, data: Tensor, device: Device, number: int, site: Site) -> None:
        """`number` names it in every pass. Once it has left the device, `site` counts it as offloaded."""
        self.shipment, self.device, self.number, self.site = shipment, device, number, site
        self.data: Tensor | None = data
        self.nbytes = data.nbytes
        # None if the tier lacks the bytes, so that `data` must stay.
        self.place: tuple[Tier, int] | None = None
        self.transfer: Transfer | None = None
        self.has_left = False
        self.version = internals.version(data)  # which changes if a consumer writes to what it was given
        self.position = 0  # in the shipment's order

    def give_up_place(self) -> None:
        if self.place is not None:
            (tier, offset), self.place = self.place, None
            tier.free(offset, self.nbytes)

    def __del__(self) -> None:
        self.give_up_place()

    def get(self, keep: bool = True) -> Tensor:
        """The bytes, ready for the device's own CUDA stream. Unless `keep`, a later call reads them anew."""
        return self.shipment.scheduler.receive(self, keep)

    def evict(self) -> None:
        self.shipment.scheduler.evict(self)

    def replaced_by(self, data: Tensor) -> "Parcel | None":
        self.site.offloaded_bytes -= self.nbytes * self.has_left
        return self.shipment.scheduler.send(self.shipment, data, self.device, self.number, self.site)


class Scheduler:
    def __init__(self, options: TierOptions, warn: Callable[[str], None]) -> None:
        self.options = options
        self.has_refused = options.capacity == 0  # to take something, for lack of room
        self.is_needed = options.is_requested  # by later steps, even if this one has not used it
        self.unread: Shipment | None = None  # the latest, until backward has come to any
        self.room: Callable[[], float] = lambda: math.inf  # on the device, for what is fetched ahead
        self._warn, self.has_warned = warn, False
        self._tiers: dict[torch.device, Tier] = {}
        self._parcels: WeakSet[Parcel] = WeakSet()
        self._resident: WeakKeyDictionary[Parcel, None] = WeakKeyDictionary()  # the least recently used first
        self._last: tuple[list[int], dict[int, int]] = [], {}  # the numbers and reads of the last backward
        self._was_used = self._is_oversized = False
        self._owner = os.getpid()
        self._lock = RLock()

    @property
    def capacity(self) -> int:
        """As far as it is known."""
        return max((tier.capacity for tier in self._tiers.values()), default=self.options.capacity or 0)

    def _tier_for(self, device: Device) -> Tier:
        if os.getpid() != self._owner:  # a forked child must not write to its parent's tier
            self._tiers, self._parcels, self._resident = {}, WeakSet(), WeakKeyDictionary()
            self._owner = os.getpid()
        if device.where not in self._tiers:
            _, folder, capacity = self.options
            link = None if device.cuda is None else Link(device.where, self._warn)
            tier: Tier
            if link is not None and folder is None:
                tier = PinnedTier(room.room_in_memory() if capacity is None else capacity, link)
            else:
                folder = folder or room.default_folder()
                tier = FileTier(room.room_on_disk(folder) if capacity is None else capacity, folder, link)
            self._tiers[device.where] = tier
        return self._tiers[device.where]

    def _refuse(self, error: OSError) -> None:
        self.has_refused = True
        if not self.has_warned:
            self.has_warned = True
            self._warn(_NO_ROOM.format(f"of this error: {error}" if error.errno else error))

    def send(
        self, shipment: Shipment, data: Tensor, device: Device, number: int, site: Site
    ) -> Parcel | None:
        """Starts a row of bytes on its way. None if the tier has no room."""
        with self._lock:
            self._was_used = True
            parcel = Parcel(shipment, data, device, number, site)
            try:
                tier = self._tier_for(device)
                elsewhere = sum(other.size for other in self._tiers.values() if other is not tier)
                parcel.place = tier, tier.reserve(parcel.nbytes, elsewhere)
            except OSError as error:
                self._refuse(error)
                return None
            device.borrow(data)
            parcel.transfer = tier.put(parcel.place[1], data, device.cuda)
            self._resident[parcel] = None
            self._parcels.add(parcel)
            parcel.position = len(shipment.parcels)
            shipment.parcels.append(ref(parcel))
            shipment.numbers.append(number)
            shipment.nbytes += parcel.nbytes
            shipment.cursor, self.unread = None, shipment
            self._trim(shipment.window + parcel.nbytes)
            return parcel

    def _trim(self, nbytes: float) -> None:
        resident = list(self._resident)
        excess = sum(parcel.nbytes for parcel in resident) - nbytes
        for parcel in resident:
            if excess <= 0:
                return
            excess -= parcel.nbytes
            self.evict(parcel)

    def _join(self, parcel: Parcel) -> OSError | None:
        """Returns the error of a read. After that of a write, the parcel stays on the device for good."""
        failure = None
        try:
            if parcel.transfer is not None:
                parcel.transfer.join()
                parcel.version = internals.version(parcel.data)  # type: ignore[arg-type]
        except OSError as error:
            failure = error.with_traceback(None)
            self._resident.pop(parcel, None)
        parcel.transfer = None
        if failure is not None and parcel.has_left:
            parcel.data = None
            return failure
        if failure is not None and parcel.place is not None:
            parcel.place[0].close(failure)
            parcel.give_up_place()
            self._refuse(failure)
        return None

    def evict(self, parcel: Parcel) -> None:
        with self._lock:
            self._join(parcel)
            self._resident.pop(parcel, None)
            if parcel.place is not None:
                if not parcel.has_left:
                    parcel.site.offloaded_bytes += parcel.nbytes
                parcel.has_left, parcel.data = True, None

    def end_pass(self) -> None:
        with self._lock:
            if (shipment := self.unread) is not None:
                self._trim(0 if shipment.is_exact else min(_KEPT_BACK * shipment.nbytes, shipment.window))

    def _put_in_order(self, shipment: Shipment) -> None:
        """The last saves come first, unless the last backward pass had the same ones and has shown better."""
        numbers, ranks = self._last if self._last[0] == shipment.numbers else ([], {})
        alive = [parcel for reference in shipment.parcels if (parcel := reference()) is not None]
        alive.sort(key=lambda parcel: (ranks.get(parcel.number, len(numbers)), -parcel.number))
        for position, parcel in enumerate(alive):
            parcel.position = position
        shipment.parcels, shipment.cursor = list(map(ref, alive)), -1

    def _ahead_of(self, shipment: Shipment, position: int) -> list[Parcel]:
        ahead: list[Parcel] = []
        nbytes, room = 0, self.room()
        for index in range(position + 1, len(shipment.parcels)):
            if (parcel := shipment.parcels[index]()) is not None and parcel.place is not None:
                if nbytes >= shipment.window or nbytes + parcel.nbytes > room:
                    break
                nbytes += parcel.nbytes
                ahead.append(parcel)
        return ahead

    def _fetch(self, wanted: list[Parcel], besides: float) -> None:
        """Of the other parcels on the device, `besides` bytes may stay, since many are read twice."""
        for parcel in wanted:
            if parcel in self._resident:
                self._resident[parcel] = self._resident.pop(parcel)
        self._trim(besides + sum(parcel.nbytes for parcel in wanted if parcel in self._resident))
        for parcel in wanted:
            if parcel.data is None and parcel.place is not None:
                device, (tier, offset) = parcel.device, parcel.place
                with device.active(), torch.inference_mode(False):
                    data = torch.empty(parcel.nbytes, dtype=torch.uint8, device=device.where)
                parcel.transfer = tier.get(offset, data, device.cuda)
                parcel.data, self._resident[parcel] = data, None

    def begin_fetching(self) -> None:
        """Backward is at work on tensors that have stayed on the device, and will come to the others."""
        with self._lock:
            if (shipment := self.unread) is not None:
                if shipment.cursor is None:
                    self._put_in_order(shipment)
                self._fetch(self._ahead_of(shipment, -1), shipment.window)

    def receive(self, parcel: Parcel, keep: bool) -> Tensor:
        shipment = parcel.shipment
        with self._lock:
            if shipment.cursor is None:
                self._put_in_order(shipment)
            self.unread = None
            assert shipment.cursor is not None
            shipment.reads.setdefault(parcel.number, len(shipment.reads))
            self._last = shipment.numbers, shipment.reads
            if parcel.data is not None and parcel.transfer is None:
                if parcel.place is None:
                    internals.check_version(parcel.data, parcel.version)
                elif internals.version(parcel.data) != parcel.version:
                    self.evict(parcel)
            if parcel.position > shipment.cursor or parcel.data is None:  # and not merely read once more
                shipment.cursor = parcel.position
                ahead = self._ahead_of(shipment, parcel.position)
                spare = self.room() - sum(each.nbytes for each in ahead)
                self._fetch([parcel, *ahead], max(min(shipment.window, spare), 0))
            if (error := self._join(parcel)) is not None:
                raise RuntimeError(
                    f"comet could not read a saved tensor back from its file: {error}"
                ) from error
            data = parcel.data
            assert data is not None
            if not keep:
                self.evict(parcel)
            return data

    def end_backward(self, is_oversized: bool) -> None:
        """Gives back tiers that are no longer used, or that the next steps will need much less of.

        A few parcels, as of a metric that was not detached, do not keep them: those return to the device.
        """
        with self._lock:
            self.unread = None
            self._trim(0)
            self._is_oversized |= is_oversized and bool(self._tiers)
            is_spare, self._was_used = self._is_oversized or not (self._was_used or self.is_needed), False
            if not (is_spare and self._tiers):
                return
            alive = [parcel for parcel in self._parcels if parcel.place is not None]
            size = sum(tier.size for tier in self._tiers.values())
            if sum(parcel.nbytes for parcel in alive) <= _KEPT_BACK * size:
                self._fetch(alive, 0)
                for parcel in alive:
                    if self._join(parcel) is None:
                        parcel.give_up_place()
                self.release()

    def release(self) -> None:
        """The parcels of a live graph keep their tier until they are gone."""
        with self._lock:
            self._trim(0)
            self._tiers, self._parcels, self._is_oversized = {}, WeakSet(), False
