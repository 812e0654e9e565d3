"""What a policy makes of κ, the cancellation in each step's gradient (see measure/watch.py)."""

from dataclasses import dataclass

# The most that the rules' starting bounds suit: of the noise that they give through the layers' inputs, and
# of κ itself, which serves where no such input is stored.
_ORDINARY_NOISE, _ORDINARY_KAPPA = 0.04, 40.0

_WEIGHT = 0.15  # of a step in the moving average
_FADING = 0.97  # of the peak, in each step
_MEMORY = 50  # steps far below the peak, after which it is forgotten
_TILT = 5.0  # times its average, at which the tilt stands out
_ORDINARY_TILT = 512.0  # past it, the layers amplify an error in their input more than a rule allows for
_PEAK_SHARE = 1 / 3  # so a rare hard batch gets three times the level, and not more


@dataclass
class Cancellation:
    reference: float = 0.0  # that the estimates and the bounds are for; 0 until κ has been seen
    direct: float = 0.0  # the noise over κ that the layers' inputs give at their starting bounds
    latest: float = 0.0
    recent: float = 0.0
    peak: float = 0.0
    count: int = 0  # of the steps in `recent`
    quiet: int = 0  # steps since one came near the peak
    tilt: float = 0.0  # the gradient's strength in early layers over that in late ones, on average
    suspected: float = 0.0  # what κ may really have been in a step whose noise was high

    def add(self, kappa: float) -> None:
        if self.suspected or kappa < self.recent / 30:  # the earlier steps say nothing of this one
            self.count = 0
        self.count += 1
        self.latest, self.suspected, self.reference = kappa, 0.0, self.reference or kappa
        self.recent += (kappa - self.recent) * max(1 / self.count, _WEIGHT)
        self.quiet = 0 if kappa > _PEAK_SHARE * self.peak else self.quiet + 1
        self.peak = max(kappa, _FADING * self.peak if self.quiet < _MEMORY else 0)

    def has_tilted(self, tilt: float) -> bool:
        """Whether this step's tilt stands out, as it does when attention turns sharp."""
        rise = tilt / (self.tilt or tilt)
        self.tilt = tilt if not self.tilt or rise > _TILT else self.tilt * rise**0.03
        return rise > _TILT

    def suspect(self, noise: float) -> None:
        """Noise adds to the gradient that κ is measured against. Near a noise of 1, κ can be far higher than
        it seems, so the next step had better be much tighter, and show it.
        """
        self.suspected = self.latest * overshoot(noise)

    @property
    def expected(self) -> float:
        return max(self.recent, _PEAK_SHARE * self.peak, self.suspected)

    @property
    def strain(self) -> float:
        """The noise to expect, over that which the bounds were chosen for."""
        return self.expected / self.reference if self.reference else 1.0

    @property
    def hardness(self) -> float:
        """What the starting bounds' noise must be divided by."""
        return max(self.reference * max(self.direct / _ORDINARY_NOISE, 1 / _ORDINARY_KAPPA), 1.0)

    @property
    def amplification(self) -> float:
        """What the noise of a checkpointed region's input must be divided by, since no probe can measure it.
        Layers that amplify gradients on the way back amplify errors on the way forward.
        """
        return min(max(self.tilt / _ORDINARY_TILT, 1.0), 2.0**16)

    def share_of_latest(self) -> float:
        """The latest step's noise over that at the reference. One step's κ counts only if it stands out."""
        if not self.reference:
            return 1.0
        return (self.recent if 0.5 < self.latest / self.recent < 2 else self.latest) / self.reference


def overshoot(noise: float) -> float:
    """Measured against the noisy gradient, a noise is n / (1 + n). This is a generous guess at 1 + n."""
    return min(1 + 32 * noise**2, 40.0)
