"""Follows each tensor that compiled code saves through the backward graph, to where it meets a gradient.

A backward graph is linear in its gradients, so what happens to a saved tensor up to that point is all that
matters.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from comet import internals
from comet.compiler.graph_nodes import (
    CASTS,
    COMPARISONS,
    COPIES,
    POINTWISE,
    REARRANGING,
    SUMS,
    behind,
    decomposed_from,
    names,
    op_of,
    shape_of,
    size_of,
)
from comet.planning.buffers import BROADCAST

SOFTMAX_BACKWARD = "_softmax_backward_data"

_MATMULS = names("mm addmm bmm baddbmm")
_KEEPING_PLACES = COPIES | names("view _unsafe_view reshape squeeze unsqueeze")
_SHAPE_READERS = names("sym_size sym_stride sym_numel")

# On the grid, a function of an activation has at most this slope and curvature: GELU's and SiLU's do.
_GRID_STEP, _GRID_END, _STEEPEST = 1 / 64, 16, 2.5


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
    scaled: bool = False  # a gradient is multiplied by their product with other values
    normalised: bool = False  # it is multiplied by them once they are shifted or rescaled, or by them twice
    reduced: tuple[int, ...] | None = None  # the dimensions of a statistic that shifts or rescales them
    meetings: list[Node] = field(default_factory=list)  # the gradients that read them
    obstacle: str = ""


def _is_gentle(values: Tensor) -> bool:
    slopes = values.diff() / _GRID_STEP
    return bool(slopes.abs().max() <= _STEEPEST and slopes.diff().abs().max() <= _STEEPEST * _GRID_STEP)


class BackwardGraph:
    """It describes the graph as it is when this is made."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self._results = list(graph.output_node().args[0])  # type: ignore[arg-type]
        self._gradients = {n for n in self.nodes if n.op == "placeholder" and n.name.startswith("tangents")}
        for node in self.nodes:
            if op_of(node) not in _SHAPE_READERS and not self._gradients.isdisjoint(node.all_input_nodes):
                self._gradients.add(node)

    def is_gradient(self, node: Any) -> bool:
        return isinstance(node, Node) and node in self._gradients

    def input_fed_by(self, node: Node) -> int | None:
        """Which input of the forward graph has the node's value as a term of its gradient, if that is all."""
        while len(node.users) == 1:
            (user,) = node.users
            if user.op == "output":
                return self._results.index(node)
            if op_of(user) not in REARRANGING | {"add"}:
                break
            node = user
        return None

    def softmax_dim(self, node: Node) -> int | None:
        """For a node of a softmax's backward, whole or taken apart."""
        whole: Any = node
        if op_of(node) == SOFTMAX_BACKWARD:
            return int(whole.args[2])
        parts = [node]
        for part in parts:
            neighbours = [*part.all_input_nodes, *part.users]
            parts += [n for n in neighbours if decomposed_from(n) == SOFTMAX_BACKWARD and n not in parts]
        return next((int(part.args[1][0]) for part in parts if op_of(part) == "sum"), None)  # type: ignore[index,arg-type]

    def uses(self, saved: Node) -> Uses:
        with internals.without_dispatch_modes():  # the grid holds real values
            return _Walk(self, saved).run()


class _Walk:
    """Sorts the nodes that depend on one saved tensor by how they do."""

    def __init__(self, graph: BackwardGraph, saved: Node) -> None:
        self._graph, self._saved, self._uses = graph, saved, Uses()
        self._same, self._linear = {saved}, {saved}
        self._rounded: set[Node] = set()
        self._shifted: set[Node] = set()  # linear, and by a sum or by a statistic
        self._curved: set[Node] = set()  # linear in a gentle function
        self._met: set[Node] = set()  # gradients that depend on it
        # Gradients that are another one times a function of each value, with that one and the function.
        self._factors: dict[Node, tuple[Node, Tensor]] = {}
        self._steep: set[Node] = set()  # those with a steep part, which the others may yet cancel
        # Functions of each value and nothing else, with their results on a grid.
        self._alone = {
            saved: torch.arange(-_GRID_END, _GRID_END, _GRID_STEP, dtype=torch.float64, device="cpu")
        }
        # For those and the factors, the views by which they take the values. Two slices of the tensor bring
        # different values together, so their functions neither cancel nor combine as they do on the grid.
        self._paths: dict[Node, set[str]] = {saved: {""}}

    def _is_mixed(self, node: Node) -> bool:
        self._paths[node] = set().union(*(self._paths.get(n, ()) for n in node.all_input_nodes))
        return len(self._paths[node]) > 1

    def _is_own(self, node: Node) -> bool:
        return node in self._alone or node in self._linear or node in self._curved

    def run(self) -> Uses:
        waiting = set(self._saved.users)
        node = min(waiting, default=self._saved)
        while waiting:
            inputs, op = node.all_input_nodes, op_of(node)
            own, twice = list(filter(self._is_own, inputs)), not self._met.isdisjoint(inputs)
            if op not in _SHAPE_READERS:
                if twice or (own and self._graph.is_gradient(node)):
                    self._met.add(node)
                if not (self._take_factor(node, op, own) and (not own or self._take(node, op, own, twice))):
                    self._uses.obstacle = op
                    break
            is_followed = self._is_own(node) or node in self._steep
            waiting = (waiting - {node}) | (node.users.keys() if is_followed else set())
            node = node.next
        return self._uses

    def _take_factor(self, node: Node, op: str, own: list[Node]) -> bool:
        """An activation that is written out has a gentle slope, although its terms may each be steep."""
        inputs = node.all_input_nodes
        gradients = [n for n in inputs if self._graph.is_gradient(n)]
        factors = {n: self._factors.get(n, (n, torch.ones_like(self._alone[self._saved]))) for n in gradients}
        is_linear = op == "mul" or (
            op in SUMS | CASTS and not own and len(inputs) == len(gradients) == 1 + (op in ("add", "sub"))
        )
        has_one_base = len({base for base, _ in factors.values()}) == 1
        is_factor = is_linear and has_one_base and all(n in factors or n in self._alone for n in inputs)
        is_steep = is_factor and not (self._steep.isdisjoint(inputs) and all(map(self._is_tame, own)))
        if is_factor and not (self._is_mixed(node) and is_steep):
            values = {n: factors[n][1] if n in factors else self._alone[n] for n in inputs}
            assert callable(node.target)
            result = (
                values[inputs[0]]
                if op in CASTS
                else node.target(*map_arg(node.args, values.__getitem__), **node.kwargs)
            )
            self._factors[node] = factors[gradients[0]][0], result
            if is_steep:
                self._steep.add(node)
            return True
        return all(_is_gentle(self._factors[n][1]) for n in inputs if n in self._steep)

    def _take(self, node: Node, op: str, own: list[Node], twice: bool) -> bool:
        if op in REARRANGING and node.args[0] in own:
            return self._view(node, op, own[0])
        if op in POINTWISE and any(size_of(node) > size_of(source) for source in own):
            return False  # it is a statistic or a scale, whose error many values would share
        if self._graph.is_gradient(node) or op in COMPARISONS or self._is_softmax_result(node, own):
            return self._meet(node, op, own, twice)
        linear = self._is_linear(node, op, own)
        if op in POINTWISE and all(n in self._alone for n in node.all_input_nodes):
            if self._is_mixed(node) and not (op == "mul" and all(map(self._is_tame, own))):
                return False
            assert callable(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), self._alone.__getitem__)
            self._alone[node] = node.target(*args, **kwargs)
            if linear and self._linear.issuperset(own):
                self._take_linear(node, op, own)
            return True
        if not (linear and all(map(self._is_tame, own))):
            return False
        others = [n for n in node.all_input_nodes if n not in own]
        if op in ("sub", "rsub") and any(size_of(n) == size_of(node) for n in others):
            return False  # the difference may be far smaller than either, as a loss's is
        if self._linear.issuperset(own):
            self._take_linear(node, op, own)
        else:
            self._curved.add(node)
        return True

    def _is_softmax_result(self, node: Node, own: list[Node]) -> bool:
        return decomposed_from(node) == SOFTMAX_BACKWARD and self._same.issuperset(own)

    def _take_linear(self, node: Node, op: str, own: list[Node]) -> None:
        self._linear.add(node)
        shape = shape_of(node)
        for other in map(shape_of, node.all_input_nodes):
            is_statistic = (
                len(other) == len(shape) and 1 < torch.Size(other).numel() <= size_of(node) / BROADCAST
            )
            if is_statistic:
                self._shifted.add(node)
                if self._uses.reduced is None and shape == shape_of(self._saved):
                    self._uses.reduced = tuple(dim for dim, size in enumerate(other) if size == 1)
        if op in SUMS - {"neg"} or not self._shifted.isdisjoint(own):
            self._shifted.add(node)

    def _view(self, node: Node, op: str, source: Node) -> bool:
        dtype = next((a for a in (*node.args, *node.kwargs.values()) if isinstance(a, torch.dtype)), None)
        if dtype is not None and not (op in CASTS and dtype.is_floating_point and dtype.itemsize > 1):
            return False
        is_repeat = all(op_of(user) == "clone" for user in node.users)
        if op == "expand" and size_of(node) > size_of(source) and not is_repeat:
            return False
        for kind in (self._same, self._rounded, self._linear, self._shifted, self._curved):
            if source in kind:
                kind.add(node)
        if source in self._alone:
            step = "" if op in _KEEPING_PLACES else f"{shape_of(source)}.{op}{node.args[1:]}"
            self._alone[node], self._paths[node] = (
                self._alone[source],
                {p + step for p in self._paths[source]},
            )
        if dtype is not None and dtype.itemsize < 4:
            self._rounded.add(node)
        return True

    @staticmethod
    def _is_linear(node: Node, op: str, own: list[Node]) -> bool:
        places = [place for place, argument in enumerate(node.args) if argument in own]
        if op == "pow":
            return bool(places == [0] and node.args[1] == 1)
        if op == "div":  # a numerator spans as many scales as a denominator of its own size does
            is_by_scale = BROADCAST * size_of(node.args[1]) <= size_of(node)
            return places == [0] and is_by_scale and not node.kwargs.get("rounding_mode")
        return op in SUMS or (op == "mul" and len(places) == 1)

    def _is_tame(self, node: Node) -> bool:
        return node in self._linear or node in self._curved or _is_gentle(self._alone[node])

    def _meet(self, node: Node, op: str, own: list[Node], twice: bool) -> bool:
        uses, is_softmax = self._uses, self._is_softmax_result(node, own)
        uses.meetings.append(node)
        for source in own:
            places = [place for place, argument in enumerate(node.args) if argument is source]
            # A layer's weight gradient reads its input linearly, and so may read one that is computed again.
            is_product = op == "mul" or op in _MATMULS or (op == "convolution_backward" and places == [1])
            if source in self._same and places and (is_softmax or not (twice and op == "mul")):
                in_shape = behind(source, COPIES) is self._saved
                uses.direct += [Use(node, place, in_shape, source in self._rounded) for place in places]
            elif node in self._steep:
                uses.smooth = True
            elif not (is_product and self._is_tame(source)) or decomposed_from(node) == SOFTMAX_BACKWARD:
                return False
            elif source not in self._linear:
                uses.smooth = True
            elif source in self._shifted or (twice and op == "mul"):
                uses.normalised = True
            else:
                uses.scaled = True
        return True
