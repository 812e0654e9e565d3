"""A forward and a backward graph as a partitioner has left them, and the edits that keep the two in step."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from comet.compiler.backward_graph import BackwardGraph, Uses
from comet.compiler.graph_nodes import (
    REARRANGING,
    VIEWS,
    behind,
    decomposed_from,
    is_float,
    is_symbol,
    op_of,
    tensor_of,
)
from comet.compiler.requirements import Traits, compiled_requirement
from comet.internals import aot
from comet.rules.requirements import Requirement


def add_call(graph: Graph, anchor: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Inserts a call before the anchor, with the fake value that the compiler expects of every node."""
    with graph.inserting_before(anchor):
        node = graph.call_function(function, args, kwargs)
    values, keywords = map_arg((args, kwargs), lambda operand: operand.meta["val"])
    fakes = (tensor_of(each) for each in graph.nodes)
    with aot.faking(next(fake for fake in fakes if fake is not None)):
        node.meta["val"] = function(*values, **keywords)
    return node


class Partition:
    def __init__(
        self,
        forward: GraphModule,
        backward: GraphModule,
        outputs: int,
        static: Collection[int],
        trained: Collection[int],
        parameters: Collection[int],
    ) -> None:
        """The forward graph returns so many `outputs`, and then what it saves. `static` numbers the inputs
        that are parameters or buffers, `trained` those that need a gradient, and `parameters` those that are
        known to be such, frozen or not.
        """
        self._modules, self.forward, self.backward = (forward, backward), forward.graph, backward.graph
        results: list[Any] = list(self.forward.output_node().args[0])  # type: ignore[arg-type]
        self.outputs, self.inputs = results[:outputs], list(self.forward.find_nodes(op="placeholder"))
        # Backward takes the saved sizes first, and forward returns them last.
        ordered = sorted(results[outputs:], key=lambda node: not is_symbol(node))
        self.saved: dict[Node, Node] = dict(
            zip(self.backward.find_nodes(op="placeholder"), ordered, strict=False)
        )
        """The forward node for each input of the backward graph that has one."""

        self.parameters = frozenset(static) & frozenset(trained)
        self.static = {node for index, node in enumerate(self.inputs) if index in static}
        self.trained = {node for index, node in enumerate(self.inputs) if index in trained}
        # A program may change any other input before backward, as MoCo does its queue.
        self.unchanging = {self.inputs[index] for index in (*self.parameters, *parameters)}
        self.unchanging |= {behind(source, VIEWS) for source in self.saved.values()}
        self.mutated = {behind(n.args[0], VIEWS) for n in self.forward.nodes if aot.mutates(n.target)}
        self._activations, self._with_gradient = set(self.inputs) - self.static, set(self.trained)
        for node in self.forward.nodes:
            self._classify(node)
        # The partitioner gives both copies of a node that backward computes again the same name.
        by_name = {
            (node.name, node.target): node for node in self.forward.nodes if node.op == "call_function"
        }
        self._twins = {
            n: by_name[n.name, n.target] for n in self.backward.nodes if (n.name, n.target) in by_name
        }

    def _classify(self, node: Node) -> None:
        for kind in (self._activations, self._with_gradient):
            if not (is_symbol(node) or kind.isdisjoint(node.all_input_nodes)):
                kind.add(node)

    def is_weight(self, node: Node) -> bool:
        """Whether the forward node follows from parameters and buffers alone."""
        return node not in self._activations and is_float(node)

    def tensors(self) -> dict[Node, Node]:
        """The saved tensors that may be replaced."""
        return {
            saved: source
            for saved, source in self.saved.items()
            if tensor_of(source) is not None
            and not aot.is_saved_unchecked(source)
            and behind(source, VIEWS) not in self.mutated
        }

    def requirement(self, graph: BackwardGraph, saved: Node) -> tuple[Requirement, Uses]:
        source = self.saved[saved]
        tensor, is_weight = source.meta["val"], self.is_weight(source)
        uses = graph.uses(saved) if is_float(source) and not is_weight else Uses(meetings=list(saved.users))
        traits = Traits(
            tensor.dtype,
            tensor.ndim,
            source in self._with_gradient,
            is_weight,
            is_attention_weights(source),
            _spans_scales(behind(source, REARRANGING)),
            self.parameters,
        )
        return compiled_requirement(graph, uses, traits), uses

    def save(self, source: Node) -> Node:
        """The backward graph's input for a forward node."""
        if (saved := next((saved for saved, node in self.saved.items() if node is source), None)) is None:
            with self.backward.inserting_before(None):
                saved = self.backward.placeholder(f"saved_{source.name.replace('primals', 'input')}")
            saved.target, saved.meta["val"] = saved.name, source.meta["val"]
            self.saved = {saved: source} | self.saved
        return saved

    def sizes(self, node: Node) -> list[int | Node]:
        """Of a forward node, each as a number or as a node that gives it."""
        anchor = self.after([node])
        return [
            size
            if isinstance(size, int)
            else add_call(self.forward, anchor, torch.ops.aten.sym_size.int, node, dim)
            for dim, size in enumerate(node.meta["val"].shape)
        ]

    def after(self, nodes: Collection[Node]) -> Node:
        """The first forward node before which another can go that reads these."""
        return max([*nodes, self.inputs[-1]]).next

    def to_forward(self, node: Node) -> Node:
        """The forward graph's node for one that depends on no gradient. It is added if there is none."""
        if (twin := self.saved.get(node) or self._twins.get(node)) is None:
            operands = {operand: self.to_forward(operand) for operand in node.all_input_nodes}
            with self.forward.inserting_before(self.after(operands.values())):
                twin = self._twins[node] = self.forward.node_copy(node, operands.__getitem__)
            self._classify(twin)
        return twin

    def to_backward(self, nodes: Collection[Node], anchor: Node) -> Node:
        """Copies forward nodes to before the anchor, and saves their operands. Returns the last copy."""
        copies: dict[Node, Node] = {}
        for node in sorted(nodes):
            operands = {
                operand: copies.get(operand) or self.save(operand) for operand in node.all_input_nodes
            }
            with self.backward.inserting_before(anchor):
                copy = copies[node] = self.backward.node_copy(node, operands.__getitem__)
            self._twins[copy] = node
        return copy

    def prune(self, node: Node) -> None:
        """Removes a backward node that nothing reads, and then likewise its operands. A saved size stays."""
        if node.users or is_symbol(node) or (node.op == "placeholder" and node not in self.saved):
            return
        operands = node.all_input_nodes
        self.saved.pop(node, None)
        self.backward.erase_node(node)
        for operand in operands:
            if not aot.is_erased(operand):
                self.prune(operand)

    def replace_saved(self, tokens: Mapping[Node, Node]) -> None:
        """Makes these inputs of the backward graph stand for other forward nodes."""
        for saved, token in tokens.items():
            self.saved[saved], saved.meta = token, {"val": token.meta["val"], aot.NOT_DONATED: True}

    def finish(self) -> None:
        symbols = [saved for saved, source in self.saved.items() if is_symbol(source)]
        others = [saved for saved in self.saved if saved not in symbols]
        for saved in reversed(symbols + others):
            if (first := next(iter(self.backward.nodes))) is not saved:
                first.prepend(saved)
        self.forward.output_node().args = ((*self.outputs, *map(self.saved.__getitem__, others + symbols)),)
        self.forward.eliminate_dead_code()
        for module in self._modules:
            module.graph.lint()
            module.recompile()

    @property
    def device(self) -> torch.device:
        tensors: list[Tensor] = [source.meta["val"] for source in self.tensors().values()]
        return next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)


def _spans_scales(node: Node) -> bool:
    if op_of(node) == "pow":
        return not (isinstance(node.args[1], int | float) and node.args[1] >= 1)
    return op_of(node) in ("exp", "exp2", "reciprocal", "rsqrt", "sqrt", "cumprod")


def is_attention_weights(node: Node) -> bool:
    """Whether a forward node is a softmax's result that a batched product takes, after dropout or not."""
    if decomposed_from(behind(node, VIEWS)) not in ("_softmax", "_safe_softmax"):
        return False
    reached = [behind(node, VIEWS)]
    for each in reached:
        reached += [user for user in each.users if op_of(user) in REARRANGING | {"mul", "where"}]
    return any(op_of(user) == "bmm" for each in reached for user in each.users)
