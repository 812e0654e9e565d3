"""Replaces the saved views of one storage by the least that serves all their readers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet.codec.recipe import Mode, Predictors, Recipe
from comet.saved import sources
from comet.saved.geometry import View
from comet.saved.handle import Disturbance, Handle, Source, check_version
from comet.saved.merge import encoding_for
from comet.saved.needs import Gate, Shape, Values
from comet.saved.plans import Plan, plan_pieces, site_of
from comet.saved.precedents import Precedents
from comet.saved.queues import Queue
from comet.saved.sites import Choice, Site
from comet.saved.store import Encoding, Stored, StoreOptions


class Observer(Protocol):
    """Watches the steps that a policy wants measured."""

    def labelled(self, node: Node, slot: str, handle: Handle) -> None: ...
    def sealed(
        self, site: Site, need: Values, source: Tensor, handles: list[Handle], queue: Queue
    ) -> None: ...


@dataclass
class Sealer:
    choose: Callable[[Site], Choice]
    next_seed: Callable[[], int]
    options: StoreOptions
    observer: Observer | None

    def seal(self, handles: list[Handle], queue: Queue) -> list[Site]:
        """`handles` share a storage. If anything fails, those that are not replaced yet still hold it."""
        first = handles[0].held
        nbytes = first.untyped_storage().nbytes()
        read = [handle for handle in handles if not isinstance(handle.need, Shape)]
        unread = [handle for handle in handles if isinstance(handle.need, Shape)]
        if any(handle.is_stale() for handle in handles) or len({handle.held.dtype for handle in read}) > 1:
            reason = "it was changed in place, or viewed as two dtypes"
            return [replace(site_of(handles, first, nbytes), stored_bytes=nbytes, reason=reason)]
        for handle in read:
            if handle.vouched and isinstance(handle.need, Values):
                handle.need = handle.need.if_vouched or handle.need

        with queue.active():
            queue.borrow(first)
            plans = plan_pieces(read, self.choose) if read else []
            sites = [plan.site for plan in plans] or [
                replace(site_of(handles, first, nbytes), form="nothing")
            ]
            if unread:
                readers = [*sites[0].readers, *(handle.reader for handle in unread)]
                sites[0].readers = tuple(dict.fromkeys(readers))
            sites[0].raw_bytes += nbytes - sum([site.raw_bytes for site in sites])
            # If much of it must stay, all of it does, and compressing the rest would only add to that.
            kept = 2 * sum(plan.source.nbytes for plan in plans if plan.site.reason) > nbytes
            for plan in plans:
                if kept or plan.site.reason:
                    self._keep(plan, queue, in_place=kept)
                else:
                    self._compress(plan, queue)
        for handle in unread:
            handle.replace(sources.nothing(handle.held))
        return sites

    def _keep(self, plan: Plan, queue: Queue, in_place: bool) -> None:
        site, need = plan.site, plan.values
        site.reason = site.reason or "it shares memory with a tensor that is exact"
        site.stored_bytes, site.multiple = site.raw_bytes if in_place else plan.source.nbytes, 0
        if need is not None and need.known:
            site.start, need = 0, None
        if in_place and (need is None or self.observer is None):
            return
        kept, version = plan.source, next(iter(plan.handles)).version
        if not in_place:
            kept, version = _dense_copy(kept), 0
        seed = self.next_seed()
        options = replace(self.options, offload=False, verify=False, precedents=Precedents())

        def load(disturbance: Disturbance | None) -> Tensor:
            check_version(kept, version)
            if need is None or disturbance is None or site.name not in disturbance.multiples:
                return queue.hand_over(kept)
            disturbance.reached.add(site.name)
            encoding, _ = encoding_for(need, Choice(disturbance.multiples[site.name]), kept)
            with queue.active():
                trial = Stored(kept, encoding, replace(site), seed + disturbance.seed, queue, options, False)
            return trial.load()

        if need is not None and self.observer is not None:
            self.observer.sealed(site, need, plan.source, list(plan.handles), queue)
        for handle, view in plan.handles.items():
            handle.replace(sources.viewing(load, view))

    def _compress(self, plan: Plan, queue: Queue) -> None:
        site, source, need = plan.site, plan.source, plan.values

        def store(tensor: Tensor, encoding: Encoding) -> Stored:
            return Stored(
                tensor, encoding, site, self.next_seed(), queue, self.options, self.observer is not None
            )

        served: dict[Handle, Source] = {}
        needs = [handle.need for handle in plan.handles]
        if need is not None:
            encoding, site.unit = encoding_for(need, plan.choice, source)
            site.form = need.domain.name if need.domain else "values"
            served = sources.of_values(store(source, encoding), plan, self.options.slot)
            if self.observer is not None:
                self.observer.sealed(site, need, source, list(plan.handles), queue)
        elif not all(isinstance(need, Gate) for need in needs):
            site.form = "lossless"
            load = sources.lossless(plan, needs, store)
            served = {handle: sources.viewing(load, view) for handle, view in plan.handles.items()}
        else:
            site.form = "gate"

        gates: dict[tuple[float, float], Source] = {}
        for handle, view in plan.handles.items():
            if handle not in served and isinstance(gate := handle.need, Gate):
                thresholds = gate.low, gate.high
                if thresholds not in gates:
                    recipe = Recipe(Mode.GATE, thresholds=thresholds, predictors=Predictors.NONE)
                    gates[thresholds] = sources.loading(store(source, Encoding(recipe)))
                served[handle] = sources.viewing(gates[thresholds], view)
        for handle, replacement in served.items():
            handle.replace(replacement)


def _dense_copy(tensor: Tensor) -> Tensor:
    view = View.of(tensor).closed_up()
    dense = torch.empty_strided(view.shape, view.strides, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor).data  # with a fresh version
