"""Writes down what one forward pass saves, as traces. It decides nothing.

It works in windows. A save only joins the window, and at the window's end the recorder reads autograd's graph
and looks at every save that waits. Where the saves are new to it, a window ends after nearly every one. Later
passes end theirs only where the planner then had something to do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, ne
from types import FrameType
from weakref import WeakSet, ref

from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.graph.consumers import ConsumerReader, LayerObserver, Weights, consumer_in
from comet.capture.graph.expressions import ExpressionReader
from comet.capture.graph.hazards import Hazards, HazardSearch
from comet.capture.graph.walk import GraphWalk, Replays
from comet.capture.handle import Activation, Handle
from comet.capture.modules import TELLING_FILES, consumer_on_stack
from comet.capture.storage import Expression, Reference, SavedStorage
from comet.internals import call_stack, dtensor
from comet.planning.actions import Derive, Store
from comet.planning.planner import Plan
from comet.planning.sites import Place, Site
from comet.planning.trace import Formula, Remarks, Trace
from comet.rules.ops import PRODUCTS
from comet.rules.reasons import Reason
from comet.rules.table import CHECKPOINT_INPUT

# Saves between two plans with actions. Ending windows more often takes time, and less often adds to the peak.
_FEWEST_SAVES = 4
# Fewer will do if they have this share of the pass's bytes so far, and enough to matter to any peak.
_LARGE_SHARE, _LARGE_BYTES = 1 / 4, 1 << 20
_MOST_SAVES = 32  # in a window, in case that the model now lets go of tensors earlier than it did
_LASTING_PER_SAVE = 16  # storages that a window looks at, so that a long loop's time is not quadratic
_USUAL = Remarks()

_tensor, _version, _place, _device = map(attrgetter, ["tensor", "version", "place", "device"])  # of a handle
_shape, _dtype, _output = map(attrgetter, ["shape", "dtype", "output_nr"])  # of a tensor


@dataclass
class Knowledge:
    """What one compressor's recorders share."""

    weights: Weights
    declared: Mapping[type, tuple[str, ...]]  # the user's rules for custom Functions
    hazards: Hazards
    replays: Replays = field(default_factory=dict)
    # Whether a plan at that save has had actions.
    window_ends: dict[Place, bool] = field(default_factory=dict)
    large: dict[Place, bool] = field(default_factory=dict)  # as first seen, so that sizes move no window
    underivable: set[Place] = field(default_factory=set)  # where a formula has failed its check


class Recorder:
    def __init__(
        self, known: Knowledge, first_node: int, observer: LayerObserver | None, is_thorough: bool
    ) -> None:
        self._known, self._hazards = known, HazardSearch(known.hazards)
        self._consumers = ConsumerReader(known.weights, known.declared, observer)
        self._reader = ExpressionReader(self._consumers)
        self.walk = GraphWalk(first_node, known.replays, self._consumers, self._hazards, is_thorough)
        self._is_thorough = is_thorough
        self._run: list[Activation] = []  # the saves since the graph was last read
        self._tensors: list[Tensor] = []  # theirs, with their history
        self._codes: list[int] = []  # the ids of the code that called their ops
        self._roots: list[Node | None] = []  # the nodes that made those
        self._parameters = 0  # those saved since the graph was last read
        self._last_number = self._reads = 0  # of the latest save, and the reads of the graph since
        self._idle = self._unseen = 0  # the saves since the last action, and since the last trace
        self._bytes = self._idle_bytes = 0  # of all saves, and of those since the last action
        self._waiting: list[Reference] = []  # the next trace's saves
        self._lasting: dict[UntypedStorage, list[Reference]] = {}  # those that wait outside the traces
        self._formulas: dict[Reference, Formula] = {}
        self._expressions: dict[Reference, Expression] = {}
        self._callers: set[Reference] = set()
        self._stored: WeakSet[UntypedStorage] = WeakSet()  # while the model still held them

    # ---- Saves

    def add(self, handle: Activation, tensor: Tensor, maker: Node | None, frame: FrameType | None) -> bool:
        """Takes a save of `tensor`, by the op that `frame` has called. `maker` is the node that made its
        storage. Returns whether the window ends.
        """
        self._run.append(handle)
        self._tensors.append(tensor)
        self._roots.append(tensor.grad_fn)
        self._consumers.sought[ref(handle)] = tensor.requires_grad
        if maker is None or internals.sequence_number(maker) < self.walk.first_node:
            self._callers.add(ref(handle))
        if frame is not None:
            self._codes.append(id(code := frame.f_code))
            if code.co_filename in TELLING_FILES:
                if (cached := call_stack.caching_op(frame)) is not None:
                    self._take_cached(handle, *cached)
                    return False  # its region has yet to show all its ops
                self._read_stack(handle, frame)
        self._idle, self._unseen = self._idle + 1, self._unseen + 1
        self._bytes += (nbytes := handle.held.nbytes)
        self._idle_bytes += nbytes
        is_large = self._idle_bytes >= _LARGE_BYTES and self._idle_bytes >= _LARGE_SHARE * self._bytes
        is_early = self._idle < _FEWEST_SAVES and not self._known.large.setdefault(handle.place, is_large)
        if is_early or self._unseen * _LASTING_PER_SAVE < len(self._lasting):
            return False
        return (
            self._known.window_ends.get(handle.place, True)
            or self._is_thorough
            or self._unseen >= _MOST_SAVES
        )

    def keep(self, handle: Activation, reason: Reason) -> None:
        """The save stays exact, whatever reads it."""
        self._consumers.kept[ref(handle)] = reason

    def add_parameter(self, handle: Handle, tensor: Tensor) -> None:
        self._parameters += 1
        if tensor.ndim == 1:
            self._reader.copy_vector(handle)

    def _read_stack(self, handle: Activation, frame: FrameType) -> None:
        reference, consumers, x = ref(handle), self._consumers, handle.held
        if frame.f_code is call_stack.CROSS_ENTROPY:
            consumers.in_cross_entropy.add(reference)
        elif (hidden := consumer_on_stack(frame)) is not None:
            needs_grad = consumers.sought.pop(reference)
            consumers.found[reference] = consumer_in(*hidden, x.dtype, x.ndim, needs_grad)
            if hidden is CHECKPOINT_INPUT:
                self._hazards.open_region(frame)
                if needs_grad:
                    self._hazards.join_region(handle)

    def _take_cached(self, handle: Activation, op: str, results: object) -> None:
        """What a selective checkpoint caches is one more input of the region's second run."""
        x, first = handle.held, dtensor.local(next(tensors_within(results)))
        is_product = (
            op in PRODUCTS or op.startswith("_scaled_dot_product")
        ) and x.data_ptr() == first.data_ptr()
        del self._consumers.sought[ref(handle)]
        self._consumers.found[ref(handle)] = consumer_in(*CHECKPOINT_INPUT, x.dtype, x.ndim, is_product)
        if is_product:
            self._hazards.join_region(handle)

    # ---- The graph

    def take_results(self, nodes: Sequence[Node]) -> None:
        """Takes the nodes of an op's or the model's results, which may be the only way to a consumer."""
        for node in nodes:
            self._hazards.see_result(node)
        self._read_graph(nodes, is_saving=False)

    def _read_graph(self, results: Sequence[Node], is_saving: bool) -> None:
        run, tensors, roots = self._run, self._tensors, self._roots
        references = list(map(ref, run))
        if run:
            self._last_number, self._reads = run[-1].number, 0
        self._reads += 1
        identity = (
            tuple(map(_place, run)) or self._last_number,
            tuple(self._codes),
            self._parameters,
            self._reads,
        )
        replay, is_new = self.walk.read(identity, [*roots, *results], is_saving)
        self._reader.add_outputs(
            zip(references, roots[len(roots) - len(run) :], map(_output, tensors), strict=True)
        )
        if is_new:
            replay.derivable.extend(
                [n for n in self._first_saves() if self._read_formula(run[n], tensors[n])]
            )
        else:
            for index in replay.derivable:
                self._read_formula(run[index], tensors[index])
        self._waiting += references
        # The op that is saving has an unfinished node, which the next read must come back to.
        self._roots = roots[-1:] if is_saving else []
        self._run, self._tensors, self._codes, self._parameters = [], [], [], 0

    def _first_saves(self) -> Iterator[int]:
        """The indices in the run of the saves that begin a storage."""
        seen = {handle.held.untyped_storage() for reference in self._waiting if (handle := reference())}
        for index, handle in enumerate(self._run):
            if (memory := handle.held.untyped_storage()) not in seen:
                seen.add(memory)
                yield index

    def _read_formula(self, handle: Activation, tensor: Tensor) -> bool:
        if handle.place in self._known.underivable or (found := self._reader.read(handle, tensor)) is None:
            return False
        self._formulas[ref(handle)], self._expressions[ref(handle)] = found
        return True

    # ---- Traces

    def trace(self, is_end: bool) -> tuple[Trace, list[Activation]]:
        """Also returns each save's handle. Those and the trace's plan must then be passed to `hand_over`."""
        self._read_graph((), is_saving=not is_end)
        self._unseen = 0
        handles = self._alive([*self._let_go(is_end), *self._waiting])
        references, tensors = list(map(ref, handles)), list(map(_tensor, handles))
        memories = list(map(Tensor.untyped_storage, tensors))
        keys = list(map(internals.storage_key, memories))
        firsts = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
        columns = (  # in the order of a Save's fields
            [self._last_number - handle.number for handle in handles],
            map(firsts.get, keys),
            map(self._consumers.found.get, references),
            zip(
                map(_shape, tensors),
                map(Tensor.stride, tensors),
                map(Tensor.storage_offset, tensors),
                strict=True,
            ),
            map(_dtype, tensors),
            map(UntypedStorage.nbytes, memories),
            map(internals.use_count, keys),
            map(UntypedStorage.resizable, memories),
            map(id, map(_device, handles)),
            map(ne, map(internals.version, tensors), map(_version, handles)),
            map(self._formulas.get, references),
            self._remarks(handles, references),
        )
        return tuple(zip(*columns, strict=True)), handles

    def _alive(self, references: list[Reference]) -> list[Activation]:
        """Forgets the saves of graphs that have been dropped."""
        handles = [handle for reference in references if (handle := reference()) is not None]
        if len(handles) < len(references):
            for reference in set(references).difference(map(ref, handles)):
                self._consumers.sought.pop(reference, None)
                self._formulas.pop(reference, None)
                self._expressions.pop(reference, None)
        return handles

    def _remarks(self, handles: list[Activation], references: list[Reference]) -> list[Remarks]:
        hazards, kept, callers = self._hazards, self._consumers.kept, self._callers
        tables = callers, kept.keys(), hazards.followed, hazards.awaited
        if not self._known.hazards.exact and all(table.isdisjoint(references) for table in tables if table):
            return [_USUAL] * len(handles)
        pairs = zip(handles, references, strict=True)
        return [hazards.remarks_on(handle, kept.get(each), each in callers) for handle, each in pairs]

    def _let_go(self, is_end: bool) -> Iterator[Reference]:
        """Takes back the saves of the lasting storages that only handles hold by now."""
        for memory, references in list(self._lasting.items()):
            is_free = internals.use_count(internals.storage_key(memory)) <= len(references) + 1
            if is_end or (
                is_free and not any(each in self._consumers.sought and each() for each in references)
            ):
                yield from self._lasting.pop(memory)

    def hand_over(
        self, plan: Plan, handles: list[Activation], is_end: bool
    ) -> Iterator[tuple[Store | Derive, SavedStorage]]:
        """Gives each action with its storage, and keeps the saves that the plan leaves."""
        if plan.tasks:
            self._idle = self._idle_bytes = 0
        if handles and not is_end:
            ends, place = self._known.window_ends, handles[-1].place
            ends[place] = ends.get(place, False) or bool(plan.tasks)
        self._waiting = [ref(handles[index]) for index in plan.waiting]
        for members in plan.lasting:
            references = [ref(handles[index]) for index in members]
            self._lasting.setdefault(handles[members[0]].held.untyped_storage(), []).extend(references)
            self._formulas.pop(references[0], None)
            self._expressions.pop(references[0], None)
        extras, found = self._consumers.extras, self._consumers.found
        for action, members, is_held, is_source, sources in plan.tasks:
            own = list(map(handles.__getitem__, members))
            names = [Site.name_at(handles[index].place, name) for index, name in sources] if sources else ()
            storage = SavedStorage(own, extras, None, names, is_source)
            if self._formulas.pop(first := ref(own[0]), None):
                storage.expression = self._expressions.pop(first)
                storage.is_familiar = not self.walk.has_searched
            if is_held or self._stored:
                memory = own[0].held.untyped_storage()
                storage.is_new, storage.is_held = memory not in self._stored, is_held and is_end
                if is_held:
                    self._stored.add(memory)
            yield action, storage
            for handle in own:
                extras.pop(handle.number, None)
                found.pop(ref(handle), None)
