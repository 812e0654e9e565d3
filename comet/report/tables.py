"""The tables of a report."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from comet.planning.sites import Site
from comet.rules.reasons import Reason
from comet.sizes import readable_bytes

_MOST_GROUPS, _MOST_EXACT = 14, 4  # rows on one screen

_ADVICE = {
    Reason.EXCLUDED: "narrow `exclude` or comet.exact()",
    Reason.DECLARED: "see whether `rules` can say another word",
    Reason.NO_COMPILED_RULE: "leave that op out of the compiled code",
    Reason.NO_RULE: "for a custom Function give `rules`, or else let the probes admit it",
    Reason.UNEXPECTED: "give `rules` for it",
    Reason.POLICY: "allow the policy more noise",
    Reason.OTHER_BACKEND: "use the default backend",
    Reason.SELECTS: "checkpoint only the parts without a router",
    Reason.CHANGED: "use the op that is not in place",
    Reason.NOT_FOUND: "return its result, or use `with compressor:`",
    Reason.SMALL: "nothing",
    Reason.MEASURING: "nothing",
}
_OTHER_ADVICE = "only checkpointing drops it"


def _table(*titles: str, numbers: Sequence[str]) -> Table:
    table = Table(*titles, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def _text(table: Table) -> str:
    console = Console(file=(text := io.StringIO()), width=400, color_system=None, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _bounds(sites: Sequence[Site]) -> str:
    if not (bounds := sorted(site.bound for site in sites if site.bound is not None)):
        return ""
    ends = dict.fromkeys([f"{bounds[0]:.3g}", f"{bounds[-1]:.3g}"])
    return f"{' to '.join(ends)} {sites[0].unit}".strip()


def _sizes(sites: Sequence[Site]) -> tuple[str, str, str]:
    raw, stored = sum(site.raw_bytes for site in sites), sum(site.stored_bytes for site in sites)
    return readable_bytes(raw), readable_bytes(stored), f"{raw / stored:.1f}" if stored else ""


def _readers(site: Site) -> str:
    return ", ".join(dict.fromkeys(site.consumers))


def _form(site: Site) -> str:
    return "kept" if site.reason is Reason.FITS else site.form.value


def grouped_table(sites: Sequence[Site]) -> str:
    """The largest groups of sites, where those in the same place of repeated layers are one group."""
    groups: dict[tuple[str, ...], list[Site]] = defaultdict(list)
    for site in sites:
        groups[site.layer, _readers(site), _form(site), site.unit].append(site)
    ordered = sorted(groups.values(), key=lambda group: -sum(s.raw_bytes + s.stored_bytes for s in group))
    table = _table("module", "read by", "stored as", numbers=("count", "bound", "raw", "stored", "ratio"))
    for group in ordered[:_MOST_GROUPS]:
        first = group[0]
        name = first.module if all(site.module == first.module for site in group) else first.layer
        table.add_row(
            *map(Text, (name, _readers(first), _form(first), str(len(group)), _bounds(group), *_sizes(group)))
        )
    if rest := [site for group in ordered[_MOST_GROUPS:] for site in group]:
        table.add_row("the rest", "report.table() lists all", "", str(len(rest)), "", *_sizes(rest))
    return _text(table)


def full_table(sites: Sequence[Site]) -> str:
    table = _table("module", "read by", "stored as", numbers=("bound", "raw", "stored", "ratio"))
    for site in sites:
        form = f"{site.form.value}, from {' and '.join(site.sources)}" if site.sources else _form(site)
        table.add_row(
            *map(Text, (site.module, ", ".join(site.consumers), form, _bounds([site]), *_sizes([site])))
        )
    table.add_section()
    table.add_row("total", "", "", "", *_sizes(sites))
    return _text(table)


def exact_table(sites: Sequence[Site], is_whole: bool) -> str:
    """What stayed exact although there was no room for it, the largest first. Empty if nothing did."""
    costs: Counter[tuple[str, str, str]] = Counter()
    for site in sites:
        if site.reason and site.reason is not Reason.FITS:
            costs[_readers(site), site.explanation, _ADVICE.get(site.reason, _OTHER_ADVICE)] += (
                site.stored_bytes
            )
    total = max(sum(site.stored_bytes for site in sites), 1)
    table = _table("stayed exact", "because", "what to do", numbers=("stored", "share"))
    for (readers, reason, advice), cost in costs.most_common(None if is_whole else _MOST_EXACT):
        table.add_row(*map(Text, (readers, reason, advice, readable_bytes(cost), f"{cost / total:.1%}")))
    return _text(table) if costs else ""
