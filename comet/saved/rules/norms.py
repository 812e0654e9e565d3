"""Norms multiply an error by 1/σ, so their bounds are in units of each channel's or row's own σ."""

from collections.abc import Callable, Sequence
from math import prod, sqrt

from torch import Tensor

from comet.codec.recipe import Mode
from comet.codec.statistics import Known, Spread, deviations
from comet.saved.needs import Exact, Feed, Need, Values
from comet.saved.reading import Reading

# With few values under one statistic the terms of the gradient all but cancel, and their errors do not.
_FEWEST = 16
_TOO_FEW = Exact("a norm over few values")


def _normalised(reading: Reading, units: Tensor, values_each: int) -> Need:
    if values_each < _FEWEST:
        return _TOO_FEW
    parameter = reading.parameter(1) if len(reading.node.next_functions) > 1 else None
    feed = None if parameter is None else Feed("norm", parameter, values_each)
    limit = sqrt(values_each) / 16  # the error that goes on to earlier layers falls with the count
    return Values(min(0.25, limit / 4), min(2.5, 2 * limit), units, feed=feed)


def _deviations(reading: Reading, dims: Sequence[int], known: Known, slot: str, epsilon: float = 0) -> Tensor:
    saved = reading.other(slot)
    spread = Spread(known, saved, epsilon) if saved is not None and saved.numel() else None
    return deviations(reading.tensor, dims, spread)


def batch_norm(reading: Reading) -> Need:
    x, inverse = reading.tensor, reading.other("result2")
    dims = [0, *range(2, x.dim())]
    if reading.argument("training") is False or inverse is None or not inverse.numel():
        return _normalised(reading, _deviations(reading, dims, Known.VARIANCE, "running_var"), x.numel())
    units = _deviations(reading, dims, Known.INVERSE, "result2", reading.argument("eps", "epsilon"))
    return _normalised(reading, units, x.numel() // x.shape[1])


def group_norm(reading: Reading) -> Need:
    shape = reading.tensor.shape
    units = _deviations(reading, range(2, len(shape)), Known.INVERSE, "result2")
    return _normalised(reading, units, prod(shape[1:]) // reading.argument("group"))


def layer_norm(inverse_slot: str) -> Callable[[Reading], Need]:
    def rule(reading: Reading) -> Need:
        shape, rank = reading.tensor.shape, len(reading.argument("normalized_shape"))
        units = _deviations(reading, range(len(shape) - rank, len(shape)), Known.INVERSE, inverse_slot)
        return _normalised(reading, units, prod(shape[-rank:]))

    return rule


def _own_deviations(x: Tensor, dims: list[int]) -> Tensor | None:
    """About the mean, which a formula may subtract. None, for the tensor's own scale, where a table would
    cost a bit a value.
    """
    return deviations(x, dims) if x.dim() and prod(x.shape[dim] for dim in dims) >= 32 else None


def power(reading: Reading) -> Need:
    """Whole powers, as in a hand-written norm or GELU."""
    x, exponent = reading.tensor, reading.argument("exponent")
    if exponent not in (2, 3, 4):
        return Exact("its gradient has no bound near zero, or spans many scales")
    return Values(0.1, 1.0 if exponent == 2 else 0.4, _own_deviations(x, [x.dim() - 1]))


def checkpoint_input(x: Tensor, needs_grad: bool) -> Need:
    """The region is computed again from it, through gates that any error can flip."""
    if not needs_grad:
        return Exact("a checkpointed region's constant input")
    dims = [0, *range(2, x.dim())] if x.dim() > 3 else [x.dim() - 1]
    return Values(1 / 128, 1 / 128, _own_deviations(x, dims), mode=Mode.DITHER_ZEROS)
