"""What is measured of saved tensors, on their device, with one or two launches and no wait.

Every unit is finite and at least `LEAST_UNIT`, under which all values but zeros are stored exactly.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import chain
from math import prod

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import Engine
from comet.codec.layout import WHOLE, Layout, is_dense, remembered
from comet.codec.recipe import DTYPE_CODES, real_dtype

LEAST_UNIT = _native.LEAST_UNIT


class Known(IntEnum):
    NOTHING = 0
    VARIANCE = 1
    INVERSE = 2  # 1/√(variance + epsilon)


class Reading(IntEnum):
    """What reads a softmax. Its values are probabilities for the first, and else their logarithms."""

    ATTENTION_WEIGHTS = 0
    CLASS_LABELS = 1
    SOFT_TARGETS = 2


Spread = tuple[Known, Tensor, float]
"""What a norm has saved, contiguous and in the codec's real type, and its epsilon. Adjacent units may share a
statistic, as the channels of a group do.
"""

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


def _address(x: Tensor) -> int:
    if x.nbytes and not x.untyped_storage().nbytes():
        raise RuntimeError("the memory of a tensor that autograd saved has been freed")
    return x.data_ptr()


def _measured(engine: Engine, job: "_native._Measurement", x: Tensor, shape: Sequence[int]) -> Tensor:
    results = torch.empty(shape, dtype=real_dtype(x.dtype), device=x.device)
    engine.measure(job, results)
    return results


@lru_cache(maxsize=1024)
def _along(
    shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...], /
) -> tuple[tuple[int, ...] | None, tuple[int, ...], int]:
    """The geometry of the matrices over `dims`, and the shape and size of a table with an entry for each."""
    table = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    return _geometry(shape, strides, dims, True), table, prod(table)


def deviations(engine: Engine, x: Tensor, dims: Sequence[int], spread: Spread | None = None) -> Tensor:
    """σ over `dims`, which are not negative and stay with size 1. Of many values, it is a sample's."""
    values, (geometry, shape, entries) = x, _along(x.shape, x.stride(), (*dims,))
    if geometry is None:
        values, geometry = _matrices(x, tuple(dims), in_any_order=True)
    known = _NOTHING_KNOWN
    if spread is not None:
        statistics = spread[1]
        if entries % (count := statistics.nbytes // statistics.itemsize):
            raise ValueError(f"{count} statistics do not fit a table of {entries}")
        known = _native.NormSpread(spread[0], statistics.data_ptr(), entries // count, spread[2])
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


def new_tally(device: torch.device) -> Tensor:
    """A GPU's scratch for `softmax_unit`, which any number of calls on one CUDA stream can share."""
    return torch.zeros(_native.TALLY_BYTES, dtype=torch.uint8, device=device)


@remembered
def _rows_along(shape: tuple[int, ...], strides: tuple[int, ...], dim: int) -> tuple[int, int] | None:
    return (
        (Layout.dense(shape, strides).axis([dim % len(shape)]) or WHOLE) if is_dense(shape, strides) else None
    )


def softmax_unit(engine: Engine, x: Tensor, dim: int, reading: Reading, tally: Tensor | None) -> Tensor:
    """The unit of the bound on a softmax along `dim`. src/confidence.h defines it."""
    if (axis := _rows_along(x.shape, x.stride(), dim)) is None:
        return softmax_unit(engine, x.contiguous(), dim, reading, tally)
    shared = 0 if tally is None else tally.data_ptr()
    job = _native.ConfidenceJob(_address(x), x.numel(), DTYPE_CODES[x.dtype], axis, reading, shared)
    return _measured(engine, job, x, ())
