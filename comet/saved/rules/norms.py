"""Norms multiply an error by 1/σ, so their bounds are in units of each channel's or row's own σ."""

from collections.abc import Callable
from math import prod, sqrt

import torch
from torch import Tensor

from comet.codec.recipe import Mode, real_dtype
from comet.saved.needs import Exact, Feed, Need, Values
from comet.saved.reading import Reading

# With few values under one statistic the terms of the gradient all but cancel, and their errors do not.
_FEWEST = 16
_TOO_FEW = Exact("a norm over few values")


def _normalised(reading: Reading, deviations: Tensor, values_each: int) -> Need:
    if values_each < _FEWEST:
        return _TOO_FEW
    parameter = reading.parameter(1) if len(reading.node.next_functions) > 1 else None
    feed = None if parameter is None else Feed("norm", parameter, values_each)
    limit = sqrt(values_each) / 16  # the error that goes on to earlier layers falls with the count
    return Values(min(0.25, limit / 4), min(2.5, 2 * limit), deviations, feed=feed)


def _statistic(reading: Reading, slot: str) -> Tensor:
    saved = reading.other(slot)
    return reading.tensor.new_empty(0) if saved is None else saved.to(real_dtype(saved.dtype))


def batch_norm(reading: Reading) -> Need:
    x = reading.tensor
    per_channel = (-1, *[1] * (x.dim() - 2))
    inverse = _statistic(reading, "result2")
    if reading.argument("training") is False or not inverse.numel():
        return _normalised(reading, _statistic(reading, "running_var").sqrt().view(per_channel), x.numel())
    # 1/√(σ² + ε) cannot show a σ far under √ε, so a sample does. A constant channel's is 0: it stays exact.
    variances = inverse.pow(-2).sub_(reading.argument("eps", "epsilon") * (1 + 2**-6))
    corner = x[
        (slice(32 if x.dim() == 2 else 4), slice(None), *(slice(n // 2, n // 2 + 4) for n in x.shape[2:]))
    ]
    rows = corner.transpose(0, 1).flatten(1).to(variances.dtype)
    sampled = torch.linalg.vector_norm(rows - rows.mean(1, keepdim=True), dim=1).div_(sqrt(rows.shape[1]))
    deviations = torch.where(variances > 0, variances.sqrt(), sampled)
    return _normalised(reading, deviations.view(per_channel), x.numel() // x.shape[1])


def group_norm(reading: Reading) -> Need:
    x, groups = reading.tensor, reading.argument("group")
    deviations = _statistic(reading, "result2").reciprocal().view(-1, groups)
    deviations = deviations.repeat_interleave(x.shape[1] // groups, dim=1)
    return _normalised(reading, deviations.view(*x.shape[:2], *[1] * (x.dim() - 2)), x[0].numel() // groups)


def layer_norm(inverse_slot: str) -> Callable[[Reading], Need]:
    def rule(reading: Reading) -> Need:
        shape, rank = reading.tensor.shape, len(reading.argument("normalized_shape"))
        deviations = _statistic(reading, inverse_slot).reciprocal().reshape(*shape[:-rank], *[1] * rank)
        return _normalised(reading, deviations, prod(shape[-rank:]))

    return rule


def _deviation(x: Tensor, dims: list[int]) -> Tensor | None:
    """About the mean, which a formula may subtract. None, for the tensor's own scale, where a table would
    cost a bit a value. Two sums are several times faster than `std`, and err towards a tighter bound.
    """
    count, real = prod(x.shape[dim] for dim in dims), real_dtype(x.dtype)
    if count < 32:
        return None
    squares: Tensor = torch.linalg.vector_norm(x, dim=dims, keepdim=True, dtype=real).square_()
    means = x.mean(dims, keepdim=True, dtype=real)
    return squares.div_(count).addcmul_(means, means, value=-1.00001).clamp_min_(0).sqrt_()


def power(reading: Reading) -> Need:
    """Whole powers, as in a hand-written norm or GELU."""
    exponent = reading.argument("exponent")
    if exponent not in (2, 3, 4):
        return Exact("its gradient has no bound near zero, or spans many scales")
    return Values(0.1, 1.0 if exponent == 2 else 0.4, _deviation(reading.tensor, [-1]))


def checkpoint_input(x: Tensor, needs_grad: bool) -> Need:
    """The region is computed again from it, through gates that any error can flip."""
    if not needs_grad:
        return Exact("a checkpointed region's constant input")
    channels = [0, *range(2, x.dim())]
    return Values(1 / 128, 1 / 128, _deviation(x, channels if x.dim() > 3 else [-1]), mode=Mode.DITHER_ZEROS)
