"""Keeps each site's bound, job and cached tables from step to step."""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

from comet import _native
from comet.codec.recipe import Scale
from comet.devices.host import LOSSLESS, Bound
from comet.planning.actions import Buffer
from comet.planning.sites import Choice, Place, Site
from comet.rules.reasons import Reason
from comet.rules.requirements import Mask
from comet.runtime import scales
from comet.runtime.forms.copies import SharedCopies
from comet.runtime.jobs import Job, direct_job

_fields_of = attrgetter(*Site.__slots__)
_SIZES = slice(Site.__slots__.index("shape"), Site.__slots__.index("raw_bytes") + 1)

Tables = dict[tuple[float, ...], _native.CachedTable]
"""Of a site's streams, by a gate's thresholds."""


class Chooser(Protocol):
    """A policy. Its choices depend on no size, and stay the same for as long as its revision does."""

    revision: int

    def choose(self, site: Site) -> Choice: ...


@dataclass(slots=True)
class Prepared:
    buffer: Buffer
    revision: int | None  # None after a measured step, which encodes each part by itself
    site: list[Any]  # the fields that each step's Site starts with
    choice: Choice
    bound: Bound
    tables: Tables
    direct: Job | None  # if one stream, of the saved tensor as it is, serves all the buffer's consumers
    table: _native.CachedTable  # of that stream

    def new_site(self) -> Site:
        return Site(*self.site)


@dataclass
class SiteCache:
    policy: Chooser
    verify: bool
    copies: SharedCopies = field(default_factory=SharedCopies)
    entries: dict[tuple[Place, str], Prepared] = field(default_factory=dict)

    def prepared(self, place: Place, buffer: Buffer, measured: bool) -> Prepared:
        key = place, buffer.consumers[0]
        prepared = self.entries.get(key)
        if (
            prepared is None
            or measured
            or prepared.revision != self.policy.revision
            or (prepared.buffer is not buffer and not _resize(prepared, buffer))
        ):
            prepared = self.entries[key] = self._prepare(place, buffer, prepared, measured)
        return prepared

    def _prepare(self, place: Place, buffer: Buffer, earlier: Prepared | None, measured: bool) -> Prepared:
        site = Site.at(place, buffer.consumers, buffer.span.shape, buffer.nbytes)
        site.form = buffer.form
        if buffer.exact is not None:
            site.reason, site.detail = buffer.exact.reason, buffer.exact.detail
        choice, bound = Choice(0), LOSSLESS
        if (values := buffer.values) is not None:
            site.start, site.cap = values.start, values.cap
            site.known, site.terminal, site.is_source = values.known, values.terminal, values.is_source
            choice = self.policy.choose(site)
            site.multiple = min(choice.multiple, site.cap)
            if site.multiple:
                bound, site.unit = scales.bound_for(buffer, values, choice)
            else:
                site.reason = Reason.POLICY if values.known else Reason.NO_RULE
        elif isinstance(buffer.lossless, Mask):
            bound = Scale.LATTICE, buffer.lossless.level, 0.0
        tables = _tables_from(earlier, bound, measured) if earlier else defaultdict(_native.CachedTable)
        for stale in tables.keys() - {restore.thresholds for restore in buffer.restores} - {()}:
            del tables[stale]  # a clamp's limits may change in every step
        limited = choice.rel_error or (choice.abs_error and buffer.measures)
        job = (
            None if site.reason or limited or measured or choice.waits or self.verify else direct_job(buffer)
        )
        table = tables[job.recipe.thresholds if job else ()]
        revision = None if measured else self.policy.revision
        return Prepared(buffer, revision, list(_fields_of(site)), choice, bound, tables, job, table)


def _tables_from(earlier: Prepared, bound: Bound, measured: bool) -> Tables:
    """A policy reads a measured step's sizes, so that step plans its own codes, as one with a new bound does.
    Both keep what is known of the streams' sizes.
    """
    if earlier.bound == bound and not measured:
        return earlier.tables
    factor = bound[1] / earlier.bound[1] if bound[1] and earlier.bound[1] else 1.0
    kept = {key: table.rescaled(1.0 if any(key) else factor) for key, table in earlier.tables.items()}
    return defaultdict(_native.CachedTable, kept)


def _resize(prepared: Prepared, buffer: Buffer) -> bool:
    """Adapts an entry to a buffer that differs in its sizes alone, as it does after a new sequence length."""
    if buffer.terms is not prepared.buffer.terms or not (prepared.direct and (job := direct_job(buffer))):
        return False
    prepared.buffer, prepared.direct = buffer, job
    prepared.site[_SIZES] = job.shape, job.size, buffer.nbytes
    return True
