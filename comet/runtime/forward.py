"""One forward pass: takes each save from the pack hook, and carries it from the recorder through the planner
to the executor. docs/internals/architecture.md follows that way, and numbers the cited invariants.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn

from comet import internals
from comet.capture.graph.nodes import maker_of
from comet.capture.handle import Activation, Handle
from comet.capture.modules import ModuleTracker
from comet.capture.recorder import Knowledge, Recorder
from comet.capture.suspend import in_exact_region
from comet.devices import Devices
from comet.internals import call_stack, dtensor
from comet.planning.buffers import SMALL
from comet.planning.planner import plan
from comet.planning.sites import OTHER_TENSORS, SMALL_TENSORS, Place, Scope, Site
from comet.rules.reasons import Reason
from comet.runtime.casts import CAST_MAKERS, Casts, PassCasts
from comet.runtime.executor import Executor
from comet.runtime.store import Observer

_LAST_OCCURRENCE = 255  # a long loop's later saves share their sites
_PATHS = 9973  # that a replica's places tell apart within one module
_NO_REPLICAS = (
    "the model saves DTensors, but its parameters show no tensor-parallel group. If ranks share replicated "
    "parameters whose gradients are not reduced, pass their group as `replicas=`, or those will drift apart."
)


@dataclass
class Runtime:
    """What one compressor's forward passes share."""

    modules: ModuleTracker
    devices: Devices
    known: Knowledge
    casts: Casts
    scope: Scope  # of what the policy allows to be derived
    has_replicas: bool = False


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
        self._first_node, self._is_thorough = first_node, is_thorough
        self.count = 0  # of activations
        self.small_bytes = 0  # of compiled graphs
        self.compiled_occurrences: Counter[str] = Counter()
        self._casts = PassCasts(runtime.casts, first_node, executor)
        self._occurrences: dict[Hashable, int] = {}  # by the module's name
        self._small: dict[int, int] = {}  # the bytes of small tensors, by the key of their storage
        self._others: dict[tuple[int, int], tuple[str, int]] = {}  # the kind and the bytes, by their maker

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        """The pack hook calls this, with the frame that called the op."""
        base = internals.base_of(tensor)
        if type(base) is Tensor and type(tensor) is Tensor:
            return self._save_values(tensor, tensor, base, frame)
        if (type(base) is nn.Parameter or isinstance(base, nn.Parameter)) and base.is_leaf:
            self.recorder.add_parameter(handle := Handle(tensor), tensor)
            return handle
        local = dtensor.versioned_local(tensor)
        if local is tensor or not internals.is_plain(local):
            return self._pass_through(tensor, base)
        if (
            (spec := dtensor.spec_of(tensor)) is not None
            and not self.runtime.has_replicas
            and spec.mesh.size() > 1
        ):
            self.runtime.known.hazards.warn(_NO_REPLICAS)
        return self._save_values(local, tensor, base, frame, spec)

    def _pass_through(self, tensor: Tensor, base: Tensor) -> Handle:
        """The codec does not take it. The report counts it if this pass has made it."""
        if (node := base.grad_fn) is not None and internals.sequence_number(node) >= self._first_node:
            key = internals.sequence_number(node), base.output_nr
            self._others[key] = internals.kind_of(tensor), internals.bytes_of(base)
        return Handle(tensor.detach())

    def _save_values(
        self, values: Tensor, tensor: Tensor, base: Tensor, frame: FrameType | None, spec: object = None
    ) -> Handle:
        """`values` are the saved `tensor` itself, or the local part of a DTensor that has this `spec`."""
        try:
            memory = values.untyped_storage()
        except RuntimeError:  # it is sparse, or it wraps another tensor, as those of torch.func do
            return self._pass_through(tensor, base)
        place = self._place_among_replicas(frame) if self.runtime.has_replicas else None
        if (nbytes := memory.nbytes()) < SMALL * values.itemsize:
            self._small[internals.storage_key(memory)] = nbytes
            return Handle(values.detach(), spec)
        is_odd = values.is_nested or values.is_neg() or internals.is_zero_tensor(values) or not values.numel()
        if is_odd or (device := self.runtime.devices.current(values)) is None:
            return self._pass_through(values, base) if values.is_nested else Handle(values.detach(), spec)
        modules = self.runtime.modules
        if place is None:
            name = modules.name_at(frame, self._is_thorough)
            self._occurrences[name] = occurrence = self._occurrences.get(name, -1) + 1
            place = name, min(occurrence, _LAST_OCCURRENCE)
        activation = Activation(values, self.count, place, device, spec)
        self.count, maker = self.count + 1, base.grad_fn or maker_of(tensor, base)
        if in_exact_region.get() or (modules.excludes_any and modules.excludes(frame)):
            self.recorder.keep(activation, Reason.EXCLUDED)
        elif spec is not None and any(placement.is_partial() for placement in dtensor.placements(spec)):
            self.recorder.keep(activation, Reason.PARTIAL)
        elif type(maker) in CAST_MAKERS and self._casts.take(activation, base, frame):
            return activation
        if self.recorder.add(activation, tensor, maker, frame):
            self._end_window(is_end=False)
        return activation

    def _place_among_replicas(self, frame: FrameType | None) -> Place:
        """Another rank's shard may be small, or it may skip an expert. So saves count by the lines of code
        that have led to them, small ones too.
        """
        name, lines = self.runtime.modules.name_at(frame, self._is_thorough), call_stack.lines_to(frame)
        self._occurrences[name, lines] = occurrence = self._occurrences.get((name, lines), -1) + 1
        return name, hash(lines) % _PATHS * (_LAST_OCCURRENCE + 1) + min(occurrence, _LAST_OCCURRENCE)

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
        others: Counter[str] = Counter()
        for kind, nbytes in self._others.values():
            others[kind] += nbytes
        for number, (kind, nbytes) in enumerate(others.items()):
            site = Site.at(("", number), (OTHER_TENSORS,), (), nbytes)
            site.keep_exact(Reason.DTYPE, nbytes)
            site.detail = kind
            self.executor.sites.append(site)
        return self.executor.sites
