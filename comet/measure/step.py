"""One measured step: what is gathered in its forward and backward pass, and the findings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.internals import Gradients
from comet.measure import closed_forms, curves, graph
from comet.measure.cancelled import cancelled_biases
from comet.measure.closed_forms import Layer, length
from comet.measure.findings import ClosedForm, Findings, Gradient, Probe, ProbeResult, Request
from comet.measure.probes import Draw, Prober, is_measurable
from comet.measure.sketch import SKETCH_SIZE, Sketcher, Sketches
from comet.planning.plan import Buffer
from comet.planning.sites import Site
from comet.rules.requirements import Values
from comet.runtime.devices import Host
from comet.runtime.handle import Activation
from comet.runtime.window import Window

K = TypeVar("K")

_MOST_MISSED = 0.1  # of the gradient's square


def _on_host(scalars: Mapping[K, Tensor]) -> dict[K, float]:
    """With one wait for each device."""
    numbers: dict[K, float] = {}
    for kind in {(scalar.device, scalar.dtype) for scalar in scalars.values()}:
        keys = [key for key, scalar in scalars.items() if (scalar.device, scalar.dtype) == kind]
        numbers |= zip(keys, torch.stack([scalars[key] for key in keys]).tolist(), strict=True)
    return numbers


def _products(first: Sketches, second: Sketches, origin: Sketches) -> dict[Tensor, float]:
    """⟨first - origin, second - origin⟩ for each parameter. A loss scale could overflow float32."""
    both = (p for p in origin if p in first and p in second)
    return _on_host({p: (first[p] - origin[p]).double().dot((second[p] - origin[p]).double()) for p in both})


@dataclass
class _Account:
    """Of one save: the site that stores it, or else the saves that it is derived from."""

    site: str = ""
    origins: "list[_Account]" = field(default_factory=list)

    def sites(self) -> set[str]:
        return {self.site} if self.site else {site for origin in self.origins for site in origin.sites()}


class MeasuredStep:
    def __init__(self, request: Request, window: Window, seed: int, obstacle: str) -> None:
        """`obstacle` is what the model itself has against probes, if anything."""
        self.prober: Prober | None = None
        self.passes = 0  # forward ones
        self._request, self._window, self._seed = request, window, seed
        self._findings = Findings({}, obstacle=obstacle if request.probes else "")
        self._errors: dict[str, tuple[float, float]] = {}
        self._complete: dict[str, bool] = {}
        self._unstored: WeakKeyDictionary[Activation, list[Layer | None]] = WeakKeyDictionary()
        self._accounts: WeakKeyDictionary[Activation, _Account] = WeakKeyDictionary()
        # None stands for a consumer without a closed form. A layer holds a sample, and goes with its graph.
        self._charges: list[tuple[ref[Layer] | None, _Account]] = []
        self._layers: dict[int, Layer] = {}  # those that the user's backward has been through
        self._cancelled: set[Tensor] = set()
        self._hooks = ExitStack()
        self._in_backward = False
        self._epsilon = 0.0
        self._sketch = Sketcher()
        self._lengths: dict[Tensor, Tensor] = {}
        self._sketches: Sketches = {}
        self._probes: list[tuple[Probe, range]] | None = None  # with the numbers of their draws
        self._results: set[int] = set()  # the sequence numbers of the nodes at which backward may start

    @property
    def wants_probes(self) -> bool:
        return self._request.probes is not None and not self._findings.obstacle

    @property
    def has_gradients(self) -> bool:
        return bool(self._lengths)

    def begin_pass(self) -> None:
        """Forgets the passes whose graphs were dropped, of which there may be any number."""
        self.passes += 1
        alive = set(map(id, self._accounts.values()))
        self._charges = [(layer, account) for layer, account in self._charges if id(account) in alive]

    def found(self, node: Node, slot: str, handle: Activation, parameter: Tensor) -> None:
        """Takes a consumer whose values enter the parameter's gradient."""
        required = handle.consumer and handle.consumer.requirement
        if self._request.closed_forms and isinstance(required, Values):
            self._unstored[handle] = [
                closed_forms.watch(node, slot, handle.held, required, parameter, self.take_layer)
            ]

    def found_in_graph(self, handle: Activation, layers: list[Layer], is_covered: bool) -> None:
        """Takes a compiled graph's save, with the layers that it is the input of."""
        if self._request.closed_forms:
            self._unstored[handle] = [*layers] if layers and is_covered else [*layers, None]

    def take_layer(self, layer: Layer) -> bool:
        if self._in_backward:
            self._layers[id(layer)] = layer
        return self._in_backward

    def _account(self, handle: Activation) -> _Account:
        return self._accounts.setdefault(handle, _Account())

    def derived(
        self, handles: list[Activation], origins: list[Activation], exact: Tensor
    ) -> Callable[[Tensor], None] | None:
        """Charges the consumers of a derived tensor to its lossy origins. The function that it returns must
        see the tensor in backward.
        """
        accounts, layers = list(map(self._account, origins)), []
        for handle in handles:
            self._account(handle).origins = accounts
            if handle.consumer and isinstance(handle.consumer.requirement, Values):
                layers.append(self._unstored.pop(handle, [None])[0])
                self._charges.append((ref(layers[-1]) if layers[-1] else None, self._account(handle)))
        own = [layer for layer in layers if layer]
        if not (own and len(origins) == 1):
            return None
        error = closed_forms.DerivedError(exact)
        for layer in own:
            layer.derived_error = error
        return error.see

    def stored(
        self,
        site: Site,
        buffer: Buffer,
        span: Tensor,
        table: Tensor | None,
        handles: list[Activation],
        device: Host,
    ) -> None:
        """Takes a site whose values may be lossy, with the table of its scales and the saves that read it."""
        assert buffer.values is not None
        name, layers = (
            site.name,
            [layer for handle in handles for layer in self._unstored.pop(handle, [None])],
        )
        self._findings.sites[name], self._complete[name] = site, None not in layers
        self._epsilon = max(self._epsilon, torch.finfo(span.dtype).eps)
        for handle in handles:
            self._account(handle).site = name
        for layer in filter(None, layers):
            layer.site = name
        wants_curve, wants_errors = self._request.wants_curve(site), any(layers) and site.multiple
        mode, tabled = buffer.values.mode, table is not None

        def finish(picked: Tensor) -> None:
            scale = 1.0 if tabled else site.bound / site.multiple if site.bound is not None else None
            sample = curves.Sample(picked, mode, scale)
            if wants_curve:
                self._findings.curves[name] = sample.curve(site.cap)
            if wants_errors:
                self._errors[name] = sample.errors(site.multiple)

        if wants_curve or wants_errors:
            picked = curves.sample(span, buffer.values.transform, table)
            device.when_known(picked, picked.nbytes, finish)

    def add_results(self, nodes: Iterable[Node]) -> None:
        self._results.update(map(internals.sequence_number, nodes))

    def begin_backward(self, known: Iterable[Tensor]) -> None:
        """`known` are the model's parameters. The graph may show others, as FSDP's gathered ones."""
        for parameter in dict.fromkeys([*graph.parameters_behind(internals.running_node()), *known]):
            if parameter.requires_grad and internals.is_plain(parameter):
                hook = internals.register_first_hook(parameter, partial(self._take_gradient, parameter))
                self._hooks.callback(hook.remove)
        self._cancelled |= cancelled_biases(internals.running_node())
        self._in_backward = True

    def _take_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if torch.compiler.is_compiling() or not is_measurable(gradient):
            return
        if self.wants_probes or self.passes > 1:
            self._sketch.add(self._sketches, parameter, gradient)
        # Each reentrant checkpoint delivers its own part, and the parts may cancel.
        in_parts = parameter in self._lengths and parameter in self._sketches
        self._lengths[parameter] = length(self._sketches[parameter] if in_parts else gradient)

    def at_result(self, gradients: Gradients) -> None:
        """The user's pass has come to a result of the model, from which the probes can start."""
        request = self._request
        if not (self._in_backward and self.wants_probes and internals.is_running_a_node()):
            return
        if self._probes is None and request.probes is not None:
            self._probes = []
            draws: list[Draw] = []
            for probe in request.probes(list(self._findings.sites.values())):
                numbers = range(len(draws), len(draws) + 1 + probe.twice)
                draws += [Draw(probe.multiples, self._seed + (n + 1) * 0x9E3779B97F4A7C15) for n in numbers]
                self._probes.append((probe, numbers))
            if draws:
                cuts = self._results if request.short else None
                self.prober = Prober(draws, request.baseline, request.repeatable, cuts)
                self._hooks.callback(self.prober.close)
        if self.prober is not None:
            self.prober.enter(gradients)

    def abandon(self) -> None:
        self._in_backward = False
        self._hooks.close()

    def finish(self, kappa: float | None, shards: Mapping[Tensor, Tensor]) -> Findings | None:
        """None if the gradient overflowed or reached no parameter, and so shows nothing.

        `shards` gives the optimizer's parameter for any that autograd saw in its place.
        """
        self.abandon()
        self._window.drain()
        squares = {parameter: size * size for parameter, size in _on_host(self._lengths).items()}
        gradient, findings = Gradient(squares, self._epsilon, self._cancelled), self._findings
        if not 0 < gradient.total < math.inf:
            return None
        findings.kappa = kappa
        self._add_closed_forms(gradient, shards)
        if self.prober is not None:
            self._add_probes(self.prober, gradient, kappa or 1.0)
        elif self.wants_probes and self._probes is None:
            findings.obstacle = "the loss does not come from the model's output"
        return findings

    def _add_closed_forms(self, gradient: Gradient, shards: Mapping[Tensor, Tensor]) -> None:
        for reference, account in self._charges:
            charged, names = reference and reference(), account.sites()
            if charged and charged.derived_error and len(names) == 1:
                charged.site = names.pop()
            self._complete |= dict.fromkeys(names, False)  # only a probe can tell what each origin adds
        layers = [
            layer
            for layer in self._layers.values()
            if layer.site in self._errors
            or (layer.derived_error and layer.site and self._findings.sites[layer.site].multiple)
        ]
        sizes = _on_host({(id(layer), i): size for layer in layers for i, size in enumerate(layer.lengths)})
        errors: dict[str, dict[Tensor, float]] = defaultdict(lambda: defaultdict(float))
        passed_on: dict[str, float] = defaultdict(float)
        assumed = {layer.site for layer in layers if not layer.is_complete}
        derived = _on_host(
            {id(e): e.rms for layer in layers if (e := layer.derived_error) and e.rms is not None}
        )
        for layer in layers:
            lengths = [sizes[id(layer), i] for i in range(len(layer.lengths))]
            own = layer.derived_error
            error = self._errors[layer.site] if own is None else (0.0, derived.get(id(own), 0.0) ** 2)
            errors[layer.site][layer.parameter] += layer.weight_error(lengths, error)
            passed_on[layer.site] += layer.input_noise(lengths, error)
        for name, each in errors.items():
            if all(parameter in gradient.squares for parameter in each) and math.isfinite(sum(each.values())):
                relative = {shards.get(p, p): error for p, error in gradient.relative(each).items()}
                self._findings.closed_forms[name] = ClosedForm(
                    relative, gradient.noise(each), passed_on[name], self._complete[name], name not in assumed
                )

    def _is_faithful(self, prober: Prober, gradient: Gradient) -> bool:
        """Whether the gradient that the probes repeated is, by and large, the user's."""
        repeated = (prober.baseline or prober.draws[0]).sketches
        origin = {p: sketch for p, sketch in repeated.items() if p not in prober.passed}
        missed = sum(_products(origin, origin, self._sketches).values()) if prober.baseline else 0.0
        if not prober.hidden:
            missed += sum(
                s for p, s in gradient.squares.items() if p not in repeated and p not in prober.passed
            )
        if prober.baseline is not None:
            self._findings.missed = missed / gradient.total
        return self._request.short or missed <= _MOST_MISSED * gradient.total

    def _add_probes(self, prober: Prober, gradient: Gradient, kappa: float) -> None:
        findings = self._findings
        findings.opaque = prober.obstacle
        if prober.failure:
            findings.obstacle = f"a probe failed: {prober.failure}"
        elif prober.is_spoilt or not self._is_faithful(prober, gradient):
            findings.strayed = True
        elif prober.obstacle and not prober.has_run:
            findings.obstacle = f"all of the backward pass lies within {prober.obstacle}"
        if findings.obstacle or findings.strayed:
            return
        origin = self._sketches if prober.baseline is None else prober.baseline.sketches
        # Relative noise in a layer's dy becomes κ times as much in its weight's gradient.
        passed = {p: relative.tolist() for p, relative in prober.passed.items() if p in gradient.squares}
        if prober.hidden:
            mean = np.mean([relative.tolist() for relative in prober.hidden], 0).tolist()
            passed |= {p: mean for p in gradient.squares if p not in origin and p not in passed}
        for probe, numbers in self._probes or ():
            draws = [prober.draws[number] for number in numbers]
            errors: dict[Tensor, float] = defaultdict(float)
            for number, draw in zip(numbers, draws, strict=True):
                for p, square in _products(draw.sketches, draw.sketches, origin).items():
                    errors[p] += square / len(draws)
                for p, relative in passed.items():
                    errors[p] += relative[number] * kappa * gradient.squares[p] / len(draws)
            bias = sum(_products(draws[0].sketches, draws[-1].sketches, origin).values()) / gradient.total
            multiples = {
                name: multiple for name, multiple in probe.multiples.items() if name in draws[0].reached
            }
            noise = np.nan_to_num(gradient.noise(errors), nan=math.inf, posinf=math.inf)
            ratios = sorted([0.0, *gradient.relative(errors).values()])
            # np.quantile would import numpy.ma, which takes more memory than all that comet keeps.
            high = float(np.interp(0.9 * (len(ratios) - 1), range(len(ratios)), ratios))
            total = sum(errors.values())
            shares = np.array([error / total for error in errors.values() if 0 < total < math.inf])
            findings.probes.append(
                ProbeResult(
                    probe.label, multiples, noise, high, bias if probe.twice else None, float(shares @ shares)
                )
            )
        findings.direction = direction = np.zeros(SKETCH_SIZE)
        for index, sketch in enumerate(self._sketches.values()):
            part = sketch.double().cpu().numpy()
            direction[(np.arange(len(part)) + 37 * index) % SKETCH_SIZE] += part if index % 2 else -part
