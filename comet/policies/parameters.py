"""Predicts the noise in each single parameter, from the probes of roles and of all sites."""

from collections.abc import Sequence

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import MEAN, WHOLE, Findings, ProbeResult
from comet.policies import tuning
from comet.policies.estimates import Tuned
from comet.policies.learned import Parameters


def take_gradient(known: Parameters, findings: Findings) -> None:
    for name, share in findings.shares.items():
        usual = known.shares.get(name, share)
        known.shares[name] = usual * (share / usual) ** tuning.SHARE_WEIGHT
    for name, is_rounding in findings.is_rounding.items():
        known.is_rounding[name] = is_rounding or known.is_rounding.get(name, False)


def drop_saturated(known: Parameters, findings: Findings) -> bool:
    """Without exact values, a gradient that is mostly noise while the whole is not may be any size, down to
    rounding error, and tightening for it might never end. Returns whether there were any.
    """
    most = tuning.SATURATED / findings.factor
    quiet = [result for result in findings.probes if result.noise[WHOLE] < most / 2]
    found = {name: True for result in quiet for name, noise in result.each.items() if noise > most}
    known.is_rounding |= found
    return bool(found)


def take_profile(known: Parameters, result: ProbeResult, members: Tuned) -> None:
    whole = float(result.noise[WHOLE])
    noisiest = sorted(result.each, key=result.each.__getitem__, reverse=True)[: tuning.PROFILE_LENGTH]
    profile = {name: result.each[name] / whole for name in noisiest if whole}
    known.profiles |= {site.role: profile for site, _ in members}


def rates(known: Parameters, tuned: Tuned) -> tuple[list[str], Array]:
    """Parameters' names, and each site's noise in each of them for a unit of its error. Every parameter
    also gets a site's mean, which stands for what the profiles leave out.
    """
    names = [name for name in known.shares if not known.is_rounding.get(name)]
    columns = {name: column for column, name in enumerate(names)}
    table = np.zeros((len(tuned), len(names)))
    for row, (site, estimate) in zip(table, tuned, strict=True):
        parts = estimate.direct.value + estimate.onward.value
        row += parts[MEAN] / 2
        is_profiled = site.role in known.profiles and estimate.onward.value.any()
        own, scale = (known.profiles[site.role], parts[WHOLE]) if is_profiled else (estimate.feeds, 1.0)
        for name in own.keys() & columns.keys():
            row[columns[name]] += scale * own[name]
    return names, table


def gains(known: Parameters, names: Sequence[str]) -> Array:
    return np.array([max(known.gains.get(name, 1.0), tuning.LEAST_GAIN) for name in names])


def take_check(known: Parameters, result: ProbeResult, members: Tuned, weight: float) -> float:
    """Returns the most noise in any parameter that has far more than was expected."""
    names, table = rates(known, members)
    predicted = np.array([estimate.error(site.multiple) for site, estimate in members]) @ table
    worst = 0.0
    for name, expected in zip(names, predicted.tolist(), strict=True):
        if name in result.each and expected:
            ratio = result.each[name] / expected
            earlier = known.gains.get(name, ratio)
            known.gains[name] = earlier + (ratio - earlier) * weight
            if ratio > tuning.SURPRISE * earlier:
                worst = max(worst, result.each[name])
    return worst
