"""Drops a storage that backward can compute again from other saves, in traced and replayed passes alike."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from comet import internals
from comet.codec.layout import contiguous_strides, is_dense
from comet.codec.lines import GapMap, gap_layout
from comet.planning.buffers import BROADCAST, lay_out
from comet.planning.derivation import Derivation, derivation, serves_repeats
from comet.planning.geometry import View
from comet.planning.sites import DERIVED, Place, Scope, Site
from comet.planning.trace import Consumer
from comet.rules.derivable import DERIVABLE, RESULT_GATES
from comet.rules.requirements import Values
from comet.runtime.casts import checksum
from comet.runtime.derived import Derived, DerivedUse, differs
from comet.runtime.executor import Executor
from comet.runtime.formulas import evaluate
from comet.runtime.handle import Activation, Approval, Geometry, Perturbation, Provenance, TensorLayout
from comet.runtime.plan_cache import PlanCache
from comet.runtime.stored import read_through_gaps

_NO_ORIGINS = Derivation(())
_EDITED = (
    "a tensor that {} saves is not what the ops before it give: it was edited in a way that autograd does "
    "not see, as through `.data`, or rounding has spoilt it. comet had been computing it again from those "
    "ops, so the latest steps' gradients may have been off. From now on the tensor is stored."
)


@dataclass
class Derivations:
    """What one compressor's forward passes share."""

    scope: Scope
    warn: Callable[[str], None]
    plans: PlanCache
    refused: set[Place] = field(default_factory=set)  # where a check has failed
    prepared: "dict[Place, _Prepared]" = field(default_factory=dict)
    has_trusted: bool = False  # a pass has left out a check

    def take_check(self, derived: "ref[Derived] | None", site: Site, is_wrong: Tensor) -> None:
        if not is_wrong.item():
            if derived is not None and (alive := derived()) is not None:
                alive.original = None
            return
        self.refused.add((site.module, site.occurrence))
        site.form, site.origins, site.stored_bytes = "exact", (), site.stored_bytes + site.raw_bytes
        site.reason = "it is not what the ops before it returned"
        if self.has_trusted:
            self.plans.clear()  # other layers may have the same edit, and a traced pass checks them all
            self.warn(_EDITED.format(site.module or "the model"))


class _Prepared(NamedTuple):
    """What follows from a storage's layout and saves alone, and so is the same from step to step."""

    key: tuple[object, ...]
    fits: bool
    readings: tuple[DerivedUse, ...]
    site: tuple[Any, ...]  # the first fields of its Site


def _prepare(
    place: Place,
    layout: TensorLayout,
    consumers: tuple[Consumer, ...],
    views: tuple[Geometry, ...],
    nbytes: int,
) -> _Prepared:
    (shape, strides, dtype), read = layout, tuple(views[0][0])
    size, readings = prod(shape), []
    # A small part of a tensor is cheaper to store than the whole is to compute.
    fits = 2 * prod(read) >= size
    for found, view in zip(consumers, views, strict=True):
        fits &= found.dtype is dtype
        is_gate = found.name in RESULT_GATES
        # A convolution's own buffers make its backward the peak, so nothing stays decoded beside them.
        keeps = not found.name.startswith("Convolution")
        readings.append(
            DerivedUse(None if view == (shape, strides, 0) else view, is_gate, len(views) > 1, keeps)
        )
    site = Site.at(place, tuple(dict.fromkeys([found.name for found in consumers])), read, nbytes)
    fields = site.name, *place, site.consumers, read, site.values, nbytes
    return _Prepared((layout, consumers, views, nbytes), fits, tuple(readings), fields)


class Deriver:
    """Serves one forward pass."""

    def __init__(self, shared: Derivations, executor: Executor) -> None:
        self._shared, self._executor = shared, executor
        self.turn = -1  # the derivation to check although a traced pass has checked it
        self._count = 0

    def approve(self, lead: Activation, consumers: tuple[Consumer, ...], nbytes: int, is_early: bool) -> bool:
        """Does all that needs the origins' exact values, so that they can be encoded. `lead` is the first
        save of a storage that these consumers are expected to read.
        """
        provenance, x, shared, device = lead.provenance, lead.tensor, self._shared, lead.device
        if provenance is None or x is None or provenance.approval is not None or lead.place in shared.refused:
            return False
        if not _fills(provenance.layout, nbytes):
            return False
        compute: Callable[[Perturbation | None], Tensor]
        compute = exact = partial(evaluate, provenance.term, device.hand_over if device.is_gpu else None)
        origins: tuple[Consumer, ...] = ()
        large: tuple[bool, ...] = ()
        names: list[str] = []
        decision: Derivation | None = _NO_ORIGINS
        if provenance.first_repeat is not None:
            if provenance.formula.version or not serves_repeats(consumers):
                return False
            provenance.origins = provenance.term[1][:] = [_first_repeat(lead, provenance)]
        else:
            for origin in provenance.origins:
                if (y := origin.tensor) is None or origin.consumer is None or origin.device is not device:
                    return False
                if internals.version(y) != origin.version or not y.untyped_storage().nbytes():
                    return False
                if not origin.made_here and internals.storage_users(y) > 1:  # the caller may change it
                    return False
                origins += (origin.consumer,)
                large += (BROADCAST * y.nbytes * x.itemsize > nbytes * y.itemsize,)
            if (decision := derivation(provenance.formula, consumers, origins, large, shared.scope)) is None:
                return False
            origins, gate = decision
            if gate is not None:
                if not _ask_for_gaps(provenance.origins[0], origins[0], gate, x, provenance):
                    return False
                _, _, clamp, leak, _ = provenance.formula
                gap_map = GapMap.LEAKY if leak else GapMap.CLAMPED if clamp else GapMap.OUTPUT
                compute = partial(read_through_gaps, provenance.origins[0], gap_map, leak)
            for origin, tightened in zip(provenance.origins, origins, strict=True):
                origin.consumer = tightened
                origin.followers += (names,)
                provenance.nbytes += origin.uncounted
                origin.uncounted = 0

        is_wrong = total = None
        if not provenance.is_checked or self._count == self.turn:
            has_norm = any("norm" in DERIVABLE[op].kind for op in provenance.formula.ops)
            is_wrong = differs(exact(None), x.as_strided(*provenance.layout[:2], 0), has_norm)
            total = checksum(x) if is_early else None
        else:
            shared.has_trusted = True
        self._count += 1
        assert decision is not None
        provenance.approval = Approval(consumers, decision, large, compute, is_wrong, total, names)
        return True

    def derive(
        self,
        handles: list[Activation],
        consumers: tuple[Consumer, ...],
        views: tuple[Geometry, ...],
        nbytes: int,
        only_decide: bool = False,
    ) -> Site | None:
        """Replaces all the saves of a storage, if it can. Their device must be active.

        With `only_decide` they keep their tensors. The check still counts, since the plan will rely on it.
        """
        lead, shared, executor = handles[0], self._shared, self._executor
        provenance, device, place = lead.provenance, lead.device, lead.place
        if provenance is None:
            return None
        prepared = shared.prepared[place] if place in shared.prepared else None  # noqa: SIM401
        if prepared is None or prepared.key != (provenance.layout, consumers, views, nbytes):
            prepared = shared.prepared[place] = _prepare(place, provenance.layout, consumers, views, nbytes)
        if prepared.fits and provenance.approval is None:
            self.approve(lead, consumers, nbytes, False)
        lead.provenance = None
        if not prepared.fits or (approval := provenance.approval) is None:
            return None
        decision, large, is_wrong = approval.decision, approval.large, approval.is_wrong
        if consumers is not approval.consumers and (
            derivation(provenance.formula, consumers, decision.origins, large, shared.scope) != decision
        ):
            return None

        if only_decide:
            site = Site(*prepared.site)
            if is_wrong is not None:
                device.when_known(is_wrong, 0, partial(shared.take_check, None, replace(site)))
            return site

        gate = (
            partial(read_through_gaps, provenance.origins[0], GapMap.OUTPUT, 0.0)
            if provenance.formula.leak
            else None
        )
        derived = Derived(
            approval.compute, gate, provenance.origins, provenance.layout, device, executor.shared
        )
        if is_wrong is not None:
            if approval.checksum is not None:
                is_wrong = is_wrong | (checksum(lead.held) != approval.checksum)
            self._keep_until_checked(derived, provenance, handles, is_wrong, large)
        if provenance.first_repeat is None:
            site = Site(*prepared.site, provenance.nbytes, DERIVED)  # type: ignore[call-arg]
            site.origins = approval.names
            executor.sites += (site,)
        else:
            executor.store(
                lay_out(consumers[:1], (View.of(provenance.origins[0].held),)), provenance.origins, nbytes
            )
            (site := executor.sites[-1]).origins = ("its first repeat",)
        for handle, reading in zip(handles, prepared.readings, strict=True):
            handle.stored, handle.restore, handle.tensor, handle.operands = derived, reading, None, None
        if is_wrong is not None:
            device.when_known(is_wrong, nbytes, partial(shared.take_check, ref(derived), site))
        return site

    def _keep_until_checked(
        self,
        derived: Derived,
        provenance: Provenance,
        handles: list[Activation],
        is_wrong: Tensor,
        large: tuple[bool, ...],
    ) -> None:
        """Keeps the original until the check arrives. Also tells a measured step's observer."""
        whole = handles[0].held.as_strided(*provenance.layout[:2], 0)
        derived.original = whole, handles[0].version, is_wrong
        if (observer := self._executor.observer) is not None:
            leaves = [x for x, is_large in zip(provenance.origins, large or (True,), strict=True) if is_large]
            lossy = [x for x in leaves if x.consumer and isinstance(x.consumer.requirement, Values)]
            derived.watcher, sample_bytes = observer.derived(handles, lossy, whole)
            provenance.nbytes += sample_bytes
            derived.rehearsal = self._executor.rehearsal


@lru_cache(maxsize=1024)
def _fills(layout: TensorLayout, nbytes: int, /) -> bool:
    shape, strides, dtype = layout
    return prod(shape) * dtype.itemsize == nbytes and is_dense(shape, strides)


def _first_repeat(lead: Activation, provenance: Provenance) -> Activation:
    """A save of the part that the rest of the storage repeats."""
    part = lead.held.as_strided(
        provenance.first_repeat or (), contiguous_strides(provenance.term[2]["size"]), 0
    )
    first = Activation(part, lead.number, lead.place, lead.device, lead.caller)
    first.consumer, first.operands = lead.consumer, lead.operands
    return first


def _ask_for_gaps(
    x: Activation, found: Consumer, gate: tuple[float, float], sides: Tensor, provenance: Provenance
) -> bool:
    """Whether the norm's input can give this gate too. It then keeps `sides` until it is encoded.

    If both the norm's output and the activation's ask, it keeps the norm's, from which the other follows.
    """
    tensor, lines, theirs = x.tensor, x.lines, provenance.layout
    if tensor is None or lines is None:  # it has been stored already
        return False
    shape, strides = tensor.shape, tensor.stride()
    layout = gap_layout(shape, strides, tensor.dtype, lines.shape, gate)
    is_in_order = (shape, strides) == theirs[:2] or (
        strides == contiguous_strides(shape) and theirs[1] == contiguous_strides(theirs[0])
    )
    if layout is None or tensor.dtype is not theirs[2] or not is_in_order:
        return False
    if x.gate is not None and (provenance.formula.clamp or x.gate[0] != layout):
        return x.gate[0] == layout
    (buffer,) = lay_out((found,), ((shape, strides, 0),))
    if buffer.values is None or buffer.table_shape != lines.shape[1:]:
        return False
    x.gate = (
        layout,
        sides if sides.shape == shape and sides.stride() == strides else sides.as_strided(shape, strides, 0),
    )
    return True
