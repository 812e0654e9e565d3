"""Walks over autograd's graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.handle import Handle
from comet.rules.ops import MASKING, REARRANGING

_REARRANGING = internals.node_types(REARRANGING)
_PASSING_ON = internals.node_types(REARRANGING | MASKING)


def producer_behind(node: Node | None) -> Node | None:
    """The op whose result reaches this node's through only views, casts and masks."""
    while node is not None and type(node) in _PASSING_ON:
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        if len(parents) != 1:
            break
        node = parents[0]
    return node


def maker_of(tensor: Tensor, base: Tensor) -> Node | None:
    """The node of the op that made the tensor's storage, which is `base`'s. A custom Function may return a
    view of a tensor that autograd knows nothing of.
    """
    if (node := base.grad_fn) is not None or base.requires_grad:
        return node
    node = tensor.grad_fn
    while type(node) in _REARRANGING:
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    return node if node is not None and internals.function_of(node) else None


def parameter_behind(node: Node, index: int) -> Tensor | None:
    """The trainable parameter that the node's `index`th tensor input is a view or a cast of."""
    edges = node.next_functions
    parent: Any = edges[index][0] if index < len(edges) else None
    while type(parent) in _REARRANGING:
        parent = parent.next_functions[0][0]
    if type(parent) is not internals.ACCUMULATE_GRAD:
        return None
    leaf: Tensor = parent.variable  # type: ignore[attr-defined]
    return leaf if type(leaf) is nn.Parameter or isinstance(leaf, nn.Parameter) else None


def all_saved(node: Node) -> list[object]:
    return [saved for slot in internals.slots_of(type(node)) for saved in internals.saved_in(node, slot)]


def is_packed_elsewhere(node: Node) -> bool:
    """Whether other saved-tensor hooks than comet's hold what the node saved, as checkpointing's do."""
    return any(not isinstance(saved, Handle | Tensor | None) for saved in all_saved(node))


def nodes_behind(roots: Iterable[Node | None], since: int = 0) -> Iterator[Node]:
    """The walk ends at nodes that were made before the sequence number `since`."""
    seen = dict.fromkeys(root for root in roots if root is not None)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if since and internals.sequence_number(node) < since:
            continue
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen[parent] = None
                stack.append(parent)
