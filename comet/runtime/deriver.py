"""Drops a storage that backward can compute again from other saves, in traced and replayed passes alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from comet import internals
from comet.codec.layout import contiguous_strides, is_dense
from comet.codec.lines import GapMap, gap_layout
from comet.planning.buffers import lay_out
from comet.planning.derivation import Derivation, Scope, derivation, serves_repeats
from comet.planning.geometry import View
from comet.planning.sites import Place, Site
from comet.planning.trace import Consumer
from comet.rules.derivable import DERIVABLE
from comet.rules.requirements import Gate, Values
from comet.runtime.derived import Derived, Reading, differs
from comet.runtime.executor import Executor
from comet.runtime.formulas import evaluate
from comet.runtime.handle import Activation, Geometry, Origin, Perturbation, TensorLayout
from comet.runtime.plan_cache import PlanCache
from comet.runtime.stored import read_through_gaps

_BROADCAST = 16  # an origin with this many times fewer values is a scale, whose error counts for little
_EDITED = (
    "a tensor that {} saves is not what the ops before it returned, so it was edited in a way that autograd "
    "does not see, as through `.data`. comet had been computing it again without that edit, so the latest "
    "steps' gradients may have lacked it. From now on the tensor is stored."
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
    turn: int = 0  # the derivation that the next replayed pass checks

    def take_check(self, derived: "ref[Derived]", site: Site, is_wrong: Tensor) -> None:
        if not is_wrong.item():
            if (alive := derived()) is not None:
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
    size: int  # 0 if it cannot be derived
    readings: tuple[Reading, ...]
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
    fits = size * dtype.itemsize == nbytes and 2 * prod(read) >= size and is_dense(shape, strides)
    for found, view in zip(consumers, views, strict=True):
        fits &= found.dtype is dtype
        is_gate = type(found.requirement) is Gate and found.requirement.zero_or_positive
        # A convolution's own buffers make its backward the peak, so nothing stays decoded beside them.
        keeps = not found.name.startswith("Convolution")
        readings.append(
            Reading(None if view == (shape, strides, 0) else view, is_gate, len(views) > 1, keeps)
        )
    site = Site.at(place, tuple(dict.fromkeys([found.name for found in consumers])), read, nbytes)
    fields = site.name, *place, site.consumers, read, site.values, nbytes
    return _Prepared((layout, consumers, views, nbytes), size * fits, tuple(readings), fields)


class Deriver:
    """Serves one forward pass."""

    def __init__(self, shared: Derivations, executor: Executor) -> None:
        self._shared, self._executor = shared, executor
        self._count = 0

    def finish(self) -> None:
        self._shared.turn = (self._shared.turn + 1) % max(self._count, 1)

    def derive(
        self,
        handles: list[Activation],
        consumers: tuple[Consumer, ...],
        views: tuple[Geometry, ...],
        nbytes: int,
    ) -> Site | None:
        """Replaces all the saves of a storage, if it can. Their device must be active."""
        lead, shared, executor = handles[0], self._shared, self._executor
        origin, lead.origin, device, place, x = lead.origin, None, lead.device, lead.place, lead.tensor
        if origin is None or x is None or place in shared.refused:
            return None
        prepared = shared.prepared[place] if place in shared.prepared else None  # noqa: SIM401
        if prepared is None or prepared.key != (origin.layout, consumers, views, nbytes):
            prepared = shared.prepared[place] = _prepare(place, origin.layout, consumers, views, nbytes)
        if not prepared.size:
            return None

        compute: Callable[[Perturbation | None], Tensor]
        compute = exact = partial(evaluate, origin.term, device.hand_over if device.is_gpu else None)
        if origin.first_repeat is not None:
            if origin.formula.version or not serves_repeats(consumers):
                return None
            origin.leaves = origin.term[1][:] = [_first_repeat(lead, origin)]
        elif (decision := _decide(lead, origin, consumers, prepared.size, shared.scope)) is None:
            return None
        else:
            if decision.gate is not None:
                sides = x if prepared.readings[0].view is None else x.as_strided(*origin.layout[:2], 0)
                if not _ask_for_gaps(origin.leaves[0], decision.origins[0], decision.gate, sides):
                    return None
                gap_map = GapMap.CLAMPED if origin.formula.clamp else GapMap.OUTPUT
                compute = partial(read_through_gaps, origin.leaves[0], gap_map)
            for leaf, tightened in zip(origin.leaves, decision.origins, strict=True):
                leaf.consumer = tightened

        derived, is_wrong = Derived(compute, origin.layout, device, executor.shared), None
        if not origin.is_checked or self._count == shared.turn:
            is_wrong = self._check(derived, exact, origin, handles)
        else:
            shared.has_trusted = True
        self._count += 1
        if origin.first_repeat is None:
            site = Site(*prepared.site, origin.nbytes, "computed again")  # type: ignore[call-arg]
            executor.sites += (site,)
            for leaf in origin.leaves:
                leaf.followers += (site,)
        else:
            executor.store(lay_out(consumers[:1], (View.of(origin.leaves[0].held),)), origin.leaves, nbytes)
            (site := executor.sites[-1]).origins = ("its first repeat",)
        for handle, reading in zip(handles, prepared.readings, strict=True):
            handle.stored, handle.restore, handle.tensor, handle.operands = derived, reading, None, None
        if is_wrong is not None:
            device.when_known(is_wrong, nbytes, partial(shared.take_check, ref(derived), site))
        return site

    def _check(
        self, derived: Derived, exact: Callable[[None], Tensor], origin: Origin, handles: list[Activation]
    ) -> Tensor:
        """Returns whether the formula fails. A measured pass checks every derivation, and is told of each."""
        whole = handles[0].held.as_strided(*origin.layout[:2], 0)
        is_wrong = differs(exact(None), whole, any("norm" in DERIVABLE[op].kind for op in origin.formula.ops))
        derived.original = whole, handles[0].version, is_wrong
        if (observer := self._executor.observer) is not None:
            lossy = [x for x in origin.leaves if x.consumer and isinstance(x.consumer.requirement, Values)]
            large = [x for x in lossy if _BROADCAST * x.held.numel() > whole.numel()]
            derived.watcher = observer.derived(handles, large or lossy, whole)
        return is_wrong


def _decide(
    lead: Activation, origin: Origin, consumers: tuple[Consumer, ...], size: int, scope: Scope
) -> Derivation | None:
    """The origins must still be exact, and none may be a tensor of the caller's."""
    origins: tuple[Consumer, ...] = ()
    large: tuple[bool, ...] = ()
    for leaf in origin.leaves:
        if (x := leaf.tensor) is None or leaf.consumer is None or leaf.device is not lead.device:
            return None
        if internals.version(x) != leaf.version or not x.untyped_storage().nbytes():
            return None
        if not leaf.made_here and internals.storage_users(x) > 1:
            return None
        origins += (leaf.consumer,)
        large += (_BROADCAST * x.nbytes > size * x.itemsize,)
    return derivation(origin.formula, consumers, origins, large, scope)


def _first_repeat(lead: Activation, origin: Origin) -> Activation:
    """A save of the part that the rest of the storage repeats."""
    part = lead.held.as_strided(origin.first_repeat or (), contiguous_strides(origin.term[2]["size"]), 0)
    first = Activation(part, lead.number, lead.place, lead.device, lead.caller)
    first.consumer, first.operands = lead.consumer, lead.operands
    return first


def _ask_for_gaps(x: Activation, found: Consumer, gate: tuple[float, float], sides: Tensor) -> bool:
    """Whether the norm's input can give this gate too. It then keeps `sides` until it is encoded."""
    tensor, lines = x.tensor, x.lines
    assert tensor is not None and lines is not None
    shape, strides = tensor.shape, tensor.stride()
    layout = gap_layout(shape, strides, tensor.dtype, lines.shape, gate)
    if layout is None or (shape, strides, tensor.dtype) != (sides.shape, sides.stride(), sides.dtype):
        return False
    if x.gate is not None:
        return x.gate[0] == layout
    (buffer,) = lay_out((found,), ((shape, strides, 0),))
    if buffer.values is None or buffer.table_shape != lines.shape[1:]:
        return False
    x.gate = layout, sides
    return True
