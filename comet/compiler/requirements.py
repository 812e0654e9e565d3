"""Applies the table of rules to what compiled code saves, by the ops of its backward graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from comet.codec.recipe import FLOATS, Mode
from comet.compiler.backward_graph import SOFTMAX_BACKWARD, BackwardGraph, Use, Uses
from comet.compiler.graph_nodes import COMPARISONS, decomposed_from, op_of
from comet.internals import aot
from comet.planning.derivation import CURVED_CAP
from comet.planning.merge import strictest
from comet.rules.lookup import RuleContext, argument_names, requirement_for, without_a_rule
from comet.rules.reasons import Reason
from comet.rules.requirements import Attention, Deviation, Exact, Gate, Requirement, Values
from comet.rules.table import (
    COMPARES,
    NORM_IN_PARTS,
    ROWS,
    SINGULAR,
    SMOOTH,
    UNPROBED_NORM,
    WEIGHT,
    node_name,
)

_ROWS = {
    use: (node_name(rule.ops.split()[0]), rule.slots.split()[0])
    for rule in ROWS
    for use in rule.compiled.split()
}


class Traits(NamedTuple):
    """What the forward graph shows of a saved tensor."""

    dtype: torch.dtype
    rank: int
    needs_grad: bool
    is_weight: bool  # it follows from parameters and buffers alone
    is_attention_weights: bool
    spans_scales: bool  # an op such as exp made it, so a bound for the whole would drown its small values
    parameters: frozenset[int]  # which of the graph's inputs are such


def _unruled(op: str) -> Exact:
    return Exact(Reason.NO_COMPILED_RULE, op)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return dict(zip(aot.argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)


def row_of(node: fx.Node, position: int) -> tuple[str, str] | None:
    """The op and the slot of the rule for one argument of a node."""
    names = aot.argument_names(node.target)
    return _ROWS.get(f"{op_of(node)}.{names[position]}") if position < len(names) else None


def weight_fed_by(graph: BackwardGraph, node: fx.Node) -> int | None:
    """If the node computes a linear or convolutional layer's weight gradient, which input that is for."""
    if op_of(node) == "convolution_backward":
        node = next((user for user in node.users if user.args[1:] == (1,)), node)
    elif op_of(node) != "mm" or sum(map(graph.is_gradient, node.args)) != 1:
        return None
    return graph.input_fed_by(node)


def _by_row(graph: BackwardGraph, use: Use, traits: Traits) -> Requirement:
    op, kind = op_of(use.op), (traits.dtype, traits.rank, traits.needs_grad)
    if decomposed_from(use.op) == SOFTMAX_BACKWARD:
        dim = graph.softmax_dim(use.op) if use.in_shape and traits.is_attention_weights else None
        context = RuleContext("SoftmaxBackward0", "result", traits.dtype, traits.rank, arguments=(dim,))
        return _unruled("softmax") if dim is None else requirement_for(context)
    if op in COMPARISONS:
        return Gate((use.op.args[1],)) if use.position == 0 else COMPARES  # type: ignore[arg-type]
    if op == "convolution_backward" and use.position != 1:
        return WEIGHT
    if op in ("convolution_backward", "mm", "addmm"):
        feeds = weight_fed_by(graph, use.op) in traits.parameters
        return requirement_for(RuleContext("MmBackward0", "self", *kind, feeds_parameter=feeds))
    if (row := row_of(use.op, use.position)) is None:
        return _unruled(op)
    given = arguments_of(use.op)
    if isinstance(given.get("scale"), fx.Node):
        return Exact(Reason.VARIABLE_SCALE)
    # No name says which saved tensor holds a norm's statistics, so σ is measured from the values.
    given |= {"group": 0, "training": True}
    arguments = tuple(given.get(name) for name in argument_names(*row))
    required = requirement_for(RuleContext(row[0], row[1], *kind, arguments=arguments))
    if (
        isinstance(required, Values)
        and required.scales
        and isinstance(scale := required.scales[0], Deviation)
    ):
        # Only a probe can measure what a norm passes on, so a fused one starts as one in parts does.
        unprobed = replace(required, start=UNPROBED_NORM, scales=(replace(scale, operands=()),))
        return unprobed if use.in_shape else _unruled(op)
    return required


def _direct(graph: BackwardGraph, use: Use, traits: Traits) -> Requirement:
    required = _by_row(graph, use, traits)
    if isinstance(required, Gate):
        constant = all(isinstance(threshold, int | float) for threshold in required.thresholds)
        return required if constant and not use.rounded and traits.dtype != torch.float64 else COMPARES
    return required


def _norm_in_parts(uses: Uses, traits: Traits) -> Requirement:
    """Without a statistic it may be a softmax that is written out, whose terms all but cancel, and whose
    values are never negative.
    """
    guessed = (traits.rank - 1,) if traits.rank < 4 else tuple(range(2, traits.rank))
    arguments = (guessed, True) if uses.reduced is None else (uses.reduced, False)
    return requirement_for(RuleContext(*NORM_IN_PARTS, traits.dtype, traits.rank, arguments=arguments))


def _merged(found: Sequence[Requirement]) -> Requirement:
    if exact := next((required for required in found if isinstance(required, Exact)), None):
        return exact
    lossy = list(dict.fromkeys(replace(values, feed=None) for values in found if isinstance(values, Values)))
    thresholds = sorted({float(t) for gate in found if isinstance(gate, Gate) for t in gate.thresholds})
    if len(thresholds) > 2 or (lossy and thresholds not in ([], [0])):
        return Exact(Reason.COMPARES_AND_COMPUTES)
    if not lossy:
        return Gate(tuple(thresholds or [0]))
    if thresholds:
        lossy = [replace(values, mode=Mode.STOCHASTIC_SIGN) for values in lossy]
    return strictest(lossy)


def attention_of(uses: Uses, required: Requirement) -> fx.Node | None:
    """The backward op whose query, key and value the tensor's scale is measured from."""
    if isinstance(required, Values) and any(isinstance(scale, Attention) for scale in required.scales):
        return next(use.op for use in uses.direct if "query" in arguments_of(use.op))
    return None


def compiled_requirement(graph: BackwardGraph, uses: Uses, traits: Traits) -> Requirement:
    if traits.is_weight:
        return Exact(Reason.CONSTANT)
    if traits.dtype not in FLOATS:
        return without_a_rule(traits.dtype)
    if traits.spans_scales:
        return SINGULAR
    if uses.obstacle:
        return _unruled(uses.obstacle)
    if len({use.op for use in uses.direct if "query" in arguments_of(use.op)}) > 1:
        return Exact(Reason.SEVERAL_ATTENTIONS)
    found = [_direct(graph, use, traits) for use in uses.direct]
    found += [replace(SMOOTH, cap=CURVED_CAP)] * uses.smooth
    if uses.normalised:
        found.append(_norm_in_parts(uses, traits))
    elif uses.scaled:
        found.append(
            requirement_for(RuleContext("MulBackward0", "self", traits.dtype, traits.rank, traits.needs_grad))
        )
    return _merged(found)
