"""One measured step: what is gathered in its forward and backward pass, and the findings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.measure import closed_forms, curves, graph, probes
from comet.measure.closed_forms import Layer, length
from comet.measure.findings import ClosedForm, Findings, Gradient, Probe, ProbeResult, Request
from comet.measure.probes import Sketches
from comet.measure.sketch import Sketcher
from comet.planning.plan import Buffer
from comet.planning.sites import Site
from comet.rules.requirements import Values
from comet.runtime.devices import Host
from comet.runtime.handle import Activation, Perturbation
from comet.runtime.window import Window

K = TypeVar("K")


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


class MeasuredStep:
    def __init__(self, request: Request, window: Window, seed: int, obstacle: str) -> None:
        """`obstacle` is what the model itself has against probes, if anything."""
        self.perturbation: Perturbation | None = None  # set while a probe runs
        self._request, self._window, self._seed = request, window, seed
        self._findings = Findings({}, obstacle=obstacle if request.probes else "")
        self._errors: dict[str, tuple[float, float]] = {}
        self._complete: dict[str, bool] = {}
        self._unstored: WeakKeyDictionary[Activation, Layer] = WeakKeyDictionary()
        self._layers: dict[int, Layer] = {}  # those that the user's backward has been through
        self._hooks = ExitStack()
        self._in_backward = False
        self._epsilon = 0.0
        self._sketch = Sketcher()
        self._lengths: dict[Tensor, Tensor] = {}
        self._sketches: Sketches = {}
        self._baseline: Sketches = {}
        self._draws: list[tuple[Probe, set[str], list[Sketches]]] = []

    @property
    def wants_probes(self) -> bool:
        return self._request.probes is not None and not self._findings.obstacle

    def found(self, node: Node, slot: str, handle: Activation, parameter: Tensor) -> None:
        """Takes a consumer whose values enter the parameter's gradient."""
        required = handle.consumer and handle.consumer.requirement
        if self._request.closed_forms and isinstance(required, Values):
            self._unstored[handle] = closed_forms.watch(
                node, slot, handle.held, required, parameter, self._take_layer
            )

    def _take_layer(self, layer: Layer) -> bool:
        taken = self._in_backward and self.perturbation is None
        if taken:
            self._layers[id(layer)] = layer
        return taken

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
        name, layers = site.name, [self._unstored.pop(handle, None) for handle in handles]
        self._findings.sites[name], self._complete[name] = site, None not in layers
        self._epsilon = max(self._epsilon, torch.finfo(span.dtype).eps)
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

    def begin_backward(self, gradients: Sequence[Tensor | None] | None, known: Iterable[Tensor]) -> None:
        """`gradients` are those of the running node's outputs, if it has yet to run and ends the region."""
        node, request = internals.running_node(), self._request
        probing = self.wants_probes and gradients is not None
        parameters, obstacle = graph.survey(node, request.repeatable if probing else None)
        if self.wants_probes:
            self._findings.obstacle = (
                obstacle if probing else "the loss does not come from the model's output"
            )
        if self.wants_probes and parameters:
            assert gradients is not None
            self._probe(node, gradients, parameters)
        watched = [
            p for p in dict.fromkeys([*parameters, *known]) if p.requires_grad and internals.is_plain(p)
        ]
        self._hooks.enter_context(probes.gradient_hooks(watched, self._take_gradient))
        self._in_backward = True

    def _take_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if probes.is_measurable(gradient):
            self._lengths[parameter] = length(gradient)
            if self._draws:
                self._sketches[parameter] = self._sketch(gradient)

    def _probe(self, node: Node, gradients: Sequence[Tensor | None], parameters: list[Tensor]) -> None:
        assert self._request.probes is not None
        wanted = self._request.probes(list(self._findings.sites.values()))
        if not wanted:
            return

        def run(multiples: Mapping[str, float], reached: set[str]) -> Sketches:
            self._seed += 0x9E3779B97F4A7C15
            self.perturbation = Perturbation(multiples, self._seed, reached)
            return probes.repeat_backward(node, gradients, parameters, self._sketch)

        try:
            with probes.harmless(parameters):
                baseline, draws = run({}, set()) if self._request.baseline else {}, []
                for probe in wanted:
                    reached: set[str] = set()
                    draws.append(
                        (probe, reached, [run(probe.multiples, reached) for _ in range(1 + probe.twice)])
                    )
            self._baseline, self._draws = baseline, draws
        except (RuntimeError, MemoryError) as error:  # the user's own pass may well go through
            self._findings.obstacle = (
                f"a probe failed: {str(error).splitlines()[0] if str(error) else error!r}"
            )
        finally:
            self.perturbation = None
            if not self._draws:
                self._sketch = Sketcher()  # lets its signs go

    def abandon(self) -> None:
        self._in_backward = False
        self._hooks.close()

    def finish(self) -> Findings | None:
        """None if the gradient overflowed or reached no parameter, and so shows nothing."""
        self.abandon()
        self._window.drain()
        squares = {parameter: size * size for parameter, size in _on_host(self._lengths).items()}
        gradient = Gradient(squares, self._epsilon)
        if not 0 < gradient.total < math.inf:
            return None
        self._add_closed_forms(gradient)
        if self._draws:
            self._add_probes(gradient)
        return self._findings

    def _add_closed_forms(self, gradient: Gradient) -> None:
        layers = [layer for layer in self._layers.values() if layer.site in self._errors]
        sizes = _on_host({(id(layer), i): size for layer in layers for i, size in enumerate(layer.lengths)})
        errors: dict[str, dict[Tensor, float]] = defaultdict(lambda: defaultdict(float))
        passed_on: dict[str, float] = defaultdict(float)
        for layer in layers:
            lengths, error = (
                [sizes[id(layer), i] for i in range(len(layer.lengths))],
                self._errors[layer.site],
            )
            errors[layer.site][layer.parameter] += layer.weight_error(lengths, error)
            passed_on[layer.site] += layer.input_noise(lengths, error)
        for name, each in errors.items():
            if all(parameter in gradient.squares for parameter in each) and math.isfinite(sum(each.values())):
                form = ClosedForm(
                    gradient.relative(each), gradient.noise(each), passed_on[name], self._complete[name]
                )
                self._findings.closed_forms[name] = form

    def _add_probes(self, gradient: Gradient) -> None:
        """They count only if the gradient that they repeated is, by and large, the user's."""
        origin = self._baseline or self._sketches
        missed = sum(_products(origin, origin, self._sketches).values())
        missed += sum(square for p, square in gradient.squares.items() if p not in self._draws[0][2][0])
        if not missed <= 0.25 * gradient.total:
            self._findings.obstacle = "much of the gradient does not pass through one output of the model"
            return
        self._findings.missed = missed / gradient.total if self._baseline else None
        for probe, reached, draws in self._draws:
            each = [_products(draw, draw, origin) for draw in draws]
            errors = {p: sum(squares[p] for squares in each) / len(each) for p in each[0]}
            bias = sum(_products(draws[0], draws[1], origin).values()) if probe.twice else None
            multiples = {name: multiple for name, multiple in probe.multiples.items() if name in reached}
            noise = np.nan_to_num(gradient.noise(errors), nan=math.inf, posinf=math.inf)
            share = None if bias is None else bias / gradient.total
            high = float(np.quantile([0.0, *gradient.relative(errors).values()], 0.9))
            total = sum(errors.values())
            shares = np.array([error / total for error in errors.values() if 0 < total < math.inf])
            result = ProbeResult(probe.label, multiples, noise, high, share, float(shares @ shares))
            self._findings.probes.append(result)
        self._findings.direction = direction = np.zeros(512)
        for index, parameter in enumerate(origin):
            part = origin[parameter].double().cpu().numpy()
            direction[(np.arange(len(part)) + 37 * index) % 512] += part if index % 2 else -part
