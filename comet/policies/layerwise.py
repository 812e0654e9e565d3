"""Policies that give each layer a budget of its own, and meet it by closed forms."""

from collections import Counter

import numpy as np
from torch import Tensor

from comet.measure.curves import BOUND_GRID
from comet.measure.findings import Findings
from comet.planning.sites import Scope
from comet.policies import tuning
from comet.policies.allocator import allocate
from comet.policies.estimates import Tuned
from comet.policies.measuring import MeasuringPolicy


class LayerwisePolicy(MeasuringPolicy):
    """A subclass gives `_budget`, `_level`, `_passed_on_share` and `_next_interval`."""

    derives = Scope.ONE_SOURCE

    _passed_on_share: float
    """What all norms together may pass on to the layers before them, as a share of one layer's budget."""

    def _budget(self, parameter: Tensor) -> float | None:
        """The error allowed in a parameter's gradient, over that gradient's ‖g‖²; None if not known yet."""
        raise NotImplementedError

    def _take(self, tuned: Tuned, findings: Findings) -> bool:
        forms, cancellation = findings.closed_forms, self._learned.cancellation
        tightening = cancellation.tightening_at_unit
        norms = sum(form.passed_on > 0 for form in forms.values())
        # A shared layer's errors add up.
        sites_of = Counter(parameter for form in forms.values() for parameter in form.layers)
        for site, estimate in tuned:
            if (form := forms.get(site.name)) is None:
                continue
            budgets = {parameter: budget for parameter in form.layers if (budget := self._budget(parameter))}
            if not budgets:
                continue
            used = max(
                form.layers[parameter] * sites_of[parameter] / budget for parameter, budget in budgets.items()
            )
            passed_on = form.passed_on * norms * tightening
            used = max(used, passed_on / (self._passed_on_share * min(budgets.values())))
            estimate.own.add(used / estimate.error(site.multiple), tuning.CHECK_WEIGHT)  # budgets move too
        return False

    def _allocate(self, tuned: Tuned, findings: Findings) -> None:
        cancellation = self._learned.cancellation
        for site, estimate in tuned:
            if (form := findings.closed_forms.get(site.name)) is None or not estimate.own.value[0]:
                estimate.multiple = self._unmeasured(site) * site.known
                continue
            spend = cancellation.factor(cancellation.tuned) * estimate.own.value[0] * estimate.curve.error
            pick = allocate(estimate.bits(site)[np.newaxis], spend[np.newaxis], 1.0)[0]
            # One site has no others to trade with, so the rest of its budget takes it between grid points.
            widest = min(
                estimate.multiples[pick] * BOUND_GRID[1] / BOUND_GRID[0], estimate.cap, estimate.limit
            )
            multiple = float(min(estimate.multiples[pick] / max(spend[pick], 1e-6) ** 0.5, widest))
            estimate.multiple = (
                multiple if form.complete and form.exact else min(multiple, self._unmeasured(site))
            )
