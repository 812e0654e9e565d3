"""Results that are on their way from a GPU to the host, which goes on without them for as long as it can."""

from collections import deque
from collections.abc import Callable
from threading import RLock
from typing import NamedTuple


class Flight(NamedTuple):
    has_arrived: Callable[[], object]
    wait: Callable[[], None]
    finish: Callable[[], None]
    nbytes: int  # of device memory that is held until it arrives
    is_retry: bool = False  # it holds what an earlier flight held


class Window:
    """The host waits only when the window is full, and then only for the oldest flight, so the device still
    has the work behind all the others to do.
    """

    FEWEST = 4  # flights that fit however large they are
    MOST = 1024

    def __init__(self) -> None:
        self.capacity = 128 << 20  # bytes
        self.nbytes = self._retries = 0
        self.added = 0  # the flights so far, which unlike their number in the air does not depend on timing
        self.flights: deque[Flight] = deque()
        self.lock = RLock()  # backward runs in other threads

    def add(self, flight: Flight) -> None:
        with self.lock:
            self.flights.append(flight)
            self.nbytes += flight.nbytes
            self._retries += flight.is_retry
            self.added += not flight.is_retry

    def advance(self, room: int | None = None, until: Callable[[], bool] | None = None) -> None:
        """Finishes what has arrived. Waits until a flight of `room` bytes fits, and `until` that holds."""
        with self.lock:
            while self.flights:
                oldest = self.flights[0]
                if not oldest.has_arrived():
                    if not ((until and not until()) or (room is not None and self._is_full(room))):
                        return
                    oldest.wait()
                self.flights.popleft()
                self.nbytes -= oldest.nbytes
                self._retries -= oldest.is_retry
                oldest.finish()

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the flights so far. It waits for later ones only if a stream has
        to be encoded again, since its values are held until then.
        """
        passed: list[bool] = []
        self.add(Flight(lambda: True, lambda: None, lambda: passed.append(True), 0))
        return lambda: self.advance(until=lambda: bool(passed) and not self._retries)

    def trim(self) -> None:
        """Waits for tensors so large that they overfill the window. A language model's log-probabilities
        would otherwise still be held when backward allocates their gradient and their decoded copy.
        """
        self.advance(until=lambda: self.nbytes <= self.capacity)

    def drain(self) -> None:
        self.advance(until=lambda: False)

    def _is_full(self, room: int) -> bool:
        count = len(self.flights)
        return count >= self.MOST or (count >= self.FEWEST and self.nbytes + room > self.capacity)
