"""Expects a step's bytes from those of earlier steps. The ledger keeps the budget if this is wrong."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MOST_SIZES = 64
_FADING = 0.99  # of the most that a size has saved, with each step of that size


class Demand(NamedTuple):
    """In bytes, over all of a step's passes."""

    raw: float  # if everything were kept
    lossless: float  # if all that loses nothing were done
    least: float
    largest: float  # of its storages and of its blocks that were computed again

    def times(self, factor: float) -> "Demand":
        return Demand(*[factor * part for part in self])


class Forecast:
    """A step's size is the number of values in the model's inputs, or 0 if those were not seen."""

    def __init__(self, state: Iterable[Sequence[float]] = ()) -> None:
        # The latest is last.
        self._demands = {int(size): Demand(*map(float, demand)) for size, *demand in state}

    def state(self) -> list[list[float]]:
        return [[size, *demand] for size, demand in self._demands.items()]

    def record(self, size: int, demand: Demand) -> None:
        """Steps of one size may differ, as in their number of calls. The heaviest stands for them all."""
        if (earlier := self._demands.pop(size, None)) is not None and _FADING * earlier.raw > demand.raw:
            demand = earlier.times(_FADING)._replace(largest=max(earlier.largest, demand.largest))
        self._demands[size] = demand
        if len(self._demands) > _MOST_SIZES:
            del self._demands[next(iter(self._demands))]

    def range_for(self, size: int) -> tuple[Demand, Demand] | None:
        """The low and the high guess. Bytes grow with a batch's size, and at worst with a length's square."""
        if size in self._demands:
            return self._demands[size], self._demands[size]
        if not (size and (known := [other for other in self._demands if other])):
            return None
        nearest = min(known, key=lambda other: abs(math.log(size / other)))
        low, high = sorted([size / nearest, (size / nearest) ** 2])
        return self._demands[nearest].times(low), self._demands[nearest].times(high)
