"""Sorts sites into the groups that one probe measures together."""

from collections import defaultdict
from collections.abc import Iterable

from comet.planning.sites import Site

_SMALL_ROLE = 0.01  # of the values
_MOST_GROUPS = 12  # each costs a backward pass


def _size(sites: list[Site]) -> int:
    return sum(site.values for site in sites)


def by_role(sites: Iterable[Site], total: int) -> list[list[Site]]:
    """The largest first. Small roles go together, except those without a rule, which are left out."""
    roles: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        roles[site.role].append(site)
    ordered = sorted(roles.values(), key=_size, reverse=True)
    large = [role for role in ordered if _size(role) >= _SMALL_ROLE * total]
    rest = [site for role in ordered[len(large) :] for site in role if site.known]
    return [*large, rest] if rest else large


def _unlikeness(first: Site, second: Site) -> int:
    """Sites of one op are most alike, and then those of one width, which lie at one depth of a network."""
    widths = [site.role.rpartition("/")[2] for site in (first, second)]
    return 1 + 3 * (first.consumers[0] != second.consumers[0]) + 2 * (widths[0] != widths[1])


def grouped(roles: list[list[Site]]) -> list[list[Site]]:
    """Merges small roles that are alike. A role without a rule stays alone, as it is admitted on its own."""
    groups = [role for role in roles if role[0].known]
    while len(groups) > _MOST_GROUPS:
        sizes = list(map(_size, groups))
        pairs = ((i, j) for j in range(len(groups)) for i in range(j))
        i, j = min(
            pairs, key=lambda p: (sizes[p[0]] + sizes[p[1]]) * _unlikeness(groups[p[0]][0], groups[p[1]][0])
        )
        groups[i] = groups[i] + groups.pop(j)
    return sorted([*groups, *(role for role in roles if not role[0].known)], key=_size, reverse=True)
