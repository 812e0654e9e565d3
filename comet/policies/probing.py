"""Policies that learn sensitivities from probes: which to run when, and what their results mean."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from comet.measure.curves import Array
from comet.measure.findings import NOISE_PARTS, Findings, Probe, ProbeResult, Request
from comet.planning.sites import Site
from comet.policies.cancellation import overshoot
from comet.policies.estimates import Average, Estimate
from comet.policies.measuring import SETTLING, MeasuringPolicy
from comet.policies.roles import by_role, grouped

_ALL, _SCREEN = "all sites", "all sites, before their roles"
_ROLE_STEPS = 3  # that a round of all the roles is spread over
_CHECKS = 3  # probes of all sites at once, while settling
_SHORTEST, _LONGEST = 8, 192  # steps between such checks, once settled
_EXTRA_EVERY = 4  # checks, with one more pass: for bias, or for the next role in turn
_OUTLIER = 4.0  # one check counts for this much surprise at most, until the next step confirms it
_ROUNDS_APART = 8  # checks at least, so that a noisy model cannot keep the probes running


@dataclass
class ProbeSchedule:
    """Its fields' names are keys of the policy's state."""

    done: list[str] = field(default_factory=list)  # roles probed in this round
    round_open: bool = True
    thorough: bool = False  # the round draws twice, to see bias
    seemed_biased: bool = False  # in the last check that drew twice
    repeated: bool = False  # there has been a second round since the last sudden change
    checks: int = 0  # since the last round
    surprise: float = 1.0  # the last check's noise over what was expected
    concentration: float = 0.0  # of the checks' noise, on average
    faithful: bool = False  # a probe that perturbs nothing was seen to give the user's own gradient
    turn: int = 0
    obstacle: str = ""
    obstructed: int = 0  # measurements in a row
    opaque: str = ""  # what the probes step over
    short: bool = False  # their stretches are cut short
    screened: bool = False  # a probe of all sites has shown that the bounds are safe until the round is done
    caution: float = 1.0  # how much noisier than their rules assume the sites have proved to be


def _share(site: Site, estimate: Estimate) -> float:
    """Of its role's noise. Rules differ in their units, but their starting bounds are equally safe."""
    return site.values / estimate.error(site.start)


def _extend_roles(members: list[tuple[Site, Estimate]]) -> None:
    """A site that has appeared since its role was probed, as in a block that is no longer checkpointed, takes
    its share by the others'. It is among the `members` of a check, which corrects the sum.
    """
    if not (late := [(site, e) for site, e in members if site.known and not (e.probed or site.terminal)]):
        return
    rates: dict[str, list[Array]] = defaultdict(list)
    for site, estimate in members:
        if estimate.probed and estimate.limit >= site.cap:
            rates[site.role].append(estimate.onward.value / _share(site, estimate))
    for site, estimate in late:
        if site.role in rates:
            estimate.onward.reset()
            estimate.onward.add(np.mean(rates[site.role], 0) * _share(site, estimate))
            estimate.modelled = estimate.probed = True


class ProbingPolicy(MeasuringPolicy):
    """A subclass gives `_allocate`. If it overrides `_take`, it must call this one's too."""

    def __init__(self, probes: bool, repeatable: Iterable[type], closed_forms: bool, level: float) -> None:
        """`level` is the noise that bias and unknown consumers are judged against."""
        super().__init__()
        if not isinstance(probes, bool):
            raise TypeError(f"probes must be True or False, not {probes!r}")
        self._repeatable = (repeatable,) if isinstance(repeatable, type) else tuple(repeatable)
        for function in self._repeatable:
            if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
                raise TypeError(f"repeatable takes subclasses of torch.autograd.Function, not {function!r}")
        self._probes, self._closed_forms, self._level = probes, closed_forms, level
        self._probe_schedule = ProbeSchedule()
        self._checks = Average(np.ones(NOISE_PARTS))  # of their noise over the predicted one

    @property
    def _gain(self) -> Array:
        return np.clip(self._checks.value, 0.25, 1e4)

    def _unmeasured(self, site: Site) -> float:
        return super()._unmeasured(site) / math.sqrt(self._probe_schedule.caution)

    def _assumed(self, sites: Iterable[Site]) -> dict[str, float]:
        return {name: noise * self._probe_schedule.caution for name, noise in super()._assumed(sites).items()}

    def _start_over(self) -> None:
        super()._start_over()
        earlier = self._probe_schedule
        self._probe_schedule = ProbeSchedule(
            obstacle=earlier.obstacle, short=earlier.short, caution=earlier.caution
        )
        self._checks.reset()

    def _next_interval(self, movement: float) -> int:
        schedule = self._probe_schedule
        if self._can_probe() and (schedule.round_open or schedule.surprise > _OUTLIER):
            return 1
        factor = 0.5 if schedule.surprise > 1.5 else 1.6
        longest = _LONGEST if self._cancellation.count else _SHORTEST  # the watch has seen no layer
        return int(min(max(factor * self._schedule.interval, _SHORTEST), longest))

    def _expect_change(self) -> None:
        """The next check is believed at once."""
        if self._can_probe() and not self.is_due():
            self._schedule.due, self._probe_schedule.surprise = self._schedule.step + 1, 2 * _OUTLIER

    def _can_probe(self) -> bool:
        return self._probes and self._probe_schedule.obstructed < 3

    def request(self) -> Request | None:
        request, schedule, measured = super().request(), self._probe_schedule, self._schedule.measured
        if request is None:
            return None
        # Noise that lies in few tensors varies much from draw to draw, so it gets more checks.
        is_unsure = measured < SETTLING and schedule.concentration > 0.25
        pressing = self._can_probe() and (schedule.round_open or schedule.checks < _CHECKS or is_unsure)
        # Where they could not run, they are tried again now and then.
        routine = self._probes and measured >= SETTLING and (self._can_probe() or measured % 8 == 0)
        # The first step usually stores the most, so it has the least memory to spare for a probe.
        probing = (pressing or routine) and bool(self._estimates) and self._schedule.failures < 3
        choose = self._choose_probes if probing else None
        return Request(
            request.wants_curve,
            self._closed_forms,
            choose,
            self._repeatable,
            not schedule.faithful,
            schedule.short,
        )

    def _roles(self, sites: Iterable[Site]) -> list[list[Site]]:
        """Those that closed forms do not cover."""
        tuned = self._tuned({site.name: site for site in sites})
        open_sites = [s for s, estimate in tuned if not (s.terminal and estimate.direct.value.any())]
        return by_role(open_sites, sum(site.values for site, _ in tuned))

    def _choose_probes(self, sites: list[Site]) -> list[Probe]:
        schedule = self._probe_schedule

        def of_role(members: list[Site]) -> Probe:
            twice = schedule.thorough or not all(site.known for site in members)
            return Probe(members[0].role, {site.name: site.multiple or site.start for site in members}, twice)

        roles, everything = self._roles(sites), {site.name: site.multiple for site in sites if site.multiple}
        groups = grouped(roles) if schedule.round_open else []
        if waiting := [group for group in groups if group[0].role not in schedule.done]:
            screen = [] if schedule.screened or not everything else [Probe(_SCREEN, everything, twice=False)]
            return [*screen, *map(of_role, waiting[: math.ceil(len(groups) / _ROLE_STEPS)])]
        if schedule.checks < _CHECKS:
            return [Probe(_ALL, everything, twice=schedule.checks == 1 or schedule.seemed_biased)]
        if self._schedule.measured < SETTLING:
            return [Probe(_ALL, everything, twice=schedule.seemed_biased)]
        extra, wait = divmod(schedule.turn, _EXTRA_EVERY)
        if wait or extra % 2 or not roles:
            return [Probe(_ALL, everything, twice=not wait or schedule.seemed_biased)]
        return [Probe(_ALL, everything, twice=False), of_role(roles[extra // 2 % len(roles)])]

    def _seen_noise(self, findings: Findings) -> float:
        return max((float(p.noise[0]) for p in findings.probes if p.label in (_ALL, _SCREEN)), default=0.0)

    def _take(self, findings: Findings) -> None:
        schedule = self._probe_schedule
        if findings.obstacle:
            schedule.obstacle, schedule.obstructed = findings.obstacle, schedule.obstructed + 1
        elif findings.probes:
            schedule.obstacle, schedule.obstructed, schedule.turn = "", 0, schedule.turn + 1
            schedule.opaque = findings.opaque
        schedule.short |= findings.strayed and not schedule.faithful
        if findings.missed is not None or findings.obstacle or findings.strayed:
            is_same = findings.missed is not None and findings.missed < 0.002 * self._level
            schedule.faithful = is_same and not findings.opaque
        tuned = self._tuned(findings.sites)
        for result in findings.probes:
            members = [(site, estimate) for site, estimate in tuned if site.name in result.multiples]
            if result.label == _ALL:
                _extend_roles(members)
                self._check(result, members)
            elif result.label == _SCREEN:
                self._screen(result, members)
            else:
                self._take_role(result, members)
                schedule.done += [result.label] if schedule.round_open else []

    def _screen(self, result: ProbeResult, members: list[tuple[Site, Estimate]]) -> None:
        """A formula may amplify errors, which κ does not show, and the round takes steps to find where."""
        schedule = self._probe_schedule
        known = sum(e.noise(s.multiple)[0] for s, e in members if s.terminal or e.probed)
        excess = min(float(result.noise[0] - known), 1e4)
        schedule.screened = excess < 2 * self._level
        if not schedule.screened:
            schedule.caution *= 2 * excess / self._level * overshoot(excess)

    def _take_role(self, result: ProbeResult, members: list[tuple[Site, Estimate]]) -> None:
        if not members:
            return
        bias = result.bias or 0.0
        biased = not bias <= max(0.02 * self._level, 0.2 * result.noise[0])
        if not all(site.known for site, _ in members):
            safe = result.noise[0] <= 0.2 * self._level and not biased and result.bias is not None
            for site, estimate in members:
                estimate.multiple = (estimate.multiple or site.start) if safe else 0
        if not np.isfinite(result.noise).all():
            for site, estimate in members:
                estimate.limit = result.multiples[site.name] / 4
                estimate.multiple = min(estimate.multiple, estimate.limit)
            return
        errors = [estimate.error(result.multiples[site.name]) for site, estimate in members]
        direct = sum(
            estimate.direct.value * error for (_, estimate), error in zip(members, errors, strict=True)
        )
        onward = np.maximum(result.noise - direct, 0.1 * result.noise)
        shares = [_share(site, estimate) for site, estimate in members]
        weight = float(np.dot(shares, errors))
        for (site, estimate), share in zip(members, shares, strict=True):
            if not estimate.probed:
                estimate.onward.reset()
            estimate.onward.add(onward * share / weight)
            estimate.modelled = estimate.probed = True
            if biased:  # its square grows with the bound's fourth power
                shrink = (0.01 * self._level / bias) ** 0.25
                estimate.limit = result.multiples[site.name] * max(shrink, 0.25)

    def _check(self, result: ProbeResult, members: list[tuple[Site, Estimate]]) -> None:
        """Compares the whole with the sum of its parts, and opens a new round if they are far apart."""
        schedule = self._probe_schedule
        schedule.round_open, schedule.thorough, schedule.checks = False, False, schedule.checks + 1
        predicted = sum((estimate.noise(site.multiple) for site, estimate in members), np.zeros(NOISE_PARTS))
        was_surprised, schedule.surprise = schedule.surprise > _OUTLIER, 1.0
        if np.isfinite(result.noise).all() and predicted[0]:
            schedule.surprise = float(result.noise[0] / (predicted * self._gain)[0])
            # The longer since the last check, the less the earlier ones say.
            is_lasting = schedule.surprise > 2 and (was_surprised or self._schedule.interval > 1)
            weight = 0.7 if is_lasting else 0.5 if self._schedule.interval > 2 * _SHORTEST else 0.3
            # The tensors' mean stands in for their 90th percentile, which does not add up over sites.
            seen = np.maximum(result.noise, [0, result.high / 1.6, 0])
            ratios = np.divide(seen, predicted, out=np.ones(NOISE_PARTS), where=predicted > 0)
            if not was_surprised:
                ratios = np.minimum(ratios, _OUTLIER * self._gain)
            elif result.noise[0] > max(0.3, 4 * self._level):
                ratios *= overshoot(result.noise[0])
            self._checks.add(ratios, weight)
            weight = max(1 / self._checks.count, weight)
            schedule.concentration += (result.concentration - schedule.concentration) * weight
        biased = result.bias is not None and not result.bias <= max(0.25 * self._level, 0.2 * result.noise[0])
        if result.bias is not None:  # noise in few directions can look like bias once
            biased, schedule.seemed_biased = biased and schedule.seemed_biased, biased
        apart = (self._gain[0] > _OUTLIER and self._checks.count > 1) or not np.isfinite(result.noise).all()
        if (biased or apart) and (schedule.checks >= _ROUNDS_APART or not schedule.repeated):
            self._probe_schedule = replace(
                schedule, done=[], round_open=True, thorough=biased, repeated=True, checks=_CHECKS - 2
            )
            self._probe_schedule.faithful = False  # a new term of the loss would pass for noise
            for average in (self._checks, *(estimate.onward for _, estimate in members)):
                average.reset()

    def is_rough(self, sites: list[Site]) -> bool:
        return not self._probe_schedule.checks

    def notes(self) -> list[str]:
        schedule = self._probe_schedule
        serving = (
            "Closed forms and starting bounds serve" if self._closed_forms else "The rules' bounds serve"
        )
        if not self._probes:
            return [f"Probes are off. {serving}."]
        if schedule.obstacle:
            return [f"Probes cannot run: {schedule.obstacle}. {serving}."]
        return [f"Probes cover stretches of backward, and step over {schedule.opaque}."] * bool(
            schedule.opaque
        )

    def state_dict(self) -> dict[str, Any]:
        # The state's format has the noise that was seen and the noise that was predicted, here all ones.
        checks = [
            [value.tolist(), self._checks.count] for value in (self._checks.value, np.ones(NOISE_PARTS))
        ]
        return super().state_dict() | {"agenda": asdict(self._probe_schedule), "checks": checks}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        schedule = ProbeSchedule(**state["agenda"] | {"done": list(state["agenda"]["done"])})
        (seen, count), (predicted, _) = state["checks"]
        self._checks = Average(np.divide(seen, predicted) if all(predicted) else np.ones(NOISE_PARTS), count)
        self._probe_schedule = schedule
