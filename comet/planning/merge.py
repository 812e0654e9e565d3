"""Fits requirements to a tensor's size, and merges those of consumers that read the same values."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod, sqrt

import torch

from comet.codec.recipe import Mode
from comet.codec.statistics import Known
from comet.rules.reasons import Reason
from comet.rules.requirements import Deviation, Exact, Gate, Requirement, Transform, Values

# With few values under one statistic, the terms of a norm's gradient all but cancel, and their errors do not.
FEWEST_IN_NORM = 16
_FEWEST_IN_SQUARE = 4  # which may be a norm that is written out
_FEWEST_IN_ROW = 32  # a table of bounds for shorter rows would cost a bit a value

# Two reads of one stream on one backward path multiply its error by itself, which is a bias.
READ_TWICE_CAP = 0.5

DIFFERENT_FORMS = Exact(Reason.DIFFERENT_FORMS)


def values_each(deviation: Deviation, shape: Sequence[int]) -> int:
    """How many values share one statistic. Running statistics depend on none, so all count."""
    if deviation.known == Known.VARIANCE:
        return prod(shape)
    return (
        prod(shape[1:]) // deviation.groups
        if deviation.groups
        else prod(shape[dim] for dim in deviation.dims)
    )


def _rounded(gate: Gate, dtype: torch.dtype) -> Gate | Exact:
    """A value that equals a rounded threshold is kept as it is, and every other lies on the same side of the
    rounded and the exact one, so it does not matter in which type the backward kernel compares.
    """
    most = torch.finfo(dtype).max
    inside = sorted(threshold for threshold in gate.thresholds if abs(threshold) < most / 4)
    if not inside or len(inside) < sum(abs(threshold) != inf for threshold in gate.thresholds):
        return Exact(Reason.NO_THRESHOLD)
    low, high = torch.tensor([inside[0], inside[-1]], dtype=dtype, device="cpu").tolist()
    return replace(gate, thresholds=(low, high if high > low else most))


def fitted(requirement: Requirement, shape: Sequence[int], dtype: torch.dtype) -> Requirement:
    if isinstance(requirement, Gate):
        return _rounded(requirement, dtype)
    if not isinstance(requirement, Values):
        return requirement
    values = requirement
    if values.kinks:
        if isinstance(gate := _rounded(Gate(values.kinks), dtype), Exact):
            return gate
        values = replace(values, kinks=gate.thresholds)
    for scale in requirement.scales:
        if not isinstance(scale, Deviation):
            continue
        count = values_each(scale, shape)
        if count < (FEWEST_IN_NORM if scale.of_norm else _FEWEST_IN_SQUARE):
            return Exact(Reason.NARROW_NORM)
        if scale.of_norm:
            limit = sqrt(count) / 16  # the error that goes on to earlier layers falls with the count
            values = replace(values, start=min(values.start, limit / 4), cap=min(values.cap, 2 * limit))
        elif count < _FEWEST_IN_ROW:
            values = replace(values, scales=())
    return values


def strictest(required: Sequence[Values], keep_zeros: bool = False) -> Values | Exact:
    mode = max([values.mode for values in required] + [Mode.DITHER_ZEROS] * keep_zeros)
    if len(required) == 1:
        return replace(required[0], start=min(required[0].start, required[0].cap), mode=mode)
    transform = next((values.transform for values in required if values.transform), None)
    if transform and not all(_can_read(values, transform) for values in required):
        return DIFFERENT_FORMS
    scales = tuple(scale for values in required for scale in values.scales)
    terminal = all(values.terminal for values in required)
    start, cap = _multiples(required, bool(scales or transform), inf if terminal else READ_TWICE_CAP)
    return Values(
        start,
        cap,
        scales,
        reach=min(values.reach for values in required),
        mode=mode,
        transform=transform,
        terminal=terminal,
        linear=terminal and all(values.linear for values in required),
        is_source=any(values.is_source for values in required),
        known=all(values.known for values in required),
        dim=next((values.dim for values in required if values.renormalise), 0),
        renormalise=any(values.renormalise for values in required),
    )


def _can_read(values: Values, transform: Transform) -> bool:
    """Log-probabilities that are stored as probabilities have no bound themselves."""
    return values.transform is transform or (values.linear and transform is not Transform.PROBABILITIES)


def _multiples(required: Sequence[Values], has_own_unit: bool, most: float) -> tuple[float, float]:
    """The start and the cap. A layer's input asks for less than a consumer with a scale or a transform."""
    leading = [v for v in required if not (has_own_unit and v.linear and v.terminal)] or required
    cap = min(most, *(values.cap for values in leading))
    return min(cap, *(values.start for values in leading)), cap
