"""What a measuring policy knows of each site."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from comet.measure.curves import BOUND_GRID, Array, Curve
from comet.measure.findings import NOISE_PARTS
from comet.planning.sites import Site


@dataclass
class Average:
    """The mean of the first few values, and after them a moving one."""

    value: Array = field(default_factory=lambda: np.zeros(NOISE_PARTS))
    count: int = 0

    def add(self, value: Array | float, weight: float = 0.2) -> None:
        self.count += 1
        self.value = self.value + (value - self.value) * max(1 / self.count, weight)

    def reset(self) -> None:
        """Keeps the value only until the next one comes."""
        self.count = 0


@dataclass
class Estimate:
    """Noises are per unit of the curve's error, so they hold at any multiple.

    The fields' names are keys of the policy's state.
    """

    curve: Curve
    cap: float
    multiple: float  # 0 keeps the site exact
    limit: float = math.inf  # where bias was seen
    direct: Average = field(default_factory=Average)  # by closed forms, in the parameters that the site feeds
    onward: Average = field(default_factory=Average)  # in all others
    own: Average = field(default_factory=Average)  # the worst of those parameters', on the policy's own scale
    modelled: bool = False  # the two together cover every consumer
    probed: bool = False
    is_origin: bool = False  # the noise is that of derived tensors too

    @property
    def multiples(self) -> Array:
        return self.cap * BOUND_GRID

    def _at(self, table: Array, multiple: float) -> float:
        return float(np.interp(math.log(multiple), np.log(self.multiples), table))

    def error(self, multiple: float) -> float:
        if not multiple:
            return 0.0
        below = min(multiple / (self.cap * BOUND_GRID[0]), 1.0)
        return math.exp(self._at(np.log(self.curve.error), multiple)) * float(below) ** 2

    def rescale(self, factor: float) -> None:
        """For a gradient with `factor` times the cancellation."""
        for average in (self.direct, self.onward, self.own):
            average.value = factor * average.value

    def noise(self, multiple: float) -> Array:
        return (self.direct.value + self.onward.value) * self.error(multiple)

    def bits(self, site: Site) -> Array:
        """At each grid point, shifted to agree with what the whole tensor took; infinite past the limit."""
        shift = 0.0
        if site.multiple:
            shift = 8 * site.stored_bytes / site.values - self._at(self.curve.bits, site.multiple)
        floor = 0.25 * self.curve.bits  # a predictor's gain shrinks with the bits
        return self.up_to(site.values * np.maximum(self.curve.bits + shift, floor), self.limit)

    def up_to(self, bits: Array, most: float) -> Array:
        """Rules out the wider multiples."""
        return np.where(self.multiples <= max(most, self.multiples[0]), bits, np.inf)

    def to_state(self) -> dict[str, Any]:
        averages = {name: getattr(self, name) for name in ("direct", "onward", "own")}
        return (
            vars(self)
            | {"curve": [table.tolist() for table in self.curve], "limit": min(self.limit, self.cap)}
            | {name: [average.value.tolist(), average.count] for name, average in averages.items()}
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Estimate":
        curve = Curve(*(np.array(table, dtype=float).reshape(BOUND_GRID.shape) for table in state["curve"]))
        averages = {
            name: Average(np.array(state[name][0], dtype=float).reshape(NOISE_PARTS), int(state[name][1]))
            for name in ("direct", "onward", "own")
        }
        fields: dict[str, Any] = {**state, **averages, "curve": curve}
        return cls(**fields)
