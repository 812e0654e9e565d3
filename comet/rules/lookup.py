"""Finds the row for one use of a saved tensor, and completes its requirement from the op's arguments."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from comet.codec.recipe import DTYPE_CODES, FLOATS
from comet.rules.reasons import Reason
from comet.rules.requirements import (
    Attention,
    Deviation,
    Exact,
    Gate,
    Integers,
    Mask,
    Requirement,
    Scale,
    Values,
)
from comet.rules.table import LINEAR_ALGEBRA, LINEAR_ALGEBRA_OPS, OTHER_ROWS, ROWS, UNKNOWN, Rule, node_name


class RuleContext(NamedTuple):
    """All that a rule may depend on. It holds no size, so a new batch size or length changes no rule."""

    op: str
    slot: str
    dtype: torch.dtype
    rank: int
    needs_grad: bool = True
    feeds_parameter: bool = False  # the row's partner is a trainable parameter
    mask_level: float = 0.0  # the one value besides 0 at the start of a constant, if there is only one
    arguments: tuple[Any, ...] = ()  # in the order of `argument_names`

    @property
    def is_mask(self) -> bool:
        return self.mask_level > 0


def _index() -> dict[tuple[str, str], tuple[Rule, ...]]:
    named = [(node_name(op), rule) for rule in ROWS for op in rule.ops.split()]
    rules: dict[tuple[str, str], tuple[Rule, ...]] = {}
    for op, rule in named + [(rule.ops, rule) for rule in OTHER_ROWS]:
        for slot in rule.slots.split():
            rules[op, slot] = (*rules.get((op, slot), ()), rule)
    return rules


RULES = _index()


def argument_names(op: str, slot: str) -> tuple[str, ...]:
    """The arguments that any row for this slot reads."""
    return tuple(dict.fromkeys(name for rule in RULES.get((op, slot), ()) for name in rule.arguments.split()))


def without_a_rule(dtype: torch.dtype) -> Requirement:
    if dtype not in DTYPE_CODES:
        return Exact(Reason.DTYPE, str(dtype))
    if dtype in (torch.uint8, torch.int8):  # a library's workspace or packed weights, which would not shrink
        return Exact(Reason.BYTES)
    return UNKNOWN if dtype in FLOATS else Integers()


def requirement_for(context: RuleContext) -> Requirement:
    op, slot, dtype = context[:3]
    arguments = dict(zip(argument_names(op, slot), context.arguments, strict=True))

    def applies(rule: Rule) -> bool:
        if not rule.when:
            return True
        name = str(rule.when[0])
        return (arguments[name] if name in arguments else getattr(context, name)) in rule.when[1:]

    rule = next(filter(applies, RULES.get((op, slot)) or RULES.get((op, "*"), ())), None)
    if rule is None and dtype in FLOATS and op.startswith(LINEAR_ALGEBRA_OPS):
        return LINEAR_ALGEBRA
    if rule is None or not (dtype in FLOATS or (dtype in DTYPE_CODES and type(rule.requirement) is Integers)):
        return without_a_rule(dtype)
    own = {name.partition("|")[0]: arguments[name] for name in rule.arguments.split()}
    return _completed(rule.requirement, own, context)


def _completed(requirement: Requirement, arguments: dict[str, Any], context: RuleContext) -> Requirement:
    if isinstance(requirement, Mask):
        return Mask(context.mask_level)
    if isinstance(requirement, Values):
        return _completed_values(requirement, arguments, context.rank)
    if isinstance(requirement, Gate) and arguments:
        return Gate(tuple(threshold for threshold in arguments.values() if threshold is not None))
    if isinstance(requirement, Integers) and arguments:
        return Integers(tuple(arguments.values()))
    return requirement


def _completed_values(values: Values, arguments: dict[str, Any], rank: int) -> Values:
    dim, beta = arguments.get("dim", 0), arguments.get("beta", 1)
    width = min(max(abs(arguments.get("alpha", 1)), 1e-30), 1)  # over which CELU's slope changes
    # Past its threshold softplus is the identity, so its slope jumps there by e^-threshold.
    jumps = beta and arguments.get("threshold", math.inf) < 10
    return replace(
        values,
        kinks=(arguments["threshold"] / beta,) if jumps else values.kinks,
        scales=tuple(_completed_scale(scale, arguments, rank) for scale in values.scales),
        reach=values.reach * width / max(abs(beta), 1e-30),
        dim=dim - 2**64 if dim >= 2**63 else dim,  # torch gives a negative one as unsigned
        if_safe=values.if_safe and _completed_values(values.if_safe, arguments, rank),
    )


def _completed_scale(scale: Scale, arguments: dict[str, Any], rank: int) -> Scale:
    if isinstance(scale, Attention):
        return replace(scale, factor=arguments["scale"])
    if not isinstance(scale, Deviation):
        return scale
    plane, row = tuple(range(2, rank)), tuple(range(rank))[-1:]
    dims = {
        "batch": (0, *plane),
        "plane": plane,
        "normalized": tuple(range(rank - len(arguments.get("normalized_shape", ())), rank)),
        "row": row,
        "batch or row": (0, *plane) if rank > 3 else row,
        "given": arguments.get("dims", ()),
    }
    return replace(
        scale,
        dims=dims[scale.over],
        epsilon=arguments.get("eps") or 0.0,
        groups=arguments.get("group") or 0,
        signed_only=arguments.get("signed_only", False),
    )
