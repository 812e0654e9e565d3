"""Divides autograd's graph into segments that can run a second time, and the opaque nodes between them."""

import heapq
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.graph.functions import match_of
from comet.capture.graph.nodes import all_saved, is_packed_elsewhere, nodes_behind, parameter_behind
from comet.capture.graph.tokens import compiled_call_of
from comet.capture.handle import Activation, Handle
from comet.codec.statistics import is_freed
from comet.internals import dynamo
from comet.rules.kernels import kernels_of
from comet.rules.ops import REARRANGING
from comet.runtime.casts import CastAgain

_REARRANGING = internals.node_types(REARRANGING)
_IN_PLACE_ON_VIEW = "torch::autograd::CopySlices"
_BUILT_IN = _IN_PLACE_ON_VIEW, "torch::autograd::CopyBackwards"
_CHECKPOINTING = "gradient checkpointing"
_SHARDING = "FSDP"
_DTENSORS = "ops on DTensors"


def parameters_behind(root: Node | None) -> list[Tensor]:
    leaves = map(internals.leaf_of, nodes_behind([root]))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]


def _function_obstacle(function: type) -> str:
    if function.__module__.startswith("torch.distributed.fsdp"):
        return _SHARDING
    if function.__module__.startswith("torch.distributed.tensor"):
        return _DTENSORS
    if function.__module__.startswith("deepspeed.runtime.zero"):
        return "ZeRO-3"
    if kernels_of(function):
        return function.__name__
    if function.__module__.startswith("torch."):
        return _CHECKPOINTING if "checkpoint" in function.__module__ else f"torch's {function.__name__}"
    return f"{function.__name__}, whose backward may have side effects (if not, list it in `repeatable`)"


def _is_repeatable(node: Node, function: type, declared: Collection[type]) -> bool:
    is_known = (found := match_of(node)) is not None and found.kernel.is_repeatable
    return is_known or function in declared or internals.is_module_hook(function)


def obstacle_at(node: Node, repeatable: Collection[type]) -> str:
    """What makes the node opaque, so that only the user's own pass may run it. Empty if nothing does."""
    function = internals.function_of(node)
    if dynamo.is_compiled(function):
        if (call := compiled_call_of(node)) is None:
            return "compiled code that comet has not rewritten"
        if call.side_effect:
            return f"compiled code with {call.side_effect}, which may have side effects"
    elif function is not None and not _is_repeatable(node, function, repeatable):
        return _function_obstacle(function)
    if "::" in node.name() and node.name() not in _BUILT_IN:
        return f"{node.name()}, whose backward may have side effects"
    for saved in all_saved(node):
        if isinstance(saved, Handle):
            if saved.spec is not None:
                return _DTENSORS
            is_cast = saved.tensor is None and isinstance(saved.stored, CastAgain)
            saved = saved.stored.parameter if is_cast else saved.tensor  # type: ignore[attr-defined]
        if not isinstance(saved, Tensor | None):
            return f"{_CHECKPOINTING}, or other saved-tensor hooks"
        if saved is not None and type(saved) not in (Tensor, nn.Parameter):
            return f"a {type(saved).__name__}"
        if saved is not None and internals.is_plain(saved) and is_freed(saved):
            return _SHARDING
    return ""


class HiddenSaves:
    """The node of an op in place on a view does not show what it saved, and a checkpoint lets that be
    unpacked only once. So in a graph with any checkpoint, such a node is opaque.
    """

    def __init__(self) -> None:
        self._has_checkpoints: bool | None = None

    def obstacle_at(self, node: Node, results: Iterable[Node]) -> str:
        if node.name() != _IN_PLACE_ON_VIEW:
            return ""
        if self._has_checkpoints is None:
            self._has_checkpoints = any(map(is_packed_elsewhere, nodes_behind([node, *results])))
        return _CHECKPOINTING * self._has_checkpoints


def reads_sites(node: Node) -> bool:
    """Whether it may unpack a compressed tensor."""
    is_hidden = node.name() == _IN_PLACE_ON_VIEW or compiled_call_of(node) is not None
    return is_hidden or Activation in map(type, all_saved(node))


def is_view_of_parameter(node: Node) -> bool:
    """Such a node is part of an edge, and of no segment."""
    return type(node) in _REARRANGING and parameter_behind(node, 0) is not None


class Edge(NamedTuple):
    output: int  # of the node that it leaves
    parent: Node
    input: int  # of the parent
    parameter: Tensor | None  # if only views and casts lie between the edge and one


def edges_of(node: Node) -> list[Edge]:
    """Without those to leaves that are no parameters."""
    edges = (
        Edge(output, parent, index, parameter_behind(node, output))
        for output, (parent, index) in enumerate(node.next_functions)
        if parent is not None
    )
    return [edge for edge in edges if edge.parameter is not None or internals.leaf_of(edge.parent) is None]


class Segment(NamedTuple):
    """Nodes whose whole gradient follows from that of the first, the head."""

    nodes: dict[Node, list[Edge]]  # in an order in which they can run
    exits: list[Node]  # that it leads to, and that only the user's own pass can give their whole gradient

    def is_idle(self) -> bool:
        """Whether no error can arise in it, or reach a parameter."""
        return not any(
            reads_sites(node) or any(edge.parameter is not None for edge in edges)
            for node, edges in self.nodes.items()
        )


def segment_from(head: Node, waiting: Iterable[Node], may_run: Callable[[Node, int], bool]) -> Segment:
    """`waiting` are other nodes that the user's pass has yet to run, so all behind them lacks some gradient.
    `may_run` also gets the number of nodes so far.

    A node is numbered after its parents, so in falling order every node follows all that lead to it.
    """
    number = internals.sequence_number
    blocked = {node for node in waiting if number(node) < number(head)}
    segment, reached, queued = Segment({}, []), {head}, {head, *blocked}
    queue = sorted((-number(node), id(node), node) for node in queued)
    while reached:
        node = heapq.heappop(queue)[-1]
        queued.remove(node)
        runs = node in reached and node not in blocked and may_run(node, len(segment.nodes))
        edges = edges_of(node)
        if runs:
            segment.nodes[node] = edges
        elif node in reached:
            segment.exits.append(node)
        reached.discard(node)
        for parent in (edge.parent for edge in edges if edge.parameter is None):
            (reached if runs else blocked).add(parent)
            if parent not in queued:
                queued.add(parent)
                heapq.heappush(queue, (-number(parent), id(parent), parent))
    return segment
