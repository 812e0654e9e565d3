"""What the nodes of a compiled graph compute, and how large their values are."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from comet.internals import aot


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


CASTS = names("_to_copy convert_element_type")
COPIES = names("alias detach clone") | CASTS
VIEWS = names(
    "alias detach view _unsafe_view reshape t transpose permute squeeze unsqueeze expand select slice split "
    "split_with_sizes unbind getitem"
)
REARRANGING = VIEWS | COPIES
SUMS = names("add sub rsub neg")
POINTWISE = SUMS | names("mul div pow reciprocal exp erf tanh sigmoid gelu silu")
COMPARISONS = names("le lt ge gt eq ne")


def op_of(node: Node) -> str:
    """`mm` for aten.mm.default. An op from any other library keeps its prefix, and so matches nothing."""
    if node.op != "call_function":
        return node.op
    name: str = getattr(node.target, "__name__", "?").partition(".")[0]
    if name == "getitem" and op_of(node.all_input_nodes[0]) not in VIEWS:
        return "one of several results"
    library = getattr(node.target, "namespace", "aten")
    return name if library in ("aten", "prims") else f"{library}::{name}"


def decomposed_from(node: Node) -> str:
    return str(getattr(node.meta.get("original_aten"), "__name__", "")).partition(".")[0]


def tensor_of(node: Any) -> Tensor | None:
    """The fake tensor that stands for the node's value."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) and value.layout is torch.strided else None


def is_symbol(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def shape_of(node: Any) -> tuple[int, ...]:
    """As it was when the graph was traced. Reading a dynamic size in this way adds no guard on it."""
    tensor = tensor_of(node)
    return () if tensor is None else tuple(map(aot.traced_size, tensor.shape))


def size_of(node: Any) -> int:
    return prod(shape_of(node))


def is_float(node: Any) -> bool:
    return (tensor := tensor_of(node)) is not None and tensor.is_floating_point()


def behind(node: Any, through: frozenset[str]) -> Any:
    while isinstance(node, Node) and op_of(node) in through:
        node = node.args[0]
    return node
