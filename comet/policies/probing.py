"""Policies that learn sensitivities from probes: which to run when, and what their results mean."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from comet.measure.curves import Array
from comet.measure.findings import MEAN, NOISE_PARTS, WHOLE, Findings, Probe, ProbeResult, Probing, Request
from comet.planning.sites import Site
from comet.policies import parameters, tuning
from comet.policies.base import Noise
from comet.policies.cancellation import saturation
from comet.policies.estimates import Tuned
from comet.policies.learned import Checks
from comet.policies.measuring import MeasuringPolicy
from comet.policies.phases import Doubting, Measuring, Settled
from comet.policies.roles import by_role, divide, extend, grouped, is_covered

_ALL = "all sites"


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

    @property
    def _cautious_gain(self) -> Array:
        """The one that bounds are chosen by."""
        return np.maximum(self._gain, tuning.LEAST_GAIN)

    def _in_parameters(self, tuned: Tuned) -> tuple[list[str], Array]:
        known = self._learned.parameters
        names, rates = parameters.rates(known, tuned)
        return names, rates * parameters.gains(known, names)

    # ---- Phases

    def _measure_again(self, is_exact: bool) -> None:
        super()._measure_again(is_exact)
        learned = self._learned
        learned.checks, learned.parameters.gains, learned.parameters.shares = Checks(), {}, {}
        learned.reach.is_reproduced = False
        if is_exact:
            learned.parameters.is_rounding = {}

    @property
    def _can_doubt(self) -> bool:
        return self._probes and not self._learned.reach.obstacle

    def _advance(self, tuned: Tuned) -> None:
        learned, checks = self._learned, self._learned.checks
        if isinstance(learned.phase, Measuring):
            checks.first_gain = float(self._cautious_gain[WHOLE])
        elif self._cautious_gain[WHOLE] > tuning.OUTLIER * checks.first_gain:
            # The roles' shares are out of date.
            self._measure_again(is_exact=False)
            return
        super()._advance(tuned)
        if checks.biased:
            self._check_next_step()

    def _next_interval(self, interval: int, movement: float) -> int:
        factor = 0.5 if self._learned.checks.surprise > tuning.SURPRISE else tuning.INTERVAL_GROWTH
        longest = tuning.LONGEST_INTERVAL if self._learned.cancellation.unit else tuning.SHORTEST_INTERVAL
        return int(min(max(factor * interval, tuning.SHORTEST_INTERVAL), longest))

    # ---- Choosing probes

    def request(self) -> Request | None:
        request, learned, phase = super().request(), self._learned, self._learned.phase
        if request is None:
            return None
        known = learned.parameters
        request = request._replace(
            closed_forms=self._closed_forms, is_rounding=known.is_rounding, usual_shares=known.shares
        )
        is_first = isinstance(phase, Measuring) and not phase.steps
        if not self._probes or is_first or not learned.estimates or self._has_given_up:
            return request
        # Rounding is looked at in two batches, since one may leave out a layer or an expert.
        rounding = isinstance(phase, Doubting) or (
            isinstance(phase, Measuring)
            and phase.is_exact
            and (not phase.probed or phase.steps == tuning.ROLE_STEPS + 1)
        )
        baseline = rounding or not learned.reach.is_reproduced
        probing = Probing(
            self._choose_probes, self._repeatable, baseline, learned.reach.is_stepwise, rounding
        )
        return request._replace(probing=probing)

    def _roles(self, sites: Iterable[Site]) -> list[list[Site]]:
        """Those that closed forms do not cover."""
        tuned = self._tuned(sites)
        open_sites = [s for s, estimate in tuned if not (s.terminal and estimate.direct.value.any())]
        return by_role(open_sites, sum(site.values for site, _ in tuned))

    def _choose_probes(self, sites: list[Site]) -> list[Probe]:
        def of_role(members: list[Site]) -> Probe:
            # A far tighter bound might leave 16-bit values as they are, and show no noise at all.
            multiples = {site.name: max(site.multiple, site.start) for site in members}
            return Probe(members[0].role, multiples, twice=not all(site.known for site in members))

        def check(twice: bool) -> Probe:
            everything = {site.name: site.multiple for site in sites if site.multiple}
            return Probe(_ALL, everything, twice or learned.checks.biased > 0)

        learned, phase, roles = self._learned, self._learned.phase, self._roles(sites)
        if isinstance(phase, Measuring):
            left = [group for group in grouped(roles) if not is_covered(group, phase.probed)]
            if not left or phase.steps > tuning.ROLE_STEPS:
                return [*map(of_role, left), check(twice=not learned.checks.gain.count)]
            # Without room in the tier, a role may spoil every step until its turn comes.
            steps = 1 if any(site.is_lossy for site in sites) else tuning.ROLE_STEPS + 1 - phase.steps
            return list(map(of_role, left[: math.ceil(len(left) / steps)]))
        extra, wait = divmod(learned.measurements, tuning.EXTRA_EVERY)
        if wait or extra % 2 or not roles:
            return [check(twice=not wait)]
        return [check(twice=False), of_role(roles[extra // 2 % len(roles)])]

    # ---- Their results

    def _take(self, tuned: Tuned, findings: Findings) -> bool:
        learned, reach, phase = self._learned, self._learned.reach, self._learned.phase
        if findings.obstacle or findings.probes:
            reach.obstacle, reach.opaque = findings.obstacle, findings.opaque
        if findings.is_reproduced is not None:
            reach.is_reproduced = findings.is_reproduced
        # Once probes stray, the loss is no longer the one that the roles were probed with.
        is_doubtful = findings.has_strayed and not reach.is_stepwise
        reach.is_stepwise |= findings.has_strayed
        parameters.take_gradient(learned.parameters, findings, forgets=isinstance(phase, Doubting))
        is_blurred = isinstance(phase, Measuring) and not findings.is_exact
        if is_blurred and (unclear := parameters.saturated(learned.parameters, findings)):
            if self.is_measuring:  # the tier has no room, and tightening for these might never end
                learned.parameters.is_rounding |= dict.fromkeys(unclear, True)
            else:
                self._measure_again(is_exact=True)
            return False  # they have swollen the means, so a later step probes again
        for result in findings.probes:
            members = [(site, estimate) for site, estimate in tuned if site.name in result.multiples]
            if result.label == _ALL:
                extend(members, findings.unreached)
                is_doubtful |= self._check(result, members, findings)
            elif members:
                self._take_role(result, members, findings)
            if isinstance(phase, Measuring) and result.label != _ALL:
                phase.probed.update(result.asked)
        return is_doubtful

    def _is_biased(self, result: ProbeResult, factor: float, of_level: float) -> bool:
        allowed = max(of_level * self._level / factor, tuning.BIAS_OF_NOISE * result.noise[WHOLE])
        return result.bias is not None and not result.bias <= allowed

    def _take_role(self, result: ProbeResult, members: Tuned, findings: Findings) -> None:
        factor = self._learned.cancellation.factor(self._learned.cancellation.expected)
        if not all(site.known for site, _ in members):
            is_quiet = factor * result.noise[WHOLE] <= tuning.ADMITTED_NOISE * self._level
            is_safe = is_quiet and not self._is_biased(result, factor, tuning.ADMITTED_BIAS)
            for site, estimate in members:
                is_admitted = is_safe and site.name not in findings.unreached
                estimate.multiple = (estimate.multiple or site.start) if is_admitted or site.known else 0
        if np.isfinite(result.noise).all():
            divide(result, members, findings.unreached)
            parameters.take_profile(self._learned.parameters, result, members)
        else:
            self._limit(result, members)

    def _limit(self, result: ProbeResult, members: Tuned) -> None:
        """For a bias, or a gradient that is not finite. Half the bound leaves a sixteenth of a bias."""
        for site, estimate in members:
            estimate.limit = result.multiples[site.name] / 2
            estimate.multiple = min(estimate.multiple, estimate.limit)

    def _check(self, result: ProbeResult, members: Tuned, findings: Findings) -> bool:
        """Compares the whole with the sum of its parts. Returns whether it is unexpectedly noisy."""
        learned, checks = self._learned, self._learned.checks
        if result.bias is not None:  # noise in few directions often looks like bias
            is_biased = self._is_biased(result, findings.factor, tuning.BIAS_OF_LEVEL)
            checks.biased = checks.biased + 1 if is_biased else 0
        if checks.biased >= tuning.BIASED_CHECKS or not np.isfinite(result.noise).all():
            self._limit(result, [(site, estimate) for site, estimate in members if not site.terminal])
            checks.biased = tuning.BIASED_CHECKS - 1  # the next check shows whether that was enough
        predicted = sum((e.noise(site.multiple) for site, e in members), np.zeros(NOISE_PARTS))
        if not (np.isfinite(result.noise).all() and predicted[WHOLE]):
            return False

        seen = result.noise.copy()
        for site, estimate in members:  # closed forms stand in for the consumers that the probe has not run
            if site.name in findings.unreached:
                seen += estimate.direct.value * estimate.error(site.multiple)
        # The tensors' mean stands in for their 90th percentile, which does not add up over sites.
        seen[MEAN] = max(seen[MEAN], result.high * tuning.MEAN_BUDGET / tuning.LAYER_BUDGET)
        noise, expected = (findings.factor * n[WHOLE] for n in (seen, predicted * self._cautious_gain))
        if not findings.is_exact:
            seen *= max(saturation(noise) / saturation(expected), 1)
        ratios = np.divide(seen, predicted, out=np.ones(NOISE_PARTS), where=predicted > 0)
        # An odd batch or draw is far noisier than the rest, so one check is believed only so far.
        is_believed = checks.surprise > tuning.OUTLIER or isinstance(learned.phase, Doubting)
        checks.surprise = float(ratios[WHOLE] / self._cautious_gain[WHOLE])
        most = math.inf if is_believed else tuning.OUTLIER
        checks.gain.add(np.minimum(ratios, most * self._cautious_gain), tuning.CHECK_WEIGHT)
        weight = max(1 / checks.gain.count, tuning.CHECK_WEIGHT)
        checks.concentration += (result.concentration - checks.concentration) * weight
        if not findings.is_exact:
            # A gradient that is mostly noise may have fallen by any factor, so its usual size is no excuse.
            drowned = result.drowned if isinstance(learned.phase, Settled) else {}
            each = result.each | {name: n / findings.factor for name, n in drowned.items()}
            result = result._replace(
                each={name: n * saturation(findings.factor * n) for name, n in each.items()}
            )
        worst = findings.factor * parameters.take_check(learned.parameters, result, members, weight, most)
        is_surprised = checks.surprise > tuning.SURPRISE
        if is_surprised:  # a new term of the loss would pass for noise
            learned.reach.is_reproduced = False
        return (
            is_surprised and noise > tuning.DOUBT * self._level
        ) or worst > tuning.PARAMETER_DOUBT * self._level

    def noise(self, sites: list[Site], kappa: float | None) -> Noise | None:
        noise = super().noise(sites, kappa)
        return noise and replace(noise, is_rough=not self._learned.checks.gain.count)

    def notes(self) -> list[str]:
        reach = self._learned.reach
        serving = (
            "Closed forms and starting bounds serve" if self._closed_forms else "The rules' bounds serve"
        )
        if isinstance(self._learned.phase, Doubting):
            return ["The gradient has changed, so this noise may be too low. The next step checks it."]
        if not self._probes:
            return [f"Probes are off. {serving}."]
        if reach.obstacle:
            return [f"Probes cannot run: {reach.obstacle}. {serving}."]
        return [f"Probes cover segments of backward, and step over {reach.opaque}."] if reach.opaque else []
