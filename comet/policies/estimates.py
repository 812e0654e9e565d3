"""What a measuring policy knows of each site."""

import math
from dataclasses import dataclass, field

import numpy as np

from comet.measure.curves import BOUND_GRID, Array, Curve
from comet.measure.findings import NOISE_PARTS
from comet.planning.sites import Site
from comet.policies import tuning


@dataclass
class Average:
    """The mean of the first few values, and after them a moving one."""

    value: Array = field(default_factory=lambda: np.zeros(NOISE_PARTS))
    count: int = 0

    def add(self, value: Array | float, weight: float | None = None) -> None:
        self.count += 1
        self.value = self.value + (value - self.value) * max(1 / self.count, weight or tuning.ESTIMATE_WEIGHT)

    def reset(self) -> None:
        """Keeps the value only until the next one comes."""
        self.count = 0


@dataclass
class Estimate:
    """Noises are per unit of the curve's error and at the unit of κ, so they hold at any multiple."""

    curve: Curve
    cap: float
    is_source: bool  # the noise is that of derived tensors too
    consumers: frozenset[str]  # empty if a loaded state did not have them
    role: str  # as it first was, since a size that is part of it may vary
    multiple: float  # 0 keeps the site exact
    limit: float = math.inf  # where bias was seen
    direct: Average = field(default_factory=Average)  # by closed forms, in the parameters that the site feeds
    onward: Average = field(default_factory=Average)  # in all others
    own: Average = field(default_factory=Average)  # the worst of those parameters', on the policy's own scale
    feeds: dict[str, float] = field(default_factory=dict)  # the direct noise in each of them, by its name
    modelled: bool = False  # its noise is known well enough to tighten it
    probed: bool = False  # by a probe that ran all its consumers, so that it may be loosened too

    @classmethod
    def of(cls, site: Site, curve: Curve) -> "Estimate":
        return cls(curve, site.cap, site.is_source, frozenset(site.consumers), site.role, site.multiple)

    def fits(self, site: Site) -> bool:
        """Whether the site is still what was measured."""
        has_same_readers = not self.consumers or self.consumers == set(site.consumers)
        return self.cap == site.cap and self.is_source == site.is_source and has_same_readers

    def doubt(self) -> None:
        """Keeps what is known only until it has been measured again."""
        self.limit = math.inf
        for average in (self.direct, self.onward, self.own):
            average.reset()

    def add_direct(self, noise: Array, each: dict[str, float]) -> None:
        self.direct.add(noise)
        weight = max(1 / self.direct.count, tuning.ESTIMATE_WEIGHT)
        self.feeds = {name: weight * n + (1 - weight) * self.feeds.get(name, n) for name, n in each.items()}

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

    def noise(self, multiple: float) -> Array:
        return (self.direct.value + self.onward.value) * self.error(multiple)

    def bits(self, site: Site) -> Array:
        """At each grid point, shifted to agree with what the whole tensor took; infinite past the limit."""
        shift = 0.0
        if site.multiple:
            shift = 8 * site.stored_bytes / site.values - self._at(self.curve.bits, site.multiple)
        return self.up_to(site.values * np.maximum(self.curve.bits + shift, 0), self.limit)

    def up_to(self, bits: Array, most: float) -> Array:
        """Rules out the wider multiples."""
        return np.where(self.multiples <= max(most, self.multiples[0]), bits, np.inf)


Tuned = list[tuple[Site, Estimate]]
