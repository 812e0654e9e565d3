"""What the policies that measure share: their estimates, and when they measure."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import NOISE_PARTS, Findings, Request
from comet.planning.sites import Choice, Site, layer_of
from comet.policies.base import Policy
from comet.policies.cancellation import Cancellation
from comet.policies.estimates import Estimate

SETTLING = 8
"""Measured steps in a row, at the start and after a sudden change."""

EXACT_STEPS = 7
"""At the start: one for the closed forms, three to probe the roles, and three to check all the bounds."""

_PATIENCE = 16  # steps in a row that show nothing, as when GradScaler lowers its first scale
_CURVES_EVERY = 6  # measurements
_RISE, _FALL = 1.6, 0.4  # of the cancellation, at which the bounds follow it without waiting for their turn
_MOST_SITES = 0.75  # of the known ones. A step with fewer may be one of several networks' turns
_MANY_NEW = 0.02  # of a step's values, from which new sites are measured without waiting for their turn
_ALARM = 10  # times the level
_ASSUMED = 2.0  # the noise over κ of sites that have not been measured, for a mean square error of 1


@dataclass
class Schedule:
    """Its fields' names are keys of the policy's state."""

    step: int = 0
    due: int = 0
    interval: int = 1
    measured: int = 0  # since the last sudden change
    failures: int = 0  # in a row
    exact: int = 0  # of the first steps, which wait for their bounds


_Kin = tuple[str, float, bool]


def _kin(name: str, cap: float, is_origin: bool) -> _Kin:
    """Shared by the sites of one op in repeated layers or experts, and in the turns of a loop."""
    module, _, op = name.rpartition("#")[0].rpartition(":")
    return f"{layer_of(module)}:{op}", cap, is_origin


def _true(noise: float) -> float:
    """From a noise that is relative to the noisy gradient. Past a half, that shows little more."""
    return noise / (1 - min(noise, 0.5))


class MeasuringPolicy(Policy):
    """A subclass gives `_level`, `_allocate` and `_next_interval`, and may extend `_take`."""

    watches = True

    _level: float
    """The noise that the policy aims at, or that is usual with it."""

    _advice = "The bounds have been tightened. To be safe from the first step, call compressor.calibrate()"

    def __init__(self) -> None:
        self._estimates: dict[str, Estimate] = {}
        self._schedule = Schedule()
        self._cancellation = Cancellation()
        # The tightest multiple of each kin that a measured step has met; None if it has no estimate.
        self._kin: dict[_Kin, float | None] = {}
        self._seen_roles: set[str] = set()

    @property
    def is_measuring(self) -> bool:
        return self._schedule.exact < EXACT_STEPS and self._schedule.failures <= _PATIENCE

    def _take(self, findings: Findings) -> None:
        """Takes the findings into the estimates."""

    def _allocate(self, tuned: list[tuple[Site, Estimate]], findings: Findings) -> None:
        """Sets the estimates' multiples."""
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
        fits = estimate is not None and (estimate.cap, estimate.is_origin) == (site.cap, site.is_origin)
        return estimate if fits else None

    def _tuned(self, sites: Mapping[str, Site]) -> list[tuple[Site, Estimate]]:
        return [(site, estimate) for site in sites.values() if (estimate := self._estimate(site))]

    def _unmeasured(self, site: Site) -> float:
        """The multiple of a site whose noise is not known, which is never wider than its rule's start."""
        amplification = self._cancellation.amplification if site.is_region_input else 1.0
        return site.start / math.sqrt(self._cancellation.hardness * amplification)

    def choose(self, site: Site) -> Choice:
        """A new site takes the bound of its kin. Without any, it waits for a measurement."""
        if (estimate := self._estimate(site)) is not None:
            return Choice(estimate.multiple, waits=self.is_measuring)
        kin, start = _kin(site.name, site.cap, site.is_origin), self._unmeasured(site)
        multiple = self._kin.get(kin) or start
        if site.role not in self._seen_roles:  # the same op may serve another purpose there
            multiple = min(multiple, start)
        return Choice(multiple * site.known, waits=self.is_measuring or kin not in self._kin)

    def _revise(self) -> None:
        """Follows any change of the multiples."""
        self._kin = dict.fromkeys(self._kin)
        for name, estimate in self._estimates.items():
            kin = _kin(name, estimate.cap, estimate.is_origin)
            self._kin[kin] = min(filter(None, [self._kin.get(kin), estimate.multiple]), default=None)
        self.revision += 1

    def is_due(self) -> bool:
        return self._schedule.step >= self._schedule.due

    def put_off(self) -> None:
        self._schedule.due = max(self._schedule.due, self._schedule.step + 1)

    def calibration(self) -> range:
        self._start_over()
        self._schedule.exact = self._schedule.failures = 0
        self.revision += 1
        return range(SETTLING + 2)

    def request(self) -> Request | None:
        if not self.is_due():
            return None
        refresh = self._schedule.measured % _CURVES_EVERY == 0
        return Request(lambda site: refresh or self._estimate(site) is None)

    def observe(self, kappa: float, tilt: float | None, sites: list[Site]) -> None:
        cancellation = self._cancellation
        if tilt and cancellation.has_tilted(tilt):
            self._expect_change()
        cancellation.add(kappa)
        if kappa > 2 * cancellation.reference:  # this runs in every step, so the sites are seldom looked at
            self._judge(sites, kappa / cancellation.reference)

    def _expect_change(self) -> None:
        """Backward has begun to amplify gradients, and so perhaps errors. Only a probe can tell."""

    def _judge(self, sites: Collection[Site], factor: float, seen: float = 0.0) -> None:
        """Acts on a step whose noise was `factor` times that of its sites, or was `seen` by a probe."""
        noises = self._noises(sites)
        if any(site.multiple and not site.is_lossy for site in sites):
            seen = 0.0  # the probe has quantized more than the step did
        total = factor * sum((noise for _, noise in noises), np.zeros(NOISE_PARTS))
        if total[0] > 4 * self._level and max(total[:2]) > 0.2:
            self._cancellation.suspect(max(total[:2]))
        if (noise := _true(max(total[0], seen))) > _ALARM * self._level:
            modules: dict[str, float] = defaultdict(float)
            for site, own in noises:
                modules[site.module or "the model itself"] += own[0]
            worst = ", ".join(sorted(modules, key=modules.__getitem__, reverse=True)[:3])
            self.alarm = (
                f"a step's gradient noise was {min(noise, 100):.2g} or more, where {self._level:.2g} is the "
                f"level. Most of it comes from what these modules save: {worst}. {self._advice}, or list "
                "those modules in `exclude`."
            )

    def learn(self, sites: list[Site], findings: Findings | None) -> None:
        schedule, was_due = self._schedule, self.is_due()
        was_measuring = self.is_measuring
        has_waited = any(site.multiple for site in sites if site.waiting_bytes is not None)
        schedule.step += 1
        # Under a budget, a step shows that it needs measuring only by having to wait.
        if was_measuring and (findings is not None or (has_waited and not was_due)):
            schedule.exact += 1
        if was_due:
            measured = sites if findings is None else findings.sites.values()
            self._kin |= dict.fromkeys(_kin(s.name, s.cap, s.is_origin) for s in measured if s.start)
            self._seen_roles.update(site.role for site in measured)
        if findings is not None:
            self._measured(findings)
        else:
            self._not_measured(sites, was_due, has_waited)
        if was_due or was_measuring != self.is_measuring:
            self._revise()

    def _not_measured(self, sites: list[Site], was_due: bool, has_waited: bool) -> None:
        schedule = self._schedule
        if was_due:  # an overflow, or a backward pass that gives the parameters nothing
            schedule.failures += 1
            schedule.due = schedule.step + min(max(schedule.failures - _PATIENCE, 0), 64)
        elif not schedule.failures:
            lossy = [site for site in sites if site.start]
            unseen, many = self._unseen(lossy), _MANY_NEW * sum([site.values for site in lossy])
            if sum([site.values for site in unseen if site.role not in self._seen_roles]) > many:
                self._start_over()
            elif has_waited or sum([site.values for site in unseen]) > many:
                schedule.due = schedule.step  # one check shows what they add
        if not _FALL < (strain := self._cancellation.strain) < _RISE:
            schedule.due, schedule.interval = schedule.step, schedule.interval if strain < 4 else 1
            if strain > 1:
                self._follow_cancellation()
                self._revise()

    def _unseen(self, sites: list[Site]) -> list[Site]:
        known = self._estimates  # this runs in every step, so `_estimate` is written out
        return [
            site
            for site in sites
            if site.name not in known
            or ((e := known[site.name]).cap, e.is_origin) != (site.cap, site.is_origin)
        ]

    def _follow_cancellation(self) -> None:
        """Restates the estimates for the cancellation that is now expected. A rise tightens every bound."""
        cancellation, strain = self._cancellation, self._cancellation.strain
        cancellation.reference *= strain
        for estimate in self._estimates.values():
            estimate.rescale(strain)
            estimate.multiple /= math.sqrt(strain) if strain > _RISE else 1

    def _measured(self, findings: Findings) -> None:
        cancellation = self._cancellation
        factor = findings.kappa / cancellation.reference if findings.kappa else 1.0
        seen = self._seen_noise(findings)
        findings.rescale(1 / factor)
        for name, curve in findings.curves.items():
            site = findings.sites[name]
            if not np.isfinite(curve).all():
                continue
            if (estimate := self._estimate(site)) is None:
                self._estimates[name] = Estimate(curve, site.cap, site.multiple, is_origin=site.is_origin)
            else:
                estimate.curve = curve
        tuned = self._tuned(findings.sites)
        self._take_closed_forms(tuned, findings)
        self._judge(findings.sites.values(), factor, seen)
        self._take(findings)
        self._follow_cancellation()
        self._allocate(tuned, findings)

        moves = [
            (s.values, abs(math.log2(e.multiple / s.multiple))) for s, e in tuned if s.multiple and e.multiple
        ]
        movement = sum(values * move for values, move in moves) / max(sum(values for values, _ in moves), 1)
        schedule = self._schedule
        schedule.measured, schedule.failures = schedule.measured + 1, 0
        is_settled = schedule.measured >= SETTLING and not cancellation.suspected
        schedule.interval = self._next_interval(movement) if is_settled else 1
        if len(tuned) < _MOST_SITES * len(
            self._estimates
        ):  # an even interval would always meet the same turn
            schedule.interval |= 1
        schedule.due = schedule.step + schedule.interval - 1

    def _take_closed_forms(self, tuned: list[tuple[Site, Estimate]], findings: Findings) -> None:
        cancellation = self._cancellation
        formed = [(s, e, form) for s, e in tuned if (form := findings.closed_forms.get(s.name))]
        for site, estimate, form in formed:
            estimate.direct.add(form.noise / estimate.error(site.multiple))
        if cancellation.reference:
            at_start = sum(e.direct.value[0] * e.error(s.start) for s, e, _ in formed)
            cancellation.direct = float(at_start) / cancellation.reference
        for site, estimate, form in formed:
            if form.complete and not estimate.probed:
                estimate.onward.add(form.passed_on * cancellation.hardness / estimate.error(site.multiple))
                estimate.modelled = True

    def _seen_noise(self, findings: Findings) -> float:
        """Of all the sites together, if that was measured directly."""
        return 0.0

    @property
    def _gain(self) -> Array:
        """Measured over predicted noise."""
        return np.ones(NOISE_PARTS)

    def _assumed(self, sites: Iterable[Site]) -> dict[str, float]:
        """The noise of each lossy site that has no model, from its rounding error alone."""
        lossy = [site for site in sites if site.multiple]
        kappa, total = self._cancellation.reference or 1, sum(site.values for site in lossy)
        # A layer's input has a wide bound, so a κ that is high in the watched layers alone would alarm.
        factors = {False: _ASSUMED * kappa, True: min(kappa, 4) / 2}
        return {
            site.name: factors[site.terminal] * site.values / total * site.multiple**2 / 3
            for site in lossy
            if (estimate := self._estimate(site)) is None or not estimate.modelled
        }

    def _noises(self, sites: Collection[Site]) -> list[tuple[Site, Array]]:
        """Of each lossy site, at the reference."""
        assumed, gain, noises = self._assumed(sites), self._gain, []
        for site in sites:
            if site.is_lossy:
                estimate = self._estimate(site)
                own = gain * (estimate.noise(site.multiple) if estimate else 0.0)
                noises.append((site, own + assumed.get(site.name, 0.0)))
        return noises

    def noise(self, sites: list[Site]) -> float | None:
        if not self._schedule.step and any(site.is_lossy for site in sites):
            return None
        total = sum(noise[0] for _, noise in self._noises(sites))
        return _true(float(total) * self._cancellation.share_of_latest())

    def is_rough(self, sites: list[Site]) -> bool:
        total = sum(noise[0] for _, noise in self._noises(sites))
        return self._schedule.measured < 2 or sum(self._assumed(sites).values()) > total / 2

    def state_dict(self) -> dict[str, Any]:
        estimates = {name: estimate.to_state() for name, estimate in self._estimates.items()}
        own = {"schedule": asdict(self._schedule), "cancellation": asdict(self._cancellation)}
        return super().state_dict() | own | {"settings": repr(self), "sites": estimates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        try:
            estimates = {name: Estimate.from_state(entry) for name, entry in state["sites"].items()}
            # The first release also kept the range of the steps' sizes, and did not watch the cancellation.
            # Its first steps were never exact, and its sites count as measured.
            saved = {"exact": EXACT_STEPS * bool(estimates), **state["schedule"]}
            schedule = Schedule(**{field.name: saved[field.name] for field in fields(Schedule)})
            cancellation = Cancellation(**state.get("cancellation", {}))
            self._load_own(state)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"the policy's state is incomplete: {error!r}") from None
        if state.get("settings", repr(self)) != repr(self):  # the bounds were chosen for another level
            schedule.due, schedule.interval = schedule.step, 1
        self._estimates, self._schedule, self._cancellation = estimates, schedule, cancellation
        self._kin, self._seen_roles = {}, set()
        self._revise()

    def _load_own(self, state: Mapping[str, Any]) -> None:
        """Reads what a subclass added to the state, changing nothing unless all of it is there."""
