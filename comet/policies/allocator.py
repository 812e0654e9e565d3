"""Picks a bound from the grid for each site: the least of one total, within a budget for the other."""

import numpy as np
from numpy.typing import NDArray

from comet.measure.curves import Array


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
