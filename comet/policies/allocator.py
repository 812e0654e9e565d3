"""Picks a bound from the grid for each site: the least of one total, within a budget for the other."""

import numpy as np
from numpy.typing import NDArray

from comet.measure.curves import Array

_ROUNDS = 64  # in which the prices of several budgets find their level
_LEAST_PRICE = 1e-6  # of the first, from which a budget that comes to bind again soon recovers
_RAISE = 1.05  # the least factor on the price of a budget that is still exceeded after those rounds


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
    """The fewest bits that keep several budgets, which the finest bounds must do. `shares` has a row for each
    site, with the share of each budget that a unit of its error takes.

    Each budget has a price, which rises while it is exceeded and falls while it is not.
    """
    sites, count = np.arange(len(bits)), shares.shape[1]
    first = float(np.nan_to_num(bits[:, 0], posinf=0).sum()) / count

    def choose(prices: Array) -> tuple[NDArray[np.intp], Array]:
        picks = (bits + (shares @ prices)[:, np.newaxis] * errors).argmin(1)
        return picks, errors[sites, picks] @ shares

    prices = np.full(count, first)
    for step in np.linspace(1, 0, _ROUNDS):
        prices = np.maximum(prices * np.clip(choose(prices)[1], 0.1, 1e6) ** step, _LEAST_PRICE * first)
    picks, used = choose(prices)
    while (used > 1).any() and picks.any():
        prices *= np.where(used > 1, np.maximum(used, _RAISE), 1)
        picks, used = choose(prices)

    # What is left of the budgets goes to the largest sites.
    for site in np.argsort(-bits[:, 0], kind="stable"):
        now, row = picks[site], shares[site]
        room = np.divide(1 - used, row, out=np.full(count, np.inf), where=row > 0).min()
        picks[site] = np.where(errors[site] - errors[site, now] <= max(room, 0), bits[site], np.inf).argmin()
        used = used + (errors[site, picks[site]] - errors[site, now]) * row
    return picks
