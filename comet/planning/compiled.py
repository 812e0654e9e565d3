"""Applies the table of rules to what compiled code saves, by the ops of its backward graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from comet import internals
from comet.codec.recipe import Mode
from comet.planning.backward_graph import COMPARISONS, BackwardGraph, Use, op_of
from comet.planning.merge import strictest
from comet.rules.lookup import RuleContext, argument_names, requirement_for
from comet.rules.requirements import Attention, Deviation, Exact, Gate, Requirement, Statistic, Values
from comet.rules.table import NORM_IN_PARTS, ROWS, SMOOTH, UNPROBED_NORM, WEIGHT, node_name

_ROWS = {
    use: (node_name(rule.ops.split()[0]), rule.slots.split()[0])
    for rule in ROWS
    for use in rule.compiled.split()
}
_COMPARES = Exact("its gradient compares values")


class Traits(NamedTuple):
    """What matters of a saved tensor's geometry."""

    dtype: torch.dtype
    rank: int
    dense: bool
    aligned: bool
    minor: bool  # it is small beside the block's other tensors
    reduced: tuple[int, ...] | None  # the dimensions of a saved statistic that shifts or scales it


def _unruled(op: str) -> Exact:
    return Exact(f"compiled code passes it to {op}, which has no rule there")


def _is_weight_gradient(graph: BackwardGraph, product: fx.Node) -> bool:
    """The gradient of a layer's input is a result too, but there the gradient is not transposed."""
    gradient = next(node for node in product.all_input_nodes if graph.is_gradient(node))
    return (op_of(gradient) in ("t", "permute") or gradient is product.args[1]) and graph.is_result(product)


def _by_row(graph: BackwardGraph, use: Use, traits: Traits) -> Requirement:
    op = op_of(use.op)
    if op in COMPARISONS:
        return Gate((use.op.args[1],)) if use.position == 0 else _COMPARES  # type: ignore[arg-type]
    if op in ("convolution_backward", "mm", "addmm"):  # addmm adds one layer's input gradient to another's
        is_input = op != "addmm" and (_is_weight_gradient(graph, use.op) if op == "mm" else use.position == 1)
        layer = RuleContext("MmBackward0", "self", traits.dtype, traits.rank, feeds_parameter=True)
        return requirement_for(layer) if is_input else WEIGHT
    names = internals.argument_names(use.op.target)
    if (row := _ROWS.get(f"{op}.{names[use.position]}") if names else None) is None:
        return _unruled(op)
    given: dict[str, Any] = dict(zip(names, use.op.args, strict=False)) | dict(use.op.kwargs)
    if isinstance(given.get("scale"), fx.Node):
        return Exact("attention's scale is not a constant")
    # No name says which saved tensor holds a norm's statistics, so σ is measured from the values.
    given |= {"group": 0, "training": True}
    arguments = tuple(given.get(name) for name in argument_names(*row))
    required = requirement_for(RuleContext(*row, traits.dtype, traits.rank, arguments=arguments))
    if not (isinstance(required, Values) and required.scales):
        return required
    (scale,) = required.scales
    if isinstance(scale, Deviation):
        # Only a probe can measure what a norm passes on, so a fused one starts as one in parts does.
        unprobed = replace(required, start=UNPROBED_NORM, scales=(replace(scale, operands=()),))
        return unprobed if use.in_shape else _unruled(op)
    assert isinstance(scale, Attention)
    operands = [graph.saved_behind(given[name]) for name in scale.operands]
    if None in operands:
        return Exact("attention's other operands are not at hand")
    return replace(required, scales=(replace(scale, operands=tuple(map(str, operands))),))


def _direct(graph: BackwardGraph, use: Use, traits: Traits) -> Requirement:
    required = _by_row(graph, use, traits)
    if isinstance(required, Gate):
        constant = all(isinstance(threshold, int | float) for threshold in required.thresholds)
        return required if constant and not use.rounded and traits.dtype != torch.float64 else _COMPARES
    return required


def _norm_in_parts(traits: Traits) -> Requirement:
    """Without a statistic it may be softmax's backward, whose terms all but cancel, and whose values are
    never negative.
    """
    guessed = (traits.rank - 1,) if traits.rank < 4 else tuple(range(2, traits.rank))
    arguments = (guessed, True) if traits.reduced is None else (traits.reduced, False)
    return requirement_for(RuleContext(*NORM_IN_PARTS, traits.dtype, traits.rank, arguments=arguments))


def _merged(found: Sequence[Requirement], dense: bool) -> Requirement:
    if exact := next((required for required in found if isinstance(required, Exact)), None):
        return exact
    lossy = [replace(required, feed=None) for required in found if isinstance(required, Values)]
    thresholds = sorted({float(t) for gate in found if isinstance(gate, Gate) for t in gate.thresholds})
    if len(thresholds) > 2 or (lossy and thresholds not in ([], [0])):
        return Exact("compiled code both compares it and computes with it")
    if not lossy:
        return Gate(tuple(thresholds or [0]))
    if thresholds:
        lossy = [replace(values, mode=Mode.STOCHASTIC_SIGN) for values in lossy]
    if not dense:  # its gaps are stored too, and may hold anything
        lossy = [replace(values, scales=values.scales or (Statistic("mean magnitude"),)) for values in lossy]
    return strictest(lossy)


def compiled_requirement(graph: BackwardGraph | None, index: int, traits: Traits) -> Requirement:
    """Of a floating-point tensor, which is the `index`th that the compiled function saved."""
    if graph is None:
        return Exact("the compiled backward graph is not at hand")
    if not traits.aligned:
        return Exact("compiled code may count on its alignment")
    uses = graph.uses(index)
    if uses.obstacle:
        return _unruled(uses.obstacle)
    if traits.minor:
        return Exact("it is small beside the rest of its compiled block, and may be a statistic")
    found = [_direct(graph, use, traits) for use in uses.direct]
    found += [SMOOTH] * uses.smooth + ([_norm_in_parts(traits)] if uses.rescaled else [])
    return _merged(found, traits.dense)
