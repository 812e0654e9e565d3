"""The state of one forward pass, and the work that is the same whether it is traced or replayed."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from inspect import unwrap
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage, nn

from comet import internals
from comet.planning.sites import Site
from comet.rules.table import CHECKPOINT_INPUT, IN_PLACE
from comet.runtime.casts import Casts
from comet.runtime.consumers import GraphWalk, Knowledge, consumer_in
from comet.runtime.deriver import Derivations
from comet.runtime.devices import Devices
from comet.runtime.formulas import FormulaReader
from comet.runtime.handle import Activation
from comet.runtime.kept import Kept
from comet.runtime.modules import EXCLUDED, ModuleTracker, in_exact_region
from comet.runtime.plan_cache import PlanCache
from comet.runtime.site_cache import SiteCache
from comet.runtime.storer import Storer

_IN_PLACE = {unwrap(getattr(nn.functional, name)).__code__: consumer for name, consumer in IN_PLACE.items()}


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
    consumer: tuple[str, str] | None  # its op and slot, if no node will show them

    @property
    def guard(self) -> tuple[str, str, tuple[str, str] | None]:
        return self.name, self.reason, self.consumer


def _in_place_on_view(frame: FrameType | None) -> tuple[str, str] | None:
    if frame is None or frame.f_code not in _IN_PLACE:
        return None
    arguments = frame.f_locals
    is_hidden = arguments.get("inplace") and internals.viewed(arguments["input"]) is not None
    return _IN_PLACE[frame.f_code] if is_hidden else None


class Saves:
    def __init__(self, runtime: Runtime, first_node: int, storer: Storer) -> None:
        self.runtime, self.storer = runtime, storer
        self.executor, self.waiting = storer.executor, storer.waiting
        self.graph = GraphWalk(first_node, runtime.known, self.executor.observer)
        self.formulas = FormulaReader(self.graph.token)
        self.small_bytes = 0
        # What compiled graphs save is in no trace, so it has numbers and places of its own.
        self.compiled_number = 1 << 24
        self.compiled_places: Counter[str] = Counter()
        self.exact = runtime.known.hazards.exact
        self._checked_cast: int | None = None
        self._backups: WeakKeyDictionary[UntypedStorage, ref[Kept]] = WeakKeyDictionary()

    def inspect(self, frame: FrameType | None) -> Stack:
        modules = self.runtime.modules
        module, caller, checkpointed = internals.inspect_save(frame)
        is_excluded = in_exact_region.get() or (modules.excludes_any and modules.excludes(frame))
        consumer = CHECKPOINT_INPUT if checkpointed else _in_place_on_view(frame)
        return Stack(module, modules.name(module, caller), EXCLUDED if is_excluded else "", consumer)

    def apply(self, stack: Stack, handle: Activation) -> None:
        handle.reason = stack.reason or self.exact.get(handle.place, "")
        if stack.consumer is not None:
            context = *stack.consumer, handle.held.dtype, handle.held.ndim, handle.needs_grad
            handle.consumer, handle.sought_by = consumer_in(context, handle.reason, False).consumer, None
            self.graph.sought -= 1
            if handle.needs_grad and stack.consumer is CHECKPOINT_INPUT:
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
        back_up = partial(self._back_up, base, handle)
        site = casts.take(handle, base, module, self.graph.first_node, is_traced or has_turn, back_up)
        if site is not None and has_turn:
            self._checked_cast, casts.turn = handle.number, 0
        if site is not None and (is_first or not base.requires_grad):
            self.executor.sites.append(site)
        return site is not None

    def _back_up(self, cast: Tensor, handle: Activation, site: Site) -> Kept | None:
        """The saves of one cast share its backup."""
        storage, site.waiting_bytes = cast.untyped_storage(), 0
        if (backup := self._backups[storage]() if storage in self._backups else None) is None:
            backup = Kept(cast.detach(), handle.version, handle.device)
            if not self.storer.hold(backup, handle.number, site):
                site.waiting_bytes = None
                return None
            self._backups[storage], site.waiting_bytes = ref(backup), storage.nbytes()
        return backup
