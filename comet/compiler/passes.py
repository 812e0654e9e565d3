"""Changes what a compiled graph saves, so that more can be compressed and each value is stored once."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from comet.compiler.backward_graph import SOFTMAX_BACKWARD, BackwardGraph
from comet.compiler.graph_nodes import (
    CASTS,
    COMPARISONS,
    POINTWISE,
    REARRANGING,
    VIEWS,
    behind,
    decomposed_from,
    is_float,
    is_symbol,
    names,
    op_of,
    size_of,
    tensor_of,
)
from comet.compiler.partition import Partition, add_call, is_attention_weights
from comet.compiler.requirements import row_of
from comet.planning.buffers import BROADCAST, SMALL
from comet.rules.lookup import RULES
from comet.rules.requirements import Exact, Shape

_LOGIC = names("bitwise_or bitwise_and bitwise_not logical_or logical_and logical_not")
_CHEAP = REARRANGING | POINTWISE | COMPARISONS | _LOGIC | names("relu clamp_min clamp_max abs where")
_MOST_OPS = 24


def _is_large(node: Node) -> bool:
    return is_float(node) and size_of(node) >= SMALL


def _cheap_sources(partition: Partition, node: Node) -> set[Node] | None:
    """The large saved tensors that a backward node follows from. None if a costly op lies between, as it does
    within a checkpointed region.
    """
    found, sources = [node], set()
    for each in found:
        if each in partition.saved:
            sources.add(each)
        elif op_of(each) not in _CHEAP and any(map(is_float, each.all_input_nodes)):
            return None
        found += [
            n for n in each.all_input_nodes if BROADCAST * size_of(n) > size_of(node) and n not in found
        ]
    return {
        saved for saved in sources if _is_large(saved) and not partition.is_weight(partition.saved[saved])
    }


def _save_instead(partition: Partition, node: Node) -> Node:
    """Has the forward graph compute a backward node, and returns it there."""
    value = partition.to_forward(node)
    node.replace_all_uses_with(partition.save(value))
    partition.prune(node)
    return value


def _forward_values(graph: BackwardGraph) -> Iterator[Node]:
    """The backward nodes that depend on no gradient, and that are still read."""
    return (n for n in graph.nodes if n.op == "call_function" and n.users and not graph.is_gradient(n))


def drop_unread_values(partition: Partition) -> None:
    """An op that reads only a tensor's shape gets an empty one."""
    graph = BackwardGraph(partition.backward)
    for node in filter(graph.is_gradient, graph.nodes):
        for position, operand in enumerate(node.args):
            if not isinstance(operand, Node) or graph.is_gradient(operand) or not _is_large(operand):
                continue
            row = row_of(node, position)
            is_frozen = op_of(node) == "convolution_backward" and position == 1 and not node.args[-1][1]  # type: ignore[index]
            if is_frozen or (row and isinstance(RULES[row][0].requirement, Shape)):
                sizes = [
                    size if isinstance(size, int) else partition.save(size)
                    for size in partition.sizes(partition.to_forward(operand))
                ]
                like = operand.meta["val"]
                empty = torch.ops.aten.empty.memory_format
                node.update_arg(
                    position,
                    add_call(partition.backward, node, empty, sizes, dtype=like.dtype, device=like.device),
                )
                partition.prune(operand)


def save_gates(partition: Partition) -> None:
    """Backward may compare values that it has computed again, as it does for a ReLU after a norm, and any
    error could flip the outcome. So the outcome is saved, at a bit a value. A stream can keep its own signs.
    """
    graph = BackwardGraph(partition.backward)
    for node in reversed(list(_forward_values(graph))):
        op = op_of(node)
        if not node.users or op not in COMPARISONS | _LOGIC or size_of(node) < SMALL:
            continue
        is_sign = op in COMPARISONS and node.args[1] == 0 and behind(node.args[0], VIEWS) in partition.saved
        if not is_sign and _cheap_sources(partition, node):
            _save_instead(partition, node)


def _is_read_only_through(saved: Node, node: Node) -> bool:
    return all(
        user is node or (op_of(user) in REARRANGING and _is_read_only_through(user, node))
        for user in saved.users
    )


def save_sums(partition: Partition) -> list[Node]:
    """A bound must suit the sum that a gradient reads, as a residual stream or a loss's difference, and not
    its terms. So the sum is saved in place of a term that nothing else reads. Returns those sums.
    """
    sums = []
    for node in _forward_values(BackwardGraph(partition.backward)):
        if op_of(node) not in ("add", "sub") or not _is_large(node):
            continue
        terms = {behind(operand, REARRANGING) for operand in node.all_input_nodes}
        if len(terms) == 2 and all(
            term in partition.saved and size_of(term) == size_of(node) for term in terms
        ):
            own = (term for term in terms if partition.saved[term].op != "placeholder")
            if any(_is_read_only_through(term, node) for term in own):
                sums.append(_save_instead(partition, node))
    return sums


def save_attention_weights(partition: Partition) -> list[Node]:
    """A softmax would amplify an error in its scores, so its result is saved in their place."""
    found, graph = [], BackwardGraph(partition.backward)
    for node in _forward_values(graph):
        is_result = decomposed_from(node) != SOFTMAX_BACKWARD and SOFTMAX_BACKWARD in map(
            decomposed_from, node.users
        )
        result = behind(node, VIEWS)
        is_open = is_result and _is_large(result) and result not in partition.saved and result.users
        if (
            is_open
            and _cheap_sources(partition, result)
            and is_attention_weights(partition.to_forward(result))
        ):
            found.append(_save_instead(partition, result))
    return found


class _Chain(NamedTuple):
    ops: frozenset[Node]  # of the forward graph
    sources: frozenset[Node]  # the large activations that they start from


class _ChainSearch:
    """Finds the forward ops by which one saved tensor follows from other saves."""

    def __init__(self, partition: Partition, value: Node, available: set[Node], computes: bool) -> None:
        """Unless it `computes`, an activation may only be a view or a repeat of another."""
        self._partition, self._value, self._available = partition, value, available
        self._allowed = (
            REARRANGING | POINTWISE if computes or partition.is_weight(value) else REARRANGING - CASTS
        )

    def _can_read(self, node: Node) -> bool:
        """Whether backward would still find the values that the node had."""
        base, partition = behind(node, VIEWS), self._partition
        is_others = base.op == "placeholder" and not is_symbol(base) and base not in partition.unchanging
        return not (is_others or node in partition.mutated)

    def behind(self, node: Node, depth: int = _MOST_OPS) -> _Chain | None:
        partition, op, size = self._partition, op_of(node), size_of(self._value)
        is_small = tensor_of(node) is not None and BROADCAST * size_of(node) <= size
        if not self._can_read(node):
            return None
        if is_symbol(node) or node in partition.static:
            return _Chain(frozenset(), frozenset())
        if node is not self._value and (node in self._available or (is_small and op not in VIEWS)):
            return _Chain(frozenset(), frozenset([] if is_small or not is_float(node) else [node]))
        if op not in self._allowed or not depth:
            return None
        parts = [self.behind(operand, depth - 1) for operand in node.all_input_nodes]
        if None in parts:
            repeated = node.all_input_nodes[0]
            is_repeat = op == "expand" and size_of(repeated) < size_of(node) and self._can_read(repeated)
            return _Chain(frozenset([node]), frozenset([repeated])) if is_repeat else None
        sources = {part.sources for part in parts if part and part.sources}
        if op in ("add", "sub", "rsub") and len(sources) > 1:  # the terms' errors may outweigh their sum
            return None
        return _Chain(
            frozenset([node]).union(*[part.ops for part in parts if part]), frozenset().union(*sources)
        )


def derive(partition: Partition, computes: bool) -> dict[Node, frozenset[Node]]:
    """Has backward compute again each saved tensor that follows from others, unless that would keep one of
    those exact. Returns the forward nodes that are no longer saved, each with its sources.
    """
    saved_as = {value: saved for saved, value in partition.tensors().items() if _is_large(value)}
    graph = BackwardGraph(partition.backward)
    was_exact = {
        s for s, saved in saved_as.items() if isinstance(partition.requirement(graph, saved)[0], Exact)
    }
    bases = Counter(base for s in saved_as if size_of(base := behind(s, VIEWS)) == size_of(s))
    available = {*partition.tensors().values(), *(base for base, count in bases.items() if count > 1)}
    chains = {
        value: chain
        for value in sorted(saved_as, reverse=True)
        if (chain := _ChainSearch(partition, value, available, computes).behind(value)) and chain.ops
    }

    def sources_of(value: Node) -> frozenset[Node]:
        if value not in chains:
            return frozenset([value])
        return frozenset().union(*map(sources_of, chains[value].sources))

    copies = {}
    for value, chain in chains.items():
        copies[value] = partition.to_backward(chain.ops, min(saved_as[value].users))
        saved_as[value].replace_all_uses_with(copies[value])
    while True:
        graph, sources = BackwardGraph(partition.backward), frozenset().union(*map(sources_of, chains))
        requirements = {o: partition.requirement(graph, partition.save(o))[0] for o in sources - was_exact}
        spoilt = {source for source, required in requirements.items() if isinstance(required, Exact)}
        if not (refused := [value for value in chains if not spoilt.isdisjoint(chains[value].sources)]):
            break
        for value in refused:
            del chains[value]
            copies[value].replace_all_uses_with(saved_as[value])
        for value in refused:
            partition.prune(copies[value])
    for value in chains:
        partition.prune(saved_as[value])
    return {value: sources_of(value) for value in chains}
