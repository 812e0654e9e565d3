"""Units for bounds, found on the tensor's device with one or two launches and no wait (src/statistics.h).

Every unit is finite and at least `LEAST_UNIT`, under which all values but zeros are stored exactly.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from comet import _native
from comet.codec.backend import engine_for
from comet.codec.layout import remembered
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
        inner = _joined(sorted(inner, key=lambda pair: -pair[1]), 2)
    numbers = tuple(chain(*_joined(outer, 3), *inner))
    return numbers if len(numbers) == 10 else None


def _matrices(x: Tensor, dims: tuple[int, ...], in_any_order: bool) -> tuple[Tensor, tuple[int, ...]]:
    """`x`, or a copy if its strides are too many, as matrices over `dims`."""
    if not x.untyped_storage().nbytes():
        raise RuntimeError("the memory of a tensor that autograd saved has been freed")
    if (geometry := _geometry(x.shape, x.stride(), dims, in_any_order)) is not None:
        return x, geometry
    last = tuple(range(x.dim() - len(dims), x.dim()))
    return _matrices(x.movedim(dims, last).contiguous(), last, in_any_order)


def _measured(job: _native.DeviationJob | _native.AttentionJob, x: Tensor, shape: Sequence[int]) -> Tensor:
    units = torch.empty(shape, dtype=real_dtype(x.dtype), device=x.device)
    engine_for(x.device).measure(job, units)
    return units


def deviations(x: Tensor, dims: Sequence[int], spread: Spread | None = None) -> Tensor:
    """σ over `dims`, which are not negative and stay with size 1. Past 8,192 values it is a sample's."""
    values, geometry = _matrices(x, tuple(dims), in_any_order=True)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    known, address, sharing, epsilon = Known.NOTHING, 0, 1, 0.0
    if spread is not None:
        statistics = spread.statistics.to(x.device, real_dtype(x.dtype)).contiguous()
        sharing, rest = divmod(geometry[0] * geometry[2] * geometry[4], statistics.numel())
        if rest:
            raise ValueError(f"{statistics.numel()} statistics do not fit units of shape {shape}")
        known, address, epsilon = spread.known, statistics.data_ptr(), spread.epsilon
    job = _native.DeviationJob(
        (values.data_ptr(), geometry), DTYPE_CODES[x.dtype], known, address, sharing, epsilon
    )
    return _measured(job, x, shape)


def attention_units(q: Tensor, k: Tensor, v: Tensor, tokens: int, scale: float) -> tuple[Tensor, ...]:
    """Of q, k and v, which have one dtype and device. `tokens` is their dimension, counted from the end."""
    operands = [_matrices(x, (x.dim() + tokens, x.dim() - 1), in_any_order=False) for x in (q, k, v)]
    of_q, of_k, of_v = ((x.data_ptr(), geometry) for x, geometry in operands)
    job = _native.AttentionJob(of_q, of_k, of_v, DTYPE_CODES[q.dtype], abs(scale))
    units = _measured(job, q, [job.reals()])
    return units[0], units[1], units[2]
