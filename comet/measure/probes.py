"""Repeats the backward pass from within the user's, a segment at a time, and leaves no mark on it.

A probe quantizes some sites once more as they are unpacked. The gradient then moves by the noise that this
quantizer makes there, so nothing has to be stored more finely for it.

Each segment starts from the gradient that the user's own pass brings to its head. Backward is linear, so the
parameters' gradients add up over segments, and over calls of the model. The error that leaves a segment is
added to the next one's gradient. An opaque node is taken to pass on the same relative energy of error, and
the next segment starts with that much random noise. So it does if the errors would take too much memory.

A gradient may also enter a segment from the side, as that of a loss on an inner tensor does, and a hook may
change one. The baseline shows that, and later probes then make a segment of every single node.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.graph.nodes import all_saved, nodes_behind
from comet.capture.handle import Activation, Perturbation
from comet.internals import Gradients, dtensor, dynamo
from comet.measure.closed_forms import length
from comet.measure.fidelity import Fidelity
from comet.measure.findings import Probing
from comet.measure.graph import (
    HiddenSaves,
    Segment,
    edges_of,
    is_view_of_parameter,
    obstacle_at,
    segment_from,
)
from comet.measure.rerun import Inputs, in_whole_pass, rerun
from comet.measure.sketch import Sketcher, Sketches, is_measurable

_MOST_RERUNS = 3  # of a node on average, as when several outputs of the model share it
_MOST_CARRIED = 64 << 20  # bytes of errors that wait for a later segment, and so add to the step's peak

_Ends = dict[tuple[Node, int], Tensor]
"""The gradients at a segment's exits."""


@dataclass
class Draw:
    """One repetition of the whole backward pass."""

    multiples: Mapping[str, float]
    seed: int
    scale: float = 1.0  # on the gradient, which changes nothing but how it is rounded
    reached: set[str] = field(default_factory=set)  # the sites that it has read
    sketches: Sketches = field(default_factory=dict)


class Running(threading.local):
    """The user's own pass may go on meanwhile, in another device's thread."""

    perturbation: Perturbation | None = None
    in_function: bool = False  # which may overwrite what it unpacks


class Prober:
    def __init__(self, draws: Sequence[Draw], probing: Probing, is_split: bool) -> None:
        """If the user's pass `is_split`, it gives no parameter a gradient yet."""
        self.draws, self.running, self.is_split = draws, Running(), is_split
        self.baseline = Draw({}, 0) if probing.baseline or probing.is_stepwise or is_split else None
        self.fidelity = Fidelity()
        self.obstacle = ""  # at the first opaque node
        self.failure = ""  # what a probe raised; the user's own pass may well go through
        self.is_spoilt = False  # the draws cannot be used, though stepwise ones would serve
        # The relative noise of each draw at the opaque nodes, by the parameter that one feeds.
        self.passed: dict[Tensor, Tensor] = {}
        self.terms: dict[Tensor, Tensor] = {}  # ‖dy‖ there, for each bias or scale
        self.summed: dict[Tensor, Tensor] = {}  # each draw's squared error in those, where it can be told
        self.epsilon = 0.0  # of the coarsest dtype of those gradients
        self._repeatable, self._is_stepwise = probing.repeatable, probing.is_stepwise
        self._sketch = Sketcher()
        self._heads: dict[Node, Tensor | None] = {}  # that wait, with each draw's energy of error so far
        self._errors: dict[Node, dict[int, list[Tensor]]] = {}  # each draw's, by the index of the gradient
        self._sent: dict[Node, Inputs] = {}  # to those heads, if segments are single nodes
        self._covered: set[Node] = set()
        self._repeated: set[Node] = set()  # those of them that have run
        self._entered: list[Node] = []
        self._hidden_saves = HiddenSaves()
        self._runs = 0
        self._hooks, self._lock = ExitStack(), threading.RLock()

    def close(self) -> None:
        self._hooks.close()
        self._heads, self._covered, self._repeated, self._entered = {}, set(), set(), []
        self._sent, self._errors = {}, {}
        self.fidelity.close()

    @internals.never_compiled
    def enter(self, gradients: Gradients) -> None:
        """The user's pass is about to run a node. Unless a segment has covered that, a new one begins."""
        node = internals.running_node()
        # A DTensor stays one, and so makes its node opaque. Another wrapper may only await a collective.
        given = {
            i: x if dtensor.is_dtensor(x) else dtensor.local(x)
            for i, x in enumerate(gradients)
            if x is not None
        }
        with self._lock, internals.without_overrides():
            if self.is_spoilt or is_view_of_parameter(node):
                return
            if node in self._heads or node not in self._covered:
                self._begin_segment(node, given)
            self.fidelity.compare(node, given)

    def has_repeated(self, node: Node) -> bool:
        return node in self._repeated

    def _begin_segment(self, head: Node, given: Inputs) -> None:
        self._entered.append(head)
        # A gradient that enters from the side has no error, and may be of another shape and size altogether.
        energy, carriers = self._heads.pop(head, None), self._sent.pop(head, given)
        errors = self._errors.pop(head, {})
        is_plain = bool(given) and all(map(internals.is_plain, given.values()))
        segment = segment_from(head, self._heads, self._may_run) if is_plain else Segment({}, [])
        is_skipped = not segment.nodes or (energy is None and not errors and segment.is_idle())
        for each in errors.values() if is_skipped else ():
            own = torch.stack([length(error) for error in each]).double().square()
            energy = own if energy is None else energy + own.to(energy.device)
        relative = None if energy is None else _relative(energy, carriers)
        if is_skipped:
            self._pass_through(head, given, relative)
            if 0 in errors:
                self.summed |= _summed_errors(head, errors[0])
            return

        def perturbed(number: int) -> Inputs:
            inputs = {i: x + errors[i][number] if i in errors else x for i, x in given.items()}
            seed = self.draws[number].seed + self._runs
            return inputs if relative is None else _with_noise(inputs, carriers, relative[number], seed)

        try:
            self._probe(segment, given, perturbed)
        except (RuntimeError, MemoryError) as error:
            self.failure, self.is_spoilt = str(error).partition("\n")[0] or repr(error), True

    @property
    def has_run(self) -> bool:
        return self._runs > 0

    def _may_run(self, node: Node, count: int) -> bool:
        if count and self._is_stepwise:
            return False
        obstacle = obstacle_at(node, self._repeatable) or self._hidden_saves.obstacle_at(node, self._entered)
        self.obstacle = self.obstacle or obstacle
        return not obstacle

    def _wait_for(self, node: Node, energy: Tensor | None) -> None:
        if node not in self._heads:
            self._heads[node] = None
            self._hooks.callback(node.register_prehook(self.enter).remove)
        if energy is not None:
            earlier = self._heads[node]
            self._heads[node] = energy if earlier is None else earlier + energy.to(earlier.device)

    def _pass_through(self, node: Node, given: Inputs, relative: Tensor | None) -> None:
        self._covered.add(node)
        passed = torch.zeros(len(self.draws), dtype=torch.float64) if relative is None else relative
        self._note_parameters(node, given.get(0), passed)
        for edge in edges_of(node):
            if edge.parameter is None:
                self._wait_for(edge.parent, None)
        if relative is not None:
            self._hooks.callback(node.register_hook(partial(self._hand_on, relative)).remove)

    def _note_parameters(self, node: Node, dy: Tensor | None, passed: Tensor) -> None:
        """Takes a node that no probe runs, and the relative noise of each draw in its gradient."""
        if internals.is_reentrant_checkpoint(node):
            function = node.run_function  # type: ignore[attr-defined]
            node.run_function = partial(self._run_region, function, passed)  # type: ignore[attr-defined]
            self._hooks.callback(setattr, node, "run_function", function)
        for edge in edges_of(node):
            if (parameter := edge.parameter) is None:
                continue
            self.passed[parameter] = passed
            if parameter.ndim == 1 and is_measurable(dy):
                self.terms[parameter] = length(dy)
                self.epsilon = max(self.epsilon, torch.finfo(dy.dtype).eps)

    def _run_region(self, function: Callable[..., object], passed: Tensor, *args: object) -> object:
        """A reentrant checkpoint has no graph, and so shows no parameter, until it runs in backward."""
        first = internals.next_sequence_number()
        outputs = function(*args)
        roots = [x.grad_fn for x in tensors_within(outputs)]
        for node in filterfalse(is_view_of_parameter, nodes_behind(roots, first)):
            node.register_prehook(partial(self._at_inner_node, passed))
        return outputs

    @internals.never_compiled
    def _at_inner_node(self, passed: Tensor, gradients: Gradients) -> None:
        with self._lock, internals.without_overrides():
            self._note_parameters(internals.running_node(), next(iter(gradients), None), passed)

    @internals.never_compiled
    def _hand_on(self, relative: Tensor, results: Gradients, given: Gradients) -> None:
        with self._lock, internals.without_overrides():
            for edge in edges_of(internals.running_node()):
                if edge.parameter is None and is_measurable(result := results[edge.output]):
                    self._wait_for(edge.parent, relative * length(result).to(relative).square())

    def _probe(self, segment: Segment, given: Inputs, perturbed: Callable[[int], Inputs]) -> None:
        """`perturbed` gives the head's gradient in the draw with this number."""
        if self.baseline is None and segment.exits and not self._runs:
            self.baseline = Draw({}, 0)
        self._covered.update(segment.nodes)
        self._repeated.update(segment.nodes)
        self._runs += len(segment.nodes)
        too_often = self._runs > _MOST_RERUNS * len(self._covered)
        if too_often or (self.baseline is None and segment.exits):
            self.is_spoilt = True
            return
        if self.baseline is not None and not self._is_stepwise:
            self.fidelity.expect(segment.nodes)
        for node in segment.exits:
            self._wait_for(node, None)
        self._draw(
            segment, {} if self.baseline is None else self._run(segment, self.baseline, given), perturbed
        )

    def _draw(self, segment: Segment, origin: _Ends, perturbed: Callable[[int], Inputs]) -> None:
        """Runs every draw, and keeps what its gradients at the exits differ by from the baseline's."""
        carried = sum(x.nbytes for each in self._errors.values() for errors in each.values() for x in errors)
        is_whole = carried + len(self.draws) * sum(x.nbytes for x in origin.values()) <= _MOST_CARRIED
        image = (lambda x: x) if is_whole else self._sketch
        origin = {key: image(x) for key, x in origin.items()}
        errors: dict[tuple[Node, int], list[Tensor]] = {key: [] for key in origin}
        for number, draw in enumerate(self.draws):
            ends = self._run(segment, draw, perturbed(number))
            for key, x in origin.items():
                errors[key].append(image(ends.pop(key)) / draw.scale - x if key in ends else x * 0)
        for (node, index), each in errors.items():
            if not is_whole:
                self._wait_for(node, torch.stack(each).double().square().sum(1))
                continue
            waiting = self._errors.setdefault(node, {})
            waiting[index] = list(map(torch.add, waiting[index], each)) if index in waiting else each

    def _run(self, segment: Segment, draw: Draw, given: Inputs) -> _Ends:
        def take(parameter: Tensor, gradient: Tensor) -> None:
            if is_measurable(gradient):
                self._sketch.add(draw.sketches, parameter, gradient, 1 / draw.scale)

        def before(node: Node, inputs: Inputs) -> None:
            if draw is self.baseline:
                self.fidelity.add(node, inputs)
            function = internals.function_of(node)
            self.running.in_function = function is not None and not dynamo.is_compiled(function)

        if draw.scale != 1:
            given = {index: gradient * draw.scale for index, gradient in given.items()}
        self.running.perturbation = Perturbation(draw.multiples, draw.seed, draw.reached, draw.scale != 1)
        try:
            run = partial(rerun, segment, given, take, before)
            ends = in_whole_pass(run) if self.is_split else run()
        finally:
            self.running.perturbation = None
        for node, inputs in ends.items() if draw is self.baseline and self._is_stepwise else ():
            sent = self._sent.setdefault(node, {})
            sent |= {index: sent[index] + x if index in sent else x for index, x in inputs.items()}
        return {
            (node, index): gradient
            for node, inputs in ends.items()
            for index, gradient in inputs.items()
            if is_measurable(gradient)
        }


def _summed_errors(node: Node, errors: list[Tensor]) -> dict[Tensor, Tensor]:
    """For each bias or scale of an opaque node, from each draw's error in dy. Their gradients sum dy over the
    rows, or its product with a saved tensor, and a norm's errors add up in those sums far faster than random
    ones.
    """
    shape = errors[0].shape
    vectors = [
        e.parameter for e in edges_of(node) if e.parameter is not None and e.parameter.shape == shape[-1:]
    ]
    if not vectors:
        return {}
    saved = (each.unpack() for each in all_saved(node) if type(each) is Activation)
    factors = [errors[0].new_ones(()), *(x for x in saved if x.shape == shape)]
    sums = [[length((error.float() * x).reshape(-1, shape[-1]).sum(0)) for x in factors] for error in errors]
    return dict.fromkeys(vectors, torch.stack([torch.stack(each).amax() for each in sums]).double().square())


def _relative(energy: Tensor, given: Inputs) -> Tensor | None:
    squares = [length(gradient).to(energy).square() for gradient in given.values() if is_measurable(gradient)]
    return (energy / sum(squares)).nan_to_num_(0, math.inf).clamp_max_(1e4) if squares else None


def _with_noise(given: Inputs, carriers: Inputs, relative: Tensor, seed: int) -> Inputs:
    """The noise is a multiple of each value of its carrier, since errors are large where the gradient is."""
    noisy = dict(given)
    for index, carrier in carriers.items():
        if index in given and is_measurable(carrier):
            generator = torch.Generator(carrier.device).manual_seed((seed + index) % 2**63)
            noise = torch.empty_like(carrier).normal_(generator=generator)
            noisy[index] = noise.mul_(relative.sqrt().to(carrier.device)).mul_(carrier).add_(given[index])
    return noisy
