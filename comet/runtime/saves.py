"""The state of one forward pass, and the work that is the same whether it is traced or replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, nn

from comet import internals
from comet.planning.geometry import View
from comet.planning.passes import derivation
from comet.planning.plan import Buffer
from comet.planning.sites import Place
from comet.planning.trace import CHANGED, Consumer, Kind, Save, consumer
from comet.rules.requirements import Exact
from comet.rules.table import CHECKPOINT_INPUT
from comet.runtime import derived
from comet.runtime.casts import Casts
from comet.runtime.consumers import GraphWalk, Knowledge, consumer_in
from comet.runtime.devices import Devices
from comet.runtime.executor import Executor, Observer
from comet.runtime.handle import Activation, StandIn
from comet.runtime.modules import EXCLUDED, ModuleTracker, in_exact_region
from comet.runtime.plan_cache import PlanCache
from comet.runtime.site_cache import SiteCache

# Its backward takes every saved tensor at once, so compressing them would only raise the peak.
_COMPILED_WHOLE = "the model is compiled as a whole"


@dataclass
class Runtime:
    """What one compressor's forward passes share."""

    modules: ModuleTracker
    devices: Devices
    sites: SiteCache
    known: Knowledge
    derives: bool
    casts: Casts = field(default_factory=Casts)
    plans: PlanCache = field(default_factory=PlanCache)
    refused: set[Place] = field(default_factory=set)  # where a derived tensor has failed its check


class Stack(NamedTuple):
    """What the Python stack shows of a save."""

    module: nn.Module | None
    name: str
    reason: str  # to keep it exact
    checkpointed: bool  # it is the input of a checkpointed region
    compiled: Sequence[Any] | None  # the inputs of the compiled function that saves it

    @property
    def guard(self) -> tuple[str, str, bool, bool]:
        return self.name, self.reason, self.checkpointed, self.compiled is not None


def consumer_of(handle: Activation) -> Consumer:
    """A save stays exact if its consumer was never found, or if its tensor has changed since."""
    if handle.consumer is not None and not handle.is_stale():
        return handle.consumer
    required = CHANGED if handle.is_stale() else Exact(handle.reason or "its consumer was not found")
    return consumer(handle.consumer.name if handle.consumer else "?", handle.held.dtype, required, True)


class Saves:
    def __init__(self, runtime: Runtime, first_node: int, seed: int, observer: Observer | None) -> None:
        self.runtime = runtime
        self.executor = Executor(runtime.sites, seed, observer)
        self.graph = GraphWalk(first_node, runtime.known, observer)
        # The activations that the executor has yet to get, held weakly since a graph may be dropped.
        self.waiting: dict[int, ref[Activation]] = {}
        self.small_bytes = 0
        self.compiled_whole = False
        self.exact = runtime.known.hazards.exact
        self._checked_cast: int | None = None

    def inspect(self, frame: FrameType | None) -> Stack:
        modules = self.runtime.modules
        module, caller, checkpointed, compiled = internals.inspect_save(frame)
        reason = ""
        if in_exact_region.get() or (modules.excludes_any and modules.excludes(frame, compiled is not None)):
            reason = EXCLUDED
        elif compiled and modules.is_whole_model(compiled):
            reason, self.compiled_whole = _COMPILED_WHOLE, True
        if (
            compiled
        ):  # what it saves may have no history, and then only its inputs lead to the nodes before it
            self.graph.roots += [(x.grad_fn, None) for x in compiled if isinstance(x, Tensor)]
        return Stack(module, modules.name(module, caller), reason, checkpointed, compiled)

    def apply(self, stack: Stack, handle: Activation) -> None:
        """No node leads to the input of a checkpointed region, so the stack gives its consumer."""
        handle.reason = stack.reason or self.exact.get(handle.place, "")
        if stack.checkpointed:
            context = *CHECKPOINT_INPUT, handle.held.dtype, handle.held.ndim, handle.needs_grad
            handle.consumer, handle.sought_by = consumer_in(context, handle.reason, False).consumer, None
            self.graph.sought -= 1
            if handle.needs_grad:
                self.graph.search.open_region(handle)

    def take_cast(
        self, handle: Activation, base: Tensor, module: nn.Module | None, is_first: bool, is_traced: bool
    ) -> bool:
        """Whether the save is, or may be, a view of autocast's copy of a parameter. A traced pass has
        backward check them all, and a replayed one the next in turn.
        """
        casts = self.runtime.casts
        if self._checked_cast is None:  # unless a later one follows, the next pass begins again at the first
            has_turn = handle.number >= casts.turn
        else:
            has_turn, casts.turn = False, self._checked_cast + 1
        if handle.held.dtype != base.dtype:
            return False
        site = casts.take(handle, base, module, self.graph.first_node, is_traced or has_turn)
        if site is not None and has_turn:
            self._checked_cast, casts.turn = handle.number, 0
        if site is not None and (is_first or not base.requires_grad):
            self.executor.sites.append(site)
        return site is not None

    def derive(self, handle: Activation) -> Save | None:
        """If it can, makes the save a consumer of its origin instead, and returns its entry for the trace."""
        made, handle.origin = handle.origin, None
        origin = made and made.handle()
        if (
            made is None
            or origin is None
            or origin.device is not handle.device
            or isinstance(origin, StandIn)
        ):
            return None
        if self.waiting.get(origin.number) is not made.handle or handle.place in self.runtime.refused:
            return None
        save, origin_save = (
            Save(h.number, Kind.ACTIVATION, h.place, consumer_of(h), View.of(h.held))
            for h in (handle, origin)
        )
        save = save._replace(producer=made.producer, origin=origin.number)
        if (planned := derivation(save, origin_save)) is None:
            return None
        stand_in = StandIn(origin.held, handle.number, handle.place, handle.device, None)
        stand_in.consumer = planned.consumer
        with handle.device.active():
            site = derived.derive(handle, made, origin, stand_in, handle.device, self.runtime.refused)
        if site is None:
            return None
        self.executor.sites.append(site)
        self.waiting[handle.number] = ref(stand_in)
        return save

    def encode(self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int) -> None:
        for handle in handles:
            del self.waiting[handle.number]
        device = handles[0].device
        if not device.is_gpu:
            self.executor.store(buffers, handles, nbytes)
            return
        with device.active():
            device.borrow(handles[0].held)
            self.executor.store(buffers, handles, nbytes)
