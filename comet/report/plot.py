"""The picture of a report."""

from collections import defaultdict
from typing import TYPE_CHECKING

from comet.optional import require
from comet.planning.sites import Site

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMES = 60  # on the axis
_UNITS = {
    "": ("absolute", "o"),
    "σ": ("in units of σ", "s"),
    "rel_error": ("as a multiple of rel_error", "^"),
}


def _layers(sites: list[Site]) -> dict[str, list[Site]]:
    """Repeated layers share a row."""
    layers: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        layers[(site.layer or "(top level)") if site.shape else f"({site.consumers[0]})"].append(site)
    return {
        group[0].module if group[0].module and len({site.module for site in group}) == 1 else name: group
        for name, group in layers.items()
    }


def figure_of(sites: list[Site], title: str) -> "Figure":
    """One row a layer. The figure is not pyplot's, so it needs no display and leaves no global state."""
    if not sites:
        raise ValueError("there is nothing to plot: no forward pass has saved anything yet")
    layers = _layers(sites)
    rows = range(len(layers))
    figure: Figure = require("matplotlib.figure", "plot").Figure(
        figsize=(11, 2.2 + 0.2 * min(len(layers), _MOST_NAMES)), layout="constrained"
    )
    figure.suptitle(title)
    sizes, bounds = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))

    raw = [sum(site.raw_bytes for site in layer) for layer in layers.values()]
    stored = [sum(site.stored_bytes for site in layer) for layer in layers.values()]
    exact = [sum(site.stored_bytes for site in layer if site.reason) for layer in layers.values()]
    unit, scale = ("MiB", 2**20) if max(raw) >= 2**21 else ("KiB", 2**10)
    for label, counts, colour in (
        ("without comet", raw, "0.82"),
        ("stored", stored, "tab:blue"),
        ("of which exact", exact, "tab:orange"),
    ):
        sizes.barh(rows, [count / scale for count in counts], color=colour, label=label)
    every = -(-len(layers) // _MOST_NAMES)
    sizes.set_yticks(rows[::every], list(layers)[::every], fontsize=8, parse_math=False)
    sizes.set(xlabel=f"saved for backward ({unit})", ylim=(len(layers) - 0.4, -0.6))

    for kind, (label, marker) in _UNITS.items():
        points = [
            (site.bound, row)
            for row, layer in enumerate(layers.values())
            for site in layer
            if site.bound and site.unit == kind
        ]
        if points:
            colour = "tab:green" if kind else "tab:blue"
            bounds.scatter(*zip(*points, strict=True), s=16, marker=marker, color=colour, label=label)
    bounds.set(xlabel="error bound of each tensor")
    if bounds.collections:
        bounds.set_xscale("log")
    for axes in (sizes, bounds):
        axes.grid(axis="x" if axes is sizes else "both", color="0.92")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.has_data():
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9)
    return figure
