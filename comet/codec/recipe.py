"""Everything that the native encoder is told besides the values. The numbers are those of src/format.h."""

import math
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from functools import cache

import torch
from torch import Tensor

from comet import _native
from comet.codec.layout import WHOLE, Axis

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOATS)} | {
    torch.bool: 4,
    torch.uint8: 4,
    torch.int8: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
}


@cache
def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic, and of a table of bounds."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Mode(IntEnum):
    NEAREST = 0
    NEAREST_SIGN = 1
    DITHER = 2
    DITHER_ZEROS = 3  # y is 0 exactly where x is
    STOCHASTIC_SIGN = 4
    GATE = 5
    INTEGER = 6


class Scale(IntEnum):
    """What `Recipe.unit` is measured in."""

    ABSOLUTE = 0
    MAGNITUDE = 1  # the mean magnitude of a sample's non-zero values, found on the device
    LATTICE = 2  # the values are whole multiples of it, or else are stored as outliers


class Predictors(IntFlag):
    NONE = 1
    LEFT = 2
    UP = 4
    LEFT_UP = 8
    CHANNEL = 16
    LORENZO = LEFT | UP | LEFT_UP
    ALL = NONE | LORENZO | CHANNEL


@dataclass(slots=True)
class Recipe:
    mode: Mode
    unit: float = 0.0  # the bound, or the factor on `bounds`; rounded to the nearest real_dtype
    scale: Scale = Scale.ABSOLUTE
    bounds: Tensor | None = None  # contiguous, of real_dtype, on the values' device
    bound_axis: Axis = WHOLE
    thresholds: tuple[float, float] = (0.0, 0.0)  # of a gate; finite, and exact in the values' dtype
    seed: int = 0
    predictors: int = Predictors.ALL  # those to choose from
    channels: Axis = WHOLE
    lag: int = 0  # the row length for the UP predictors; 0 rules them out
    huffman: bool = True
    ceiling: float = math.inf  # the most that a bound of Scale.MAGNITUDE may come to
    cached_table: _native.CachedTable | None = None  # an earlier stream's, to skip the planning
    # The stream holds this function of the values, and the bound is on it.
    mapping: _native.Mapping | None = None
