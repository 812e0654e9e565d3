"""A batch or group norm as a scale and a shift for each channel. src/affine.h has the arithmetic."""

from functools import lru_cache

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import Engine
from comet.codec.layout import Layout, is_dense
from comet.codec.recipe import DTYPE_CODES, real_dtype
from comet.codec.statistics import Spread, is_freed

SCALES, SHIFTS, UNITS, _ROWS = range(4)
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
    real, entries, count = real_dtype(x.dtype), shape[0] * shape[1], means.numel()
    if not count or entries % count:
        return None
    tables = []
    for table, size in ((weight, shape[1]), (bias, shape[1]), (means, count), (spread[1], count)):
        if table is not None and (table.numel() != size or table.device != x.device or is_freed(table)):
            return None
        is_usable = table is None or (table.dtype is real and table.is_contiguous())
        tables.append(table if table is None or is_usable else table.detach().to(real).contiguous())
    addresses = [0 if table is None else table.data_ptr() for table in tables]
    known = _native.NormSpread(spread[0], addresses[3], entries // count, spread[2])
    lines = torch.empty((_ROWS, *shape), dtype=real, device=x.device)
    engine.measure(
        _native.LinesJob(
            entries, DTYPE_CODES[x.dtype], shape[1], addresses[0], addresses[1], addresses[2], known
        ),
        lines,
    )
    return lines
