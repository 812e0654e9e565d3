"""One forward pass: takes each save from the pack hook, and carries it from the recorder through the planner
to the executor. docs/architecture.md follows that way, and numbers the invariants that the code cites.
"""

from collections import Counter
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn

from comet import internals
from comet.capture.handle import Activation, Handle
from comet.capture.modules import ModuleTracker
from comet.capture.recorder import Knowledge, Recorder
from comet.capture.suspend import in_exact_region
from comet.devices import Devices
from comet.devices.host import Host
from comet.planning.buffers import SMALL
from comet.planning.planner import plan
from comet.planning.sites import SMALL_TENSORS, Scope, Site
from comet.rules.reasons import Reason
from comet.runtime.casts import CAST_MAKERS, Casts, PassCasts
from comet.runtime.executor import Executor
from comet.runtime.store import Observer

_LAST_OCCURRENCE = 255  # a long loop's later saves share their sites


@dataclass
class Runtime:
    """What one compressor's forward passes share."""

    modules: ModuleTracker
    devices: Devices
    known: Knowledge
    casts: Casts
    scope: Scope  # of what the policy allows to be derived


class ForwardPass:
    def __init__(
        self,
        runtime: Runtime,
        first_node: int,
        executor: Executor,
        observer: Observer | None,
        is_thorough: bool,
    ) -> None:
        """`first_node` is the sequence number of the pass's first autograd node. If it `is_thorough`, it
        searches the whole graph, and replays no route.
        """
        self.runtime, self.executor = runtime, executor
        self.recorder = Recorder(runtime.known, first_node, observer, is_thorough)
        self._is_thorough = is_thorough
        self.count = 0  # of activations
        self.small_bytes = 0  # of compiled graphs
        self.compiled_occurrences: Counter[str] = Counter()
        self._casts = PassCasts(runtime.casts, first_node, executor)
        self._occurrences: dict[str, int] = {}  # by the module's name
        self._small: dict[int, int] = {}  # the bytes of small tensors, by the key of their storage

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        """The pack hook calls this, with the frame that called the op."""
        base = internals.base_of(tensor)
        if type(base) is nn.Parameter and base.is_leaf:
            self.recorder.add_parameter(handle := Handle(tensor), tensor)
            return handle
        if type(tensor) is not Tensor or type(base) is not Tensor:
            return Handle(tensor if isinstance(tensor, nn.Parameter) else tensor.detach())
        try:
            memory = tensor.untyped_storage()
        except RuntimeError:  # it is sparse, or it wraps another tensor, as those of torch.func do
            return Handle(tensor.detach())
        if (nbytes := memory.nbytes()) < SMALL * tensor.itemsize:
            self._small[internals.storage_key(memory)] = nbytes
            return Handle(tensor.detach())
        is_odd = tensor.is_nested or tensor.is_neg() or internals.is_zero_tensor(tensor) or not tensor.numel()
        if is_odd or (device := self.runtime.devices.current(tensor)) is None:
            return Handle(tensor.detach())
        return self._save_activation(tensor, base, device, frame)

    def _save_activation(
        self, tensor: Tensor, base: Tensor, device: Host, frame: FrameType | None
    ) -> Activation:
        modules = self.runtime.modules
        name = modules.name_at(frame, self._is_thorough)
        self._occurrences[name] = occurrence = self._occurrences.get(name, -1) + 1
        activation = Activation(tensor, self.count, (name, min(occurrence, _LAST_OCCURRENCE)), device)
        self.count, maker = self.count + 1, base.grad_fn
        if in_exact_region.get() or (modules.excludes_any and modules.excludes(frame)):
            self.recorder.exclude(activation)
        elif type(maker) in CAST_MAKERS and self._casts.take(activation, base, frame):
            return activation
        if self.recorder.add(activation, tensor, maker, frame):
            self._end_window(is_end=False)
        return activation

    def _end_window(self, is_end: bool) -> None:
        trace, handles = self.recorder.trace(is_end)
        decided = plan(trace, is_end, self.runtime.scope)
        for action, storage in self.recorder.hand_over(decided, handles, is_end):
            self.executor.run(action, storage)

    def finish(self) -> list[Site]:
        self._end_window(is_end=True)
        if nbytes := self.small_bytes + sum(self._small.values()):
            site = Site.at(("", 0), (SMALL_TENSORS,), (), nbytes)
            site.keep_exact(Reason.SMALL, nbytes)
            self.executor.sites.append(site)
        return self.executor.sites
