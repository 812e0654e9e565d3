"""Convolution, matmul and mul: each operand's gradient is linear in the other."""

from collections.abc import Callable
from typing import Literal

from comet.codec.recipe import Mode
from comet.saved.needs import Exact, Feed, Mask, Need, Values
from comet.saved.reading import Reading

WEIGHT = Exact("a weight")

# An error that ends in one parameter's gradient is paid once. One that enters the gradient of an
# activation is paid by every layer before it, and those of all layers add up.
_INPUT = Values(0.35, 4.0, mode=Mode.DITHER_ZEROS, terminal=True, linear=True)
FACTOR = Values(0.07, 2.0, mode=Mode.DITHER_ZEROS, linear=True)

# Such as a loss's soft targets, which the gradient is a small difference from.
_CONSTANT = FACTOR._replace(start=0.015)


def operand(kind: Literal["convolution", "matmul", "mul"], partner: int) -> Callable[[Reading], Need]:
    """`partner` is the other operand's place among the op's tensor inputs."""

    def rule(reading: Reading) -> Need:
        parameter = reading.parameter(partner)
        return FACTOR if parameter is None else _INPUT._replace(feed=Feed(kind, parameter))

    return rule


def right_operand(partner: int) -> Callable[[Reading], Need]:
    """A constant here is a frozen weight that was cast, unpacked or merged on the way."""
    rule = operand("matmul", partner)
    return lambda reading: rule(reading) if reading.needs_grad else WEIGHT


def _as_mask(reading: Reading) -> Mask | None:
    """Dropout on the CPU multiplies by a float mask. A look at its start is enough, as Mask is lossless."""
    if reading.needs_grad or not reading.tensor.is_cpu:
        return None
    corner = reading.tensor
    while corner.dim() > 1 and corner[0].numel() >= 512:
        corner = corner[0]
    levels = set(corner[:512].flatten()[:512].tolist()) - {0.0}
    return Mask(min(levels)) if len(levels) == 1 and 0 < min(levels) < 1e4 else None


def factor(partner: int) -> Callable[[Reading], Need]:
    rule = operand("mul", partner)

    def masked_rule(reading: Reading) -> Need:
        need = _as_mask(reading) or rule(reading)
        return _CONSTANT if need is FACTOR and not reading.needs_grad else need

    return masked_rule
