"""The controller of the adaptive policies: when they measure, and what moves them from phase to phase."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import MATRICES, NOISE_PARTS, WHOLE, Findings, Request
from comet.measure.watch import KappaReading
from comet.planning.sites import Choice, Site, values_in
from comet.policies import state, tuning
from comet.policies.base import Noise, Policy
from comet.policies.cancellation import saturation
from comet.policies.estimates import Estimate, Tuned
from comet.policies.learned import Learned, kin_of
from comet.policies.phases import Doubting, Measuring, Phase, Settled


def _kin(site: Site) -> str:
    return kin_of(site.name, site.cap, site.is_source)


def _movement(tuned: Tuned) -> float:
    """The bounds' mean change, in octaves."""
    moved = [(site, estimate) for site, estimate in tuned if site.multiple and estimate.multiple]
    total = sum(site.values * abs(math.log2(estimate.multiple / site.multiple)) for site, estimate in moved)
    return total / max(values_in(site for site, _ in moved), 1)


class MeasuringPolicy(Policy):
    """A subclass gives `_level`, `_allocate` and `_next_interval`, and may extend `_take`."""

    watches = True

    _level: float
    """The noise that the policy aims at, or that is usual with it."""

    _advice = (
        "comet now measures again, and tightens the bounds. If this was one of the first steps, call "
        "compressor.calibrate() before them"
    )

    def __init__(self) -> None:
        self._learned = Learned()
        self._tightest: dict[str, float] = {}  # the multiple of each kin
        self._measured_roles: set[str] = set()
        self._has_new_sites = False  # one without an estimate has asked for its bound
        self._missed: set[str] = set()  # the new sites that a measurement was last brought forward for
        self._steps_since_missed = 0
        self._requested_in: Phase | None = None  # a budget with room to spare asks for no request

    def _take(self, tuned: Tuned, findings: Findings) -> bool:
        """Takes the findings into the estimates. Returns whether they cast doubt on the bounds."""
        return False

    def _allocate(self, tuned: Tuned, findings: Findings) -> None:
        """Sets the estimates' multiples."""
        raise NotImplementedError

    def _next_interval(self, interval: int, movement: float) -> int:
        """Steps to the next measurement. `movement` is the bounds' mean change in octaves."""
        raise NotImplementedError

    # ---- Bounds

    @property
    def is_measuring(self) -> bool:
        phase = self._learned.phase
        is_exact = phase.is_exact if isinstance(phase, Measuring) else isinstance(phase, Doubting)
        return is_exact and not self._has_given_up

    @property
    def _has_given_up(self) -> bool:
        return self._learned.failures > tuning.PATIENCE

    def _estimate(self, site: Site) -> Estimate | None:
        estimate = self._learned.estimates.get(site.name)
        return estimate if estimate is not None and estimate.fits(site) else None

    def _tuned(self, sites: Iterable[Site]) -> Tuned:
        return [(site, estimate) for site in sites if (estimate := self._estimate(site))]

    def _unmeasured(self, site: Site) -> float:
        """The multiple of a site whose noise is not known, which is never wider than its rule's start."""
        cancellation = self._learned.cancellation
        if site.is_region_input:  # the gates that its error flips add noise with the bound, not its square
            excess = max(cancellation.tightening, cancellation.tuned / tuning.GATE_KAPPA)
            return site.start / (excess * math.sqrt(cancellation.amplification))
        noise = self._lacks_closed_form(site) * tuning.INPUT_NOISE * cancellation.tuned * site.start**2 / 3
        return site.start / math.sqrt(max(cancellation.tightening, noise / tuning.ORDINARY_NOISE))

    def _lacks_closed_form(self, site: Site) -> bool:
        """Whether it is a layer's input that has been measured in vain, as a custom Function's is."""
        estimate = self._estimate(site)
        return site.terminal and estimate is not None and not estimate.direct.value.any()

    def choose(self, site: Site) -> Choice:
        """A new site takes the bound of its kin. Without any, it waits for a measurement."""
        learned, kin = self._learned, _kin(site)
        waits = self.is_measuring or not (kin in learned.trusted or learned.is_migrated or self._has_given_up)
        if (estimate := self._estimate(site)) is not None:
            return Choice(estimate.multiple, waits=waits)
        self._has_new_sites = True
        start = self._unmeasured(site) if site.known else 0
        multiple = self._tightest.get(kin, start)
        # In another role, or with another reader, the same op may serve another purpose.
        is_alike = site.known and site.role in self._measured_roles and site.name not in learned.estimates
        return Choice(multiple if is_alike else min(multiple, start), waits=waits)

    def _revise(self) -> None:
        """Follows any change of the multiples or of the phase."""
        self._tightest, self._measured_roles = {}, {e.role for e in self._learned.estimates.values()}
        for name, estimate in self._learned.estimates.items():
            if estimate.multiple:
                kin = kin_of(name, estimate.cap, estimate.is_source)
                self._tightest[kin] = min(self._tightest.get(kin, math.inf), estimate.multiple)
        self.revision += 1

    # ---- Phases

    @property
    def _wait(self) -> int:
        """Steps before the next measured one."""
        phase = self._learned.phase
        return phase.wait if isinstance(phase, Settled) else 0

    def is_due(self) -> bool:
        return not self._wait

    def calibration(self) -> range:
        self._learned.failures = 0
        self._measure_again(is_exact=True)
        return range(tuning.EXACT_STEPS + 2)  # the first ones may overflow

    def request(self) -> Request | None:
        if not self.is_due():
            return None
        self._requested_in, learned = self._learned.phase, self._learned
        is_first = isinstance(learned.phase, Measuring) and not learned.phase.steps
        refresh = is_first or learned.measurements % tuning.CURVES_EVERY == 0
        return Request(lambda site: refresh or self._estimate(site) is None)

    def _measure_again(self, is_exact: bool) -> None:
        self._learned.phase = Measuring(is_exact)
        for estimate in self._learned.estimates.values():
            estimate.doubt()
        self._revise()

    def _check_next_step(self) -> None:
        if isinstance(self._learned.phase, Settled):
            self._learned.phase.wait = 0

    @property
    def _can_doubt(self) -> bool:
        """Whether an exact step would show more than a compressed one, as it does to probes."""
        return False

    def doubt(self) -> None:
        if self._can_doubt and isinstance(self._learned.phase, Settled):
            self._learned.phase = Doubting(self._learned.phase.interval)
            self._revise()
        self._check_next_step()

    def observe(self, reading: KappaReading) -> None:
        cancellation, kappa, sites = self._learned.cancellation, reading.accumulated, reading.sites
        if kappa is None:
            return
        has_steepened = reading.depth_ratio and cancellation.has_steepened(reading.depth_ratio)
        if has_steepened or reading.has_jumped or 0 < cancellation.tuned < tuning.PEAK_SHARE * kappa:
            self.doubt()
        cancellation.add(kappa)
        if kappa > tuning.RISE * cancellation.tuned and self._is_loud(sites):
            self._raise_alarm()

    def _is_loud(self, sites: list[Site], as_compressed: bool = False) -> bool:
        """Judges the step that the watch has seen last, and words the warning if it was far too noisy."""
        is_saturated = any(site.is_lossy for site in sites)
        sites = [replace(site, waiting_bytes=None) for site in sites] if as_compressed else sites
        cancellation, noises = self._learned.cancellation, self._noises(sites)
        seen = cancellation.factor(cancellation.latest) * sum((n for _, n in noises), np.zeros(NOISE_PARTS))
        noise = seen[WHOLE]
        if is_saturated:
            cancellation.correct_latest(float(max(noise, seen[MATRICES])))
            noise *= saturation(noise)
        if not noise > tuning.ALARM * self._level:
            return False
        modules: dict[str, float] = defaultdict(float)
        for site, own in noises:
            modules[site.module or "the model itself"] += own[WHOLE]
        worst = ", ".join(sorted(modules, key=modules.__getitem__, reverse=True)[:3])
        self.alarm = (
            f"a step's gradient noise was {min(noise, 100):.2g} or more, where {self._level:.2g} is the "
            f"level. Most of it comes from what these modules save: {worst}. {self._advice}. To keep "
            "those modules exact, list them in `exclude`."
        )
        return True

    def _raise_alarm(self) -> None:
        learned, cancellation = self._learned, self._learned.cancellation
        cancellation.forget_earlier()
        if isinstance(learned.phase, Measuring) and learned.phase.is_exact:
            return
        if learned.has_alarmed:  # from now on, such a step has half the noise that alarms
            cancellation.floor = max(cancellation.floor, 2 / tuning.ALARM * cancellation.expected)
        learned.has_alarmed = True
        self._measure_again(is_exact=True)

    def learn(self, sites: list[Site], findings: Findings | None) -> None:
        phase, self._requested_in = self._requested_in, None
        self._steps_since_missed += 1
        if findings is not None:
            self._after_measurement(findings, phase)
        elif phase is not None:
            self._after_failure()
        else:
            self._after_ordinary_step(sites)
        self._follow_cancellation()

    def _after_failure(self) -> None:
        """The gradient overflowed, or reached no parameter. If that goes on, the tries grow rarer."""
        learned = self._learned
        learned.failures += 1
        if self._has_given_up:
            wait = min(learned.failures - tuning.PATIENCE, tuning.LONGEST_INTERVAL)
            learned.phase = Settled(wait, tuning.SHORTEST_INTERVAL)
            self._revise()

    def _after_ordinary_step(self, sites: list[Site]) -> None:
        learned, phase = self._learned, self._learned.phase
        if isinstance(phase, Settled):
            phase.wait = max(phase.wait - 1, 0)
            if self._has_new_sites and not learned.failures:
                self._meet_new_sites(phase, [site for site in sites if site.start])
        elif any(site.multiple for site in sites) and not any(site.is_lossy for site in sites):
            # A budget had expected room for everything, so the step has waited without being measured.
            if isinstance(phase, Measuring) and phase.steps < tuning.EXACT_STEPS - 1:
                phase.steps += 1
            else:
                learned.phase = Settled(0, tuning.SHORTEST_INTERVAL)
                self._revise()
        self._has_new_sites = False

    def _has_new_roles(self, sites: list[Site]) -> bool:
        new = [s for s in sites if s.role not in self._learned.roles and self._estimate(s) is None]
        return values_in(new) > tuning.MANY_NEW * values_in(sites)

    def _note_roles(self, sites: list[Site]) -> bool:
        """Returns whether many were new, which is so only once."""
        has_new = self._has_new_roles(sites)
        self._learned.roles.update(site.role for site in sites)
        return has_new

    def _meet_new_sites(self, phase: Settled, sites: list[Site]) -> None:
        new = [site for site in sites if self._estimate(site) is None]
        is_waiting = any(site.multiple and not site.is_lossy for site in new)
        is_back = not self._missed.isdisjoint(site.name for site in new)
        if is_waiting and not is_back and self._has_new_roles(sites) and self._can_doubt:
            self.doubt()  # they may be those of another loss
        elif self._note_roles(sites):
            self._measure_again(is_exact=False)
        elif is_waiting or values_in(new) > tuning.MANY_NEW * values_in(sites):
            # Sites that come back unmeasured may recur regularly, so the check waits as long again.
            phase.wait = min(self._steps_since_missed - 1, tuning.LONGEST_INTERVAL) if is_back else 0
        else:
            return
        self._missed, self._steps_since_missed = {site.name for site in new}, 0

    def _follow_cancellation(self) -> None:
        """A rise tightens every bound at once. Only a measurement loosens any."""
        cancellation = self._learned.cancellation
        if tuning.FALL < (drift := cancellation.drift) < tuning.RISE:
            return
        self._check_next_step()
        if drift > 1:
            cancellation.tuned = cancellation.expected
            for estimate in self._learned.estimates.values():
                estimate.multiple /= math.sqrt(drift)
            self._revise()

    # ---- Measurements

    def _after_measurement(self, findings: Findings, phase: Phase | None) -> None:
        """`phase` is the one that the step began in. The watch may have ended it since."""
        learned, cancellation = self._learned, self._learned.cancellation
        sites = list(findings.sites.values())
        needs_round = self._note_roles(sites) or learned.is_migrated
        for name, curve in findings.curves.items():
            if (estimate := self._estimate(findings.sites[name])) is None:
                learned.estimates[name] = Estimate.of(findings.sites[name], curve)
            else:
                estimate.curve = curve
        findings.rescale(1 / cancellation.factor(findings.kappa))
        tuned = self._tuned(sites)
        self._take_closed_forms(tuned, findings)
        is_doubtful = self._take(tuned, findings)
        # A doubting step's probe shows what the step before it had.
        is_doubting, is_exact = isinstance(phase, Doubting), isinstance(phase, Measuring) and phase.is_exact
        is_loud = self._is_loud(sites, as_compressed=is_doubting)
        if is_loud:
            cancellation.forget_earlier()
        cancellation.tuned = cancellation.expected
        self._allocate(tuned, findings)

        if learned.phase is phase:
            if (is_doubting and is_doubtful) or (is_loud and not (isinstance(phase, Settled) or is_exact)):
                self._raise_alarm()
            elif isinstance(phase, Settled) and is_doubtful:
                self.doubt()
            elif needs_round and not isinstance(phase, Measuring):
                self._measure_again(is_exact=False)
            else:
                self._advance(tuned)
                if is_doubtful:  # the last step of measuring has cast doubt on its own result
                    self.doubt()
        if isinstance(learned.phase, Settled):
            learned.trusted.update(kin_of(name, e.cap, e.is_source) for name, e in learned.estimates.items())
            learned.is_migrated &= not isinstance(phase, Measuring)
        learned.measurements, learned.failures = learned.measurements + 1, 0
        self._revise()

    def _advance(self, tuned: Tuned) -> None:
        learned, phase = self._learned, self._learned.phase
        if isinstance(phase, Measuring) and phase.steps < tuning.EXACT_STEPS - 1:
            phase.steps += 1
        else:
            interval = self._next_interval(
                0 if isinstance(phase, Measuring) else phase.interval, _movement(tuned)
            )
            # Where networks are trained in turns, an even interval would always meet the same one.
            learned.phase = Settled(wait=interval // 2 * 2, interval=interval)

    def _take_closed_forms(self, tuned: Tuned, findings: Findings) -> None:
        cancellation = self._learned.cancellation
        formed = [(s, e, form) for s, e in tuned if (form := findings.closed_forms.get(s.name))]
        for site, estimate, form in formed:
            error = estimate.error(site.multiple)
            estimate.add_direct(form.noise / error, {name: n / error for name, n in form.each.items()})
        if cancellation.unit:
            at_start = sum(e.direct.value[WHOLE] * e.error(s.start) for s, e, _ in formed)
            cancellation.direct = float(at_start) / cancellation.unit
        tightening = cancellation.tightening_at_unit
        for site, estimate, form in formed:
            if form.complete and not estimate.probed:
                estimate.onward.add(form.passed_on * tightening / estimate.error(site.multiple))
                estimate.modelled = True

    # ---- Estimates of a step's noise

    @property
    def _gain(self) -> Array:
        """Measured over predicted noise."""
        return self._learned.checks.gain.value

    def _assumed(self, sites: list[Site]) -> dict[str, float]:
        """The noise of each site that has no model, from its rounding error alone."""
        kappa, total = self._learned.cancellation.unit or 1, values_in(sites)

        def factor(site: Site) -> float:
            if not site.terminal:
                return tuning.ASSUMED_NOISE * kappa
            # A layer's input has a wide bound, so a κ that is high in the watched layers alone would alarm.
            most = math.inf if self._lacks_closed_form(site) else tuning.ASSUMED_NOISE
            return min(tuning.INPUT_NOISE * kappa, most)

        return {
            site.name: factor(site) * site.values / total * site.multiple**2 / 3
            for site in sites
            if (estimate := self._estimate(site)) is None or not estimate.modelled
        }

    def _noises(self, sites: Iterable[Site]) -> list[tuple[Site, Array]]:
        """Of each lossy site, at the unit of κ. The late turns of a long loop share one estimate."""
        lossy = list({site.name: site for site in sites if site.is_lossy}.values())
        assumed, gain, noises = self._assumed(lossy), self._gain, []
        for site in lossy:
            estimate = self._estimate(site)
            own = gain * (estimate.noise(site.multiple) if estimate else 0.0)
            noises.append((site, own + assumed.get(site.name, 0.0)))
        return noises

    def _in_parameters(self, tuned: Tuned) -> tuple[list[str], Array]:
        """Parameters' names, and each site's noise in each of them for a unit of its error."""
        names = sorted({name for _, estimate in tuned for name in estimate.feeds})
        return names, np.array([[e.feeds.get(name, 0.0) for name in names] for _, e in tuned])

    def noise(self, sites: list[Site], kappa: float | None) -> Noise | None:
        learned, noises = self._learned, self._noises(sites)
        lossy = [site for site, _ in noises]
        total = float(sum(noise[WHOLE] for _, noise in noises))
        factor = learned.cancellation.factor(kappa or learned.cancellation.latest)
        factor *= saturation(factor * total)
        each: dict[str, float] = {}
        if tuned := self._tuned(lossy):
            names, rates = self._in_parameters(tuned)
            errors = np.array([estimate.error(site.multiple) for site, estimate in tuned])
            each = dict(zip(names, (factor * errors @ rates).tolist(), strict=True))
        is_rough = learned.measurements < 2 or sum(self._assumed(lossy).values()) > total / 2
        return Noise(factor * total, each, is_rough)

    # ---- State

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"settings": repr(self)} | state.write(self._learned)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        try:
            self._learned = state.read(saved)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ValueError(f"the policy's state is incomplete: {error!r}") from None
        if saved.get("settings", repr(self)) != repr(self):  # the bounds were chosen for another level
            self._check_next_step()
        self._requested_in = None
        self._revise()
