"""Follows each tensor that compiled code saved through the backward graph, to where it meets a gradient.

A backward graph is linear in its gradients, so what happens to a saved tensor up to that point is all that
matters. Shapes are not used: a graph from the compiler's cache has none.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_CASTS = _names("_to_copy convert_element_type")
_COPIES = _names("alias detach clone") | _CASTS
_VIEWS = _COPIES | _names(
    "view _unsafe_view reshape t transpose permute squeeze unsqueeze expand select slice split "
    "split_with_sizes unbind getitem"
)
_SUMS = _names("add sub rsub neg")
_POINTWISE = _SUMS | _names("mul div pow reciprocal exp erf tanh sigmoid gelu silu")
_MATMULS = _names("mm addmm bmm baddbmm")
COMPARISONS = _names("le lt ge gt eq ne")
_SHAPE_READERS = _names("sym_size sym_stride sym_numel")

# On the grid, a function of an activation has at most this slope and curvature: GELU's and SiLU's do.
_GRID_STEP, _GRID_END, _STEEPEST = 1 / 64, 16, 2.5


def op_of(node: Node) -> str:
    """`mm` for aten.mm.default. An op from any other library keeps its prefix, and so matches nothing."""
    if node.op != "call_function":
        return node.op
    name: str = getattr(node.target, "__name__", "?").partition(".")[0]
    library = getattr(node.target, "namespace", "aten")
    return name if library in ("aten", "prims") else f"{library}::{name}"


class Use(NamedTuple):
    """An op that takes the saved values themselves, or a view or cast of them."""

    op: Node
    position: int
    in_shape: bool  # the op sees the shape that was saved
    rounded: bool  # they went through a narrower type


@dataclass
class Uses:
    direct: list[Use] = field(default_factory=list)
    smooth: bool = False  # a gentle function of each value multiplies a gradient
    rescaled: bool = False  # a gradient is multiplied by them once shifted or scaled, or by them twice
    statistics: list[int] = field(default_factory=list)  # the saved tensors that shift or scale them
    obstacle: str = ""


def _behind(node: Any, through: frozenset[str]) -> Any:
    while isinstance(node, Node) and op_of(node) in through:
        node = node.args[0]
    return node


def _is_gentle(values: Tensor) -> bool:
    slopes = values.diff() / _GRID_STEP
    return bool(slopes.abs().max() <= _STEEPEST and slopes.diff().abs().max() <= _STEEPEST * _GRID_STEP)


class BackwardGraph:
    def __init__(self, graph: Graph, first_saved: int) -> None:
        """The saved tensors are the graph's inputs from `first_saved` on."""
        self._nodes = list(graph.nodes)
        inputs = [node for node in self._nodes if node.op == "placeholder"]
        self._saved = inputs[first_saved:]
        self._gradients = {node for node in inputs if node.name.startswith("tangents")}
        for node in self._nodes:
            if op_of(node) not in _SHAPE_READERS and not self._gradients.isdisjoint(node.all_input_nodes):
                self._gradients.add(node)
        self._uses: dict[int, Uses] = {}

    def saved_behind(self, node: Any) -> int | None:
        """Which saved tensor the node is a copy of, in the same shape."""
        origin = _behind(node, _COPIES)
        return self._saved.index(origin) if origin in self._saved else None

    def is_gradient(self, node: Any) -> bool:
        return isinstance(node, Node) and node in self._gradients

    def is_result(self, node: Node) -> bool:
        """Whether the graph returns the node's value and does nothing else with it."""
        return all(
            user.op == "output" or (op_of(user) in _VIEWS and self.is_result(user)) for user in node.users
        )

    def uses(self, index: int) -> Uses:
        if index not in self._uses:
            self._uses[index] = _Walk(self, self._saved[index]).over(self._nodes)
        return self._uses[index]


class _Walk:
    """Sorts the nodes that depend on one saved tensor by how they do."""

    def __init__(self, graph: BackwardGraph, saved: Node) -> None:
        self._graph, self._saved, self._uses = graph, saved, Uses()
        grid = torch.arange(-_GRID_END, _GRID_END, _GRID_STEP, dtype=torch.float64, device="cpu")
        self._same = {saved}
        self._rounded: set[Node] = set()
        self._alone = {
            saved: grid
        }  # functions of each value and nothing else, with their results on the grid
        self._linear = {saved}
        self._curved: set[Node] = set()  # linear in a gentle function
        self._met: set[Node] = set()  # gradients that depend on it

    def over(self, nodes: list[Node]) -> Uses:
        for node in nodes:
            inputs, op = node.all_input_nodes, op_of(node)
            if op in _SHAPE_READERS:
                continue
            own = [n for n in inputs if n in self._alone or n in self._linear or n in self._curved]
            twice = not self._met.isdisjoint(inputs)
            if twice or (own and self._graph.is_gradient(node)):
                self._met.add(node)
            if own and not self._take(node, op, own, twice):
                self._uses.obstacle = op
                break
        return self._uses

    def _take(self, node: Node, op: str, own: list[Node], twice: bool) -> bool:
        if op in _VIEWS and node.args[0] in own:
            return self._view(node, op, own[0])
        if self._graph.is_gradient(node) or op in COMPARISONS:
            return self._meet(node, op, own, twice)
        linear = self._is_linear(node, op, own)
        if op in _POINTWISE and all(n in self._alone for n in node.all_input_nodes):
            assert callable(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), self._alone.__getitem__)
            self._alone[node] = node.target(*args, **kwargs)
            if linear and self._linear.issuperset(own):
                self._linear.add(node)
            return True
        if not (linear and all(map(self._is_tame, own))):
            return False
        (self._linear if self._linear.issuperset(own) else self._curved).add(node)
        if _behind(own[0], _COPIES) is self._saved:
            others = (self._graph.saved_behind(n) for n in node.all_input_nodes if n not in own)
            self._uses.statistics += [index for index in others if index is not None]
        return True

    def _view(self, node: Node, op: str, source: Node) -> bool:
        dtype = next((a for a in (*node.args, *node.kwargs.values()) if isinstance(a, torch.dtype)), None)
        if dtype is not None and not (op in _CASTS and dtype.is_floating_point and dtype.itemsize > 1):
            return False
        for kind in (self._same, self._rounded, self._linear, self._curved):
            if source in kind:
                kind.add(node)
        if source in self._alone:
            self._alone[node] = self._alone[source]
        if dtype is not None and dtype.itemsize < 4:
            self._rounded.add(node)
        return True

    @staticmethod
    def _is_linear(node: Node, op: str, own: list[Node]) -> bool:
        places = [place for place, argument in enumerate(node.args) if argument in own]
        if op == "pow":
            return bool(places == [0] and node.args[1] == 1)
        if op == "div":
            return places == [0] and not node.kwargs.get("rounding_mode")
        return op in _SUMS or (op == "mul" and len(places) == 1)

    def _is_tame(self, node: Node) -> bool:
        return node in self._linear or node in self._curved or _is_gentle(self._alone[node])

    def _meet(self, node: Node, op: str, own: list[Node], twice: bool) -> bool:
        for source in own:
            places = [place for place, argument in enumerate(node.args) if argument is source]
            if source in self._same and places and not (twice and op == "mul"):
                in_shape = _behind(source, _COPIES) is self._saved
                self._uses.direct += [Use(node, place, in_shape, source in self._rounded) for place in places]
            elif not (op == "mul" or op in _MATMULS) or not self._is_tame(source):
                return False
            elif source in self._linear:
                self._uses.rescaled = True
            else:
                self._uses.smooth = True
        return True
