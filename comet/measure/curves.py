"""A site's bits and error at each bound, from sending a sample of it through the codec."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from comet.codec import header
from comet.codec.backend import engine_for
from comet.codec.engine import CpuEngine
from comet.codec.layout import memory_order
from comet.codec.mapping import mapped
from comet.codec.recipe import Mode, Predictors, Recipe
from comet.rules.requirements import Transform
from comet.runtime.jobs import mapping_for

Array = NDArray[np.float64]

BOUND_GRID: Array = 2.0 ** (np.arange(-47, 1) / 4)
"""The multiples that a policy chooses among, as shares of a site's cap."""

_MEASURED = BOUND_GRID[[-33, -21, -13, -9, -5, -1]]
_SAMPLE_VALUES, _RUN = 16384, 128
_TABLE_BYTES = header.SIZE + 8 + 128


class Curve(NamedTuple):
    """At each of BOUND_GRID."""

    bits: Array  # a value
    error: Array  # mean square, in the rule's units; it never falls


def sample(source: Tensor, transform: Transform | None, table: Tensor | None) -> Tensor:
    """Scattered runs of the values as they are coded, and of their scales: shape (2, runs, run)."""
    order = memory_order(source.stride())
    order = tuple(sorted(order, key=lambda dim: source.shape[dim] > 1))  # the last is one with values
    length = min(source.shape[order[-1]], _RUN)

    def runs(tensor: Tensor) -> Tensor:
        return tensor.permute(order).unfold(-1, length, length)

    values = runs(source)
    total, wanted = values.numel() // length, _SAMPLE_VALUES // length
    places = np.arange(total) if total <= wanted else np.random.default_rng(0).integers(total, size=wanted)
    indices = torch.from_numpy(np.stack(np.unravel_index(np.sort(places), values.shape[:-1])))
    index = tuple(indices.to(source.device, non_blocking=True))
    picked = mapped(
        engine_for(source.device), values[index].contiguous(), mapping_for(transform, source.dtype)
    )
    units = torch.ones_like(picked) if table is None else runs(table.expand_as(source))[index]
    return torch.stack([picked.float(), units.float()])


def _errors(x: Tensor, mode: Mode, multiple: float) -> Tensor:
    CpuEngine().round_trip(x, Recipe(mode, multiple), y := torch.empty_like(x))
    return y.sub_(x)


def _bits(x: Tensor, mode: Mode, multiple: float) -> float:
    """For each value."""
    stream = CpuEngine().encode(x, Recipe(mode, multiple, predictors=Predictors.NONE | Predictors.LEFT))
    return 8 * max(len(stream) - _TABLE_BYTES, 0) / x.numel()


def _along_grid(measured: Array) -> Array:
    """Linear in the logarithm of the bound, and so on below the lowest that was measured."""
    known, wanted = np.log2(_MEASURED), np.log2(BOUND_GRID)
    slope = (measured[1] - measured[0]) / (known[1] - known[0])
    return np.asarray(np.interp(wanted, known, measured) + slope * np.minimum(wanted - known[0], 0))


class Sample:
    """`scale` is the tensor's mean magnitude as the codec found it, where that is the unit."""

    def __init__(self, picked: Tensor, mode: Mode, scale: float | None) -> None:
        values, units = picked
        if scale is None:
            scale = float(values.nan_to_num(0, 0, 0).abs().mean())
        self._units = units * max(scale, 1e-30)
        self._values = (values / self._units).nan_to_num_(0, 0, 0)
        self._mode = mode

    def errors(self, multiple: float) -> tuple[float, float]:
        """The quantizer's mean square error: in the rule's units, and in the tensor's own."""
        error = _errors(self._values, self._mode, multiple).double()
        return float(error.square().mean()), float(error.mul_(self._units).square().mean())

    def curve(self, cap: float) -> Curve:
        trials = [(self._values, self._mode, cap * share) for share in _MEASURED]
        bits = _along_grid(np.array([_bits(*trial) for trial in trials]))
        # The floor stands for the values that a sample of a sparse tensor has missed.
        errors = (
            np.array([float(_errors(*trial).square().mean()) for trial in trials])
            + 1e-5 * (cap * _MEASURED) ** 2
        )
        error = np.exp(_along_grid(np.log(errors)))
        return Curve(np.minimum.accumulate(bits), np.maximum.accumulate(error))
