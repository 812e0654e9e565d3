"""The second step of a saved tensor's way: the executor replaces a storage by its buffers.

It serves traced and replayed steps alike. If anything fails, the handles that are not replaced yet still hold
their tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.codec.lines import GapMap, Gaps
from comet.planning.geometry import View
from comet.planning.plan import Buffer, How
from comet.planning.sites import Site
from comet.runtime import scales
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import LOSSLESS, Bound, Host
from comet.runtime.handle import Activation, Perturbation
from comet.runtime.jobs import Job, coded_table, job_for
from comet.runtime.kept import Kept, Trial, Ungapped, dense_copy
from comet.runtime.sender import Sender, exact_form
from comet.runtime.site_cache import Prepared, SiteCache
from comet.runtime.stored import Blank, Encoded, Gapped, Kinked, Probabilities
from comet.runtime.verify import verify

_SEED_STEP, _SEEDS = 0xBF58476D1CE4E5B9, 2**64


class Observer(Protocol):
    """Watches the steps that a policy wants measured."""

    def found(self, node: Node, slot: str, handle: Activation, parameter: Tensor) -> None: ...
    def derived(
        self, handles: list[Activation], origins: list[Activation], exact: Tensor
    ) -> tuple[Callable[[Tensor], None] | None, int]: ...
    def stored(
        self,
        site: Site,
        buffer: Buffer,
        span: Tensor,
        table: Tensor | None,
        handles: list[Activation],
        device: Host,
    ) -> None: ...


class Executor:
    """Serves one forward pass. A stream's seed follows from its save's number alone (invariant 6)."""

    def __init__(self, cache: SiteCache, seed: int, observer: Observer | None, sender: Sender | None) -> None:
        """There is no `sender` if the user has turned the offload tier off."""
        self.sites: list[Site] = []
        self.observer, self.sender, self.shared = observer, sender, cache.shared
        self.after_store: Callable[[list[Activation], Site], object] | None = None
        self._waiting: dict[str, float] = {}  # the multiple of each site that waits exact
        self.rehearsal = Perturbation(self._waiting, 0, set())
        self._trials: dict[int, Trial] = {}  # by the number of a save of the storage that is being stored
        self._cache, self._seed = cache, seed

    def store(self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int) -> None:
        """`handles` are the saves of one storage, which has `nbytes`. Their device must be active."""
        buffer = buffers[0]
        lead = handles[buffer.lead]
        prepared, site = self._cache.open(lead.place, buffer, self.observer is not None)
        self.sites.append(site)
        if (job := prepared.direct) is None or buffer is not buffers[-1] or lead.gate is not None:
            self._store_slowly(buffers, prepared, site, handles, nbytes)
        else:  # most storages are one stream of values, which one native call measures and encodes
            site.raw_bytes, bounds, statistics, device, x = nbytes, None, None, lead.device, lead.tensor
            assert x is not None
            if job.deviation is None:
                bounds = scales.table_of(buffer, handles) if buffer.measures else None
            elif job.deviation.operands:
                statistics = scales.norm_statistics(lead, job.deviation)
            stored, seed = Encoded(job, device, self.shared), self._seed_of(lead)
            device.encode(
                stored, job.native, x, bounds, statistics, prepared.bound, seed, prepared.table, site
            )
            for restore in buffer.restores:
                handle = handles[restore.member]
                handle.stored, handle.restore, handle.tensor, handle.operands = stored, restore, None, None
                handle.lines = None  # a tensor that is derived through them has them in its own term
        if self.after_store is not None:
            self.after_store(handles, site)

    def is_direct(self, buffers: Sequence[Buffer], lead: Activation) -> bool:
        """Whether `store` will be done with the values when the device has encoded them."""
        prepared, _ = self._cache.open(lead.place, buffers[0], self.observer is not None)
        return len(buffers) == 1 and prepared.direct is not None

    def _store_slowly(
        self, buffers: Sequence[Buffer], first: Prepared, site: Site, handles: list[Activation], nbytes: int
    ) -> None:
        work, lead, waits = [(first, site)], handles[buffers[0].lead], first.choice.waits
        for buffer in buffers[1:]:
            work.append(self._cache.open(handles[buffer.lead].place, buffer, self.observer is not None))
            self.sites.append(work[-1][1])
            waits |= work[-1][0].choice.waits
        waits &= self.sender is not None
        exact, self._trials = list(map(exact_form, handles)) if waits else [], {}
        if lead.gate is not None and site.multiple:
            self._store_with_gaps(buffers[0], first, site, lead, nbytes)
        else:
            self._store_parts(buffers, work, handles, nbytes)
            site.stored_bytes += 0 if lead.gate is None else lead.gate[1].nbytes
        if waits and any(each.multiple for _, each in work):
            self._wait(handles, exact, [each for _, each in work if not each.reason])

    def _wait(self, handles: list[Activation], exact: list[Kept | Ungapped], sites: list[Site]) -> None:
        """Puts the exact values, in the tier, in the place of the streams. Encoding those has shown their
        sizes, and they serve if the tier has no room.
        """
        assert self.sender is not None
        pairs = [(handle, form) for handle, form in zip(handles, exact, strict=True) if not handle.is_exact]
        exact.clear()  # so that the other saves' aliases do not make the storage look held
        parcels = self.sender.send([handle for handle, _ in pairs], [form for _, form in pairs], sites[0])
        if not all(parcels):
            sites[0].offloaded_bytes = 0
            return
        for handle, form in pairs:
            (form if isinstance(form, Kept) else form.values).trial = self._trials.get(handle.number)
            handle.replace(form, handle.restore)
        for site in sites:
            site.waiting_bytes = 0
            if site.multiple:
                self._waiting[site.name] = site.multiple
        sites[0].waiting_bytes = sum(parcel.nbytes for parcel in parcels if parcel)

    def _observe(
        self, site: Site, trial: Trial, span: Tensor, members: list[Activation], device: Host
    ) -> None:
        assert self.observer is not None
        self._trials |= {handle.number: trial for handle in members}
        self.observer.stored(site, trial.buffer, span, trial.table, members, device)

    def _seed_of(self, lead: Activation) -> int:
        return (self._seed + lead.number * _SEED_STEP) % _SEEDS

    def _store_with_gaps(
        self, buffer: Buffer, prepared: Prepared, site: Site, lead: Activation, nbytes: int
    ) -> None:
        x, device, job = lead.tensor, lead.device, job_for(buffer, ())
        assert x is not None and lead.gate is not None and lead.lines is not None
        table = scales.table_of(buffer, [lead])
        assert table is not None
        site.raw_bytes, site.stored_bytes = nbytes, table.nbytes
        gaps = Gaps(lead.gate[0], lead.lines, table, prepared.bound[1])
        opened = gaps.apply(device.engine, GapMap.OPEN, x, lead.gate[1], torch.empty_like(x))
        stored = self._encode(lead, prepared, site, job, opened, prepared.bound, table)
        if self.observer is not None:
            stored.probed = site, table, self._seed_of(lead)
            trial = Trial(site.name, buffer, buffer.span, table, self._seed_of(lead), gaps)
            self._observe(site, trial, x, [lead], device)
        lead.replace(Gapped(stored, gaps, device), buffer.restores[0])
        lead.gate = lead.operands = None

    def _store_parts(
        self,
        buffers: Sequence[Buffer],
        work: list[tuple[Prepared, Site]],
        handles: list[Activation],
        nbytes: int,
    ) -> None:
        # If much of it must stay, all of it does, and compressing the rest would only add to that.
        staying = sum([site.raw_bytes for _, site in work if site.reason])
        in_place = 2 * staying > nbytes or not buffers[0].restores
        work[0][1].raw_bytes += nbytes - sum([site.raw_bytes for _, site in work])
        for buffer, (prepared, site) in zip(buffers, work, strict=True):
            if in_place or site.reason:
                self._keep(buffer, site, handles, in_place)
            elif site.form != "nothing":
                self._compress(buffer, prepared, site, handles)
        for restore in buffers[0].restores:
            if restore.how is How.SHAPE:
                tensor = handles[restore.member].held
                handles[restore.member].replace(Blank(tensor.dtype, tensor.device), restore)
        for handle in handles:
            handle.operands = None
            if handle.gate is None:
                handle.lines = None

    def _compress(self, buffer: Buffer, prepared: Prepared, site: Site, handles: list[Activation]) -> None:
        lead, stored = handles[buffer.lead], None
        span = lead.held if buffer.as_saved else buffer.span.onto(lead.held)
        encode = partial(self._encode, lead, prepared, site)
        if buffer.values is not None:
            job, table = job_for(buffer, ()), scales.table_of(buffer, handles)
            bounds = coded_table(
                job, scales.limited(table, buffer.values, prepared.choice, prepared.bound, span)
            )
            stored = encode(job, span, prepared.bound, bounds)
            if self.observer is not None:
                stored.probed = site, bounds, self._seed_of(lead)
                trial = Trial(site.name, buffer, View.of(span), table, self._seed_of(lead))
                self._observe(site, trial, span, _members(buffer, handles), lead.device)
        elif buffer.lossless is not None:
            plane = lead.extra if isinstance(lead.extra, tuple) else ()
            stored = encode(job_for(buffer, (), plane), span, prepared.bound)

        gates = {
            thresholds: encode(job_for(buffer, thresholds), span, LOSSLESS)
            for thresholds in {restore.thresholds for restore in buffer.restores} - {()}
        }
        for restore in buffer.restores:
            handle = handles[restore.member]
            if restore.thresholds and restore.how is How.DECODE and stored is not None:
                handle.replace(Kinked(stored, gates[restore.thresholds]), restore)
            elif restore.thresholds:
                handle.replace(gates[restore.thresholds], restore)
            elif stored is not None and restore.how is not How.SHAPE:
                shortcut = handle.extra if isinstance(handle.extra, Shortcut) and buffer.values else None
                handle.replace(Probabilities(stored, shortcut) if shortcut else stored, restore)

    def _encode(
        self,
        lead: Activation,
        prepared: Prepared,
        site: Site,
        job: Job,
        span: Tensor,
        bound: Bound,
        bounds: Tensor | None = None,
    ) -> Encoded:
        values, table = dense_copy(span) if job.has_gaps else span, prepared.tables[job.recipe.thresholds]
        stored, seed = Encoded(job, lead.device, self.shared), self._seed_of(lead)
        lead.device.encode(stored, job.native, values, bounds, None, bound, seed, table, site)
        if self._cache.verify:
            verify(values, stored, replace(job.recipe, bounds=bounds), lead.device, site.name)
        return stored

    def _keep(self, buffer: Buffer, site: Site, handles: list[Activation], in_place: bool) -> None:
        """A small part of a storage is copied out of it, so that the rest can go."""
        site.reason = site.reason or "it shares memory with a tensor that is exact"
        site.form, site.unit, site.multiple = "exact", "", 0
        site.stored_bytes = site.raw_bytes if in_place else site.values * buffer.dtype.itemsize
        if buffer.values is not None and buffer.values.known:
            site.start = 0
        probed = site.start and self.observer is not None
        if in_place and not probed:
            return
        lead = handles[buffer.lead]
        span = values = buffer.span.onto(lead.held)
        if not in_place:
            values = dense_copy(span).data  # with a fresh version
        if probed:
            trial = Trial(
                site.name, buffer, View.of(values), scales.table_of(buffer, handles), self._seed_of(lead)
            )
            self._observe(site, trial, span, _members(buffer, handles), lead.device)
        for restore in buffer.restores:
            handle = handles[restore.member]
            if restore.how is not How.SHAPE and handle.gate is None:
                view, version = handle.held, handle.version
                if not in_place:
                    view = restore.view.onto(values).detach()
                    version = internals.version(view)
                handle.replace(Kept(view, version, lead.device, self._trials.get(handle.number)), restore)


def _members(buffer: Buffer, handles: Sequence[Activation]) -> list[Activation]:
    """Those that read the values."""
    return [handles[restore.member] for restore in buffer.restores if restore.how is How.DECODE]
