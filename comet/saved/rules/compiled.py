"""What torch.compile saves. One node stands for a whole block, and its backward graph says who reads what.

Probes cannot pass through compiled code, so these tensors stay at their starting bounds.
"""

from dataclasses import dataclass
from math import prod, sqrt
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from comet.codec.backend import engine_for
from comet.codec.layout import is_dense
from comet.codec.recipe import Mode, real_dtype
from comet.codec.statistics import deviations, usable
from comet.saved import internals
from comet.saved.compiled_graph import BackwardGraph, Use, op_of
from comet.saved.geometry import View
from comet.saved.handle import Handle
from comet.saved.merge import merge
from comet.saved.needs import Exact, Need, Shape, Values
from comet.saved.reading import Reading, plain_tensor
from comet.saved.rules import attention, lossless, pointwise, products

_FEWEST = 16  # values under one of a norm's statistics
_INPUT = Values(0.25, 4.0, mode=Mode.DITHER_ZEROS, terminal=True, linear=True)

_ATTENTIONS = {
    f"_scaled_dot_product_{kind}_backward"
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
}
_BATCH_NORMS = {"native_batch_norm_backward": 1, "batch_norm_backward": 1, "cudnn_batch_norm_backward": 0}
_THRESHOLDS = dict.fromkeys(("le", "lt", "ge", "gt", "eq", "ne"), 0) | {
    "threshold_backward": 1,
    "hardtanh_backward": 1,
}
_POOLS = {"max_pool2d_with_indices_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward"}

_graphs: WeakKeyDictionary[type, BackwardGraph | None] = WeakKeyDictionary()


def _unruled(op: str) -> Exact:
    return Exact(f"compiled code passes it to {op}, which has no rule there")


@dataclass
class _Attention(Reading):
    """The backward op's arguments, as the rule for eager attention asks for them."""

    operands: dict[str, Tensor | None]
    scale: float | None

    def other(self, slot: str) -> Tensor | None:
        return self.operands[slot]

    def argument(self, *names: str) -> Any:
        return self.scale


class _Rule:
    def __init__(self, reading: Reading, graph: BackwardGraph, saved: list[Any]) -> None:
        self._reading, self._x, self._graph, self._saved = reading, reading.tensor, graph, saved

    def _tensor(self, index: int | None) -> Tensor | None:
        return None if index is None or index >= len(self._saved) else plain_tensor(self._saved[index])

    def _in_deviations(self, dims: list[int], signed_only: bool = False) -> Need:
        """As a norm's input, with σ taken from the values: no name says which saved tensor holds it."""
        x = self._x
        count = prod(x.shape[dim] for dim in dims)
        if count < _FEWEST:
            return Exact("a norm over few values")
        units = deviations(engine_for(x.device), x, dims)
        if signed_only:
            usable(units.mul_(x.amin() < 0))
        limit = sqrt(count) / 16
        return Values(min(0.1, limit / 4), min(1.0, 2 * limit), units)

    def _rescaled(self, statistics: list[int]) -> Need:
        """A norm that the compiler has taken apart. The shape of a statistic shows what it was taken over."""
        x = self._x
        for statistic in map(self._tensor, statistics):
            if statistic is not None and statistic.dim() == x.dim() and statistic.shape != x.shape:
                return self._in_deviations([dim for dim, size in enumerate(statistic.shape) if size == 1])
        # Softmax's backward looks the same, and its terms all but cancel. Its values are never negative.
        return self._in_deviations(
            [x.dim() - 1] if x.dim() < 4 else list(range(2, x.dim())), signed_only=True
        )

    def _attention(self, use: Use) -> Need:
        name = internals.argument_names(use.op.target)[use.position]
        if name not in ("query", "key", "value", "out"):
            return Exact("attention's mask or logsumexp")
        saved = (self._tensor(self._graph.saved_behind(operand)) for operand in use.op.args[1:4])
        operands = dict(zip(("query", "key", "value"), saved, strict=True))
        scale: Any = use.op.kwargs.get("scale")
        if isinstance(scale, fx.Node):
            return Exact("attention's scale is not a constant")
        slot, shared = "output" if name == "out" else name, self._reading.shared.setdefault(use.op.name, {})
        return attention.fused(
            _Attention(self._reading.node, slot, self._x, True, None, shared, operands, scale)
        )

    def _norm(self, use: Use, op: str) -> Need:
        rank = self._x.dim()
        if use.position != _BATCH_NORMS.get(op, 1) or not use.in_shape:
            return Exact("a norm's statistics or weight")
        if op in _BATCH_NORMS:
            return self._in_deviations([0, *range(2, rank)])
        if op == "native_group_norm_backward":
            return self._in_deviations(list(range(2, rank)))
        normalised: Any = use.op.args[2]
        return self._in_deviations(list(range(rank - len(normalised), rank)))

    def _is_weight_gradient(self, product: fx.Node) -> bool:
        """The gradient of a layer's input is a result too, but there the gradient is not transposed."""
        gradient = next(n for n in product.all_input_nodes if self._graph.is_gradient(n))
        transposed = op_of(gradient) in ("t", "permute") or gradient is product.args[1]
        return transposed and self._graph.is_result(product)

    def _direct(self, use: Use) -> Need | list[float]:
        """A need, or the thresholds that the op compares with."""
        op = op_of(use.op)
        if op in _THRESHOLDS and use.position == _THRESHOLDS[op]:
            limits = use.op.args[use.position + 1 :]
            numbers = [float(limit) for limit in limits if isinstance(limit, int | float)]
            plain = len(numbers) == len(limits) and not use.rounded and self._x.dtype != torch.float64
            return numbers if plain else Exact("its gradient compares values")
        if op == "convolution_backward":
            return _INPUT if use.position == 1 else products.WEIGHT
        if op == "mm":
            return _INPUT if self._is_weight_gradient(use.op) else products.WEIGHT
        if op == "addmm":  # it adds one layer's input gradient to another's
            return products.WEIGHT
        if op in ("bmm", "mul"):
            return products.FACTOR
        if op in _ATTENTIONS:
            return self._attention(use)
        if op in _BATCH_NORMS or op in ("native_layer_norm_backward", "native_group_norm_backward"):
            return self._norm(use, op)
        if op in ("gelu_backward", "silu_backward") and use.position == 1:
            return pointwise.SMOOTH
        return Shape() if op in _POOLS and use.position == 1 else _unruled(op)

    def need(self, index: int) -> Need:
        x, uses = self._x, self._graph.uses(index)
        if uses.obstacle:
            return _unruled(uses.obstacle)
        largest = max(t.numel() for t in map(self._tensor, range(len(self._saved))) if t is not None)
        if sum(size > 1 for size in x.shape) < 2 or x.shape[-1] == 1 or _FEWEST * x.numel() <= largest:
            return Exact("it is small beside the rest of its compiled block, and may be a statistic")

        found = [self._direct(use) for use in uses.direct]
        if uses.smooth:
            found.append(pointwise.SMOOTH)
        if uses.rescaled:
            found.append(self._rescaled(uses.statistics))
        if exact := next((need for need in found if isinstance(need, Exact)), None):
            return exact
        values = [need for need in found if isinstance(need, Values)]
        thresholds = sorted({limit for limits in found if isinstance(limits, list) for limit in limits})
        if len(thresholds) > 2 or (values and thresholds not in ([], [0])):
            return Exact("compiled code both compares it and computes with it")
        if not values:
            return lossless.gate_at(x.dtype, thresholds or [0])
        if thresholds:
            values = [need._replace(mode=Mode.STOCHASTIC_SIGN) for need in values]
        view = View.of(x).footprint()
        if not is_dense(view.shape, view.strides):  # its gaps are stored too, and may hold anything
            scale = usable(x.abs().mean(dtype=real_dtype(x.dtype)))
            values = [need._replace(units=scale) if need.units is None else need for need in values]
        return values[0] if len(values) == 1 else merge([(need, True) for need in values], view, False)


def need(reading: Reading, function: type) -> Need:
    """Of a floating-point tensor that the compiled `function` saved."""
    if function not in _graphs:
        found = internals.backward_graph(function)
        _graphs[function] = None if found is None else BackwardGraph(*found)
    graph, saved = _graphs[function], internals.saved_in(reading.node, reading.slot)
    if graph is None:
        return Exact("the compiled backward graph is not at hand")
    if reading.tensor.storage_offset() * reading.tensor.element_size() % 16:
        return Exact("compiled code may count on its alignment")
    index = next(i for i, h in enumerate(saved) if isinstance(h, Handle) and h.tensor is reading.tensor)
    return _Rule(reading, graph, saved).need(index)
