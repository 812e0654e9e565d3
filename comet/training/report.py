"""What a forward pass saved, for people and for programs."""

import io
from collections import Counter
from os import PathLike
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from comet.planning.sites import Site
from comet.training.plot import figure_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def readable_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def _bound(site: Site) -> str:
    return "" if site.bound is None else f"{site.bound:.3g} {site.unit}".strip()


def held_notes(sites: list[Site]) -> list[str]:
    """The ratio counts on the caller to drop what the forward pass returned."""
    held, raw = sum(site.raw_bytes for site in sites if site.held), sum(site.raw_bytes for site in sites)
    if held <= raw / 10:
        return []
    stored = sum(site.stored_bytes for site in sites)
    return [
        f"{readable_bytes(held)} were still held when the forward pass ended, as outputs or caches are. If "
        f"you keep them until backward, the saving is {raw / (stored + held):.1f}× only: drop them, or do "
        "not return them."
    ]


class Report:
    """`raw_bytes` is what autograd would have kept alive: each storage once, and none that the model or the
    caller holds anyway. `noise` estimates ‖ĝ - g‖² / ‖g‖², and is None where the policy cannot.
    """

    def __init__(
        self, sites: list[Site], policy: str, steps: int, noise: float | None, notes: list[str]
    ) -> None:
        self._sites = sites
        self._policy, self._steps, self._notes = policy, steps, notes
        self.raw_bytes = sum(site.raw_bytes for site in sites)
        self.stored_bytes = sum(site.stored_bytes for site in sites)
        self.ratio = max(self.raw_bytes, 1) / max(self.stored_bytes, 1)
        self.noise = noise

    @property
    def sites(self) -> list[dict[str, Any]]:
        """One dict for each stored piece of memory; docs/training.md lists the keys."""
        return [
            {
                "name": site.name,
                "module": site.module,
                "readers": list(site.consumers),
                "shape": list(site.shape),
                "form": site.form,
                "bound": site.bound,
                "unit": site.unit,
                "raw_bytes": site.raw_bytes,
                "stored_bytes": site.stored_bytes,
                "reason": site.reason,
                "derived_from": list(site.origins),
            }
            for site in self._sites
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return {
            "policy": self._policy,
            "steps": self._steps,
            "raw_bytes": self.raw_bytes,
            "stored_bytes": self.stored_bytes,
            "ratio": self.ratio,
            "noise": self.noise,
            "notes": list(self._notes),
            "sites": self.sites,
        }

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Draws bytes and bounds by layer, with matplotlib, and saves the picture if there is a `path`."""
        title = (
            f"{self._policy}: {readable_bytes(self.raw_bytes)} stored in {readable_bytes(self.stored_bytes)}"
        )
        figure = figure_of(self._sites, f"{title}, {self.ratio:.1f}× smaller")
        if path is not None:
            figure.savefig(path)
        return figure

    def _site_table(self) -> Table:
        table = Table("module", "read by", "stored as", box=box.SIMPLE_HEAD, pad_edge=False)
        for title in ("bound", "raw", "stored", "ratio"):
            table.add_column(title, justify="right")

        def add(*texts: str, raw: int, stored: int) -> None:
            ratio = f"{raw / stored:.1f}" if stored else ""
            table.add_row(*map(Text, (*texts, readable_bytes(raw), readable_bytes(stored), ratio)))

        for site in self._sites:
            add(
                site.module,
                ", ".join(site.consumers),
                f"{site.form}, from {' and '.join(site.origins)}" if site.origins else site.form,
                _bound(site),
                raw=site.raw_bytes,
                stored=site.stored_bytes,
            )
        table.add_section()
        add("total", "", "", "", raw=self.raw_bytes, stored=self.stored_bytes)
        return table

    def _exact_table(self) -> Table | None:
        costs: Counter[tuple[str, str]] = Counter()
        for site in self._sites:
            if site.reason:
                costs[", ".join(site.consumers), site.reason] += site.stored_bytes
        table = Table(
            "stayed exact", "because", "stored", "of all stored", box=box.SIMPLE_HEAD, pad_edge=False
        )
        for names, cost in costs.most_common():
            table.add_row(
                *map(Text, (*names, readable_bytes(cost), f"{cost / max(self.stored_bytes, 1):.1%}"))
            )
        return table if costs else None

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=400, color_system=None, force_jupyter=False)
        for table in filter(None, (self._site_table(), self._exact_table())):
            console.print(table)
        noise = "" if self.noise is None else f", gradient noise about {self.noise:.2g}"
        summary = f"{self._policy} after {self._steps} steps: {self.ratio:.1f}× smaller{noise}"
        return "\n".join(
            [*(line.rstrip() for line in text.getvalue().splitlines()), summary, *self._notes]
        ).lstrip("\n")

    __repr__ = __str__
