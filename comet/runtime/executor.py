"""The second step of a saved tensor's way: the executor replaces a storage by its buffers.

It serves traced and replayed steps alike. If anything fails, the handles that are not replaced yet still hold
their tensors.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import Node

from comet import _native
from comet.codec.backend import engine_for
from comet.codec.layout import Layout
from comet.codec.recipe import Scale
from comet.planning.geometry import View
from comet.planning.plan import Buffer, How
from comet.planning.sites import Choice, Place, Site
from comet.rules.requirements import Integers, Mask
from comet.runtime import scales
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import LOSSLESS, Bound, Host, Stream
from comet.runtime.handle import Activation
from comet.runtime.jobs import Job, direct_job, job_for
from comet.runtime.stored import Blank, Compressed, Kept, Probabilities, SharedCopy
from comet.runtime.transforms import INVERSE_IN_PLACE, PoolingWindows, transformed
from comet.runtime.verify import verify

_fields_of = attrgetter(*Site.__slots__)
_EXACT = Choice(0)
_SEED_STEP, _SEEDS = 0xBF58476D1CE4E5B9, 2**64 - 2**20  # a stream's slabs count on from its seed


class Chooser(Protocol):
    """A policy. Its choices stay the same for as long as its revision does."""

    revision: int

    def choose(self, site: Site) -> Choice: ...


class Observer(Protocol):
    """Watches the steps that a policy wants measured."""

    def found(self, node: Node, slot: str, handle: Activation, parameter: Tensor) -> None: ...
    def stored(
        self,
        site: Site,
        buffer: Buffer,
        span: Tensor,
        table: Tensor | None,
        handles: list[Activation],
        device: Host,
    ) -> None: ...


@dataclass(slots=True)
class _Prepared:
    """What one site needs in every step, while its buffer and the policy's revision stay the same."""

    buffers: Sequence[Buffer]  # of its storage
    revision: int
    site: tuple[Any, ...]  # the fields that each step's Site starts with
    choice: Choice
    bound: Bound
    tables: dict[tuple[tuple[float, ...], int], _native.CachedTable]  # by a gate's thresholds, and the slab
    direct: Job | None  # if one stream, of the saved tensor as it is, serves the whole storage
    table: _native.CachedTable  # of that stream


@dataclass
class SiteCache:
    """The part of the executor that lasts from step to step."""

    policy: Chooser
    verify: bool
    shared: SharedCopy = field(default_factory=SharedCopy)
    entries: dict[tuple[Place, str], _Prepared] = field(default_factory=dict)

    def prepare(
        self, place: Place, buffers: Sequence[Buffer], index: int, earlier: _Prepared | None
    ) -> _Prepared:
        """A policy reads a measured step's sizes, so that step takes no tables from an `earlier` entry."""
        buffer = buffers[index]
        site = Site.at(place, buffer.consumers, buffer.span.shape, buffer.nbytes)
        site.form, site.reason = buffer.form, buffer.reason
        choice, bound = _EXACT, LOSSLESS
        if (values := buffer.values) is not None:
            site.start, site.cap, site.known, site.terminal = (
                values.start,
                values.cap,
                values.known,
                values.terminal,
            )
            choice = self.policy.choose(site)
            site.multiple = min(choice.multiple, site.cap)
            if site.multiple:
                bound, site.unit = scales.bound_for(buffer, values, choice)
            else:
                site.reason = "the policy keeps it" if values.known else "its reader has no rule"
        elif isinstance(buffer.lossless, Mask):
            bound = Scale.LATTICE, buffer.lossless.level, 0.0
        tables = earlier.tables if earlier and earlier.bound == bound else defaultdict(_native.CachedTable)
        limited = choice.rel_error or (choice.abs_error and buffer.measures)
        job = None if len(buffers) > 1 or site.reason or limited or self.verify else direct_job(buffer)
        table = tables[job.slabs[0].recipe.thresholds if job else (), 0]
        prepared = _Prepared(
            buffers, self.policy.revision, _fields_of(site), choice, bound, tables, job, table
        )
        self.entries[place, buffer.consumers[0]] = prepared
        return prepared


class Executor:
    """Serves one forward pass. A stream's seed follows from its save's number, however the pass was run."""

    def __init__(self, cache: SiteCache, seed: int, observer: Observer | None) -> None:
        self.sites: list[Site] = []
        self.observer = observer
        self._cache, self._seed = cache, seed

    def store(self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int) -> None:
        """`handles` are the saves of one storage, which has `nbytes`. Their device must be active."""
        cache, lead = self._cache, handles[buffers[0].lead]
        prepared = cache.entries.get((lead.place, buffers[0].consumers[0]))
        if (
            prepared is None
            or prepared.buffers is not buffers
            or prepared.revision != cache.policy.revision
            or self.observer
        ):
            prepared = cache.prepare(lead.place, buffers, 0, None if self.observer else prepared)
        site = Site(*prepared.site)
        self.sites.append(site)
        if (job := prepared.direct) is None or self.observer:
            self._store_parts(prepared, site, handles, nbytes)
            return

        # Most storages are one stream of values, which one native call measures and encodes.
        site.raw_bytes, bounds, statistics = nbytes, None, None
        if job.deviation is None:
            bounds = scales.table_of(buffers[0], handles) if buffers[0].measures else None
        elif job.deviation.operands:
            statistics = scales.norm_statistics(lead, job.deviation)
        stored, seed = (
            Compressed(job, lead.device, cache.shared),
            (self._seed + lead.number * _SEED_STEP) % _SEEDS,
        )
        lead.device.encode(
            stored, job.native, lead.held, bounds, statistics, prepared.bound, seed, prepared.table, site
        )
        for restore in buffers[0].restores:
            handle = handles[restore.member]
            handle.stored, handle.restore, handle.tensor, handle.operands = stored, restore, None, None

    def _store_parts(
        self, first: _Prepared, first_site: Site, handles: list[Activation], nbytes: int
    ) -> None:
        buffers, cache, work = first.buffers, self._cache, [(first, first_site)]
        for index, buffer in enumerate(buffers[1:], 1):
            place = handles[buffer.lead].place
            prepared = None if self.observer else cache.entries.get((place, buffer.consumers[0]))
            if (
                prepared is None
                or prepared.buffers is not buffers
                or prepared.revision != cache.policy.revision
            ):
                prepared = cache.prepare(place, buffers, index, prepared)
            work.append((prepared, Site(*prepared.site)))
            self.sites.append(work[-1][1])
        # If much of it must stay, all of it does, and compressing the rest would only add to that.
        in_place = (
            2 * sum([site.raw_bytes for _, site in work if site.reason]) > nbytes or not buffers[0].restores
        )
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

    def _compress(self, buffer: Buffer, prepared: _Prepared, site: Site, handles: list[Activation]) -> None:
        lead, stored = handles[buffer.lead], None
        span = lead.held if buffer.as_saved else buffer.span.onto(lead.held)
        encode = partial(self._encode, lead, prepared, site)
        if buffer.values is not None:
            job, table = job_for(buffer, buffer.dtype, ()), scales.table_of(buffer, handles)
            bounds = _coded(job, scales.limited(table, buffer.values, prepared.choice, prepared.bound, span))
            stored = encode(job, span, prepared.bound, bounds)
            if self.observer is not None:
                stored.probed = site, bounds, (self._seed + lead.number * _SEED_STEP) % _SEEDS
                self.observer.stored(site, buffer, span, table, _members(buffer, handles), lead.device)
        elif buffer.lossless is not None:
            windows = _windows(buffer, lead, span)
            values = span if windows is None else windows.places(span)
            stored = encode(job_for(buffer, values.dtype, ()), values, prepared.bound)
            stored.windows = windows

        gates = {
            thresholds: encode(job_for(buffer, buffer.dtype, thresholds), span, LOSSLESS)
            for thresholds in {restore.thresholds for restore in buffer.restores} - {()}
        }
        for restore in buffer.restores:
            handle = handles[restore.member]
            if restore.thresholds:
                handle.replace(gates[restore.thresholds], restore)
            elif stored is not None and restore.how is not How.SHAPE:
                shortcut = handle.extra if isinstance(handle.extra, Shortcut) and buffer.values else None
                handle.replace(Probabilities(stored, shortcut) if shortcut else stored, restore)

    def _encode(
        self,
        lead: Activation,
        prepared: _Prepared,
        site: Site,
        job: Job,
        span: Tensor,
        bound: Bound,
        bounds: Tensor | None = None,
    ) -> Compressed:
        values = dense = _dense_copy(span) if job.has_gaps else span
        stored, seed = (
            Compressed(job, lead.device, self._cache.shared),
            (self._seed + lead.number * _SEED_STEP) % _SEEDS,
        )
        stored.later = [Stream() for _ in job.slabs[1:]]
        for number, (slab, stream) in enumerate(zip(job.slabs, [stored, *stored.later], strict=True)):
            if job.transform:
                part = dense.as_strided((slab.size,), (1,), dense.storage_offset() + slab.start)
                values = transformed(job.transform, part)
            table = prepared.tables[slab.recipe.thresholds, number]
            lead.device.encode(stream, slab.native, values, bounds, None, bound, seed + number, table, site)
            if self._cache.verify:
                verify(values, stream, replace(slab.recipe, bounds=bounds), lead.device, site.name)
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
            trial = partial(_trial, buffer, table, (self._seed + lead.number * _SEED_STEP) % _SEEDS)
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


def _windows(buffer: Buffer, lead: Activation, indices: Tensor) -> PoolingWindows | None:
    """For a window without a maximum, the index from CUDA's channels-last kernel may lie outside it."""
    if not (
        isinstance(buffer.lossless, Integers) and buffer.lossless.window and isinstance(lead.extra, tuple)
    ):
        return None
    if lead.extra[0] * lead.extra[1] >= 2**30 or (indices.is_cuda and not indices.is_contiguous()):
        return None
    return PoolingWindows.of(buffer.lossless.window, lead.extra[1])


def _trial(
    buffer: Buffer, table: Tensor | None, base: int, kept: Tensor, multiple: float, seed: int
) -> Tensor:
    """A dense copy of kept values, as they would come back from a stream with this multiple."""
    assert buffer.values is not None
    job, choice = job_for(buffer, buffer.dtype, ()), Choice(multiple)
    bound, _ = scales.bound_for(buffer, buffer.values, choice)
    bounds = _coded(job, scales.limited(table, buffer.values, choice, bound, kept))
    recipe = replace(
        job.slabs[0].recipe,
        scale=Scale(bound[0]),
        unit=bound[1],
        ceiling=bound[2],
        bounds=bounds,
        seed=(base + seed) % 2**64,
    )
    values = transformed(job.transform, kept) if job.transform else _dense_copy(kept)
    engine_for(values.device).round_trip(values, recipe, values)
    return INVERSE_IN_PLACE[job.transform](values).to(kept.dtype) if job.transform else values
