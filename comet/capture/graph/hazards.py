"""Finds uses of a tensor that its own consumer does not show, and that make its rule unsafe.

The walk shows them every node that it searches. What one pass finds holds for all later ones.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.graph.nodes import all_saved, is_packed_elsewhere, nodes_behind, producer_behind
from comet.capture.graph.selections import SelectionMode
from comet.capture.graph.tokens import compiled_call_of
from comet.capture.handle import Activation
from comet.capture.storage import Reference
from comet.capture.suspend import was_suspended_for
from comet.internals import call_stack, dynamo
from comet.planning.sites import Place
from comet.planning.trace import Remarks
from comet.rules.ops import LOGARITHMS, MIXING, SAFE_BEFORE, SELECTING
from comet.rules.reasons import Reason

FOLLOWERS = internals.node_types(SAFE_BEFORE)
_SOFTMAXES = internals.node_types(SAFE_BEFORE["BmmBackward0"])
_RELAXED = internals.node_types(op for ops in SAFE_BEFORE.values() for op in ops)
_MATMULS = internals.node_types(["BmmBackward0"])
LOGARITHM_NODES = internals.node_types(LOGARITHMS)
_MIXING = internals.node_types(MIXING)
_MOST_MIXED = 64  # nodes
_SELECTING = internals.node_types(SELECTING)

PLAIN_GRAPH = (
    "compiled code that uses CUDA graphs is not compressed, since they expect saved tensors at fixed "
    'addresses. To save memory, compile in the default mode, or with mode="max-autotune-no-cudagraphs".'
)


@dataclass
class Hazards:
    """What one compressor has found so far, by the place of the save."""

    warn: Callable[[str], None]
    exact: dict[Place, Reason] = field(default_factory=dict)  # with the reason
    never_safe: set[Place] = field(default_factory=set)  # softmaxes that feed more than a matmul
    inspects: bool = False  # this backward pass can afford to look at every call in its checkpointed regions

    @property
    def count(self) -> int:
        return len(self.exact) + len(self.never_safe)

    def at(self, place: Place) -> Reason | None:
        """Why a save that was planned before a hazard was known must now stay exact, if it must."""
        return self.exact.get(place, Reason.SECOND_CONSUMER if place in self.never_safe else None)

    def state(self) -> dict[str, Any]:
        exact = [[*place, reason.value] for place, reason in self.exact.items()]
        return {"exact": exact, "never_safe": sorted(map(list, self.never_safe))}

    @staticmethod
    def parse_state(state: Mapping[str, Any]) -> tuple[dict[Place, Reason], set[Place]]:
        exact = {(module, number): Reason(reason) for module, number, reason in state.get("exact", ())}
        return exact, {(module, number) for module, number in state.get("never_safe", ())}

    def differentiated(self, handle: Activation) -> None:
        """A backward pass that builds a graph reads the save, so its error would enter the loss itself."""
        self.exact.setdefault(handle.place, Reason.CREATE_GRAPH)
        if not handle.is_exact:
            self.warn(
                "a backward pass with create_graph=True has read compressed tensors, so this step's higher "
                "derivatives are biased. From the next step on, all that such a pass reads stays exact. To "
                "avoid the biased step, always run that forward pass under `with comet.exact():`."
            )


def is_plain_graph(node: Node) -> bool:
    """Whether the node is that of compiled code which keeps its tensors itself, against the user's wish."""
    if not dynamo.is_compiled(internals.function_of(node)) or compiled_call_of(node) is not None:
        return False
    return not was_suspended_for(node) and any(type(saved) is Tensor for saved in all_saved(node))


def _softmaxes_mixed_into(logarithm: Node) -> list[Node]:
    """Those whose probabilities a logarithm takes after sums and products, as a pointer network's does."""
    nodes = [logarithm]
    for node in nodes:
        if len(nodes) < _MOST_MIXED and (node is logarithm or type(node) in _MIXING):
            nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return [node for node in nodes if type(node) in _SOFTMAXES]


class _Region:
    """A checkpointed one."""

    def __init__(self, hazards: Hazards) -> None:
        self._hazards = hazards
        self.inputs: list[tuple[Place, Reference]] = []
        self.is_watched = False  # a reentrant region just before it may have begun this record
        self.is_compiled = False  # in part, so that a mode would compile it again

    def alive(self) -> list[Activation]:
        return [handle for _, reference in self.inputs if (handle := reference())]

    def watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The region's second run shows what its graph does not. A reentrant one has no graph until then."""

        def run(*args: Any) -> Any:
            if all(place in self._hazards.exact for place, _ in self.inputs):
                return function(*args)
            inspects = self._hazards.inspects and not self.is_compiled
            with SelectionMode(self.selects) if inspects else nullcontext():
                outputs = function(*args)
            graph = nodes_behind(output.grad_fn for output in tensors_within(outputs))
            if any(type(node) in _SELECTING for node in graph):
                self.selects()
            return outputs

        return run

    def selects(self) -> None:
        """Any error in the region's input can make it select other values when it is computed again."""
        self._hazards.exact |= {place: Reason.SELECTS for place, _ in self.inputs}
        if not all(handle.is_exact for handle in self.alive()):
            self._hazards.warn(
                "a checkpointed region selects by value, so in this step its compressed input may have "
                "selected differently in backward. From the next step on it stays exact. With "
                "use_reentrant=False, comet sees this in time."
            )


class HazardSearch:
    """Of one forward pass."""

    def __init__(self, hazards: Hazards) -> None:
        self.hazards = hazards
        self.awaited: set[Reference] = set()  # the inputs of regions that have not been searched yet
        self.followed: set[Reference] = set()  # the softmaxes' results that an op of SAFE_BEFORE reads
        self._starts: list[int] = []  # the sequence number of each checkpointed region's first node
        self._regions: list[_Region] = []

    @property
    def has_regions(self) -> bool:
        return bool(self._starts)

    def is_safe(self, handle: Activation) -> bool:
        return ref(handle) in self.followed and handle.place not in self.hazards.never_safe

    def remarks_on(self, handle: Activation, reason: Reason | None, is_callers: bool) -> Remarks:
        hazard = self.hazards.exact.get(handle.place)
        return Remarks(reason, hazard, self.is_safe(handle), ref(handle) in self.awaited, is_callers)

    def open_region(self, frame: FrameType | None) -> None:
        """`frame` is saving an input of a checkpointed region. A reentrant one has run by now."""
        start = internals.next_sequence_number()
        if not self._starts or self._starts[-1] != start:
            self._starts.append(start)
            self._regions.append(_Region(self.hazards))
        region = self._regions[-1]
        region.is_watched = region.is_watched or call_stack.wrap_second_run(frame, region.watched)

    def join_region(self, handle: Activation) -> None:
        """The latest region is computed again from this save. It stays exact if that region had no input."""
        if self._regions:
            self._regions[-1].inputs.append((handle.place, ref(handle)))
        else:
            self.hazards.exact[handle.place] = Reason.CONSTANT_INPUT
        self.awaited.add(ref(handle))

    def see_follower(self, follower: Node) -> bool:
        """Returns whether a softmax reaches this op through only views, casts and masks."""
        before = len(self.followed)
        for parent, _ in follower.next_functions:
            node = producer_behind(parent)
            if node is not None and type(node).__name__ in SAFE_BEFORE[type(follower).__name__]:
                self.followed.update(
                    ref(x) for x in internals.saved_in(node, "result") if type(x) is Activation
                )
        return len(self.followed) > before

    def see(self, node: Node, number: int) -> None:
        kind = type(node)
        if self._starts:
            self._see_in_region(node, number)
        if is_plain_graph(node):
            self.hazards.warn(PLAIN_GRAPH)
        if kind in LOGARITHM_NODES:
            self.see_logarithm(node)
        if kind in _MATMULS or producer_behind(node) is not node:
            return
        for parent, _ in node.next_functions:
            if type(softmax := producer_behind(parent)) in _SOFTMAXES:
                self._second_consumer(softmax, node)  # type: ignore[arg-type]

    def see_logarithm(self, node: Node) -> None:
        for mixed in _softmaxes_mixed_into(node):
            self._second_consumer(mixed, node)

    def see_result(self, node: Node) -> None:
        """What the caller does with the probabilities that the model returns is out of sight."""
        if type(softmax := producer_behind(node)) in _RELAXED:
            self._second_consumer(softmax, None)  # type: ignore[arg-type]

    def _region_at(self, number: int) -> _Region | None:
        index = bisect_right(self._starts, number)
        return self._regions[index - 1] if index else None

    def _region_of(self, reentrant: Node) -> _Region | None:
        """Its number does not tell, since a custom Function within it takes one even without a graph."""
        saved = {each for each in all_saved(reentrant) if type(each) is Activation}
        return next((region for region in self._regions[::-1] if saved.intersection(region.alive())), None)

    def _see_in_region(self, node: Node, number: int) -> None:
        is_reentrant = internals.is_reentrant_checkpoint(node)
        if (region := self._region_of(node) if is_reentrant else self._region_at(number)) is None:
            return
        self.awaited.difference_update(reference for _, reference in region.inputs)
        region.is_compiled |= dynamo.is_compiled(internals.function_of(node))
        if is_reentrant:
            node.run_function = region.watched(node.run_function)  # type: ignore[attr-defined]
        elif type(node) in _SELECTING and is_packed_elsewhere(node):
            region.selects()

    def _second_consumer(self, softmax: Node, node: Node | None) -> None:
        for handle in internals.saved_in(softmax, "result"):
            if type(handle) is not Activation:
                continue
            is_too_late = self.is_safe(handle) and not handle.is_exact
            self.hazards.never_safe.add(handle.place)
            if is_too_late and node is not None:
                warn, module = self.hazards.warn, handle.place[0] or "the model"
                message = (
                    f"the loss needs the relative precision of the attention weights of {module}, which was "
                    "seen too late: this step's gradient may be noisy. Later steps store them more finely."
                )
                node.register_prehook(lambda _, warn=warn, message=message: warn(message))
