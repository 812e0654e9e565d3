"""Picks a bound from the grid for each site: the least of one total, within a budget for the other."""

import numpy as np
from numpy.typing import NDArray

from comet.measure.curves import Array

_WEIGHINGS = 5
_LEAST_WEIGHT = 0.03  # from which a budget can still come to bind in the next weighing


def allocate(minimise: Array, spend: Array, budget: float) -> NDArray[np.intp]:
    """Both tables have a row for each site. An infinite entry of either rules that bound out.

    With bits and noise as the tables this meets a budget of noise, and with them swapped one of bits. If no
    choice meets the budget, each site spends its least.

    Bisecting a price on `spend` finds the best choice for what that choice spends. The rest of the budget
    then goes to the single moves that gain the most.
    """
    sites = np.arange(len(minimise))
    allowed = np.isfinite(minimise) & np.isfinite(spend)
    minimise, spend = np.where(allowed, minimise, np.inf), np.where(allowed, spend, np.inf)
    picks: NDArray[np.intp] = spend.argmin(1)
    if spend[sites, picks].sum() > budget:
        return picks

    low, high = -150.0, 150.0  # the price's logarithm
    for _ in range(32):
        middle = (low + high) / 2
        trial = (minimise + 2.0**middle * spend).argmin(1)
        if spend[sites, trial].sum() <= budget:
            picks, high = trial, middle
        else:
            low = middle

    for _ in sites:
        extra = spend - spend[sites, picks][:, None]
        gain = np.where(
            extra <= budget - spend[sites, picks].sum(), minimise[sites, picks][:, None] - minimise, 0
        )
        site, pick = np.unravel_index(gain.argmax(), gain.shape)
        if gain[site, pick] <= 0:
            break
        picks[site] = pick
    return picks


def allocate_within_all(bits: Array, errors: Array, shares: Array) -> NDArray[np.intp]:
    """The fewest bits that keep several budgets. `shares` has a row for each site, with the share of each
    budget that a unit of its error takes.

    One price serves all the budgets, whose weights move towards those that bind.
    """
    sites, count = np.arange(len(bits)), shares.shape[1]
    weights, found = np.full(count, 1 / count), []
    for _ in range(_WEIGHINGS):
        spend = (shares @ weights)[:, np.newaxis] * errors
        used = errors[sites, allocate(bits, spend, 1.0)] @ shares
        found.append(allocate(bits, spend, float(used @ weights) / max(float(used.max()), 1.0)))
        weights = weights * (used + 1e-9) ** 2
        weights = np.clip(weights / weights.sum(), _LEAST_WEIGHT, 1)
    return min(found, key=lambda picks: float(bits[sites, picks].sum()))
