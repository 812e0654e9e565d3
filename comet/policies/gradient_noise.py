"""The default policy."""

from collections.abc import Iterable

import numpy as np

from comet.measure.findings import Findings
from comet.planning.sites import Choice, Site
from comet.policies.allocator import allocate
from comet.policies.base import positive
from comet.policies.estimates import Estimate
from comet.policies.probing import ProbingPolicy

# In units of `level`: for the parts of a noise (see measure/findings.py), and for any one tensor.
_BUDGETS = np.array([1.0, 2.5, 0.8])
_ONE_TENSOR = 4.0

# The most of the budget that is set aside for sites whose noise is not known.
_UNMEASURED_SHARE = 0.5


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

    def _take(self, findings: Findings) -> None:
        super()._take(findings)
        for site, estimate in self._tuned(findings.sites):
            if (form := findings.closed_forms.get(site.name)) and form.layers:
                estimate.own.add(max(form.layers.values()) / estimate.error(site.multiple))

    def _unmeasured(self, site: Site) -> float:
        """The starting bounds suit the default level."""
        return super()._unmeasured(site) * float(min(self._level / 0.05, 1) ** 0.5)

    def _allocate(self, tuned: list[tuple[Site, Estimate]], findings: Findings) -> None:
        lossy = [(site, estimate) for site, estimate in tuned if estimate.multiple]
        free = [(site, estimate) for site, estimate in lossy if estimate.modelled]
        for site, estimate in lossy:
            if not estimate.modelled:
                estimate.multiple = min(self._unmeasured(site), estimate.limit)
        if not free:
            return
        measured = sum(s.values for s, e in free if s.terminal or e.probed) / sum(s.values for s, _ in lossy)
        budgets = self._level * _BUDGETS * max(measured, 1 - _UNMEASURED_SHARE)
        # A few checks mostly miss the rare noisy batches, the more so if the noise lies in few tensors.
        budgets[0] /= 1.2 + self._probe_schedule.concentration

        errors = np.array([estimate.curve.error for _, estimate in free])
        # What a norm passes on can line up with the layer before it, so its closed form alone may fall short.
        widest = [s.cap if s.terminal or e.probed else self._unmeasured(s) for s, e in free]
        bits = np.array([e.up_to(e.bits(s), most) for (s, e), most in zip(free, widest, strict=True)])
        too_noisy = errors * np.array([e.own.value[:1] for _, e in free]) > _ONE_TENSOR * self._level
        bits[:, 1:][too_noisy[:, 1:]] = np.inf
        shares = np.array([e.direct.value + e.onward.value for _, e in free]) * self._gain / budgets

        # One price for all budgets, whose weights move towards the one that binds.
        weights, best, sites = np.full(len(budgets), 1 / len(budgets)), None, np.arange(len(free))
        for _ in range(5):
            spend = (shares @ weights)[:, np.newaxis] * errors
            used = errors[sites, allocate(bits, spend, 1.0)] @ shares
            picks = allocate(bits, spend, float(used @ weights) / max(float(used.max()), 1.0))
            if best is None or bits[sites, picks].sum() < bits[sites, best].sum():
                best = picks
            weights = np.clip(weights * (used + 1e-9) ** 2 / (weights @ (used + 1e-9) ** 2), 0.03, 0.95)
        assert best is not None
        # Even the finest bounds of the grid may be too coarse.
        excess = max(float((errors[sites, best] @ shares)[0]), 1.0)
        for (_, estimate), pick in zip(free, best, strict=True):
            estimate.multiple = float(estimate.multiples[pick]) / excess**0.5

    def __repr__(self) -> str:
        return f"GradientNoise(level={self._level})"
