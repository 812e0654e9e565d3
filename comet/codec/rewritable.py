"""Compresses a chunk that may be decoded, changed in part and compressed again, any number of times.

The codec cannot tell which values it has rounded before. So it rounds onto grids on which that does no harm,
and stores the result without loss. A value that lies on a grid stays there. Under `rel_error` the step
follows the chunk's range, and those grids nest:

- To the nearest, the steps are powers of 3. Each cell then lies within one cell of every coarser grid, and
each
  point is a point of every finer one, so a value ends where one rounding to the coarsest would have put it.
- At random, they are powers of 2. A value then never leaves its interval of the coarsest grid.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet.codec import api, missing
from comet.codec.backend import engine_for
from comet.codec.byte_form import Parts
from comet.codec.compressed import Compressed
from comet.codec.fills import is_zero_apart, unnamed_fills
from comet.codec.layout import Layout
from comet.codec.recipe import Mode, Recipe, Scale, real_dtype

_RANDOM = Mode.DITHER, Mode.DITHER_ZEROS, Mode.STOCHASTIC_SIGN
_SIGNED = Mode.NEAREST_SIGN, Mode.STOCHASTIC_SIGN
# The fraction bits of a step under `abs_error`. With few, the cast to the dtype seldom carries a value past
# the bound.
_STEP_BITS = {torch.float16: 0, torch.float32: 4, torch.float64: 4}
_MOST_STEPS = {torch.float32: 2**22, torch.float64: 2**30}  # from zero, past which a value stays as it is


def _cut(number: float, bits: int) -> float:
    fraction, exponent = math.frexp(number)
    return math.ldexp(math.floor(fraction * 2 ** (bits + 1)), exponent - bits - 1)


def _nested_step(present: Tensor, share: float, is_random: bool) -> float:
    """0 if there is no range, or if the dtype is too coarse for the grids to nest."""
    if not len(present):
        return 0.0
    low, high = map(float, present.aminmax())
    # Values that were rounded before may span two bounds more than the user's did, and padding two more.
    bound = min((high / 2 - low / 2) * 2 * (share / (1 + 4 * share)), torch.finfo(torch.float64).max / 4)
    if is_random:
        return _cut(bound, 0)
    own, real = torch.finfo(present.dtype), torch.finfo(real_dtype(present.dtype))
    # How far a decoded point may lie from its grid, by the rounding of the step and of the product, and by
    # the cast.
    off = {torch.float16: own.eps / 2 + real.eps, torch.float32: real.eps, torch.float64: 3 * real.eps}[
        present.dtype
    ]
    rounding = (max(-low, high, own.tiny) + bound) * off * (1 + 2**-10)
    if bound <= 2 * rounding:
        return 0.0
    widest = 2 * (bound - rounding)
    step = 3.0 ** math.floor(math.log(widest, 3))
    step = step if step <= widest else step / 3
    return step if step > 2 * rounding else 0.0


def _points(levels: Tensor, step: float, mode: Mode, dtype: torch.dtype) -> Tensor:
    """The magnitudes that the decoder gives for these multiples of the step."""
    own, real = torch.finfo(dtype), real_dtype(dtype)
    points = levels.to(real) * torch.tensor(step, dtype=real)
    if mode in _SIGNED:
        points.clamp_(min=max(step * 2**-30, own.tiny * own.eps))
    return points.to(dtype).double()


def _rounded(values: Tensor, step: float, bound: float, recipe: Recipe, fills: list[float]) -> Tensor:
    """What cannot be rounded safely stays as it is, and is then stored as an outlier."""
    x, mode, dtype = values.double().abs(), recipe.mode, values.dtype
    offset = 0.5 * (mode is Mode.NEAREST_SIGN)
    below = ((steps := x / step) - offset).floor_().clamp_(min=0) + offset
    low, high = _points(below, step, mode, dtype), _points(below + 1, step, mode, dtype)
    if mode in _RANDOM:
        draws = torch.from_numpy(np.random.default_rng(recipe.seed).random(len(x)))
        y = torch.where(draws * (high - low) < x - low, high, low)
    else:
        y = torch.where(steps - below >= 0.5, high, low)
    moves = (
        (x != low)
        & (x != high)
        & (x != 0)
        & ((y - x).abs() < bound)
        & (steps < _MOST_STEPS[real_dtype(dtype)])
    )
    y = y.copysign(values).to(dtype) + 0  # the decoder has no -0
    return torch.where(moves & ~torch.isin(y, values.new_tensor(fills)), y, values)


def compress_rewritable(
    array: "np.ndarray[Any, Any]",
    padding: float | None,
    abs_error: float | None = None,
    rel_error: float | None = None,
    fill: Any = None,
    **options: Any,
) -> Compressed:
    """Takes `compress`'s keywords. `padding` stands for what has not been written, if that is known."""
    x, named = api.from_numpy(array), api.checked_fills(fill)
    if 0 in named:  # so that no small value passes for a missing one
        options["preserve"] = "sign"
    recipe = api.recipe_for(**options)
    engine, layout = engine_for(x.device), Layout.of(x)
    values = api.in_coding_order(x, layout, recipe)
    named += [padding] if padding and math.isfinite(padding) else []
    fills = named + unnamed_fills(values, named)
    fills += [0.0] if is_zero_apart(values, fills) else []

    is_random, real = recipe.mode in _RANDOM, torch.finfo(real_dtype(x.dtype))
    if rel_error:
        # Zero is the usual padding, and is a point of every grid.
        is_present = values.isfinite() & ~torch.isin(values, values.new_tensor([*fills, 0]))
        step, bound = _nested_step(values[is_present], rel_error, is_random), math.inf
    else:
        bound = abs_error or 0.0
        step = _cut(min(bound, real.max / 4), _STEP_BITS[x.dtype]) * (2 - is_random)
    # Random rounding gives the grid's own points, which need no dither to be stored.
    stored = replace(recipe, mode=recipe.mode if recipe.mode in _SIGNED else Mode.NEAREST, seed=0)
    if not (len(values) and 4 * real.tiny < step < real.max):
        return Compressed(api.without_loss(engine, values, layout, stored))

    if places := missing.find(values, fills, thoroughly=False):
        values = missing.with_stand_ins(values, reduce(torch.logical_or, places.values()), recipe.lag)
    rounded = _rounded(values, step, bound, recipe, fills)
    stream = engine.encode(rounded, replace(stored, unit=step, scale=Scale.LATTICE))
    runs = tuple(missing.encode(engine, *each) for each in places.items())
    return Compressed(Parts(stream, layout, x.dtype, missing=runs))
