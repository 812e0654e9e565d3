"""Runs a Store action: encodes a storage's buffers at the bounds that the policy chooses, or keeps them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol
from zlib import crc32

from torch import Tensor

from comet import internals
from comet.capture.graph.consumers import LayerObserver
from comet.capture.handle import Activation, Perturbation
from comet.capture.storage import SavedStorage
from comet.devices.host import LOSSLESS, Bound
from comet.planning.actions import Buffer, Derive, How, Store
from comet.planning.geometry import View
from comet.planning.sites import Form, Site
from comet.rules.reasons import Reason
from comet.runtime import scales
from comet.runtime.forms.encoded import Blank, Encoded, Kinked, Probabilities
from comet.runtime.forms.kept import Kept, Trial, dense_copy
from comet.runtime.jobs import Job, coded_table, job_for
from comet.runtime.sender import Sender
from comet.runtime.site_cache import Prepared, SiteCache
from comet.runtime.verify import verify

_SEED_STEP, _SEEDS = 0xBF58476D1CE4E5B9, 2**64


class Observer(LayerObserver, Protocol):
    """Watches the steps that a policy wants measured."""

    def stored(self, site: Site, trial: Trial, span: Tensor, handles: list[Activation]) -> None: ...
    def derived(
        self, action: Derive, handles: list[Activation], sources: list[Activation], exact: Tensor
    ) -> tuple[Callable[[Tensor], None] | None, int]: ...


class Storer:
    """Serves one forward pass. A stream's seed follows from its save's number alone (invariant 6)."""

    def __init__(
        self, cache: SiteCache, seed: int, observer: Observer | None, sender: Sender | None, is_replica: bool
    ) -> None:
        """The `sender` takes the sites that wait for their bounds. There is none without an offload tier. If
        this `is_replica`, other ranks must restore the same values, although their shards and their tiers
        differ.
        """
        self._cache, self._seed, self._is_replica = cache, seed, is_replica
        self.observer, self.sender, self.copies = observer, sender, cache.copies
        self._waiting: dict[str, float] = {}  # the multiple of each site that waits
        self.rehearsal = Perturbation(self._waiting, 0, set())
        self._trials: dict[int, Trial] = {}  # by the number of a save of the storage that is being stored

    def store(self, action: Store, storage: SavedStorage) -> list[Site]:
        """The storage's device must be active."""
        buffers, handles, buffer = action.buffers, storage.handles, action.buffers[0]
        prepared = self._cache.prepared(handles[buffer.lead].place, buffer, self.observer is not None)
        if prepared.direct is None or len(buffers) > 1:
            return self._store_in_parts(action, prepared, storage)
        # Most storages are one stream of values, which one native call measures and encodes.
        job, lead, site = prepared.direct, handles[buffer.lead], prepared.new_site()
        site.raw_bytes, bounds, statistics = action.nbytes, None, None
        if job.deviation is not None:
            statistics = scales.norm_statistics(lead, storage) if job.deviation.operands else None
        elif buffer.measures:
            bounds = scales.table_of(buffer, storage)
        stored, seed = Encoded(job, lead.device, self.copies), self._seed_of(lead)
        lead.device.encode(
            stored, job.native, lead.held, bounds, statistics, prepared.bound, seed, prepared.table, site
        )
        for restore in buffer.restores:
            handles[restore.member].replace(stored, restore)
        return [site]

    def is_direct(self, action: Store, lead: Activation) -> bool:
        prepared = self._cache.prepared(lead.place, action.buffers[0], self.observer is not None)
        return len(action.buffers) == 1 and prepared.direct is not None

    def _seed_of(self, lead: Activation) -> int:
        # Replicas agree on a save's place, and not on its number.
        number = crc32(repr(lead.place).encode()) if self._is_replica else lead.number
        return (self._seed + number * _SEED_STEP) % _SEEDS

    def _store_in_parts(self, action: Store, first: Prepared, storage: SavedStorage) -> list[Site]:
        buffers, handles, is_measured = action.buffers, storage.handles, self.observer is not None
        parts = [first, *(self._cache.prepared(handles[b.lead].place, b, is_measured) for b in buffers[1:])]
        sites, self._trials = [part.new_site() for part in parts], {}
        waits = self.sender is not None and any(part.choice.waits for part in parts)
        exact = [Kept(handle.held, handle.version, handle.device) for handle in handles] if waits else []
        self._replace_parts(action, parts, sites, storage)
        if waits and any(site.multiple for site in sites):
            self._wait(storage, exact, [site for site in sites if not site.reason], action.nbytes)
        return sites

    def _replace_parts(
        self, action: Store, parts: list[Prepared], sites: list[Site], storage: SavedStorage
    ) -> None:
        # If much of it must stay, all of it does, and compressing the rest would only add to that.
        restores = action.buffers[0].restores
        in_place = 2 * sum(site.raw_bytes for site in sites if site.reason) > action.nbytes or not restores
        sites[0].raw_bytes += action.nbytes - sum(site.raw_bytes for site in sites)
        for buffer, part, site in zip(action.buffers, parts, sites, strict=True):
            if in_place or site.reason:
                self._keep(buffer, site, storage, in_place)
            elif site.form is not Form.NOTHING:
                self._compress(buffer, part, site, storage)
        for restore in restores:
            if restore.how is How.SHAPE:
                (handle := storage.handles[restore.member]).replace(Blank(handle.held), restore)

    def _compress(self, buffer: Buffer, prepared: Prepared, site: Site, storage: SavedStorage) -> None:
        lead, stored = storage.handles[buffer.lead], None
        span, seed = lead.held if buffer.as_saved else buffer.span.onto(lead.held), self._seed_of(lead)

        def encode(job: Job, bound: Bound, bounds: Tensor | None = None) -> Encoded:
            values, table = dense_copy(span) if job.has_gaps else span, prepared.tables[job.recipe.thresholds]
            stream = Encoded(job, lead.device, self.copies)
            lead.device.encode(stream, job.native, values, bounds, None, bound, seed, table, site)
            if self._cache.verify:
                verify(values, stream, replace(job.recipe, bounds=bounds), lead.device, site.name)
            return stream

        if buffer.values is not None:
            job, table = job_for(buffer, ()), scales.table_of(buffer, storage)
            bounds = coded_table(
                job, scales.limited(table, buffer.values, prepared.choice, prepared.bound, span)
            )
            stored = encode(job, prepared.bound, bounds)
            if self.observer is not None:
                stored.probed = site, bounds, seed
                self._observe(site, Trial(site.name, buffer, View.of(span), table, seed), span, storage)
        elif buffer.lossless is not None:
            stored = encode(job_for(buffer, (), storage.extras_of(lead).plane), prepared.bound)
        thresholds = {restore.thresholds for restore in buffer.restores} - {()}
        gates = {each: encode(job_for(buffer, each), LOSSLESS) for each in thresholds}
        _hand_out(buffer, stored, gates, storage)

    def _keep(self, buffer: Buffer, site: Site, storage: SavedStorage, in_place: bool) -> None:
        """Unless it stays `in_place`, the part is copied out of its storage, so that the rest can go."""
        nbytes = site.raw_bytes if in_place else site.values * buffer.dtype.itemsize
        site.keep_exact(site.reason or Reason.SHARES_MEMORY, nbytes)
        if buffer.values is not None and buffer.values.known:
            site.start = 0
        is_probed = site.start and self.observer is not None
        if in_place and not is_probed:
            return
        lead = storage.handles[buffer.lead]
        span = buffer.span.onto(lead.held)
        values = span if in_place else dense_copy(span).data  # with a fresh version
        if is_probed:
            table = scales.table_of(buffer, storage)
            trial = Trial(site.name, buffer, View.of(values), table, self._seed_of(lead))
            self._observe(site, trial, span, storage)
        for restore in buffer.restores:
            if restore.how is not How.SHAPE:
                handle = storage.handles[restore.member]
                view = handle.held if in_place else restore.view.onto(values).detach()
                kept = Kept(view, handle.version if in_place else internals.version(view), handle.device)
                kept.trial, kept.strides = self._trials.get(handle.number), handle.held.stride()
                handle.replace(kept, restore)

    def _observe(self, site: Site, trial: Trial, span: Tensor, storage: SavedStorage) -> None:
        assert self.observer is not None
        readers = [
            storage.handles[restore.member] for restore in trial.buffer.restores if restore.how is How.DECODE
        ]
        self._trials |= {handle.number: trial for handle in readers}
        self.observer.stored(site, trial, span, readers)

    def _wait(self, storage: SavedStorage, exact: list[Kept], sites: list[Site], nbytes: int) -> None:
        """Puts the exact values, in the tier, in the place of the streams (invariant 17)."""
        assert self.sender is not None
        forms = {
            handle: kept for handle, kept in zip(storage.handles, exact, strict=True) if _is_stream(handle)
        }
        exact.clear()  # so that the other saves' aliases do not make the storage look held
        parcels = self.sender.send(storage, forms, sites[0])
        if not (all(parcels) or self._is_replica):
            sites[0].offloaded_bytes = 0
            return
        for handle, kept in forms.items():
            kept.trial = self._trials.get(handle.number)
            handle.replace(kept, handle.restore)
        for site in sites:
            site.waiting_bytes = 0
            if site.multiple:
                self._waiting[site.name] = site.multiple
        sites[0].waiting_bytes = sum(parcel.nbytes if parcel else nbytes for parcel in parcels)


def _is_stream(handle: Activation) -> bool:
    return handle.tensor is None and not isinstance(handle.stored, Kept | Blank)


def _hand_out(
    buffer: Buffer, stored: Encoded | None, gates: dict[tuple[float, ...], Encoded], storage: SavedStorage
) -> None:
    """Gives each save of a buffer the streams that it reads."""
    for restore in buffer.restores:
        handle, gate = storage.handles[restore.member], gates.get(restore.thresholds)
        if gate is not None:
            handle.replace(Kinked(stored, gate) if stored and restore.how is How.DECODE else gate, restore)
        elif stored is not None and restore.how is not How.SHAPE:
            shortcut = storage.extras_of(handle).shortcut if buffer.values else None
            handle.replace(Probabilities(stored, shortcut) if shortcut else stored, restore)
