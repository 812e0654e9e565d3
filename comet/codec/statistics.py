"""What is measured of saved tensors, on their device, with one or two launches and no wait.

Every unit is finite and at least `LEAST_UNIT`, under which all values but zeros are stored exactly.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import Engine, Measurement
from comet.codec.layout import Layout, is_dense, remembered
from comet.codec.recipe import DTYPE_CODES, real_dtype

LEAST_UNIT = _native.LEAST_UNIT


class Known(IntEnum):
    NOTHING = 0
    VARIANCE = 1
    INVERSE = 2  # 1/√(variance + epsilon)


class Spread(NamedTuple):
    """What a norm has saved. Adjacent units may share a statistic, as the channels of a group do."""

    known: Known
    statistics: Tensor
    epsilon: float = 0.0


_NOTHING_KNOWN = _native.NormSpread(Known.NOTHING, 0, 1, 0)


def usable(units: Tensor) -> Tensor:
    """In place, for units that torch has computed."""
    return units.nan_to_num_(0, 0, 0).clamp_min_(LEAST_UNIT)


def _joined(dimensions: Sequence[tuple[int, int]], wanted: int) -> list[tuple[int, int]]:
    """The same (size, stride) pairs in as few as possible, padded to `wanted`."""
    joined: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = joined[-1][0] * size, stride
        elif size > 1:
            joined.append((size, stride))
    return [(1, 0)] * (wanted - len(joined)) + joined


@remembered
def _geometry(
    shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...], in_any_order: bool
) -> tuple[int, ...] | None:
    pairs = list(zip(shape, strides, strict=True))
    outer, inner = [pair for dim, pair in enumerate(pairs) if dim not in dims], [pairs[dim] for dim in dims]
    if in_any_order:
        inner = _joined(sorted((pair for pair in inner if pair[1]), key=lambda pair: -pair[1]), 2)
    numbers = tuple(chain(*_joined(outer, 3), *inner))
    return numbers if len(numbers) == 10 else None


def _matrices(x: Tensor, dims: tuple[int, ...], in_any_order: bool) -> tuple[Tensor, tuple[int, ...]]:
    """`x`, or a copy if its strides are too many, as matrices over `dims`."""
    if (geometry := _geometry(x.shape, x.stride(), dims, in_any_order)) is not None:
        return x, geometry
    last = tuple(range(x.dim() - len(dims), x.dim()))
    return _matrices(x.movedim(dims, last).contiguous(), last, in_any_order)


def is_freed(x: Tensor | None) -> bool:
    """Sharding and offloading libraries free a tensor's memory in place, and fill it again for backward."""
    return x is not None and not x.untyped_storage().nbytes() and x.numel() > 0


def _address(x: Tensor | None) -> int:
    if is_freed(x):
        raise RuntimeError("the memory of a tensor that autograd saved has been freed")
    return 0 if x is None else x.data_ptr()


def _table(table: Tensor, x: Tensor) -> Tensor:
    return table.to(x.device, real_dtype(x.dtype)).contiguous()


def _native_spread(spread: Spread, statistics: Tensor, entries: int) -> _native.NormSpread:
    sharing, rest = divmod(entries, statistics.numel())
    if rest:
        raise ValueError(f"{statistics.numel()} statistics do not fit a table of {entries}")
    return _native.NormSpread(spread.known, _address(statistics), sharing, spread.epsilon)


def _measured(engine: Engine, job: Measurement, x: Tensor, shape: Sequence[int]) -> Tensor:
    results = torch.empty(shape, dtype=real_dtype(x.dtype), device=x.device)
    engine.measure(job, results)
    return results


def deviations(engine: Engine, x: Tensor, dims: Sequence[int], spread: Spread | None = None) -> Tensor:
    """σ over `dims`, which are not negative and stay with size 1. Of many values, it is a sample's."""
    values, geometry = _matrices(x, tuple(dims), in_any_order=True)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    known = _NOTHING_KNOWN
    if spread is not None:
        statistics = _table(spread.statistics, x)
        known = _native_spread(spread, statistics, prod(shape))
    job = _native.DeviationJob((_address(values), geometry), DTYPE_CODES[x.dtype], known)
    return _measured(engine, job, x, shape)


def prepared_deviations(
    layout: Layout, dtype: torch.dtype, dims: tuple[int, ...], known: Known, sharing: int, epsilon: float
) -> _native.DeviationJob | None:
    """`deviations` of a dense tensor, without its addresses, if the table comes out in the coding order."""
    outer = [dim for dim in layout.order if dim not in dims and layout.shape[dim] > 1]
    geometry = _geometry(layout.shape, layout.strides, dims, True)
    if geometry is None or outer != sorted(outer):
        return None
    return _native.DeviationJob(
        (0, geometry), DTYPE_CODES[dtype], _native.NormSpread(known, 0, sharing, epsilon)
    )


def attention_units(engine: Engine, qkv: Sequence[Tensor], tokens: int, scale: float) -> tuple[Tensor, ...]:
    """Of q, k and v, which have one dtype and device, and their memory. `tokens` is counted from the end."""
    operands, copies = [], []
    for x in qkv:
        dims = x.ndim + tokens, x.ndim - 1
        if (geometry := _geometry(x.shape, x.stride(), dims, False)) is None:
            x, geometry = _matrices(x, dims, in_any_order=False)
            copies.append(x)
        operands.append((x.data_ptr(), geometry))
    q, k, v = operands
    job = _native.AttentionJob(q, k, v, DTYPE_CODES[x.dtype], abs(scale))
    results = _measured(engine, job, x, [job.reals()])
    return results[0], results[1], results[2]


class Norm(NamedTuple):
    """A batch or group norm. `weight` and `bias` have a value for each channel."""

    per_sample: bool
    means: Tensor  # as many as the spread's statistics
    spread: Spread
    weight: Tensor | None
    bias: Tensor | None


class Lines(NamedTuple):
    """z = scales · x + shifts, unless any of `mismatches` is set. A unit of x moves z by at most 1."""

    scales: Tensor
    shifts: Tensor
    units: Tensor
    mismatches: Tensor


@remembered
def line_shape(shape: tuple[int, ...], strides: tuple[int, ...], per_sample: bool) -> tuple[int, ...] | None:
    """Of a norm's tables of scales and shifts, or None unless they run along one axis of a dense tensor."""
    lines = (shape[0] if per_sample else 1, shape[1], *[1] * (len(shape) - 2))
    in_order = lines[0] == 1 or strides[0] > strides[1]
    fits = in_order and is_dense(shape, strides) and Layout.dense(shape, strides).axis_of(lines) is not None
    return lines if fits else None


def norm_lines(engine: Engine, x: Tensor, z: Tensor, norm: Norm) -> Lines | None:
    """None if the tensors' shapes or layouts rule it out, or one is not at hand."""
    if any(map(is_freed, (x, z, norm.means, norm.spread.statistics, norm.weight, norm.bias))):
        return None
    if (x.shape, x.stride(), x.dtype, x.device) != (z.shape, z.stride(), z.dtype, z.device):
        return None
    if (shape := line_shape(x.shape, x.stride(), norm.per_sample)) is None:
        return None
    axis, channels = Layout.dense(x.shape, x.stride()).axis_of(shape), x.shape[1]
    weight, bias = (None if table is None else _table(table, x) for table in (norm.weight, norm.bias))
    fitting = all(table is None or table.numel() == channels for table in (weight, bias))
    means, statistics = _table(norm.means, x), _table(norm.spread.statistics, x)
    if axis is None or not (fitting and means.numel() == statistics.numel()):
        return None
    job = _native.AffineJob(
        _address(x), _address(z), x.numel(), DTYPE_CODES[x.dtype], axis, channels,
        _address(weight), _address(bias), _address(means), _native_spread(norm.spread, statistics, axis[1]),
    )  # fmt: skip
    results = _measured(engine, job, x, [job.reals()])
    scales, shifts, units = results[: 3 * axis[1]].view(3, *shape).unbind()
    return Lines(scales, shifts, units, results[3 * axis[1] :])
