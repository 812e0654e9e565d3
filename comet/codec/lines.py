"""A batch or group norm as a line for each channel, and the gaps that keep its activation's gate.

src/affine.h has the arithmetic.
"""

from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import Engine
from comet.codec.layout import Axis, Layout, is_dense
from comet.codec.recipe import DTYPE_CODES, real_dtype
from comet.codec.statistics import Spread

SCALES, SHIFTS, UNITS, _CENTRES, _ROWS = range(5)
"""The rows of a table of lines: z = scales · x + shifts, and a unit of x moves z by at most 1."""


@lru_cache(maxsize=1024)
def line_shape(shape: tuple[int, ...], strides: tuple[int, ...], per_sample: bool) -> tuple[int, ...] | None:
    """Of a norm's tables of scales and shifts, or None unless they run along one axis of a dense tensor."""
    lines = (shape[0] if per_sample else 1, shape[1], *[1] * (len(shape) - 2))
    in_order = lines[0] == 1 or strides[0] > strides[1]
    fits = in_order and is_dense(shape, strides) and Layout.dense(shape, strides).axis_of(lines) is not None
    return lines if fits else None


def norm_lines(
    engine: Engine,
    x: Tensor,
    per_sample: bool,
    spread: Spread,
    means: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor | None:
    """The table for a norm of `x`, or None if a shape or a layout rules it out, or memory has been freed."""
    if (shape := line_shape(x.shape, x.stride(), per_sample)) is None:
        return None
    real, entries, count = real_dtype(x.dtype), shape[0] * shape[1], means.nbytes // means.itemsize
    if not count or entries % count or (weight is not None and not weight.untyped_storage().nbytes()):
        return None
    tables: tuple[Tensor | None, ...] = ()  # alive until the launch
    addresses: tuple[int, ...] = ()
    for table, size in ((weight, shape[1]), (bias, shape[1]), (means, count), (spread[1], count)):
        address = 0
        if table is not None:
            if (
                table.nbytes != size * table.itemsize
                or table.is_cpu != x.is_cpu
                or not (address := table.data_ptr())
            ):
                return None
            if table.dtype is not real or not table.is_contiguous():
                table = table.detach().to(real).contiguous()
                address = table.data_ptr()
        tables, addresses = (*tables, table), (*addresses, address)
    known = _native.NormSpread(spread[0], addresses[3], entries // count, spread[2])
    lines = torch.empty((_ROWS, *shape), dtype=real, device=x.device)
    engine.measure(
        _native.LinesJob(
            entries, DTYPE_CODES[x.dtype], shape[1], addresses[0], addresses[1], addresses[2], known
        ),
        lines,
    )
    return lines


class GapMap(IntEnum):
    OPEN = 0  # from x to x with gaps, and the others from that
    INPUT = 1
    OUTPUT = 2  # strictly on its side of each threshold
    CLAMPED = 3
    LEAKY = 4


class GapLayout(NamedTuple):
    size: int
    dtype: int
    axis: Axis
    thresholds: tuple[float, float, float, float]  # rounded to the dtype, and their inner neighbours there


@lru_cache(maxsize=256)
def gap_layout(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    lines: tuple[int, ...],
    thresholds: tuple[float, float],
    /,
) -> GapLayout | None:
    """For a dense tensor and the shape of its table of lines. None if the dtype cannot hold a threshold,
    since a backward kernel may then compare in another type.
    """
    ends = torch.tensor(thresholds, dtype=dtype, device="cpu")
    if tuple(ends.tolist()) != thresholds or not ends[0].isfinite():
        return None
    # Zero's own neighbours are subnormal, and a kernel may flush those to zero.
    above, below = (
        inner if abs(inner) > 1e-36 else 1e-36 * sign
        for inner, sign in zip(ends.nextafter(ends.flip(0)).tolist(), (1, -1), strict=True)
    )
    axis = Layout.dense(shape, strides).axis_of(lines[1:])
    assert axis is not None
    return GapLayout(prod(shape), DTYPE_CODES[dtype], axis, (*thresholds, above, below))


class Gaps:
    """They suit a stream whose bound is at most `unit` times `bounds`, which has an entry for each line."""

    __slots__ = ("_fields", "tables")

    def __init__(self, layout: GapLayout, lines: Tensor, bounds: Tensor, unit: float) -> None:
        self.tables = lines, bounds
        self._fields = *layout[:3], lines.data_ptr(), bounds.data_ptr(), unit, layout.thresholds

    def apply(
        self,
        engine: Engine,
        gap_map: GapMap,
        values: Tensor,
        sides: Tensor,
        results: Tensor,
        leak: float = 0.0,
    ) -> Tensor:
        """All three have one dense layout. To open the gaps, `sides` are the norm's output or its clamp.
        Otherwise they are the decoded values, which `values` may be a perturbed copy of. `leak` is
        the slope of GapMap.LEAKY where the gate is closed.
        """
        address = values.data_ptr()
        engine.measure(
            _native.GapJob(
                gap_map, address, address if sides is values else sides.data_ptr(), *self._fields, leak
            ),
            results,
        )
        return results
