"""Keeps track of the free ranges in a file or in an arena."""

from bisect import bisect


class Space:
    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []  # the start and the end of each range, in order

    def take(self, nbytes: int) -> int | None:
        """The start of the first free range that is large enough, if there is one."""
        for index, (start, end) in enumerate(self._free):
            if end - start >= nbytes:
                self._free[index : index + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                return start
        return None

    def give(self, start: int, end: int) -> None:
        """Frees a range, and merges it with its neighbours."""
        first = last = bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]

    def free_before(self, end: int) -> int:
        """The size of the last free range, if it ends there."""
        return end - self._free[-1][0] if self._free and self._free[-1][1] == end else 0
