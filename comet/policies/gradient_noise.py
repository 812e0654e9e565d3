"""The default policy."""

from collections.abc import Iterable

import numpy as np

from comet.measure.findings import WHOLE, Findings
from comet.planning.sites import Choice, Site
from comet.policies import tuning
from comet.policies.allocator import allocate_within_all
from comet.policies.base import positive
from comet.policies.estimates import Tuned
from comet.policies.probing import ProbingPolicy

_HOPELESS = 1e30  # the share of a budget that stands for a noise which has overflowed


class GradientNoise(ProbingPolicy):
    """The fewest bytes that keep ‖ĝ - g‖² / ‖g‖² at `level`, and each parameter tensor's own ratio near it.

    Args:
        level: The gradient's second moment grows by the factor 1 + level. At 0 nothing is lossy, and nothing
            is measured.
        probes: Whether the backward pass may be repeated now and then. Without probes, closed forms and
            the starting bounds serve.
        repeatable: Custom Functions whose backward has no side effects. Probes step over all others.
    """

    def __init__(self, level: float = 0.05, *, probes: bool = True, repeatable: Iterable[type] = ()) -> None:
        level = 0.0 if level == 0 and level is not False else positive("level", level)
        super().__init__(probes, repeatable, closed_forms=True, level=level)
        self.watches = level > 0

    @property
    def is_measuring(self) -> bool:
        return self._level > 0 and super().is_measuring

    def choose(self, site: Site) -> Choice:
        return super().choose(site) if self._level else Choice(0)

    def is_due(self) -> bool:
        return self._level > 0 and super().is_due()

    def calibration(self) -> range:
        return super().calibration() if self._level else range(0)

    def learn(self, sites: list[Site], findings: Findings | None) -> None:
        if self._level:
            super().learn(sites, findings)

    def _take(self, tuned: Tuned, findings: Findings) -> bool:
        for site, estimate in tuned:
            if (form := findings.closed_forms.get(site.name)) and form.layers:
                estimate.own.add(max(form.layers.values()) / estimate.error(site.multiple))
        return super()._take(tuned, findings)

    def _unmeasured(self, site: Site) -> float:
        """The starting bounds suit the default level."""
        return super()._unmeasured(site) * float(min(self._level / tuning.USUAL_LEVEL, 1) ** 0.5)

    def _allocate(self, tuned: Tuned, findings: Findings) -> None:
        lossy = [(site, estimate) for site, estimate in tuned if estimate.multiple]
        free = [(site, estimate) for site, estimate in lossy if estimate.modelled]
        for site, estimate in lossy:
            if not estimate.modelled:
                estimate.multiple = min(self._unmeasured(site), estimate.limit)
        if not free:
            return
        cancellation = self._learned.cancellation
        level = self._level / cancellation.factor(
            cancellation.tuned
        )  # at the unit of κ, as the estimates are
        measured = sum(s.values for s, e in free if s.terminal or e.probed) / sum(s.values for s, _ in lossy)
        whole = 1 / (tuning.WHOLE_MARGIN + self._learned.checks.concentration)
        budgets = level * np.array([whole, tuning.MEAN_BUDGET, tuning.MATRIX_BUDGET])
        budgets *= max(measured, 1 - tuning.UNMEASURED_SHARE)

        errors = np.array([estimate.curve.error for _, estimate in free])
        # What a norm passes on can line up with the layer before it, so its closed form alone may fall short.
        widest = [s.cap if s.terminal or e.probed else self._unmeasured(s) for s, e in free]
        bits = np.array([e.up_to(e.bits(s), most) for (s, e), most in zip(free, widest, strict=True)])
        too_noisy = errors * np.array([[e.own.value[WHOLE]] for _, e in free]) > tuning.LAYER_BUDGET * level
        bits[:, 1:][too_noisy[:, 1:]] = np.inf
        shares = np.array([e.direct.value + e.onward.value for _, e in free]) * self._cautious_gain / budgets
        shares = np.column_stack([shares, self._in_parameters(free)[1] / (tuning.PARAMETER_BUDGET * level)])
        shares = np.nan_to_num(shares, nan=_HOPELESS, posinf=_HOPELESS)

        # A site that is too noisy even at the grid's finest bound moves its whole grid down.
        finer = np.maximum(2 * len(free) * errors[:, 0] * shares.max(1), 1.0)
        picks = allocate_within_all(bits, errors / finer[:, np.newaxis], shares)
        for (_, estimate), pick, factor in zip(free, picks, finer, strict=True):
            estimate.multiple = float(estimate.multiples[pick] / factor**0.5)

    def __repr__(self) -> str:
        return f"GradientNoise(level={self._level})"
