"""Puts an op that compresses each saved tensor after its last forward use, and one that restores it before
its first backward use. Autograd then saves only a token for it.
"""

import re
from math import prod

import torch
from torch.fx import Node

from comet.capture.modules import ModulePath
from comet.codec.layout import is_dense
from comet.compiler import passes
from comet.compiler.backward_graph import BackwardGraph, Uses
from comet.compiler.description import Convolution, Description, GraphOptions, Listed, Packed
from comet.compiler.graph_nodes import VIEWS, behind, is_symbol, op_of, shape_of, size_of
from comet.compiler.ops import OPS
from comet.compiler.partition import Partition, add_call
from comet.compiler.requirements import arguments_of, attention_of, weight_fed_by
from comet.internals import aot
from comet.planning.buffers import SMALL
from comet.planning.sites import Form
from comet.rules.reasons import Reason
from comet.rules.requirements import Attention, Exact, Requirement, Values


def _module_of(node: Node) -> ModulePath:
    if stack := node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack"):
        value, kind = list(stack.values())[-1]  # such as L['self']._modules['layers'][0].mlp
        steps = ["".join(groups) for groups in re.findall(r"'([^']*)'|\.(\w+)|\[(\d+)\]", value)]
        return tuple(step for step in steps[1:] if step != "_modules"), getattr(kind, "__name__", "")
    return ((), "") if node.meta.get("stack_trace") else None


def _readers(node: Node) -> list[Node]:
    """The forward nodes that read a tensor's memory."""
    found = [behind(node, VIEWS)]
    for each in found:
        if each is found[0] or op_of(each) in VIEWS:
            found += [user for user in each.users if user.op != "output"]
    return found


def _side_effect(graph: BackwardGraph) -> str:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return next((op_of(node) for node in calls if not aot.is_pure(node.target)), "")


def _is_small(node: Node) -> bool:
    return size_of(node) < SMALL and all(isinstance(size, int) for size in node.meta["val"].shape)


def _memory_order(node: Node, channels_last: bool) -> list[int]:
    """In which a tensor comes back. Inductor may run every convolution in channels_last."""
    tensor = node.meta["val"]
    if channels_last and tensor.ndim == 4 and tensor.is_contiguous():
        return [0, 2, 3, 1]
    return sorted(range(tensor.ndim), key=lambda dim: -aot.traced_size(tensor.stride(dim)))


class _Rewriter:
    def __init__(self, partition: Partition, options: GraphOptions, is_inductor: bool) -> None:
        self._partition, self._options, self._is_inductor = partition, options, is_inductor
        self._device = partition.device  # the passes may leave no tensor to tell it by
        self._channels_last = is_inductor and aot.prefers_channels_last(partition.forward)
        # The report counts each storage that the plain graph would have kept, once.
        self._uncounted = {behind(value, VIEWS) for value in partition.tensors().values()}
        readers = {value: min(saved.users) for saved, value in partition.tensors().items() if saved.users}
        passes.drop_unread_values(partition)
        passes.save_gates(partition)
        self._uncounted |= {*passes.save_sums(partition), *passes.save_attention_weights(partition)}
        self._derived = passes.derive(partition, options.derives)
        self._readers = readers
        self._graph = BackwardGraph(partition.backward)
        self._layers = {
            node: partition.inputs[index]
            for node in self._graph.nodes
            if (index := weight_fed_by(self._graph, node)) in partition.parameters
            and not any(map(is_symbol, node.all_input_nodes))  # as with a padding that follows from a size
        }
        self._attentions: dict[Node, list[Node]] = {}
        self._packed: dict[Node, tuple[Packed, list[Node]]] = {}  # by the backward graph's input
        self._listed: list[Listed] = []
        self._sizes: list[int | Node] = []

    def _module_of(self, node: Node) -> ModulePath:
        """On another backend, a compiled block counts as one module."""
        return _module_of(node) if self._is_inductor else None

    def _counts(self, value: Node) -> bool:
        is_new = (base := behind(value, VIEWS)) in self._uncounted
        self._uncounted.discard(base)
        return is_new

    def _list(
        self, value: Node, form: Form, exact: Exact | None, reader: Node, sources: tuple[int, ...] = ()
    ) -> None:
        if self._counts(value):
            tensor = value.meta["val"]
            self._listed.append(
                Listed(form, exact, self._module_of(reader), tensor.itemsize, tensor.ndim, sources)
            )
            self._sizes += self._partition.sizes(value)

    def _describe(self, saved: Node, required: Requirement, uses: Uses) -> None:
        partition, value, operands, number = self._partition, self._partition.saved[saved], [], -1
        if (attention := attention_of(uses, required)) is not None:
            given = arguments_of(attention)
            operands = [partition.to_forward(given[name]) for name in Attention.operands]
            self._attentions[attention] = operands
            number = list(self._attentions).index(attention)
        layers = [use.op for use in uses.direct if use.op in self._layers]
        packed = Packed(
            required,
            tuple(dict.fromkeys(map(self._module_of, uses.meetings or saved.users))),
            self._counts(value),
            any(behind(output, VIEWS) is behind(value, VIEWS) for output in partition.outputs),
            number,
            tuple(map(list(self._layers).index, layers)),
            isinstance(required, Values) and required.terminal,
        )
        self._packed[saved] = packed, operands

    def _sort_saves(self) -> None:
        partition = self._partition
        for saved, value in sorted(partition.tensors().items(), key=lambda item: item[1]):
            base = behind(value, VIEWS)
            is_callers = base.op == "placeholder" and base not in partition.trained - partition.static
            if is_callers or not saved.users:
                continue
            if _is_small(value):
                self._list(value, Form.EXACT, Exact(Reason.SMALL), saved)
                continue
            required, uses = partition.requirement(self._graph, saved)
            strides = tuple(map(aot.traced_size, value.meta["val"].stride()))
            if prod(size for size, stride in zip(shape_of(value), strides, strict=True) if not stride) > 1:
                self._list(base, Form.EXACT, Exact(Reason.BROADCAST), min(saved.users))
            elif isinstance(required, Exact) and not (
                # An op without a rule may count on gaps, which a packed tensor loses.
                self._options.packs_exact and is_dense(shape_of(value), strides)
            ):
                self._list(value, Form.EXACT, required, min(saved.users))
            else:
                self._describe(saved, required, uses)
        numbers = {partition.saved[saved]: number for number, saved in enumerate(self._packed)}
        for value, sources in self._derived.items():
            if behind(value, VIEWS).op != "placeholder":
                own = tuple(sorted(numbers[source] for source in sources if source in numbers))
                form = Form.CAST if partition.is_weight(value) else Form.DERIVED
                self._list(value, form, None, self._readers.get(value, value), own)

    def _description(self) -> Description:
        def convolution(node: Node) -> Convolution | None:
            if op_of(node) == "mm":
                return None
            given = arguments_of(node)
            return Convolution(
                shape_of(given["weight"])[2:], *[given[name] for name in Convolution._fields[1:]]
            )

        return Description(
            tuple(packed for packed, _ in self._packed.values()),
            tuple(self._listed),
            tuple(map(convolution, self._layers)),
            len(self._partition.parameters),
            self._is_inductor,
            _side_effect(self._graph),
        )

    def _pins(self, weights: list[Node]) -> list[Node]:
        """Inductor would put channels_last copies in the place of weights and images, and save those. It
        leaves an input as it is if `as_strided` reads it, so each gets an empty view.
        """
        partition, kept = self._partition, {*weights, *self._partition.saved.values()}
        inputs = [node for node in partition.inputs if node in kept and len(shape_of(node)) == 4]
        view, end = torch.ops.aten.as_strided.default, partition.forward.output_node()
        return [
            add_call(partition.forward, end, view, node, [0], [1]) for node in inputs if self._channels_last
        ]

    def run(self) -> None:
        self._sort_saves()
        partition, tokens = self._partition, {}
        forward, backward, weights = partition.forward, partition.backward, list(self._layers.values())
        call = add_call(
            forward,
            partition.after([]),
            OPS.begin.default,
            weights,
            self._description().text(),
            self._device,
        )
        for number, (saved, (_, operands)) in enumerate(self._packed.items()):
            value = partition.saved[saved]
            anchor = partition.after([call, value, *operands, *_readers(value)])
            tokens[saved] = add_call(forward, anchor, OPS.pack.default, call, number, value, operands)
        orders = {saved: _memory_order(saved, self._channels_last) for saved in tokens}
        dtypes = {saved: saved.meta["val"].dtype for saved in tokens}
        partition.replace_saved(tokens)
        for saved in tokens:
            restored = add_call(
                backward, min(saved.users), OPS.unpack.default, saved, dtypes[saved], orders[saved]
            )
            saved.replace_all_uses_with(restored, lambda user, own=restored: user is not own)  # type: ignore[misc]

        end = forward.output_node()
        ended = partition.save(
            add_call(forward, end, OPS.end.default, call, self._sizes, self._pins(weights))
        )
        ended.meta[aot.NOT_DONATED] = True
        for number, node in enumerate(self._layers):
            x, dy = sorted(node.args[:2], key=self._graph.is_gradient)
            is_flipped = op_of(node) == "mm" and x is node.args[0]
            add_call(backward, node.next, OPS.see.default, ended, number, x, dy, is_flipped)
        partition.finish()


def rewrite(partition: Partition, options: GraphOptions, is_inductor: bool) -> None:
    if partition.tensors():
        with torch.no_grad():
            _Rewriter(partition, options, is_inductor).run()
