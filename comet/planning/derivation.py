"""Decides whether a storage is derived from other saves, its origins, and what it then requires of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import NamedTuple

from comet.codec.recipe import Mode
from comet.planning.merge import READ_TWICE_CAP
from comet.planning.sites import Scope
from comet.planning.trace import Consumer, Formula, consumer
from comet.rules.derivable import DERIVABLE, OPEN_GATES, RESULT_GATES
from comet.rules.requirements import Attention, Gate, Requirement, Shape, Statistic, Transform, Values

# An activation's curvature gives its output a bias. A norm's weight gradient multiplies the error of the
# norm's input by that of the activation's slope, which is the same error.
CURVED_CAP, _AFTER_NORM = 0.4, Values(0.1, 0.3, (Statistic("norm's slope"),))


class Derivation(NamedTuple):
    origins: tuple[Consumer, ...]  # as they are once they serve the derived storage too
    gate: tuple[float, float] | None = None  # the thresholds at which a norm's input needs gaps


def _is_plain(requirement: Requirement) -> bool:
    """Whether any unbiased values of about the right size will do."""
    return (
        isinstance(requirement, Values)
        and requirement.known
        and not (requirement.scales or requirement.transform or requirement.mode == Mode.STOCHASTIC_SIGN)
    )


def serves_repeats(consumers: Sequence[Consumer]) -> bool:
    """Whether these can all read one repeat of a tensor that was expanded and copied."""
    first, required = consumers[0], consumers[0].requirement
    is_attention = isinstance(required, Values) and {type(scale) for scale in required.scales} == {Attention}
    return (is_attention or _is_plain(required)) and not first.strided and set(consumers) == {first}


def _gives_values(origin: Consumer) -> bool:
    """A log-probability may be decoded as -inf, and a custom Function may write to an exact tensor."""
    required = origin.requirement
    if isinstance(required, Values) and not (
        required.known and required.transform is not Transform.PROBABILITIES
    ):
        return False
    return not (origin.strided or isinstance(required, Gate | Shape))


def _thresholds(found: Consumer) -> tuple[float, ...]:
    required = found.requirement
    own = required.thresholds if isinstance(required, Gate) else getattr(required, "kinks", ())
    return (*own, inf)[:2] if own else ()


def _tightened(origin: Consumer, demand: Values) -> Consumer:
    own = origin.requirement
    if not isinstance(own, Values):
        return origin
    cap = min(own.cap, demand.cap)
    required = replace(
        own,
        start=min(own.start, demand.start, cap),
        cap=cap,
        scales=tuple(dict.fromkeys(own.scales + demand.scales)),
        terminal=own.terminal and demand.terminal,
        is_origin=True,
    )
    return consumer(origin.name, origin.dtype, required, origin.strided)


@lru_cache(maxsize=1024)
def derivation(
    formula: Formula,
    consumers: tuple[Consumer, ...],
    origins: tuple[Consumer, ...],
    large: tuple[bool, ...],
    scope: Scope,
    /,
) -> Derivation | None:
    """None if the storage must be stored. `large` is False for an origin that is broadcast, as a scale is."""
    rows = [DERIVABLE[op] for op in formula.ops]
    kinds = [row.kind for row in rows]
    is_norm, is_clamped = kinds == ["channel norm"], kinds == ["clamp", "channel norm"]
    lossy = sum(big and isinstance(o.requirement, Values) for o, big in zip(origins, large, strict=True))
    if (
        formula.version > any(row.in_place for row in rows[:1])  # so it was edited under no_grad
        or ("clamp" in kinds and not is_clamped)
        or formula.leak < 0  # the output would not show the gate
        or not all(map(_gives_values, origins))
        or any(found.strided for found in consumers)
        or not any(large)
    ):
        return None

    gates = {formula.clamp} if is_clamped else set()
    demand = Values(inf, CURVED_CAP if "curved" in kinds else inf, terminal=lossy < 2)
    for found in consumers:
        required = found.requirement
        if thresholds := _thresholds(found):
            if found.name not in OPEN_GATES or not (is_clamped if found.name in RESULT_GATES else is_norm):
                return None
            gates.add(thresholds)
        if isinstance(required, Gate | Shape):
            continue
        if not (isinstance(required, Values) and _is_plain(required) and (required.linear or is_norm)):
            return None
        if not required.linear:
            required = _AFTER_NORM
        # An error that enters an activation's gradient may meet itself again where the origin is read.
        cap = inf if required.terminal else min(required.cap, READ_TWICE_CAP)
        demand = Values(
            min(demand.start, required.start),
            min(demand.cap, cap),
            demand.scales + required.scales,
            terminal=demand.terminal and required.terminal,
        )
    if len(gates) > 1 or (scope < Scope.ALL and not (scope and demand.terminal)):
        return None
    gate = gates.pop() if gates else None
    if gate and not gate[1] - gate[0] >= 1:  # the error would drown a narrower range of a norm's output
        return None
    return Derivation(
        tuple(_tightened(origin, demand) for origin in origins), (gate[0], gate[1]) if gate else None
    )
