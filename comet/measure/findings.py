"""What a policy asks to have measured in a step, and what it is told.

A noise has three parts: ‖δ‖²/‖g‖² over all parameters, the mean of that ratio over the parameter tensors, and
its mean over the matrices alone, by their sizes. Adam rescales every value, so the first alone would let
small gradients drown, and in the second a transformer's many biases and norms would hide its matrices.
"""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from comet.internals import nn_module
from comet.measure.curves import Array, Curve
from comet.planning.sites import Site

K = TypeVar("K")

NOISE_PARTS = 3
WHOLE, MEAN, MATRICES = range(NOISE_PARTS)

FEW_VALUES = 8
"""A gradient with fewer values often comes near zero by chance."""

_MOST_BY_CHANCE = 4.0  # a larger gradient's usual square, over that in one batch
_DROWNED = 2 / 3  # of a noisy gradient's square. A parameter at its budget stays under it in any usual batch
# Of the median parameter's mean square. In float32, what lies below it is usually rounding error.
_VANISHED = 1e-9
_MOST_IN_MEAN = 2.0  # that one tensor counts for, lest a gradient that happens to vanish rule the rest


class Probe(NamedTuple):
    label: str
    multiples: Mapping[str, float]  # by site name
    twice: bool  # a second draw shows the bias


class Probing(NamedTuple):
    choose: Callable[[list[Site]], list[Probe]]  # asked when the sites are known
    repeatable: Collection[type]
    baseline: bool  # False saves a pass, by comparing with the user's own gradient
    is_stepwise: bool  # every node starts afresh from the user's own gradient
    rounding: bool  # one more pass shows how much of each gradient is rounding error


class Request(NamedTuple):
    wants_curve: Callable[[Site], bool]
    closed_forms: bool = True
    probing: Probing | None = None
    is_rounding: Mapping[str, bool] = MappingProxyType({})  # whether a gradient is rounding error, if known
    usual_shares: Mapping[str, float] = MappingProxyType({})  # each parameter's, of the gradient's square


class ProbeResult(NamedTuple):
    label: str
    asked: Collection[str]  # the sites that it was for
    multiples: Mapping[str, float]  # of those that backward read
    noise: Array
    each: dict[str, float]  # the noise in each parameter
    high: float  # their 90th percentile
    bias: float | None
    concentration: float  # the sum of the tensors' squared shares of the noise: 1 if one has all of it
    drowned: dict[str, float]  # the errors that are most of their gradients, over those; never rescaled


@dataclass
class ClosedForm:
    """Of one site, at the multiple that it had."""

    layers: dict[Tensor, float]  # each parameter that it feeds: the error over that gradient's ‖g‖²
    each: dict[str, float]  # the same, by their names
    noise: Array  # of those errors
    passed_on: float  # relative noise that a norm hands to the layers before it
    complete: bool  # whether every consumer of the site has a closed form
    exact: bool  # whether `passed_on` rests on no assumption


@dataclass
class Findings:
    sites: dict[str, Site]
    kappa: float | None = None  # the step's cancellation, if that was seen
    # Much of what earlier passes left in `.grad`, so that noises are relative to the sum.
    cancels: bool = False
    factor: float = 1.0  # the step's own noises, over those that are stated here
    shares: dict[str, float] = field(default_factory=dict)  # each parameter's, of the gradient's square
    curves: dict[str, Curve] = field(default_factory=dict)
    closed_forms: dict[str, ClosedForm] = field(default_factory=dict)
    probes: list[ProbeResult] = field(default_factory=list)
    unreached: set[str] = field(default_factory=set)  # the sites with a consumer that the probes did not run
    is_rounding: dict[str, bool] = field(default_factory=dict)  # for each parameter that was looked at
    obstacle: str = ""  # why probes that were asked for gave nothing
    opaque: str = ""  # what probes had to step over
    # They gave nothing, since a consumer had another gradient than in the user's pass.
    has_strayed: bool = False
    is_reproduced: bool | None = None  # whether the baseline gave the user's whole gradient, if there was one
    direction: Array | None = None  # a sketch of the whole gradient, if probes were asked for

    @property
    def is_exact(self) -> bool:
        """Whether the user's own gradient, which noises are measured against, had no noise."""
        return not any(site.is_lossy for site in self.sites.values())

    def rescale(self, factor: float) -> None:
        """To what a step would have shown whose gradient had `factor` times the cancellation."""

        def scaled(noises: dict[K, float]) -> dict[K, float]:
            return {key: factor * noise for key, noise in noises.items()}

        self.factor /= factor
        for form in self.closed_forms.values():
            form.layers, form.each, form.noise = scaled(form.layers), scaled(form.each), factor * form.noise
        self.probes = [
            p._replace(
                noise=factor * p.noise,
                each=scaled(p.each),
                high=factor * p.high,
                bias=p.bias and factor * p.bias,
            )
            for p in self.probes
        ]


def _usual_size(square: float, usual: float, values: int) -> float:
    """Adam divides by a gradient's usual size, so a batch in which it happens to be small adds no noise. Only
    a gradient of few values falls far by chance.
    """
    return max(square, usual if values < FEW_VALUES else min(usual, _MOST_BY_CHANCE * square))


class Gradient:
    """The squared lengths of one backward pass's gradients, which errors are measured against."""

    def __init__(self, squares: dict[Tensor, float], names: Mapping[Tensor, str], request: Request) -> None:
        self.squares, self.total = squares, sum(squares.values())
        shapes = {p: nn_module.gathered_shape(p) for p in squares}
        values = {p: max(shape.numel(), 1) for p, shape in shapes.items()}
        self._matrices = {p: values[p] for p, shape in shapes.items() if len(shape) == 2}
        self.names = {p: names[p] for p in squares if p in names}
        outside = sorted((p for p in squares if p not in names), key=lambda p: p.shape)
        for shape, alike in groupby(outside, key=lambda p: list(p.shape)):
            self.names |= {
                p: f"parameter {n} of shape {shape} outside the model" for n, p in enumerate(alike)
            }
        means = [square / values[parameter] for parameter, square in squares.items() if square]
        least = _VANISHED * statistics.median(means) if means else 0
        self._all_sizes = {
            p: _usual_size(square, request.usual_shares.get(self.names[p], 0) * self.total, values[p])
            for p, square in squares.items()
            if square
        }
        self._is_rounding = {self.names[p]: square < least * values[p] for p, square in squares.items()}
        self.leave_out(request.is_rounding)

    def leave_out(self, is_rounding: Mapping[str, bool]) -> None:
        """Takes what probes have found, in the place of a guess from the gradient's size."""
        self._is_rounding |= is_rounding
        self._sizes = {p: size for p, size in self._all_sizes.items() if not self._is_rounding[self.names[p]]}
        self._matrix_values = sum(self._matrices.get(p, 0) for p in self._sizes)

    def shares(self) -> dict[str, float]:
        return {self.names[p]: self.squares[p] / self.total for p in self._sizes}

    def relative(self, errors: Mapping[Tensor, float]) -> dict[Tensor, float]:
        return {p: error / self._sizes[p] for p, error in errors.items() if p in self._sizes}

    def by_name(self, errors: Mapping[Tensor, float]) -> dict[str, float]:
        return {self.names[p]: noise for p, noise in self.relative(errors).items()}

    def drowned(self, errors: Mapping[Tensor, float]) -> dict[str, float]:
        """Of all but small gradients, which fall that far by chance."""
        large = (
            p for p in errors if p in self._sizes and nn_module.gathered_shape(p).numel() >= 4 * FEW_VALUES
        )
        return {self.names[p]: n for p in large if (n := errors[p] / self.squares[p]) > _DROWNED}

    def noise(self, errors: Mapping[Tensor, float]) -> Array:
        each = {p: min(ratio, _MOST_IN_MEAN) for p, ratio in self.relative(errors).items()}
        matrices = sum(self._matrices.get(p, 0) * ratio for p, ratio in each.items())
        sums = sum(errors.values()), sum(each.values()), matrices
        return np.divide(sums, (self.total, max(len(self._sizes), 1), max(self._matrix_values, 1)))
