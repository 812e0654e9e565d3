"""What a backward formula can require of a saved tensor."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Literal

from comet.codec.recipe import Mode
from comet.codec.statistics import Known
from comet.rules.reasons import Reason

Operands = tuple[str, ...]
"""Slots of the same autograd node, whose tensors a scale is measured from."""


@dataclass(frozen=True)
class Deviation:
    """The standard deviation over some dimensions. `over` names them until a tensor's rank is known."""

    over: Literal["batch", "plane", "normalized", "row", "batch or row", "given"]
    dims: tuple[int, ...] = ()
    of_norm: bool = False  # the fewer values share a norm's statistic, the tighter the bound must be
    known: Known = Known.NOTHING  # what the first operand says of the variance; the second is the mean
    operands: Operands = ()
    epsilon: float = 0.0
    groups: int = 0  # of a group norm
    signed_only: bool = False  # a tensor without a negative value stays exact


@dataclass(frozen=True)
class Attention:
    """The scale of fused attention's query (0), key (1) or value (2). src/statistics.h defines them."""

    which: int
    tokens: int = -2  # their dimension
    is_either: bool = False  # they may be in the dimension before it instead, and the lesser scale counts
    operands: Operands = ("query", "key", "value")
    factor: float | None = None  # on the scores; None is the default, 1/√width


@dataclass(frozen=True)
class Statistic:
    """Any other scale. runtime/scales.py defines them."""

    name: Literal["attention weights", "class labels", "soft targets", "norm's slope"]
    operands: ClassVar[Operands] = ()


Scale = Deviation | Attention | Statistic


class Transform(Enum):
    """A map to values in which the backward formula is linear, or nearly so."""

    LOGARITHM = "logarithm"
    PROBABILITIES = "probabilities"
    # An error in the argument of tanh or sigmoid is a relative error in the derivative.
    ATANH = "atanh"
    LOGIT = "logit"


@dataclass(frozen=True)
class Exact:
    reason: Reason
    detail: str = ""  # the dtype or the op that the reason names


@dataclass(frozen=True)
class Shape:
    """The formula reads no values."""


@dataclass(frozen=True)
class Gate:
    """The formula compares each value with one or two thresholds."""

    thresholds: tuple[float, ...] = ()
    zero_or_positive: bool = False  # all that matters is then which values are zero


@dataclass(frozen=True)
class Mask:
    """Exact values, most or all of which are 0 or `level`."""

    level: float = 0.0


@dataclass(frozen=True)
class Integers:
    """Exact values. Max pooling's indices have a `window`: its kernel, stride, padding and dilation."""

    window: tuple[tuple[int, ...], ...] | None = None


Feed = Literal["convolution", "matmul", "mul", "norm"]


@dataclass(frozen=True)
class Values:
    """Unbiased values, within a multiple of a scale."""

    start: float  # the multiple that is safe before anything has been measured
    cap: float  # the multiple past which bias shows, or nothing more is saved
    scales: tuple[Scale, ...] = ()  # the least of them counts; without any, the tensor's mean magnitude
    reach: float = math.inf  # the most that the scale counts for, which is where the formula bends
    mode: Mode = Mode.DITHER
    transform: Transform | None = None
    kinks: tuple[float, ...] = ()  # where the formula jumps; a gate keeps each value on its side of them
    feed: Feed | None = None  # the closed form for the error that it gives a parameter's gradient
    terminal: bool = False  # the error reaches that gradient and goes no further
    linear: bool = False  # no bound, however wide, makes a bias
    known: bool = True  # if there is no rule, only a probe may admit the tensor
    is_source: bool = False  # other tensors are derived from it
    dim: int = 0  # of a softmax
    renormalise: bool = False  # the decoded values must sum to 1 along `dim`
    if_safe: "Values | None" = None  # applies instead if the op that follows is in SAFE_BEFORE


Requirement = Exact | Shape | Gate | Mask | Integers | Values
