"""Policies that learn sensitivities from probes: which to run when, and what their results mean."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from comet.measure.curves import Array
from comet.measure.findings import NOISE_PARTS, Findings, Probe, ProbeResult, Request
from comet.planning.sites import Site
from comet.policies.estimates import Average, Estimate
from comet.policies.measuring import SETTLING, MeasuringPolicy

_ALL, _REST = "all sites", "small roles"
_SMALL_ROLE = 0.01  # of the values
_ROLE_STEPS = 5  # that a round of all the roles is spread over
_CHECKS = 4  # probes of all sites at once, while settling
_SHORTEST, _LONGEST = 8, 192  # steps between such checks, once settled
_EXTRA_EVERY = 4  # checks, with one more pass: for bias, or for the next role in turn
_ROUNDS_APART = 8  # checks at least, so that a noisy model cannot keep the probes running


@dataclass
class ProbeSchedule:
    done: list[str] = field(default_factory=list)  # roles probed in this round
    round_open: bool = True
    thorough: bool = False  # the round draws twice, to see bias
    repeated: bool = False  # there has been a second round since the last sudden change
    checks: int = 0  # since the last round
    surprise: float = 1.0  # the last check's noise over what was expected
    concentration: float = 0.0  # of the checks' noise, on average
    faithful: bool = False  # a probe that perturbs nothing was seen to give the user's own gradient
    turn: int = 0
    obstacle: str = ""
    obstructed: int = 0  # measurements in a row


class ProbingPolicy(MeasuringPolicy):
    def __init__(
        self, probes: bool, repeatable: Iterable[type], closed_forms: bool, tolerated: float
    ) -> None:
        """`tolerated` is the level of noise that bias and unknown consumers are judged against."""
        super().__init__()
        if not isinstance(probes, bool):
            raise TypeError(f"probes must be True or False, not {probes!r}")
        self._repeatable = (repeatable,) if isinstance(repeatable, type) else tuple(repeatable)
        for function in self._repeatable:
            if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
                raise TypeError(f"repeatable takes subclasses of torch.autograd.Function, not {function!r}")
        self._probes, self._closed_forms, self._tolerated = probes, closed_forms, tolerated
        self._probe_schedule = ProbeSchedule()
        self._seen, self._predicted = Average(), Average()  # of the probes of all sites

    def _allocate(self, tuned: list[tuple[Site, Estimate]], findings: Findings) -> None:
        raise NotImplementedError

    @property
    def _gain(self) -> Array:
        """Measured over predicted noise."""
        if not self._predicted.value.all():
            return np.ones(NOISE_PARTS)
        return np.clip(self._seen.value / self._predicted.value, 0.25, 64)

    def _start_over(self) -> None:
        super()._start_over()
        self._probe_schedule = ProbeSchedule(obstacle=self._probe_schedule.obstacle)
        self._seen.reset()
        self._predicted.reset()

    def _next_interval(self, movement: float) -> int:
        if self._probe_schedule.round_open and self._can_probe():
            return 1
        factor = 0.5 if self._probe_schedule.surprise > 1.5 else 1.6
        return int(min(max(factor * self._schedule.interval, _SHORTEST), _LONGEST))

    def _can_probe(self) -> bool:
        return self._probes and self._probe_schedule.obstructed < 3

    def request(self) -> Request | None:
        request, schedule, measured = super().request(), self._probe_schedule, self._schedule.measured
        if request is None:
            return None
        # The first step's bounds are the tightest, so it has the least memory to spare for a probe.
        pressing = self._can_probe() and (schedule.round_open or schedule.checks < _CHECKS)
        # Where they could not run, they are tried again now and then.
        routine = self._probes and measured >= SETTLING and (self._can_probe() or measured % 8 == 0)
        probing = (pressing or routine) and bool(self._estimates) and self._schedule.failures < 3
        baseline = schedule.round_open or not schedule.faithful
        choose = self._choose_probes if probing else None
        return Request(request.wants_curve, self._closed_forms, choose, self._repeatable, baseline)

    def _roles(self, sites: Iterable[Site]) -> dict[str, list[Site]]:
        """Those that closed forms do not cover, the largest first."""
        tuned = self._tuned({site.name: site for site in sites})
        total = sum(site.values for site, _ in tuned)
        roles: dict[str, list[Site]] = defaultdict(list)
        for site, estimate in tuned:
            if not (site.terminal and estimate.direct.value.any()):
                roles[site.role].append(site)
        merged: dict[str, list[Site]] = defaultdict(list)
        for role, members in sorted(roles.items(), key=lambda item: -sum(site.values for site in item[1])):
            if sum(site.values for site in members) >= _SMALL_ROLE * total:
                merged[role] = members
            elif members[0].known:
                merged[_REST] += members
        return merged

    def _choose_probes(self, sites: list[Site]) -> list[Probe]:
        schedule = self._probe_schedule

        def of_role(role: str, members: list[Site]) -> Probe:
            twice = schedule.thorough or not all(site.known for site in members)
            return Probe(role, {site.name: site.multiple or site.start for site in members}, twice)

        roles = self._roles(sites)
        waiting = [role for role in roles if role not in schedule.done] if schedule.round_open else []
        if waiting:
            return [of_role(role, roles[role]) for role in waiting[: math.ceil(len(roles) / _ROLE_STEPS)]]
        everything = {site.name: site.multiple for site in sites if site.multiple}
        if schedule.checks < _CHECKS:
            return [Probe(_ALL, everything, twice=schedule.checks % 2 == 0)]
        extra, wait = divmod(schedule.turn, _EXTRA_EVERY)
        if wait or extra % 2 or not roles:
            return [Probe(_ALL, everything, twice=not wait)]
        role = list(roles)[extra // 2 % len(roles)]
        return [Probe(_ALL, everything, twice=False), of_role(role, roles[role])]

    def _update(self, findings: Findings) -> None:
        schedule = self._probe_schedule
        if findings.obstacle:
            schedule.obstacle, schedule.obstructed = findings.obstacle, schedule.obstructed + 1
        elif findings.probes:
            schedule.obstacle, schedule.obstructed, schedule.turn = "", 0, schedule.turn + 1
        if findings.missed is not None or findings.obstacle:
            schedule.faithful = findings.missed is not None and findings.missed < 0.01 * self._tolerated
        tuned = self._tuned(findings.sites)
        for result in findings.probes:
            members = [(site, estimate) for site, estimate in tuned if site.name in result.multiples]
            if result.label == _ALL:
                self._check(result, members)
            else:
                self._take_role(result, members)
                schedule.done += [result.label] if schedule.round_open else []
        self._allocate(tuned, findings)

    def _take_role(self, result: ProbeResult, members: list[tuple[Site, Estimate]]) -> None:
        if not members:
            return
        bias = result.bias or 0.0
        biased = not bias <= max(0.02 * self._tolerated, 0.2 * result.noise[0])
        if not all(site.known for site, _ in members):
            safe = result.noise[0] <= 0.2 * self._tolerated and not biased and result.bias is not None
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
        weight = sum(site.values * error for (site, _), error in zip(members, errors, strict=True))
        for site, estimate in members:
            if not estimate.probed:
                estimate.onward.reset()
            estimate.onward.add(onward * site.values / weight)
            estimate.modelled = estimate.probed = True
            if biased:  # its square grows with the bound's fourth power
                shrink = (0.01 * self._tolerated / bias) ** 0.25
                estimate.limit = result.multiples[site.name] * max(shrink, 0.25)

    def _check(self, result: ProbeResult, members: list[tuple[Site, Estimate]]) -> None:
        """Compares the whole with the sum of its parts, and opens a new round if they are far apart."""
        schedule = self._probe_schedule
        schedule.round_open, schedule.thorough, schedule.checks = False, False, schedule.checks + 1
        predicted = sum((estimate.noise(site.multiple) for site, estimate in members), np.zeros(NOISE_PARTS))
        schedule.surprise = 100.0
        if np.isfinite(result.noise).all() and predicted.all():
            schedule.surprise = float(result.noise[0] / (predicted * self._gain)[0])
            # The longer since the last check, the less the earlier ones say.
            weight = 0.7 if schedule.surprise > 2 else 0.5 if self._schedule.interval > 2 * _SHORTEST else 0.3
            # The tensors' mean stands in for their 90th percentile, which does not add up over sites.
            self._seen.add(np.maximum(result.noise, [0, result.high / 1.6, 0]), weight)
            self._predicted.add(predicted, weight)
            schedule.concentration += (result.concentration - schedule.concentration) * max(
                1 / self._seen.count, weight
            )
        biased = result.bias is not None and not result.bias <= max(
            0.25 * self._tolerated, 0.2 * result.noise[0]
        )
        apart = self._gain[0] > 2.5 or schedule.surprise > 8
        if (biased or apart) and (schedule.checks >= _ROUNDS_APART or not schedule.repeated):
            self._probe_schedule = ProbeSchedule(
                thorough=biased, repeated=True, checks=_CHECKS - 2, turn=schedule.turn
            )
            self._probe_schedule.concentration = schedule.concentration
            for average in (self._seen, self._predicted, *(estimate.onward for _, estimate in members)):
                average.reset()

    def noise(self, sites: list[Site]) -> float | None:
        predicted = super().noise(sites)
        return None if predicted is None else predicted * float(self._gain[0])

    def notes(self) -> list[str]:
        if self._probes and not self._probe_schedule.obstacle:
            return []
        serving = (
            "Closed forms and starting bounds serve" if self._closed_forms else "The rules' bounds serve"
        )
        return [
            f"Probes cannot run: {self._probe_schedule.obstacle}. {serving}."
            if self._probes
            else f"Probes are off. {serving}."
        ]

    def state_dict(self) -> dict[str, Any]:
        checks = [[average.value.tolist(), average.count] for average in (self._seen, self._predicted)]
        return super().state_dict() | {"agenda": asdict(self._probe_schedule), "checks": checks}

    def _load_own(self, state: Mapping[str, Any]) -> None:
        schedule = ProbeSchedule(**state["agenda"] | {"done": list(state["agenda"]["done"])})
        self._seen, self._predicted = (Average(np.array(value), count) for value, count in state["checks"])
        self._probe_schedule = schedule
