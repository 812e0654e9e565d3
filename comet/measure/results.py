"""Turns the sketches that a step's probes have left into noises."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from comet.measure.curves import Array
from comet.measure.findings import Findings, Gradient, Probe, ProbeResult, Probing
from comet.measure.probes import Draw, Prober
from comet.measure.sketch import SKETCH_SIZE, Sketches
from comet.planning.sites import Site

K = TypeVar("K")

_SEED_STEP = 0x9E3779B97F4A7C15
_RESCALED = 0.7  # it is far from any power of two, so every product is rounded differently
# A gradient that moves by this share of its square when only the roundings change is rounding error. In
# BERT and ViT, the keys' biases move by 0.27 or more, and every other gradient by under 0.003.
_ROUNDING = 0.15
_SAME_LOSS = 0.01  # of the whole gradient's square, which is far above bfloat16's rounding
_SAME = 1e-4  # of a gradient's square, under which a baseline has reproduced it


def on_host(scalars: Mapping[K, Tensor]) -> dict[K, float]:
    """With one wait for each device."""
    numbers: dict[K, float] = {}
    for kind in dict.fromkeys((scalar.device, scalar.dtype) for scalar in scalars.values()):
        keys = [key for key, scalar in scalars.items() if (scalar.device, scalar.dtype) == kind]
        numbers |= zip(keys, torch.stack([scalars[key] for key in keys]).tolist(), strict=True)
    return numbers


def _products(first: Sketches, second: Sketches, origin: Sketches) -> dict[Tensor, float]:
    """⟨first - origin, second - origin⟩ for each parameter. A loss scale could overflow float32."""
    both = (p for p in origin if p in first and p in second)
    return on_host({p: (first[p] - origin[p]).double().dot((second[p] - origin[p]).double()) for p in both})


def _direction(sketches: Sketches) -> Array:
    direction = np.zeros(SKETCH_SIZE)
    for index, sketch in enumerate(sketches.values()):
        part = sketch.double().cpu().numpy()
        direction[(np.arange(len(part)) + 37 * index) % SKETCH_SIZE] += part if index % 2 else -part
    return direction


class ProbeRun:
    """The probes of one step."""

    def __init__(
        self, probes: Sequence[Probe], probing: Probing, seed: int, sites: Iterable[Site], is_split: bool
    ) -> None:
        draws: list[Draw] = []
        self._probes: list[tuple[Probe, range]] = []  # with the numbers of their draws
        for probe in probes:
            numbers = range(len(draws), len(draws) + 1 + probe.twice)
            draws += [Draw(probe.multiples, seed + (number + 1) * _SEED_STEP) for number in numbers]
            self._probes.append((probe, numbers))
        # A result that its op reads again, as attention does, brings the forward pass's rounding error along.
        waiting = {
            site.name: site.multiple for site in sites if site.known and site.waiting_bytes is not None
        }
        self._rescaled = Draw(waiting, seed, _RESCALED) if probing.rounding else None
        self.prober = Prober([*draws, self._rescaled] if self._rescaled else draws, probing, is_split)

    def add_to(self, findings: Findings, gradient: Gradient, users: Sketches) -> None:
        """`users` are the sketches of the user's own gradient."""
        prober = self.prober
        findings.opaque = prober.obstacle
        if prober.failure:
            findings.obstacle = f"a probe failed: {prober.failure}"
        elif prober.is_spoilt or prober.fidelity.has_strayed:
            findings.has_strayed = True
        elif prober.obstacle and not prober.has_run:
            findings.obstacle = f"all of the backward pass lies within {prober.obstacle}"
        elif prober.is_split and prober.baseline is not None:
            missed = _products(prober.baseline.sketches, prober.baseline.sketches, users)
            if sum(missed.values()) > _SAME_LOSS * gradient.total:
                findings.obstacle = "the inputs' and the parameters' gradients come from different losses"
        if findings.obstacle or findings.has_strayed:
            findings.is_reproduced = False
            return
        origin = users if prober.baseline is None else prober.baseline.sketches
        terms = on_host(prober.terms)
        if self._rescaled is not None and findings.is_exact:
            moved = _products(self._rescaled.sketches, self._rescaled.sketches, origin)
            # Rounding to nearest leaves a twelfth of ε², and two passes differ by twice that.
            for p, size in terms.items():
                moved[p] = max(float(prober.passed[p][-1]), prober.epsilon**2 / 6) * size * size
            sizes = {p: gradient.squares.get(p, 0) for p in moved}
            findings.is_rounding = {
                gradient.names[p]: moved[p] > _ROUNDING * s for p, s in sizes.items() if s
            }
            gradient.leave_out(findings.is_rounding)
        if prober.baseline is not None:
            missed = gradient.relative(_products(origin, origin, users))
            findings.is_reproduced = not prober.obstacle and max(missed.values(), default=1) < _SAME
        passed = self._passed(gradient, findings.kappa or 1.0, terms)
        findings.probes = [self._result(*each, gradient, origin, passed) for each in self._probes]
        findings.direction = _direction(users)

    def _passed(self, gradient: Gradient, kappa: float, terms: dict[Tensor, float]) -> dict[Tensor, Array]:
        """Each draw's error in the parameters behind opaque nodes. Relative noise in a layer's dy becomes κ
        times as much in its weight's gradient. A bias or a scale sums the errors of all its `terms`.
        """
        prober = self.prober
        passed = {p: np.array(each.tolist()) for p, each in prober.passed.items() if p in gradient.squares}
        errors = {
            p: each * max(kappa * gradient.squares[p], terms.get(p, 0) ** 2) for p, each in passed.items()
        }
        for p in errors.keys() & prober.summed.keys():
            errors[p] = np.maximum(errors[p], prober.summed[p].tolist())
        return errors

    def _result(
        self, probe: Probe, numbers: range, gradient: Gradient, origin: Sketches, passed: dict[Tensor, Array]
    ) -> ProbeResult:
        draws = [self.prober.draws[number] for number in numbers]
        errors: dict[Tensor, float] = defaultdict(float)
        for draw in draws:
            for p, square in _products(draw.sketches, draw.sketches, origin).items():
                if p in gradient.squares:
                    errors[p] += square / len(draws)
        for p, by_draw in passed.items():
            errors[p] += float(by_draw[numbers].mean())
        bias = None
        if probe.twice:
            bias = sum(_products(draws[0].sketches, draws[1].sketches, origin).values()) / gradient.total
        multiples = {name: multiple for name, multiple in probe.multiples.items() if name in draws[0].reached}
        noise = np.nan_to_num(gradient.noise(errors), nan=math.inf, posinf=math.inf)
        each = gradient.by_name(errors)
        ratios = sorted([0.0, *each.values()])
        # np.quantile would import numpy.ma, which takes more memory than all that comet keeps.
        high = float(np.interp(0.9 * (len(ratios) - 1), range(len(ratios)), ratios))
        total = sum(errors.values())
        shares = np.array([error / total for error in errors.values() if 0 < total < math.inf])
        concentration, drowned = float(shares @ shares), gradient.drowned(errors)
        return ProbeResult(
            probe.label, probe.multiples, multiples, noise, each, high, bias, concentration, drowned
        )
