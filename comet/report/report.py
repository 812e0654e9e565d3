"""What a forward pass saved, for people and for programs."""

from heapq import nlargest
from os import PathLike
from typing import TYPE_CHECKING, Any

from comet.planning.sites import Form, Site
from comet.policies.base import Noise
from comet.report.peak import Peak
from comet.report.plot import figure_of
from comet.report.tables import exact_table, full_table, grouped_table
from comet.sizes import readable_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOISIEST = 3
_TREATMENTS = {
    Form.EXACT: "kept",
    Form.DERIVED: "derived",
    Form.CAST: "derived",
    Form.NOTHING: "derived",
    Form.RECOMPUTED: "recomputed",
}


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
        self,
        sites: list[Site],
        policy: str,
        steps: int,
        exact_steps: int,
        noise: Noise | None,
        notes: list[str],
        budget: int | None,
        peak: Peak,
    ) -> None:
        self._sites = sites
        self._policy, self._steps, self._notes = policy, steps, notes
        self._exact_steps, self._peak = exact_steps, peak
        self.raw_bytes = sum(site.raw_bytes for site in sites)
        self.stored_bytes = sum(site.stored_bytes for site in sites)
        # A GPU offloads a stream with its buffer's margin, which no longer counts once the stream is freed.
        self.offloaded_bytes = min(sum(site.offloaded_bytes for site in sites), self.stored_bytes)
        self.ratio = max(self.raw_bytes, 1) / max(self.stored_bytes, 1)
        self.noise, self.budget = None if noise is None else noise.whole, budget
        each = {} if noise is None else noise.each
        self._noisiest = {
            name: each[name] for name in nlargest(_NOISIEST, each, each.__getitem__) if each[name]
        }

    def _raw_by_treatment(self) -> dict[str, int]:
        totals = dict.fromkeys(["kept", "derived", "compressed", "recomputed"], 0)
        for site in self._sites:
            totals[_TREATMENTS.get(site.form, "compressed")] += site.raw_bytes
        return totals

    @property
    def sites(self) -> list[dict[str, Any]]:
        """One dict for each stored piece of memory; docs/reference.md lists the keys."""
        return [
            {
                "name": site.name,
                "module": site.module,
                "readers": list(site.consumers),
                "shape": list(site.shape),
                "form": site.form.value,
                "bound": site.bound,
                "unit": site.unit,
                "raw_bytes": site.raw_bytes,
                "stored_bytes": site.stored_bytes,
                "reason": site.explanation,
                "derived_from": list(site.sources),
            }
            for site in self._sites
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return {
            "policy": self._policy,
            "steps": self._steps,
            "exact_steps": self._exact_steps,
            "raw_bytes": self.raw_bytes,
            "stored_bytes": self.stored_bytes,
            "offloaded_bytes": self.offloaded_bytes,
            "peak_bytes": self._peak.to_dict(),
            "ratio": self.ratio,
            "noise": self.noise,
            "noisiest": list(self._noisiest),
            "budget": self.budget,
            **{f"{name}_bytes": nbytes for name, nbytes in self._raw_by_treatment().items()},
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

    def table(self) -> str:
        """The report with a row for every site."""
        return self._text(full_table(self._sites), exact_table(self._sites, is_whole=True))

    def _text(self, *tables: str) -> str:
        noise = "" if self.noise is None else f", gradient noise about {self.noise:.2g}"
        budget = "" if self.budget is None else f" of a budget of {readable_bytes(self.budget)}"
        parts = ", ".join(f"{name} {readable_bytes(size)}" for name, size in self._raw_by_treatment().items())
        away = f", with {readable_bytes(self.offloaded_bytes)} more offloaded" if self.offloaded_bytes else ""
        held = readable_bytes(self.stored_bytes - self.offloaded_bytes)
        lead = (
            f"{self._policy} after {self._steps} steps: held {held}{budget}{away}, "
            f"{self.ratio:.1f}× smaller{noise}\n"
            f"Of {readable_bytes(self.raw_bytes)} saved for backward: {parts}"
        )
        if self._noisiest:
            named = ", ".join(f"{name} ({noise:.2g})" for name, noise in self._noisiest.items())
            lead += f"\nThe noisiest parameters: {named}"
        if any(site.shape for site in self._sites):
            lead += f"\n{self._peak}"
        return "\n\n".join(filter(None, [lead, *(tables if self._sites else ()), "\n".join(self._notes)]))

    def __str__(self) -> str:
        return self._text(exact_table(self._sites, is_whole=False), grouped_table(self._sites))

    __repr__ = __str__
