"""Sorts sites into the groups that one probe measures together, and divides its result among them."""

from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import ProbeResult
from comet.planning.sites import Site, values_in
from comet.policies import tuning
from comet.policies.estimates import Estimate, Tuned


def by_role(sites: Iterable[Site], total: int) -> list[list[Site]]:
    """The largest first. Small roles go together, except those without a rule, which are left out."""
    roles: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        roles[site.role].append(site)
    ordered = sorted(roles.values(), key=values_in, reverse=True)
    large = [role for role in ordered if values_in(role) >= tuning.SMALL_ROLE * total]
    rest = [site for role in ordered[len(large) :] for site in role if site.known]
    return [*large, rest] if rest else large


def _unlikeness(first: Site, second: Site) -> int:
    """Sites of one op are most alike, and then those of one width, which lie at one depth of a network."""
    widths = [site.role.rpartition("/")[2] for site in (first, second)]
    return 1 + 3 * (first.consumers[0] != second.consumers[0]) + 2 * (widths[0] != widths[1])


def grouped(roles: list[list[Site]]) -> list[list[Site]]:
    """Merges small roles that are alike. A role without a rule stays alone, as it is admitted on its own."""
    groups = [role for role in roles if role[0].known]
    while len(groups) > tuning.MOST_GROUPS:
        sizes = list(map(values_in, groups))
        pairs = ((i, j) for j in range(len(groups)) for i in range(j))
        i, j = min(
            pairs, key=lambda p: (sizes[p[0]] + sizes[p[1]]) * _unlikeness(groups[p[0]][0], groups[p[1]][0])
        )
        groups[i] = groups[i] + groups.pop(j)
    return sorted([*groups, *(role for role in roles if not role[0].known)], key=values_in, reverse=True)


def is_covered(group: list[Site], probed: Container[str]) -> bool:
    """Its members may vary from step to step, as experts do."""
    return 2 * values_in([site for site in group if site.name in probed]) >= values_in(group)


def _share(site: Site, estimate: Estimate) -> float:
    """Of its role's noise. Rules differ in their units, but their starting bounds are equally safe."""
    return site.values / estimate.error(site.start)


def divide(result: ProbeResult, members: Tuned, unreached: Container[str]) -> None:
    """A site with a consumer that the probe did not run has at least this noise, and perhaps more."""
    errors = [estimate.error(result.multiples[site.name]) for site, estimate in members]
    pairs = zip(members, errors, strict=True)
    direct = sum(e.direct.value * error for (site, e), error in pairs if site.name not in unreached)
    onward = np.maximum(result.noise - direct, tuning.LEAST_ONWARD * result.noise)
    shares = [_share(site, estimate) for site, estimate in members]
    weight = float(np.dot(shares, errors))
    for (site, estimate), share in zip(members, shares, strict=True):
        if not estimate.probed:
            estimate.onward.reset()
        estimate.onward.add(onward * share / weight)
        estimate.modelled, estimate.probed = True, site.name not in unreached


def extend(members: Tuned, unreached: Container[str]) -> None:
    """A site that has appeared since its role was probed, as in a block that is no longer checkpointed, takes
    its share by the others'. It is among the `members` of a check, which corrects the sum.
    """
    rates: dict[str, list[Array]] = defaultdict(list)
    for site, estimate in members:
        if estimate.probed and estimate.limit >= site.cap:
            rates[site.role].append(estimate.onward.value / _share(site, estimate))
    for site, estimate in members:
        if site.name in unreached:
            estimate.probed, estimate.multiple = False, estimate.multiple if site.known else 0
        elif site.known and site.role in rates and not (estimate.probed or site.terminal):
            estimate.onward.reset()
            estimate.onward.add(np.mean(rates[site.role], 0) * _share(site, estimate))
            estimate.modelled = estimate.probed = True
