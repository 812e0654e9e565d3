"""Predicts the noise in each single parameter, from the probes of roles and of all sites."""

from collections.abc import Sequence

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import MEAN, WHOLE, Findings, ProbeResult
from comet.policies import tuning
from comet.policies.estimates import Tuned
from comet.policies.learned import Parameters


def take_gradient(known: Parameters, findings: Findings, forgets: bool) -> None:
    """Unless it `forgets`, a gradient that was once found to be rounding error stays so."""
    for name, share in findings.shares.items():
        usual = known.shares.get(name, share)
        known.shares[name] = usual * (share / usual) ** tuning.SHARE_WEIGHT
    for name, is_rounding in findings.is_rounding.items():
        known.is_rounding[name] = is_rounding or (not forgets and known.is_rounding.get(name, False))


def saturated(known: Parameters, findings: Findings) -> set[str]:
    """In a compressed step, a gradient that is mostly noise while the whole is not may be any size, down to
    rounding error. These are such, and no exact step has seen them.
    """
    most = tuning.SATURATED / findings.factor
    quiet = [result for result in findings.probes if result.noise[WHOLE] < most / 2]
    return {
        name for result in quiet for name, n in result.each.items() if n > most
    } - known.is_rounding.keys()


def take_profile(known: Parameters, result: ProbeResult, members: Tuned) -> None:
    whole = float(result.noise[WHOLE])
    noisiest = sorted(result.each, key=result.each.__getitem__, reverse=True)[: tuning.PROFILE_LENGTH]
    profile = {name: result.each[name] / whole for name in noisiest if whole}
    known.profiles |= {estimate.role: profile for _, estimate in members}


def rates(known: Parameters, tuned: Tuned) -> tuple[list[str], Array]:
    """Parameters' names, and each site's noise in each of them for a unit of its error. Every parameter
    also gets a site's mean, which stands for what the profiles leave out.
    """
    names = [name for name in known.shares if not known.is_rounding.get(name)]
    columns = {name: column for column, name in enumerate(names)}
    table = np.zeros((len(tuned), len(names)))
    for row, (_, estimate) in zip(table, tuned, strict=True):
        parts = estimate.direct.value + estimate.onward.value
        row += parts[MEAN] / 2
        is_profiled = estimate.role in known.profiles and estimate.onward.value.any()
        own, scale = (known.profiles[estimate.role], parts[WHOLE]) if is_profiled else (estimate.feeds, 1.0)
        for name in own.keys() & columns.keys():
            row[columns[name]] += scale * own[name]
    return names, table


def gains(known: Parameters, names: Sequence[str]) -> Array:
    return np.array([max(known.gains.get(name, 1.0), tuning.LEAST_GAIN) for name in names])


def take_check(known: Parameters, result: ProbeResult, members: Tuned, weight: float, most: float) -> float:
    """A surprise counts only up to `most`. Returns the most noise in any parameter that has had one."""
    names, table = rates(known, members)
    predicted = np.array([estimate.error(site.multiple) for site, estimate in members]) @ table
    worst = 0.0
    for name, expected in zip(names, predicted.tolist(), strict=True):
        if name in result.each and expected:
            ratio = result.each[name] / expected
            earlier = known.gains.get(name, ratio)
            known.gains[name] = (
                earlier + (min(ratio, most * max(earlier, tuning.LEAST_GAIN)) - earlier) * weight
            )
            if ratio > tuning.SURPRISE * earlier:
                worst = max(worst, result.each[name])
    return worst
