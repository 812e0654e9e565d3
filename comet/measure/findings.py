"""What a policy asks to have measured in a step, and what it is told.

A noise has three parts: ‖δ‖²/‖g‖² over all parameters, the mean of that ratio over the parameter tensors, and
its mean over the matrices alone, by their sizes. Adam rescales every value, so the first alone would let
small gradients drown, and in the second a transformer's many biases and norms would hide its matrices.
"""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from comet.measure.curves import Array, Curve
from comet.planning.sites import Site

NOISE_PARTS = 3


class Probe(NamedTuple):
    label: str
    multiples: Mapping[str, float]  # by site name
    twice: bool  # a second draw shows the bias


class Request(NamedTuple):
    wants_curve: Callable[[Site], bool]
    closed_forms: bool = True
    probes: Callable[[list[Site]], list[Probe]] | None = None  # asked when the sites are known
    repeatable: Collection[type] = ()
    baseline: bool = True  # False saves a pass, by comparing with the user's own gradient
    short: bool = False  # stretches are cut short, to start afresh from the user's own gradient


class ProbeResult(NamedTuple):
    label: str
    multiples: Mapping[str, float]  # of the sites that backward read
    noise: Array
    high: float  # the tensors' 90th percentile
    bias: float | None
    concentration: float  # the sum of the tensors' squared shares of the noise: 1 if one has all of it


@dataclass
class ClosedForm:
    """Of one site, at the multiple that it had."""

    layers: dict[Tensor, float]  # each parameter that it feeds: the error over that gradient's ‖g‖²
    noise: Array  # of those errors
    passed_on: float  # relative noise that a norm hands to the layers before it
    complete: bool  # whether every consumer of the site has a closed form
    exact: bool  # whether `passed_on` rests on no assumption


@dataclass
class Findings:
    sites: dict[str, Site]
    kappa: float | None = None  # the step's cancellation, if that was seen
    curves: dict[str, Curve] = field(default_factory=dict)
    closed_forms: dict[str, ClosedForm] = field(default_factory=dict)
    probes: list[ProbeResult] = field(default_factory=list)
    obstacle: str = ""  # why probes that were asked for gave nothing
    opaque: str = ""  # what probes had to step over
    strayed: bool = False  # their gradient was not the user's, so they need short stretches
    missed: float | None = None  # ‖baseline - the user's gradient‖² / ‖g‖², if there was a baseline
    direction: Array | None = None  # a sketch of the whole gradient, if probes were asked for

    def rescale(self, factor: float) -> None:
        """To what a step would have shown whose gradient had `factor` times the cancellation."""
        for form in self.closed_forms.values():
            form.layers = {parameter: factor * error for parameter, error in form.layers.items()}
            form.noise = factor * form.noise
        self.probes = [
            p._replace(noise=factor * p.noise, high=factor * p.high, bias=p.bias and factor * p.bias)
            for p in self.probes
        ]


class Gradient:
    """The squared lengths of one backward pass's gradients, which errors are measured against."""

    def __init__(self, squares: dict[Tensor, float], epsilon: float, cancelled: Collection[Tensor]) -> None:
        """`epsilon` is that of the coarsest dtype that the step computed in. The `cancelled` parameters are
        known to have no gradient but noise.
        """
        self.squares = squares
        self.total = sum(squares.values())
        # A bias in front of a norm or of a softmax has no gradient but rounding, and no relative error.
        means = [square / parameter.numel() for parameter, square in squares.items() if square]
        least = max(2 * epsilon**2, 1e-9) * statistics.median(means) if means else 0
        self._alive = {
            parameter for parameter, square in squares.items() if square > least * parameter.numel()
        } - set(cancelled)
        self._matrix_values = sum(parameter.numel() for parameter in self._alive if parameter.dim() == 2)

    def relative(self, errors: Mapping[Tensor, float]) -> dict[Tensor, float]:
        return {p: error / self.squares[p] for p, error in errors.items() if p in self._alive}

    def noise(self, errors: Mapping[Tensor, float]) -> Array:
        """One tensor counts up to 2 in the means, lest a gradient that happens to vanish rule the rest."""
        each = {p: min(ratio, 2.0) for p, ratio in self.relative(errors).items()}
        matrices = sum(p.numel() * ratio for p, ratio in each.items() if p.dim() == 2)
        sums = sum(errors.values()), sum(each.values()), matrices
        return np.divide(sums, (self.total, max(len(self._alive), 1), max(self._matrix_values, 1)))
