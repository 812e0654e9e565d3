"""The state of one forward pass, and the work that is the same whether it is traced or replayed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, nn

from comet import internals
from comet.planning.buffers import lay_out
from comet.planning.geometry import View
from comet.planning.plan import Buffer
from comet.planning.sites import Site
from comet.planning.trace import CHANGED, Consumer, consumer
from comet.rules.requirements import Exact
from comet.rules.table import CHECKPOINT_INPUT, LAYER_INPUT
from comet.runtime.casts import Casts
from comet.runtime.consumers import GraphWalk, Knowledge, consumer_in
from comet.runtime.deriver import Derivations, Deriver
from comet.runtime.devices import Devices
from comet.runtime.executor import Executor, Observer
from comet.runtime.formulas import FormulaReader
from comet.runtime.handle import Activation, Geometry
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
    plans: PlanCache
    derivations: Derivations
    casts: Casts = field(default_factory=Casts)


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


def described(handles: Sequence[Activation]) -> tuple[tuple[Consumer, ...], tuple[View, ...]]:
    return tuple(map(consumer_of, handles)), tuple([View.of(handle.held) for handle in handles])


class Saves:
    def __init__(self, runtime: Runtime, first_node: int, seed: int, observer: Observer | None) -> None:
        self.runtime = runtime
        self.executor = Executor(runtime.sites, seed, observer)
        self.graph = GraphWalk(first_node, runtime.known, observer)
        # The activations that the executor has yet to get, held weakly since a graph may be dropped.
        self.waiting: dict[int, ref[Activation]] = {}
        self.formulas, self.deriver = (
            FormulaReader(self.graph.token),
            Deriver(runtime.derivations, self.executor),
        )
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

    def approve(self, lead: Activation) -> bool:
        """For a storage that a convolution is saving. That consumer can only be found once the op has run,
        and by then the origins would have added to its peak.
        """
        if (x := lead.tensor) is None or internals.version(x) != lead.version:
            return False
        expected = (
            *filter(None, [lead.consumer]),
            consumer_in((*LAYER_INPUT, x.dtype, x.ndim, True, True, 0.0, ()), "", False).consumer,
        )
        with lead.device.active():
            return self.deriver.approve(lead, expected, x.untyped_storage().nbytes(), True)

    def derive(
        self,
        handles: list[Activation],
        consumers: tuple[Consumer, ...],
        views: tuple[Geometry, ...],
        nbytes: int,
    ) -> bool:
        """`handles` are the saves of one storage, which has `nbytes`. Returns whether it was dropped."""
        device = handles[0].device
        if device.is_gpu:
            with device.active():
                device.borrow(handles[0].held)
                site = self.deriver.derive(handles, consumers, views, nbytes)
        else:
            site = self.deriver.derive(handles, consumers, views, nbytes)
        if site is None:
            return False
        self._retire(handles, site)
        return True

    def encode(self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int) -> None:
        device, store, sites = handles[0].device, self.executor.store, self.executor.sites
        for handle in handles:
            if handle.gate is not None and handles[0] is not handles[-1]:  # the others need it without gaps
                others = [other for other in handles if other is not handle]
                self.encode(lay_out(*described([handle])), [handle], nbytes)
                with self.counted_before():
                    self.encode(lay_out(*described(others)), others, nbytes)
                return
        if device.is_gpu:
            with device.active():
                device.borrow(handles[0].held)
                store(buffers, handles, nbytes)
        else:
            store(buffers, handles, nbytes)
        self._retire(handles, sites[-1])

    @contextmanager
    def counted_before(self) -> Iterator[None]:
        """For a storage that is saved again after it was dropped or encoded. The report counts it once."""
        before = len(self.executor.sites)
        yield
        for site in self.executor.sites[before:]:
            site.raw_bytes = 0

    def _retire(self, handles: list[Activation], site: Site) -> None:
        for handle in handles:
            del self.waiting[handle.number]
            for names in handle.followers:
                names += [site.name] * (site.name not in names)
