"""Lets threads take turns at the blocks, since a second run changes their state and the random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition


class Turns:
    """A reentrant lock that one thread can take for another. On a GPU the second run is in autograd's thread,
    and a block that calls `autograd.grad` waits for that.
    """

    def __init__(self) -> None:
        self._freed = Condition()
        self._owner = self._depth = 0

    @contextmanager
    def taken_for(self, thread: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._depth or self._owner == thread)
            self._owner, self._depth = thread, self._depth + 1
        try:
            yield
        finally:
            with self._freed:
                self._depth -= 1
                self._freed.notify_all()
