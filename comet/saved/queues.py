"""Work on a device whose results the host learns later, without draining the stream."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from threading import RLock
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_NOTHING = nullcontext()


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Queue:
    """The order in which a device does its work. The CPU's is done by the time a call returns."""

    def active(self) -> AbstractContextManager[object]:
        return _NOTHING

    def borrow(self, tensor: Tensor) -> None:
        """Keeps the allocator from reusing the tensor's memory before this queue has read it."""

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Event | None]:
        """A host tensor that will hold these values once the event has happened."""
        return tensor, None

    def offload(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def hand_over(self, tensor: Tensor) -> Tensor:
        """What this queue made or offloaded, ready for the device's current queue."""
        return tensor


@dataclass(frozen=True)
class CudaQueue(Queue):
    stream: torch.cuda.Stream

    def active(self) -> AbstractContextManager[object]:
        """It is nearly always active already, and switching costs as much as a launch."""
        device = self.stream.device
        if torch.cuda.current_device() == device.index and torch.cuda.current_stream(device) == self.stream:
            return _NOTHING
        return self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            yield

    def borrow(self, tensor: Tensor) -> None:
        tensor.record_stream(self.stream)

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Event | None]:
        return self.offload(tensor), self.stream.record_event()

    def offload(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def hand_over(self, tensor: Tensor) -> Tensor:
        current = torch.cuda.current_stream(self.stream.device)
        if current != self.stream:
            current.wait_stream(self.stream)
            if tensor.is_cuda:
                tensor.record_stream(current)
        return tensor.to(self.stream.device, non_blocking=True)


_HOST = Queue()


def current_queue(device: torch.device) -> Queue:
    return CudaQueue(torch.cuda.current_stream(device)) if device.type == "cuda" else _HOST


class _Flight(NamedTuple):
    event: Event
    queue: Queue
    result: Tensor
    nbytes: int
    finish: Callable[[Tensor], None]


class Window:
    """Results on their way to the host. Each pins some device memory until it arrives, and the host waits,
    for the oldest alone, only when that would pass `capacity`.
    """

    def __init__(self, capacity: int = 128 << 20) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._flights: deque[_Flight] = deque()
        self._lock = RLock()  # backward runs in other threads

    def make_room(self, nbytes: int = 0) -> None:
        """Finishes whatever has arrived, and waits for as much more as it must."""
        with self._lock:
            while self._flights:
                oldest = self._flights[0]
                if not oldest.event.query():
                    if self.nbytes + nbytes <= self.capacity:
                        return
                    oldest.event.synchronize()
                self._flights.popleft()
                self.nbytes -= oldest.nbytes
                with oldest.queue.active():
                    oldest.finish(oldest.result)

    def drain(self) -> None:
        self.make_room(self.capacity + 1)

    def when_known(self, queue: Queue, tensor: Tensor, nbytes: int, finish: Callable[[Tensor], None]) -> None:
        """Calls `finish` with a host copy of `tensor`, now or during a later call. `queue` must be active."""
        result, event = queue.fetch(tensor)
        if event is None:
            finish(result)
            return
        with self._lock:
            self._flights.append(_Flight(event, queue, result, nbytes, finish))
            self.nbytes += nbytes
