"""Decides whether a storage can be derived from other saves, its sources, and what that demands of them."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf

from comet.codec.recipe import Mode
from comet.planning.merge import READ_TWICE_CAP
from comet.planning.sites import Scope
from comet.planning.trace import Consumer
from comet.rules.derivable import DERIVABLE
from comet.rules.requirements import Attention, Gate, Requirement, Shape, Statistic, Transform, Values

# An activation's curvature gives its output a bias. A norm's weight gradient multiplies the error of the
# norm's input by that of the activation's slope, which is the same error.
CURVED_CAP, _AFTER_NORM = 0.4, Values(0.1, 0.3, (Statistic("norm's slope"),))


def _is_plain(required: Requirement) -> bool:
    """Whether any unbiased values of about the right size will do."""
    if not (isinstance(required, Values) and required.known):
        return False
    return not (
        required.scales or required.transform or required.kinks or required.mode == Mode.STOCHASTIC_SIGN
    )


def serves_repeats(consumers: Sequence[Consumer]) -> bool:
    """Whether these can all read one repeat of a tensor that was expanded and copied."""
    first, required = consumers[0], consumers[0].requirement
    is_attention = isinstance(required, Values) and {type(scale) for scale in required.scales} == {Attention}
    return (is_attention or _is_plain(required)) and not first.strided and set(consumers) == {first}


def _gives_values(source: Consumer) -> bool:
    """A log-probability may be decoded as -inf, and a custom Function may write to an exact tensor."""
    required = source.requirement
    if isinstance(required, Values):
        return required.known and required.transform is not Transform.PROBABILITIES and not source.strided
    return not (source.strided or isinstance(required, Gate | Shape))


def _is_faithful(ops: Sequence[str], version: int, sources: Sequence[Consumer]) -> bool:
    """Whether the formula will give the storage's values from what is stored of the sources."""
    last, *earlier = (DERIVABLE[op] for op in ops)
    if version > last.in_place:  # it was edited under no_grad
        return False
    if any(row.kind == "clamp" for row in earlier):
        return False
    return all(map(_gives_values, sources[:-1] if last.kind == "clamp" else sources))  # its gate comes last


def _needed_by(found: Consumer, ops: Sequence[str]) -> Values | None:
    required = found.requirement
    if found.strided or not (isinstance(required, Values) and _is_plain(required)):
        return None
    is_norm = len(ops) == 1 and DERIVABLE[ops[0]].kind == "channel norm"
    return required if required.linear else _AFTER_NORM if is_norm else None


def allows(ops: Sequence[str], found: Consumer) -> bool:
    """Whether the consumer can read a tensor that these ops compute from compressed values."""
    return not ops or isinstance(found.requirement, Shape) or _needed_by(found, ops) is not None


@lru_cache(maxsize=256)
def demand_on_sources(
    ops: tuple[str, ...],
    version: int,
    consumers: tuple[Consumer, ...],
    sources: tuple[Consumer, ...],
    lossy: int,
    scope: Scope,
) -> Values | None:
    """None if the storage must be stored. `lossy` counts the sources whose error it would take on."""
    if not _is_faithful(ops, version, sources):
        return None
    kinds = [DERIVABLE[op].kind for op in ops]
    demand = Values(inf, CURVED_CAP if "curved" in kinds else inf, terminal=lossy < 2)
    for found in consumers:
        if isinstance(found.requirement, Shape):
            continue
        if (needed := _needed_by(found, ops)) is None:
            return None
        # An error that enters an activation's gradient may meet itself again where the source is read.
        cap = inf if needed.terminal else min(needed.cap, READ_TWICE_CAP)
        demand = Values(
            min(demand.start, needed.start),
            min(demand.cap, cap),
            demand.scales + needed.scales,
            terminal=demand.terminal and needed.terminal,
        )
    return demand if scope is Scope.ALL or (scope is Scope.ONE_SOURCE and demand.terminal) else None
