"""Norms multiply an error by 1/σ, so their bounds are in units of each channel's or row's own σ."""

from collections.abc import Callable, Sequence
from math import prod, sqrt

from torch import Tensor

from comet.codec.backend import engine_for
from comet.codec.recipe import Mode
from comet.codec.statistics import Known, Norm, Spread, deviations
from comet.saved import internals
from comet.saved.needs import Exact, Feed, Need, Values
from comet.saved.reading import Reading

# With few values under one statistic the terms of the gradient all but cancel, and their errors do not.
_FEWEST = 16
_TOO_FEW = Exact("a norm over few values")


def _normalised(reading: Reading, units: Tensor, values_each: int, norm: Norm | None = None) -> Need:
    if values_each < _FEWEST:
        return _TOO_FEW
    parameter = reading.parameter(1)
    feed = None if parameter is None else Feed("norm", parameter, values_each)
    limit = sqrt(values_each) / 16  # the error that goes on to earlier layers falls with the count
    return Values(min(0.25, limit / 4), min(2.5, 2 * limit), units, feed=feed, norm=norm)


def _deviations(x: Tensor, dims: Sequence[int], spread: Spread | None = None) -> Tensor:
    return deviations(engine_for(x.device), x, dims, spread)


def _spread(reading: Reading, known: Known, slot: str, epsilon: float = 0) -> Spread | None:
    saved = reading.other(slot)
    return Spread(known, saved, epsilon) if saved is not None and saved.numel() else None


def _channel_norm(reading: Reading, per_sample: bool, means: str, spread: Spread | None) -> Norm | None:
    """The node saves no bias, so one that is not trained is out of reach. Its weight is then frozen too."""
    mean, weight, bias = reading.other(means), reading.other("weight"), reading.parameter(2)
    if mean is None or spread is None or (weight is None) != (bias is None):
        return None
    if bias is not None and not internals.is_plain(bias):
        return None
    return Norm(per_sample, mean, spread, weight, None if bias is None else bias.detach())


def batch_norm(reading: Reading) -> Need:
    x, epsilon = reading.tensor, reading.argument("eps", "epsilon")
    spread = _spread(reading, Known.INVERSE, "result2", epsilon)
    means, values_each = "result1", x.numel() // x.shape[1]
    if reading.argument("training") is False or spread is None:
        spread = _spread(reading, Known.VARIANCE, "running_var", epsilon)
        means, values_each = "running_mean", x.numel()
    units = _deviations(x, [0, *range(2, x.dim())], spread)
    return _normalised(reading, units, values_each, _channel_norm(reading, False, means, spread))


def group_norm(reading: Reading) -> Need:
    x, spread = reading.tensor, _spread(reading, Known.INVERSE, "result2")
    units = _deviations(x, range(2, x.dim()), spread)
    values_each = prod(x.shape[1:]) // reading.argument("group")
    return _normalised(reading, units, values_each, _channel_norm(reading, True, "result1", spread))


def layer_norm(inverse_slot: str) -> Callable[[Reading], Need]:
    def rule(reading: Reading) -> Need:
        shape, rank = reading.tensor.shape, len(reading.argument("normalized_shape"))
        spread = _spread(reading, Known.INVERSE, inverse_slot)
        units = _deviations(reading.tensor, range(len(shape) - rank, len(shape)), spread)
        return _normalised(reading, units, prod(shape[-rank:]))

    return rule


def _own_deviations(x: Tensor, dims: list[int]) -> Tensor | None:
    """About the mean, which a formula may subtract. None, for the tensor's own scale, where a table would
    cost a bit a value.
    """
    return _deviations(x, dims) if x.dim() and prod(x.shape[dim] for dim in dims) >= 32 else None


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
