"""The functions of a tensor that the codec can store in place of its values. src/mapping.h defines them."""

from enum import IntEnum
from functools import lru_cache

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import Engine
from comet.codec.layout import WHOLE, Layout
from comet.codec.recipe import DTYPE_CODES, Mode, Recipe, real_dtype

LONGEST_ROW = 1 << 18
"""That decoding renormalises. One warp of a GPU takes a row, so longer ones would leave the card idle."""

_MOST_POOLED = 1 << 30


class Map(IntEnum):
    NONE = 0
    LOGARITHM = 1
    EXPONENTIAL = 2
    ATANH = 3
    LOGIT = 4


@lru_cache(maxsize=256)
def float_mapping(function: Map, dtype: torch.dtype, row: int = 0, /) -> _native.Mapping | None:
    """Decoding inverts the function, and then divides each `row` adjacent values by their sum."""
    return _native.Mapping(function, DTYPE_CODES[dtype], row) if function or row else None


def pooling_mapping(
    layout: Layout, window: tuple[tuple[int, ...], ...], plane: tuple[int, ...]
) -> _native.Mapping | None:
    """From max pooling's indices to places within its windows. None if the planes are too large for that.

    `window` is the kernel, stride, padding and dilation as the op takes them, and `plane` the input's size.
    """
    kernel, stride, padding, dilation = ((s[0], s[-1]) for s in (given or window[0] for given in window))
    rank = len(layout.shape)
    rows, columns = ((*(layout.axis([rank - 2 + k]) or WHOLE), stride[k], padding[k]) for k in (0, 1))
    if max(rows[0] * rows[1], columns[0] * columns[1], plane[0] * plane[1]) >= _MOST_POOLED:
        return None
    return _native.Mapping(rows, columns, plane[1], min((kernel[1] - 1) * dilation[1] + 1, plane[1]))


def mapped(engine: Engine, values: Tensor, mapping: _native.Mapping | None) -> Tensor:
    """What the stream of these dense values stands for, exactly."""
    if mapping is None:
        return values
    is_float = values.is_floating_point()
    result = torch.empty_like(values, dtype=real_dtype(values.dtype) if is_float else torch.int32)
    engine.round_trip(values, Recipe(Mode.NEAREST if is_float else Mode.INTEGER, mapping=mapping), result)
    return result
