"""Finds fills that nobody has named: values at either end of the range that lie apart from the rest.

Taking an ordinary value for one does no harm, since it then comes back exactly and the bound only tightens.
"""

import torch
from torch import Tensor

from comet.codec.missing import spread_out

_MOST = 3  # of the eight that a byte form has room for
_SAMPLE = 1 << 16
_STANDS_OUT = 1.1  # times the distance between the rest's values, so that whole numbers are no fills

_Extreme = tuple[float, int]
"""A value, and how often it occurs."""


def _extremes(values: Tensor, sample: Tensor, is_low: bool) -> list[_Extreme]:
    """From the outermost on, as many as may be fills and two more. The `sample` is sorted, and has no value
    twice.
    """
    if len(sample) > _MOST + 2:
        values = values[values <= sample[_MOST + 1]] if is_low else values[values >= sample[-_MOST - 2]]
    found: list[_Extreme] = []
    while len(values) and len(found) < _MOST + 2:
        others = values[values != (end := values.min() if is_low else values.max())]
        found.append((float(end), len(values) - len(others)))
        values = others
    return found


def _is_apart(end: list[_Extreme], count: int, span: float, spacing: float) -> bool:
    """Whether the first `count` of one end lie apart from the rest, which has this span and mean spacing."""
    if not count:
        return True
    (fill, repeats), (edge, _), *inner = end[count - 1 :]
    gap = abs(edge - fill)
    # A chunk may have just one missing point. The rest's spacing grows as it is rounded, but stays under the
    # gap.
    return gap > span or (
        repeats > 1 and gap > _STANDS_OUT * min(spacing, *(abs(x - edge) for x, _ in inner[:1]), span)
    )


def unnamed_fills(x: Tensor, named: list[float]) -> list[float]:
    """Zero is left out, since it is the usual padding and would hide others."""
    values = x.flatten()
    values = values[values.isfinite() & ~torch.isin(values, values.new_tensor([*named, 0]))]
    sample = spread_out(values, _SAMPLE).unique() if len(values) else values
    lows, highs = _extremes(values, sample, True), _extremes(values, sample, False)
    distinct = max(len(sample), len(lows))
    if distinct == 1:
        return [lows[0][0]]
    for count in reversed(range(1, min(_MOST, distinct - 1) + 1)):  # fills may lie close to one another
        for low, high in zip(range(count + 1), reversed(range(count + 1)), strict=True):
            span = highs[high][0] - lows[low][0]
            spacing = span / max(distinct - count - 1, 1)
            if _is_apart(lows, low, span, spacing) and _is_apart(highs, high, span, spacing):
                fills = [value for value, _ in lows[:low] + highs[:high]]
                return fills if span else [*fills, lows[low][0]][:_MOST]
    return []


def is_zero_apart(x: Tensor, fills: list[float]) -> bool:
    """Whether there are zeros, further from the other values than those span."""
    if x.all() or not len(others := x[x.isfinite() & ~torch.isin(x, x.new_tensor([*fills, 0]))]):
        return False
    low, high = map(float, others.aminmax())
    return max(low, -high) > high - low
