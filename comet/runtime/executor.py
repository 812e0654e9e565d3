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

from comet.codec.backend import engine_for
from comet.codec.layout import Layout
from comet.codec.lines import GapMap, Gaps
from comet.codec.recipe import Scale
from comet.planning.geometry import View
from comet.planning.plan import Buffer, How
from comet.planning.sites import Choice, Site
from comet.runtime import scales
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import LOSSLESS, Bound, Host
from comet.runtime.handle import Activation
from comet.runtime.jobs import Job, direct_job, job_for
from comet.runtime.site_cache import Prepared, SiteCache
from comet.runtime.stored import Blank, Encoded, Gapped, Kept, Kinked, Probabilities
from comet.runtime.verify import verify

_SEED_STEP, _SEEDS = 0xBF58476D1CE4E5B9, 2**64


class Observer(Protocol):
    """Watches the steps that a policy wants measured."""

    def found(self, node: Node, slot: str, handle: Activation, parameter: Tensor) -> None: ...
    def derived(
        self, handles: list[Activation], origins: list[Activation], exact: Tensor
    ) -> Callable[[Tensor], None] | None: ...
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

    def __init__(self, cache: SiteCache, seed: int, observer: Observer | None) -> None:
        self.sites: list[Site] = []
        self.observer, self.shared = observer, cache.shared
        self.bitpacks = False  # which is quicker than Huffman coding, and takes more bytes
        self._cache, self._seed = cache, seed

    def store(self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int) -> None:
        """`handles` are the saves of one storage, which has `nbytes`. Their device must be active."""
        buffer = buffers[0]
        lead = handles[buffer.lead]
        prepared, site = self._cache.open(lead.place, buffer, self.observer is not None)
        self.sites.append(site)
        if lead.gate is not None and site.multiple:
            self._store_with_gaps(buffer, prepared, site, lead, nbytes)
            return
        job = direct_job(buffer, True) if self.bitpacks and prepared.direct else prepared.direct
        if job is None or buffer is not buffers[-1]:
            self._store_parts(buffers, prepared, site, handles, nbytes)
            return

        # Most storages are one stream of values, which one native call measures and encodes.
        site.raw_bytes, bounds, statistics, device, x = nbytes, None, None, lead.device, lead.tensor
        assert x is not None
        if job.deviation is None:
            bounds = scales.table_of(buffer, handles) if buffer.measures else None
        elif job.deviation.operands:
            statistics = scales.norm_statistics(lead, job.deviation)
        stored, seed = Encoded(job, device, self.shared), self._seed_of(lead)
        device.encode(stored, job.native, x, bounds, statistics, prepared.bound, seed, prepared.table, site)
        for restore in buffer.restores:
            handle = handles[restore.member]
            handle.stored, handle.restore, handle.tensor, handle.operands = stored, restore, None, None

    def _seed_of(self, lead: Activation) -> int:
        return (self._seed + lead.number * _SEED_STEP) % _SEEDS

    def _store_with_gaps(
        self, buffer: Buffer, prepared: Prepared, site: Site, lead: Activation, nbytes: int
    ) -> None:
        x, device, job = lead.held, lead.device, job_for(buffer, (), self.bitpacks)
        assert lead.gate is not None and lead.lines is not None
        table = scales.table_of(buffer, [lead])
        assert table is not None
        site.raw_bytes, site.stored_bytes = nbytes, table.nbytes
        gaps = Gaps(lead.gate[0], lead.lines, table, prepared.bound[1])
        opened = gaps.apply(device.engine, GapMap.OPEN, x, lead.gate[1], torch.empty_like(x))
        stored = self._encode(lead, prepared, site, job, opened, prepared.bound, table)
        if self.observer is not None:
            stored.probed = site, table, self._seed_of(lead)
            self.observer.stored(site, buffer, x, table, [lead], device)
        lead.replace(Gapped(stored, gaps, device), buffer.restores[0])
        lead.gate = lead.operands = None

    def _store_parts(
        self,
        buffers: Sequence[Buffer],
        first: Prepared,
        first_site: Site,
        handles: list[Activation],
        nbytes: int,
    ) -> None:
        work = [(first, first_site)]
        for buffer in buffers[1:]:
            work.append(self._cache.open(handles[buffer.lead].place, buffer, self.observer is not None))
            self.sites.append(work[-1][1])
        # If much of it must stay, all of it does, and compressing the rest would only add to that.
        staying = sum([site.raw_bytes for _, site in work if site.reason])
        in_place = 2 * staying > nbytes or not buffers[0].restores
        first_site.raw_bytes += nbytes - sum([site.raw_bytes for _, site in work])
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

    def _compress(self, buffer: Buffer, prepared: Prepared, site: Site, handles: list[Activation]) -> None:
        lead, stored = handles[buffer.lead], None
        span = lead.held if buffer.as_saved else buffer.span.onto(lead.held)
        encode = partial(self._encode, lead, prepared, site)
        if buffer.values is not None:
            job, table = job_for(buffer, (), self.bitpacks), scales.table_of(buffer, handles)
            bounds = _coded(job, scales.limited(table, buffer.values, prepared.choice, prepared.bound, span))
            stored = encode(job, span, prepared.bound, bounds)
            if self.observer is not None:
                stored.probed = site, bounds, self._seed_of(lead)
                self.observer.stored(site, buffer, span, table, _members(buffer, handles), lead.device)
        elif buffer.lossless is not None:
            plane = lead.extra if isinstance(lead.extra, tuple) else ()
            stored = encode(job_for(buffer, (), False, plane), span, prepared.bound)

        gates = {
            thresholds: encode(job_for(buffer, thresholds, False), span, LOSSLESS)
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
        values, table = _dense_copy(span) if job.has_gaps else span, prepared.tables[job.recipe.thresholds]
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
        span, version, trial = buffer.span.onto(lead.held), lead.version, None
        if probed and self.observer is not None:
            table = scales.table_of(buffer, handles)
            trial = partial(_trial, buffer, table, self._seed_of(lead))
            self.observer.stored(site, buffer, span, table, _members(buffer, handles), lead.device)
        if not in_place:
            span, version = _dense_copy(span).data, 0  # with a fresh version
        kept = Kept(span, version, lead.device, site.name, trial)
        for restore in buffer.restores:
            if restore.how is not How.SHAPE:
                handles[restore.member].replace(kept, restore)


def _members(buffer: Buffer, handles: Sequence[Activation]) -> list[Activation]:
    """Those that read the values."""
    return [handles[restore.member] for restore in buffer.restores if restore.how is How.DECODE]


def _coded(job: Job, table: Tensor | None) -> Tensor | None:
    return (
        table
        if table is None or not table.ndim
        else Layout.dense(job.shape, job.strides).coded(table).contiguous()
    )


def _dense_copy(span: Tensor) -> Tensor:
    shape, strides, _ = View.of(span).closed_up()
    return span.new_empty_strided(shape, strides).copy_(span)


def _trial(
    buffer: Buffer, table: Tensor | None, base: int, kept: Tensor, multiple: float, seed: int
) -> Tensor:
    """A dense copy of kept values, as they would come back from a stream with this multiple."""
    assert buffer.values is not None
    job, choice = job_for(buffer, (), False), Choice(multiple)
    bound, _ = scales.bound_for(buffer, buffer.values, choice)
    bounds = _coded(job, scales.limited(table, buffer.values, choice, bound, kept))
    recipe = replace(
        job.recipe,
        scale=Scale(bound[0]),
        unit=bound[1],
        ceiling=bound[2],
        bounds=bounds,
        seed=(base + seed) % 2**64,
    )
    values = _dense_copy(kept)
    engine_for(values.device).round_trip(values, recipe, values, recipe.mapping)
    return values
