"""What must hold for every program, judged beside its plain twin."""

import gc
import math
import re
import traceback
import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from comet.policies import GradientNoise
from comet.policies.base import Policy
from tests.generated.runs import Run, Twin, budget_for
from tests.training.gradients import live_bytes

LEVEL = 0.05  # of the default policy
LOUD, MOST_SETTLED, MOST_OF_A_PARAMETER = 0.5, 2 * LEVEL, 1.0
REPORT_FACTOR, REPORT_FLOOR = 3, 0.01

SETTLING = 8  # steps, from the start or from a change
SETTLED_STEPS, FEWEST_TO_JUDGE = 6, 4
MOST_STEPS = 3 * SETTLING + SETTLED_STEPS  # after the last change, which leaves room for two alarms

# Past this share of a gradient's square, which is a sixth of its norm, it counts as rounding error.
ROUNDING_SHARE = 0.025

# A norm's output that is computed again is rounded anew. Its error may be this many times plain torch's own.
ROUNDING_FACTOR = 10

# For comet's own tables and for scalars. The smallest tensor that it compresses is larger.
SLACK_BYTES = 3072


class Fault(NamedTuple):
    kind: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


class NoPlainGradient(Exception):
    """Plain torch refuses the program, or its gradient is not finite."""


class Step(NamedTuple):
    """Of the default policy. Errors and sizes are squared norms, by parameter."""

    number: int
    errors: dict
    sizes: dict
    reported: float
    is_measuring: bool
    on_device: int

    @property
    def noise(self):
        return ratio(sum(self.errors.values()), sum(self.sizes.values()))

    def __str__(self):
        worst = max(self.sizes, key=lambda name: ratio(self.errors[name], self.sizes[name]))
        return (
            f"step {self.number:2}: noise {self.noise:<9.3g} reported {self.reported:<9.3g} "
            f"{'measuring' if self.is_measuring else '':9} {self.on_device:7} bytes, "
            f"noisiest {worst} at {ratio(self.errors[worst], self.sizes[worst]):.3g}"
        )


def ratio(error, size):
    """An error that is not a number is infinite, so that it fails every limit."""
    if error == 0:
        return 0.0
    return error / size if size and not math.isnan(error) else math.inf


def squares(gradients):
    return {name: float(np.square(gradient).sum()) for name, gradient in gradients.items()}


def errors_between(ours, plain):
    return squares({name: ours.get(name, 0) - gradient for name, gradient in plain.items()})


def differing(ours, theirs):
    """The names whose arrays are not the same to the bit."""
    return [name for name in ours | theirs if not np.array_equal(ours.get(name), theirs.get(name))]


class Trial:
    """`faults` has the first fault of each kind. `steps` and `warnings` are those of the default policy."""

    def __init__(self, program):
        # Counting bytes walks the heap, which is slow unless all that is older is set aside.
        gc.collect()
        gc.freeze()
        self.program, self.twin = program, Twin(program)
        self.steps, self.warnings, self._faults = [], [], {}
        self._changes = program.changes()
        # The third pass of a kind is replayed.
        self._few_steps = sorted({start + later for start in (0, *self._changes) for later in range(3)})
        self._plain(self._few_steps[-1])
        self.budget = None if program.budget is None else budget_for(program, (0, *self._changes))
        for check in (self._check_default_policy, self._check_level_zero, self._check_replay):
            self._guarded(check)

    @property
    def faults(self):
        return list(self._faults.values())

    def _fail(self, kind, detail):
        self._faults.setdefault(kind, Fault(kind, detail))

    def _guarded(self, check):
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                check()
        except NoPlainGradient:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self._fail("raises", f"{error!r:.300} at {place.filename}:{place.lineno} in {check.__name__}")
        self.warnings += [str(each.message) for each in caught if str(each.message).startswith("comet")]

    def _plain(self, number):
        try:
            with warnings.catch_warnings(record=True):
                result = self.twin.result(number)
        except RuntimeError as error:
            if re.search("in-?place", str(error)):  # any other error is a fault of the generator
                raise NoPlainGradient(str(error)) from error
            raise
        if not 0 < sum(squares(result.gradients).values()) < math.inf:
            raise NoPlainGradient(f"the gradient of step {number} is zero or not finite")
        return result

    def _step(self, run, number):
        """Takes a step beside the twin, and checks what holds under every policy."""
        plain = self._plain(number)
        ours = run.step(number, self.twin.state(number))
        if names := differing(ours.forward, plain.forward):
            self._fail("forward", f"step {number} changes {', '.join(names)}")
        if names := ours.gradients.keys() ^ plain.gradients.keys():
            self._fail("missing gradient", f"in step {number} only one run has it for {sorted(names)}")
        return ours, plain

    def _check_default_policy(self):
        run = Run(self.program)
        at_rest = live_bytes() - self.twin.live_bytes()
        compressor, run.weighs = run.compress(GradientNoise(LEVEL), self.budget), self.budget is not None
        last_change, exact_steps = max(self._changes, default=0), 0
        for number in range(last_change + MOST_STEPS):
            ours, plain = self._step(run, number)
            report = compressor.report()
            before, exact_steps = exact_steps, report.to_dict()["exact_steps"]
            step = Step(
                number,
                errors_between(ours.gradients, plain.gradients),
                squares(plain.gradients),
                report.noise or 0.0,
                exact_steps > before and not report.noise,
                report.stored_bytes - report.offloaded_bytes,
            )
            self.steps.append(step)
            self._check_step(step, ours.held)
            if len(self._settled(last_change, math.inf)) == SETTLED_STEPS:
                break
        else:
            self._fail("never settles", f"{exact_steps} of {len(self.steps)} steps were exact")
        for start, end in pairwise((0, *self._changes, math.inf)):
            if len(settled := self._settled(start, end)) >= FEWEST_TO_JUDGE:
                self._check_settled(settled)
                self._check_parameters(settled)
        self._check_release(run, len(self.steps) - 1, at_rest)

    def _settled(self, start, end):
        return [
            step for step in self.steps if start + SETTLING <= step.number < end and not step.is_measuring
        ]

    def _check_step(self, step, held):
        # Another branch makes another loss of the layers before it, which are stored by then.
        if step.noise > LOUD and step.number not in self._changes:
            self._fail(
                "loud step",
                f"step {step.number} has noise {step.noise:.3g} > {LOUD}, reported as {step.reported:.3g}",
            )
        if self.budget is not None and max(held - SLACK_BYTES, step.on_device) > self.budget:
            self._fail(
                "budget",
                f"step {step.number} holds {held} bytes, reported as {step.on_device}, of {self.budget}",
            )

    def _check_settled(self, steps):
        true, reported = np.mean([(step.noise, step.reported) for step in steps], axis=0)
        where = f"steps {steps[0].number} to {steps[-1].number}"
        if true > MOST_SETTLED:
            self._fail("settled noise", f"{where} have a mean of {true:.3g} > {MOST_SETTLED}")
        # A step that makes the policy measure again has ended the settled state, and may be a false alarm.
        exact = {step.number for step in self.steps if step.is_measuring}
        calm = [step for step in steps if step.number + 1 not in exact] or steps
        true, reported = np.mean([(step.noise, step.reported) for step in calm], axis=0)
        if not max(true, reported) <= max(REPORT_FLOOR, REPORT_FACTOR * min(true, reported)):
            kind = "report too low" if reported < true else "report too high"
            self._fail(kind, f"{where} have a mean noise of {true:.3g}, reported as {reported:.3g}")

    def _check_parameters(self, steps):
        sizes = summed(step.sizes for step in steps)
        noises = {name: ratio(error, sizes[name]) for name, error in summed(s.errors for s in steps).items()}
        if not (noisy := [name for name, noise in noises.items() if noise > MOST_OF_A_PARAMETER]):
            return
        rounding = summed(self._rounding_errors(step.number) for step in steps)
        shares = {name: ratio(rounding[name], sizes[name]) for name in noisy}
        if unexcused := [name for name in noisy if shares[name] <= ROUNDING_SHARE]:
            name = max(unexcused, key=noises.get)
            self._fail(
                "parameter",
                f"{name} has noise {noises[name]:.3g} > {MOST_OF_A_PARAMETER} in steps {steps[0].number} to "
                f"{steps[-1].number}, and plain torch's rounding error is {shares[name]:.2g}",
            )

    def _rounding_errors(self, number):
        return errors_between(self.twin.in_float64(number), self.twin.result(number).gradients)

    def _check_release(self, run, number, at_rest):
        """A graph frees all that it holds, whether backward reads it or it is dropped."""
        state, run.weighs = self.twin.state(number), False
        for backward in (True, False):
            run.step(number, state, backward)
            run.model.zero_grad()
            if parcels := run.offloaded_parcels():
                self._fail("leak", f"{parcels} parcels stay in the tier with backward={backward}")
            if (left := live_bytes() - at_rest - self.twin.live_bytes()) > SLACK_BYTES:
                self._fail("leak", f"{left} bytes outlive their graph with backward={backward}")
        run.compressor.detach()

    def _check_level_zero(self):
        run = Run(self.program)
        run.compress(GradientNoise(0), self.budget)
        for number in self._few_steps:
            ours, plain = self._step(run, number)
            names = differing(ours.gradients, plain.gradients)
            errors, sizes = errors_between(ours.gradients, plain.gradients), squares(plain.gradients)
            if names and run.derives_from_a_norm():
                rounding = self._rounding_errors(number)
                names = [name for name in names if not errors[name] <= ROUNDING_FACTOR * rounding[name]]
            if names:
                name = max(names, key=errors.get)
                self._fail(
                    "level 0", f"{name} has noise {ratio(errors[name], sizes[name]):.3g} in step {number}"
                )
        run.compressor.detach()

    def _check_replay(self):
        """The base policy never measures, so only replaying can set the two runs apart."""
        replaying, tracing = Run(self.program), Run(self.program)
        replaying.compress(Policy(), self.budget)
        tracing.compress(Policy(), self.budget)
        for number in self._few_steps:
            tracing.forget_replays()
            replayed, traced = (self._step(run, number)[0] for run in (replaying, tracing))
            ours, theirs = replayed.gradients, traced.gradients
            # A replay may let go of a tensor sooner, so that a budget keeps another one exact in its place.
            if replayed.spared == traced.spared and (names := differing(ours, theirs)):
                noise = ratio(errors_between(ours, theirs)[names[0]], squares(theirs)[names[0]])
                self._fail("replay", f"{names[0]} differs from a trace's by {noise:.3g} in step {number}")
        replaying.compressor.detach()
        tracing.compressor.detach()


def summed(tables):
    total = {}
    for table in tables:
        for name, value in table.items():
            total[name] = total.get(name, 0.0) + value
    return total
