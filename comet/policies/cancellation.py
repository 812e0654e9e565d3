"""What a policy makes of κ, the cancellation in each step's gradient (see measure/watch.py)."""

from dataclasses import dataclass, field
from itertools import pairwise

from comet.policies import tuning

_MOST_AMPLIFICATION = 2.0**16  # which leaves a bound at float32's own precision


def saturation(noise: float) -> float:
    """Measured against a gradient that it is part of, a noise n shows as n / (1 + n). This gives 1 + n."""
    return 1 / (1 - min(noise, tuning.MOST_SATURATED))


@dataclass
class Cancellation:
    """Until the watch has seen a step, every κ here is 0, and noises are taken as they were measured."""

    unit: float = 0.0  # the κ that all estimates of noise are stated for
    tuned: float = 0.0  # the κ that the bounds were chosen for
    latest: float = 0.0  # as the watch read it
    history: list[float] = field(default_factory=list)  # the latest first, without their saturation
    floor: float = 0.0  # on the expected κ, after alarms that recur
    direct: float = 0.0  # the noise over κ that the layers' inputs give at their starting bounds
    # The gradient's strength in early layers over that in late ones, at its recent peak.
    depth_ratio: float = 0.0

    def add(self, kappa: float) -> None:
        self.unit, self.tuned, self.latest = self.unit or kappa, self.tuned or kappa, kappa
        self.history = [kappa, *self.history[: tuning.PEAK_STEPS - 1]]

    def correct_latest(self, noise: float) -> None:
        """A compressed step's noise adds to the gradient that its κ is measured against."""
        if self.history:
            self.history[0] = self.latest * saturation(noise)

    def forget_earlier(self) -> None:
        del self.history[1:]

    def has_steepened(self, depth_ratio: float) -> bool:
        """Whether this step's depth ratio stands out, as it does when attention turns sharp."""
        stands_out = 0 < tuning.DEPTH_RATIO_RISE * self.depth_ratio < depth_ratio
        self.depth_ratio = max(depth_ratio, tuning.PEAK_FADING * self.depth_ratio)
        return stands_out

    def factor(self, kappa: float | None) -> float:
        """The noise at this κ, over the noise that the estimates state."""
        return kappa / self.unit if kappa and self.unit else 1.0

    @property
    def expected(self) -> float:
        if not (recent := self.history[: tuning.RECENT_STEPS]):
            return 0.0
        peak = max([kappa * tuning.PEAK_FADING**age for age, kappa in enumerate(self.history)])
        usual = recent[0] if self._is_rising else sum(recent) / len(recent)
        return max(usual, tuning.PEAK_SHARE * peak, self.floor)

    @property
    def _is_rising(self) -> bool:
        """A mean lags behind a κ that grows, as it does while a model learns an easy preference."""
        latest = self.history[: tuning.RISING_STEPS]
        return len(latest) == tuning.RISING_STEPS and all(a > b for a, b in pairwise(latest))

    @property
    def drift(self) -> float:
        """The noise to expect, over that which the bounds were chosen for."""
        return self.expected / self.tuned if self.tuned else 1.0

    @property
    def tightening(self) -> float:
        """What the starting bounds' noise must be divided by."""
        return max(self.tuned * self.direct / tuning.ORDINARY_NOISE, self.tuned / tuning.ORDINARY_KAPPA, 1.0)

    @property
    def tightening_at_unit(self) -> float:
        """The same, for a noise that is stated at the unit of κ."""
        return self.tightening / self.factor(self.tuned)

    @property
    def amplification(self) -> float:
        """What the noise of a checkpointed region's input must be divided by, since no probe can measure it.
        Layers that amplify gradients on the way back amplify errors on the way forward.
        """
        return min(max(self.depth_ratio / tuning.ORDINARY_DEPTH_RATIO, 1.0), _MOST_AMPLIFICATION)
