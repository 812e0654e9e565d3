"""Finds the biases whose gradient is zero because the next op cancels any shift.

Rounding errors do not cancel, so with compression such a gradient is all noise, however tight the bounds are.
The model's output does not depend on these biases, and so their noise must not count against a budget.
"""

from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.rules.ops import RESHAPING
from comet.rules.table import BATCH_NORMS, CONVOLUTIONS, FUSED_ATTENTION, node_name
from comet.runtime.consumers import parameter_behind
from comet.runtime.nodes import nodes_behind


def _types(ops: str) -> frozenset[type]:
    return internals.node_types(map(node_name, ops.split()))


_ATTENTION, _NORMS, _CONVOLUTIONS, _LINEAR = map(
    _types, (FUSED_ATTENTION, BATCH_NORMS, CONVOLUTIONS, "Addmm0")
)
_RESHAPING = internals.node_types(RESHAPING)


def _bias_behind(node: Node, index: int) -> Tensor | None:
    """The bias of the layer whose whole output is this input of the node."""
    layer: Any = node.next_functions[index][0]
    while type(layer) in _RESHAPING:
        layer = layer.next_functions[0][0]
    if type(layer) in _LINEAR:
        return parameter_behind(layer, 0)
    return parameter_behind(layer, 2) if type(layer) in _CONVOLUTIONS else None


def cancelled_biases(root: Node | None) -> set[Tensor]:
    """Those of attention's keys, and those in front of a batch or instance norm that takes its own mean."""
    found = []
    for node in nodes_behind([root]):
        if type(node) in _ATTENTION:
            found.append(_bias_behind(node, 1))
        elif type(node) in _NORMS and internals.saved_argument(node, "training"):
            found.append(_bias_behind(node, 0))
    return {bias for bias in found if bias is not None and bias.ndim == 1}
