"""Missing values: NaN, infinities and fills. Their places are stored apart, as runs, and the stream holds
stand-ins that are easy to predict.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comet.codec.engine import Engine
from comet.codec.recipe import Mode, Predictors, Recipe, real_dtype

MOST_FILLS = 8

_SAMPLE = 2048
_HUGE = 9000  # a finite fill that nobody has named is at least this large
_APART = 16  # and this many times any other value
_FEWEST = 16  # that are worth a stream of runs; fewer are stored as outliers
_SHORT = 32  # the longest run that is bridged by a line
_SCATTERED = 1 / 24  # runs a value, from which the stand-ins are worth refining
_ROUNDS = 12

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Missing(NamedTuple):
    """The places of one fill."""

    bits: int  # of the fill, as a signed integer of its size
    runs: Tensor  # a stream of lengths: of values that are present, then of missing ones, and so on
    lengths: int  # how many


def bits_of(values: Tensor) -> Tensor:
    return values.view(_INTEGERS[values.element_size()])


def spread_out(values: Tensor, most: int = _SAMPLE) -> Tensor:
    """A sample whose stride cannot fall in step with any row."""
    stride = len(values) // most + 1
    while math.gcd(stride, len(values)) > 1:
        stride += 1
    return values[::stride]


def _suspected(sample: Tensor) -> list[int]:
    low, high = torch.aminmax(sample)
    if float(low) > -_HUGE and float(high) < _HUGE:
        return []
    patterns, counts = bits_of(spread_out(sample[~(sample.abs() < _HUGE)])).cpu().unique(return_counts=True)
    commonest = patterns[counts.argsort(descending=True, stable=True)[: MOST_FILLS // 2]]
    rest = sample.masked_fill(torch.isin(bits_of(sample), commonest.to(sample.device)), 0)
    largest = float(rest.nan_to_num_(0, 0, 0).abs_().max())
    # Rare ones among the commonest must not hide behind each other: each is held against all that are
    # smaller.
    fills = []
    for value, bits in sorted(
        zip(
            commonest.view(sample.dtype).abs().nan_to_num(math.inf, math.inf).tolist(),
            commonest.tolist(),
            strict=True,
        )
    ):
        if value > _APART * largest or value == math.inf:
            fills.append(bits)
        else:
            largest = max(largest, value)
    return fills


def find(values: Tensor, named: Sequence[float], thoroughly: bool) -> dict[int, Tensor]:
    """Where each fill lies among flat values, by its bits. Unless `thoroughly`, it looks for them in a
    sample.
    """
    wanted = [*named, *(-fill for fill in named if fill == 0)]
    certain = bits_of(torch.tensor(wanted, dtype=torch.float64, device="cpu").to(values.dtype)).tolist()
    found = {}
    for bits in dict.fromkeys(certain + _suspected(values if thoroughly else spread_out(values))):
        if int((places := bits_of(values) == bits).count_nonzero()) >= (1 if bits in certain else _FEWEST):
            found[bits] = places
    return dict(list(found.items())[:MOST_FILLS])


def _edges(places: Tensor) -> Tensor:
    """The start and the end of each run, in turn."""
    outside = places.new_zeros(1)
    return places.diff(prepend=outside, append=outside).nonzero().flatten()


def encode(engine: Engine, bits: int, places: Tensor) -> Missing:
    lengths = (edges := _edges(places)).diff(prepend=edges.new_zeros(1))
    return Missing(
        bits, engine.encode(lengths, Recipe(Mode.INTEGER, predictors=Predictors.NONE)), len(lengths)
    )


def _level(values: Tensor, places: Tensor) -> float | None:
    """The values' median if they are rough. If they are smooth it is None, since a predictor will then do
    best with the value before each run.
    """
    pairs = spread_out(values.unfold(0, 2, 1)).cpu().double()
    pairs = pairs[~spread_out(places.unfold(0, 2, 1)).cpu().any(1) & pairs.isfinite().all(1)]
    if not len(pairs):
        return None
    median = pairs[:, 0].median()
    return (
        float(median) if pairs.diff().abs().median() > 0.7 * (pairs[:, 0] - median).abs().median() else None
    )


def _repeat_rows(values: Tensor, starts: Tensor, lengths: Tensor, row: int) -> None:
    """A run as long as a row repeats the row before it, so that the one after it is still predicted well."""
    whole = (lengths >= row) & (starts >= row)
    starts, lengths = starts[whole], lengths[whole]
    firsts = starts.repeat_interleave(lengths)
    offsets = torch.arange(len(firsts), device=values.device) - (
        lengths.cumsum(0) - lengths
    ).repeat_interleave(lengths)
    values[firsts + offsets] = values[firsts - row + offsets % row]


def _bridge(values: Tensor, starts: Tensor, lengths: Tensor) -> None:
    """A short run becomes a line between its neighbours, since a jump would cost more than its values do."""
    short = (lengths <= _SHORT) & (starts > 0) & (starts + lengths < len(values))
    starts, lengths = starts[short], lengths[short]
    before, after = (values[index].double().nan_to_num_(0, 0, 0) for index in (starts - 1, starts + lengths))
    slopes, offset = (after - before) / (lengths + 1), 0
    while len(starts):
        values[starts + offset] = (before + slopes * (offset + 1)).to(values.dtype)
        offset += 1
        longer = (lengths > offset).nonzero().flatten()
        starts, lengths, before, slopes = starts[longer], lengths[longer], before[longer], slopes[longer]


def _relax(values: Tensor, places: Tensor, row: int) -> None:
    """Moves the stand-ins towards those that leave the two-dimensional predictor the least to code.

    Each round is a step of gradient descent on its squared residuals.
    """
    field = values.to(real_dtype(values.dtype)).nan_to_num(0, 0, 0)
    inner, steps = field[row + 1 : -row - 1], places[row + 1 : -row - 1] * field.new_full((), 1 / 8)
    for _ in range(_ROUNDS):
        across = field.diff(2)
        down = across[row:] - across[:-row]
        inner -= (down[row:] - down[:-row]).mul_(steps)
    torch.where(places, field.to(values.dtype), values, out=values)


def with_stand_ins(values: Tensor, places: Tensor, row: int) -> Tensor:
    """A copy of flat values, with others in the missing `places`. It is the same on every device.

    `row` is the distance at which the predictors look up, or 0.
    """
    if len(values) > 1 and (level := _level(values, places)) is not None:
        return values.masked_fill(places, level)
    starts, ends = _edges(places).view(-1, 2).T
    before = values[torch.where(starts > 0, starts - 1, ends.clamp_max(len(values) - 1))]
    lengths = ends - starts
    result = values.masked_scatter(places, before.nan_to_num_(0, 0, 0).repeat_interleave(lengths))
    _bridge(result, starts, lengths)
    if row:
        _repeat_rows(result, starts, lengths, row)
    if row and len(starts) > len(values) * _SCATTERED and len(values) > 4 * row:
        _relax(result, places, row)
    return result


def restore(engine: Engine, missing: Sequence[Missing], values: Tensor) -> None:
    """Puts the fills back into flat values, without a wait. Any lengths are safe, so none are checked."""
    for bits, runs, count in missing:
        engine.decode(runs, edges := torch.empty(count, dtype=torch.int64, device=values.device))
        edges.cumsum_(0).clamp_(0, len(values))
        flips = torch.zeros(len(values) + 1, dtype=torch.uint8, device=values.device)
        flips.scatter_add_(0, edges, flips.new_ones(()).expand(count))
        places = torch.cumsum(flips, 0, dtype=torch.uint8, out=flips).bitwise_and_(1).view(torch.bool)
        bits_of(values).masked_fill_(places[:-1], bits)
