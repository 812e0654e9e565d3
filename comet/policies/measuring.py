"""What the policies that measure share: their estimates, and when they measure."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from comet.measure.findings import Findings, Request
from comet.planning.sites import Choice, Site
from comet.policies.base import Policy
from comet.policies.estimates import Estimate

SETTLING = 12
"""Measured steps in a row, at the start and after a sudden change."""

_CURVES_EVERY = 8  # measurements


@dataclass
class Schedule:
    step: int = 0
    due: int = 0
    interval: int = 1
    measured: int = 0  # since the last sudden change
    failures: int = 0  # in a row
    smallest: float = math.inf  # of the steps' sizes, in values
    largest: float = 0.0


class MeasuringPolicy(Policy):
    def __init__(self) -> None:
        self._estimates: dict[str, Estimate] = {}
        self._schedule = Schedule()

    def _update(self, findings: Findings) -> None:
        """Takes in the findings, and sets the estimates' multiples."""
        raise NotImplementedError

    def _next_interval(self, movement: float) -> int:
        """Steps to the next measurement, once settled. `movement` is the bounds' mean change in octaves."""
        raise NotImplementedError

    def _start_over(self) -> None:
        self._schedule.due, self._schedule.measured, self._schedule.interval = self._schedule.step, 0, 1
        for estimate in self._estimates.values():
            for average in (estimate.direct, estimate.onward, estimate.own):
                average.reset()

    def _estimate(self, site: Site) -> Estimate | None:
        estimate = self._estimates.get(site.name)
        return estimate if estimate is not None and estimate.cap == site.cap else None

    def _tuned(self, sites: Mapping[str, Site]) -> list[tuple[Site, Estimate]]:
        return [(site, estimate) for site in sites.values() if (estimate := self._estimate(site))]

    def choose(self, site: Site) -> Choice:
        estimate = self._estimate(site)
        return super().choose(site) if estimate is None else Choice(estimate.multiple)

    def request(self) -> Request | None:
        if self._schedule.step < self._schedule.due:
            return None
        refresh = self._schedule.measured % _CURVES_EVERY == 0
        return Request(lambda site: refresh or self._estimate(site) is None)

    def learn(self, sites: list[Site], findings: Findings | None) -> None:
        schedule = self._schedule
        was_due = schedule.step >= schedule.due
        schedule.step += 1
        if findings is not None:
            self._measured(findings)
        elif was_due:  # an overflow, or a backward pass that gives the parameters nothing
            schedule.failures += 1
            schedule.due = schedule.step + (schedule.failures > 16) * min(schedule.failures - 16, 64)
        if self._has_changed([site for site in sites if site.start]) and not was_due:
            self._start_over()

    def _has_changed(self, sites: list[Site]) -> bool:
        """Whether the step has sites that are new, or a size that no step before it had."""
        schedule, size = self._schedule, sum([site.values for site in sites])
        if not size:
            return False
        known = self._estimates  # this runs in every step, so `_estimate` is written out
        unseen = sum([s.values for s in sites if s.name not in known or known[s.name].cap != s.cap])
        outside = not schedule.smallest / 1.5 < size < schedule.largest * 1.5
        schedule.smallest, schedule.largest = min(schedule.smallest, size), max(schedule.largest, size)
        return outside or (unseen > 0.02 * size and not schedule.failures)

    def _measured(self, findings: Findings) -> None:
        for name, curve in findings.curves.items():
            site = findings.sites[name]
            if not np.isfinite(curve).all():
                continue
            if (estimate := self._estimate(site)) is None:
                self._estimates[name] = Estimate(curve, site.cap, super().choose(site).multiple)
            else:
                estimate.curve = curve
        tuned = self._tuned(findings.sites)
        for site, estimate in tuned:
            if form := findings.closed_forms.get(site.name):
                estimate.direct.add(form.noise / estimate.error(site.multiple))
                if form.complete and not estimate.probed:
                    estimate.onward.add(form.passed_on / estimate.error(site.multiple))
                    estimate.modelled = True
        self._update(findings)
        self.revision += 1

        moves = [
            (s.values, abs(math.log2(e.multiple / s.multiple))) for s, e in tuned if s.multiple and e.multiple
        ]
        movement = sum(values * move for values, move in moves) / max(sum(values for values, _ in moves), 1)
        schedule = self._schedule
        schedule.measured, schedule.failures = schedule.measured + 1, 0
        schedule.interval = 1 if schedule.measured < SETTLING else self._next_interval(movement)
        schedule.due = schedule.step + schedule.interval - 1

    def noise(self, sites: list[Site]) -> float | None:
        lossy = [(site, self._estimate(site)) for site in sites if site.multiple]
        modelled = [(site, estimate) for site, estimate in lossy if estimate and estimate.modelled]
        if not modelled or sum(s.values for s, _ in modelled) < 0.95 * sum(s.values for s, _ in lossy):
            return None
        return float(sum(estimate.noise(site.multiple)[0] for site, estimate in modelled))

    def state_dict(self) -> dict[str, Any]:
        estimates = {name: estimate.to_state() for name, estimate in self._estimates.items()}
        return super().state_dict() | {"schedule": asdict(self._schedule), "sites": estimates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        try:
            estimates = {name: Estimate.from_state(entry) for name, entry in state["sites"].items()}
            schedule = Schedule(**state["schedule"])
            self._load_own(state)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"the policy's state is incomplete: {error!r}") from None
        self._estimates, self._schedule = estimates, schedule
        self.revision += 1

    def _load_own(self, state: Mapping[str, Any]) -> None:
        """Reads what a subclass added to the state, changing nothing unless all of it is there."""
