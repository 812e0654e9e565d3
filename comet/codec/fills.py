"""Finds fills that nobody has named: values at either end of the range that lie apart from the rest.

Taking an ordinary value for one does no harm, since it then comes back exactly and the bound only tightens.
"""

import math

import torch
from torch import Tensor

from comet.codec.missing import spread_out

_MOST = 3  # of the eight that a byte form has room for
_SAMPLE = 1 << 16
# A repeated fill lies further from the rest than so many of its values' mean distances. Whole numbers do not.
_SPACINGS = 2


def _is_apart(rest: Tensor, fill: float, count: int) -> bool:
    if not len(rest):
        return True
    low, high = map(float, rest.aminmax())
    gap, span = max(low - fill, fill - high), high - low
    if gap > span:  # a chunk may have just one missing point
        return True
    return count > 1 and gap * (len(spread_out(rest, _SAMPLE).unique()) - 1) > _SPACINGS * span


def unnamed_fills(x: Tensor, named: list[float]) -> list[float]:
    """The outermost first."""
    rest, found = x.flatten(), list[float]()
    if len(rest) and (named or not all(map(math.isfinite, rest.aminmax()))):
        rest = rest[rest.isfinite() & ~torch.isin(rest, rest.new_tensor(named))]
    while len(rest) and len(found) < _MOST:
        for end in sorted(map(float, rest.aminmax()), key=abs, reverse=True):
            others = rest[rest != end]
            if _is_apart(others, end, len(rest) - len(others)):
                rest = others
                found.append(end)
                break
        else:
            break
    return found
