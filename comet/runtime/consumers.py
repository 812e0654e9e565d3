"""Finds the consumer of each save, which a pack hook is not told.

Later saves and the pass's results lead to autograd's new nodes, and a node's slots show the handles in them.
A traced step searches for those nodes, and a replayed one goes straight to them. Both then read the same
facts from them, so a guard compares the plan with what this step's ops really are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.codec.recipe import FLOATS
from comet.codec.statistics import is_freed
from comet.planning.trace import Consumer, Route, consumer
from comet.rules.lookup import RULES, RuleContext, argument_names, requirement_for
from comet.rules.ops import REARRANGING, SAFE_BEFORE
from comet.rules.requirements import Exact, Integers, Mask, Requirement, Transform, Values
from comet.rules.table import DECLARED, PADDED, consumer_name
from comet.runtime.cross_entropy import add_shortcut
from comet.runtime.executor import Observer
from comet.runtime.functions import ParameterSearch, check_count, return_parameters
from comet.runtime.handle import Activation, Handle, Operands
from comet.runtime.hazards import Hazards, HazardSearch
from comet.runtime.modules import EXCLUDED
from comet.runtime.nodes import producer_behind
from comet.runtime.tied import sum_in_place

_REARRANGING = internals.node_types(REARRANGING)
_FOLLOWERS = internals.node_types(SAFE_BEFORE)


class _Slot(NamedTuple):
    """How to read one slot of a type of node, and what its rules ask."""

    op: str
    name: str
    read: Callable[[Node], Any]
    arguments: tuple[Callable[[Node], Any], ...]
    partner: int
    asks_for_parameter: bool
    may_be_mask: bool


@dataclass(frozen=True, slots=True)
class _Found:
    consumer: Consumer
    operands: tuple[tuple[str, ...], ...]  # the slots that its scales are measured from
    needs_more: bool  # of the node than its arguments


@lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[_Slot, ...]:
    def slot_of(name: str) -> _Slot:
        rules = RULES.get((kind.__name__, name), ())
        readers = (internals.argument_reader(kind, names) for names in argument_names(kind.__name__, name))
        return _Slot(
            kind.__name__,
            name,
            internals.slot_reader(name),
            tuple(reader or (lambda node: None) for reader in readers),
            next((rule.partner for rule in rules if rule.partner is not None), 0),
            any("feeds_parameter" in rule.when for rule in rules),
            any(isinstance(rule.requirement, Mask) for rule in rules),
        )

    return tuple(map(slot_of, internals.slots_of(kind)))


def _found(op: str, slot: str, dtype: torch.dtype, required: Requirement, strided: bool) -> _Found:
    scales = required.scales if isinstance(required, Values) else ()
    found = consumer(consumer_name(op, slot), dtype, required, strided or (op, slot) in PADDED)
    more = isinstance(required, Integers) or (isinstance(required, Values) and required.transform is not None)
    return _Found(found, tuple(scale.operands for scale in scales if scale.operands), more)


@lru_cache(maxsize=4096)
def consumer_in(context: tuple[Any, ...], reason: str, custom: bool, /) -> _Found:
    """`context` has the fields of a RuleContext. A `custom` Function may have noted its tensors' strides."""
    required = Exact(reason) if reason else requirement_for(RuleContext(*context))
    return _found(context[0], context[1], context[2], required, custom)


@lru_cache(maxsize=256)
def _marked_safe(found: Consumer) -> Consumer:
    relaxed = found.requirement.if_safe if isinstance(found.requirement, Values) else None
    return found if relaxed is None else consumer(found.name, found.dtype, relaxed, found.strided)


def parameter_behind(node: Node, index: int) -> Tensor | None:
    """The trainable parameter that the node's `index`th tensor input is a view or a cast of."""
    edges = node.next_functions[index:]
    parent: Any = edges[0][0] if edges else None
    while type(parent) in _REARRANGING:
        parent = parent.next_functions[0][0]
    if type(parent) is not internals.ACCUMULATE_GRAD:
        return None
    leaf: Tensor = parent.variable  # type: ignore[attr-defined]
    return leaf if type(leaf) is nn.Parameter or isinstance(leaf, nn.Parameter) else None


def tensor_in(saved: object) -> Tensor | None:
    """What one of a node's slots holds, if that is a handle of plain memory."""
    if type(saved) is not Handle and not isinstance(saved, Handle):  # the first test costs no call
        return None
    tensor = saved.unpack() if saved.tensor is None else saved.tensor
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    )
    return tensor if is_plain else None


def _mask_level(constant: Tensor) -> float:
    """Dropout on the CPU multiplies by a float mask. A look at its start is enough, as a mask is lossless."""
    if constant.dtype not in FLOATS or not internals.is_plain(constant) or is_freed(constant):
        return 0.0
    while constant.dim() > 1 and constant.numel() >= 512 * len(constant):
        constant = constant[0]
    levels = set(constant[:512].flatten()[:512].tolist()) - {0.0} if constant.dim() else set()
    return min(levels) if len(levels) == 1 and 0 < min(levels) < 1e4 else 0.0


class Knowledge(NamedTuple):
    """What the walk knows besides the table of rules."""

    tied: frozenset[int]  # the ids of tied weights
    excluded: frozenset[int]  # the ids of the excluded modules' parameters
    declared: Mapping[type, tuple[str, ...]]  # the user's rules for custom Functions
    hazards: Hazards


def _is_latest(node: Node, number: int, end: int) -> bool:
    """A view whose base was changed in place gets its new node just after that of the op which reads it."""
    return number == end - 1 or any(
        parent is not None and internals.sequence_number(parent) == end - 1
        for parent, _ in node.next_functions
    )


class GraphWalk:
    def __init__(self, first_node: int, known: Knowledge, observer: Observer | None) -> None:
        """`first_node` is the sequence number from which autograd's nodes belong to this pass."""
        self.first_node = self.next_node = first_node
        self.token = object()
        self.sought = 0  # handles whose consumer has not been found
        self.roots: list[
            tuple[Node | None, int | None]
        ] = []  # each with its save, if it is a save's `grad_fn`
        self.search = HazardSearch(known.hazards)
        self.prehook: Callable[[internals.Gradients], None] | None = None  # for every node that is walked
        self._tied, self._excluded, self._declared, self._hazards = known
        self._observer = observer
        self._parameters = ParameterSearch(first_node)
        self._walked: set[tuple[int, type]] = set()
        # Each thread numbers its own nodes, and a GPU's backward thread makes some under `create_graph`.
        self._own_numbers_end = first_node

    def follow(self, routes: Sequence[Route], roots: Mapping[int, Node | None]) -> int | None:
        """Reads the nodes that a traced step found. Returns the first route that now leads elsewhere."""
        ends: list[Any] = []
        followers: tuple[Node, ...] = ()
        try:
            for start, edges, op, slots in routes:
                node: Any = roots[start] if start >= 0 else ends[~start]
                for edge in edges:
                    node = node.next_functions[edge][0]
                kind: type = type(node)
                if kind is not op:
                    return len(ends)
                self._read(node, slots)
                ends += (node,)
                if op in _FOLLOWERS:
                    followers += (node,)
        except (AttributeError, LookupError):  # the way ends early
            return len(ends)
        for node in followers:
            self._mark_safe(node)
        return None

    def run(
        self, followed: Sequence[Route] = (), finished: bool = False, exhaustive: bool = True
    ) -> list[Route]:
        """Walks the nodes that are new, and returns the routes to those that mattered, after the `followed`.

        Unless its op has `finished`, the latest node may have more to save, so it waits for the next walk.
        """
        if internals.backward_id() == -1:
            self._own_numbers_end = internals.next_sequence_number()
        if finished and not exhaustive and self._hazards.functions_save_parameters:
            self._parameters.run(node for node, _ in self.roots)
        queue: list[tuple[Node | None, int | None, tuple[int, ...]]] = [(*root, ()) for root in self.roots]
        self.roots, end = [], self._own_numbers_end
        routes = list(followed)
        followers = []
        for node, start, edges in queue:
            kind: type = type(node)
            if node is None or kind is internals.ACCUMULATE_GRAD:
                continue
            number = internals.sequence_number(node)
            if number < self.first_node or (number, kind) in self._walked:
                continue
            if not finished and _is_latest(node, number, end):
                self.roots.append((node, None if edges else start))
                continue
            if self.next_node <= number < end:
                self.next_node = number + 1
            if not (exhaustive or self.sought):
                continue
            self._walked.add((number, kind))
            if exhaustive:
                self.search.see(node, number)
            if self.prehook is not None:
                node.register_prehook(self.prehook)
            read = self._read(node, slots) if (slots := _slots(kind)) else ()
            if is_follower := kind in _FOLLOWERS:
                followers.append(node)
            if (read or is_follower) and start is not None:
                routes.append(Route(start, edges, kind, read))
                start, edges = -len(routes), ()
            for edge, (parent, _) in enumerate(node.next_functions):
                queue += ((parent, start, (*edges, edge)),)
        for node in followers:
            self._mark_safe(node)
        return routes

    def _read(self, node: Node, slots: Sequence[_Slot]) -> tuple[_Slot, ...]:
        """Gives the handles in these slots their consumers. Returns the slots that held a sought one."""
        read: tuple[_Slot, ...] = ()
        shared = None
        for slot in slots:
            op, name, reader, argument_readers, partner, asks_for_parameter, may_be_mask = slot
            try:
                saved = reader(node)
            except RuntimeError:  # backward has been through the node and freed it
                break
            if type(saved) is tuple:
                read += (slot,) * self._read_list(node, name, [each.data for each in saved])
                continue
            handle = saved.data
            if (
                type(handle) is not Activation
                or handle.sought_by is not self.token
                or (x := handle.tensor) is None
            ):
                continue
            feeds = asks_for_parameter and (parameter := parameter_behind(node, partner)) is not None
            if feeds and self._tied:
                sum_in_place(node.next_functions[partner][0], self._tied)
            if feeds and self._excluded and id(parameter) in self._excluded:  # its module need not be called
                handle.reason = EXCLUDED
            level = _mask_level(x) if may_be_mask and not handle.needs_grad and x.is_cpu else 0.0
            arguments: tuple[Any, ...] = ()
            for argument_reader in argument_readers:
                arguments += (argument_reader(node),)
            context = op, name, x.dtype, x.ndim, handle.needs_grad, feeds, level, arguments
            found = consumer_in(context, handle.reason, False)
            handle.consumer, handle.sought_by = found.consumer, None
            self.sought -= 1
            read += (slot if level or not may_be_mask else slot._replace(may_be_mask=False),)
            if found.operands:
                (names,) = found.operands
                if shared is None:
                    shared = {
                        names: Operands([tensor_in(internals.slot_reader(n)(node).data) for n in names])
                    }
                handle.operands = shared
            if found.needs_more or self._observer:
                self._read_more(node, slot, handle, found.consumer.requirement)
        return read

    def _read_more(self, node: Node, slot: _Slot, handle: Activation, required: Requirement) -> None:
        """Takes from the node what only a few consumers need, or only a measured step."""
        if isinstance(required, Integers) and required.window:
            pooled = tensor_in(internals.saved_in(node, "self")[0])
            handle.extra = None if pooled is None else pooled.shape[-2:]
        if not isinstance(required, Values):
            return
        if required.transform is Transform.PROBABILITIES and handle.caller is internals.CROSS_ENTROPY:
            handle.extra = add_shortcut(node, handle.held, required.dim)
        if (
            self._observer
            and required.feed
            and (parameter := parameter_behind(node, slot.partner)) is not None
        ):
            self._observer.found(node, slot.name, handle, parameter)

    def _read_list(self, node: Node, slot: str, saved: Sequence[Any]) -> bool:
        """A slot of several tensors, as a custom Function has."""
        function, before = internals.function_of(node), self.sought
        if (declared := self._declared.get(function) if function else None) is not None:
            check_count(function, declared, len(saved))  # type: ignore[arg-type]
        if return_parameters(node):
            self._hazards.functions_save_parameters = True
        for index, handle in enumerate(saved):
            if (
                type(handle) is not Activation
                or handle.sought_by is not self.token
                or (x := handle.tensor) is None
            ):
                continue
            if declared and x.dtype in FLOATS and not handle.reason:
                found = _found(type(node).__name__, slot, x.dtype, DECLARED[declared[index]], True)
            else:
                context = RuleContext(type(node).__name__, slot, x.dtype, x.ndim, handle.needs_grad)
                found = consumer_in(context, handle.reason, function is not None)
            handle.consumer, handle.sought_by = found.consumer, None
            self.sought -= 1
        return self.sought < before

    def _mark_safe(self, follower: Node) -> None:
        """Relaxes the requirement of an op that reaches this one through only views, casts and masks."""
        for parent, _ in follower.next_functions:
            node = producer_behind(parent)
            if node is None or type(node).__name__ not in SAFE_BEFORE[type(follower).__name__]:
                continue
            for handle in internals.saved_in(node, "result"):
                if type(handle) is not Activation or handle.place in self._hazards.never_safe:
                    continue
                if (found := handle.consumer) is not None and handle.tensor is not None:
                    handle.consumer, handle.unrelaxed = _marked_safe(found), handle.unrelaxed or found
