"""What a backward formula needs of a tensor that it reads. A rule answers with one of these."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from comet.codec.recipe import Mode
from comet.codec.statistics import Norm
from comet.saved.domains import Domain


@dataclass(frozen=True)
class Exact:
    reason: str


@dataclass(frozen=True)
class Shape:
    """No values at all."""


@dataclass(frozen=True)
class Gate:
    """How each value compares with two thresholds."""

    low: float
    high: float
    zero_or_positive: bool = False  # all that matters is then which values are zero


@dataclass(frozen=True)
class Mask:
    """Exact values, most or all of which are 0 or `level`."""

    level: float


@dataclass(frozen=True)
class Integers:
    """Exact values. `shrink` may map them to smaller ones, and `restore` then maps those back."""

    shrink: Callable[[Tensor], Tensor] | None = None
    restore: Callable[[Tensor], Tensor] | None = None


class Feed(NamedTuple):
    """The parameter whose gradient the values enter linearly, which gives a closed form for its error."""

    kind: Literal["convolution", "matmul", "mul", "norm"]
    parameter: Tensor
    values_each: int = 1  # of a norm: how many values share one statistic


Unpack = Callable[[Callable[[], Tensor]], Tensor]
"""Gives one reader its tensor. It is handed a function that decodes a new copy, which it may overwrite."""


class Values(NamedTuple):
    """Unbiased values, within a multiple of a unit."""

    start: float  # the multiple that is safe before anything has been measured
    cap: float  # the multiple past which bias shows, or nothing more is saved
    units: Tensor | None = None  # finite, positive, and broadcasts to the tensor; None is its mean magnitude
    reach: float = math.inf  # the most that the mean magnitude counts for: where the formula bends
    mode: Mode = Mode.DITHER
    domain: Domain | None = None
    feed: Feed | None = None
    terminal: bool = False  # the error reaches `feed` and goes no further
    linear: bool = False  # no bound, however wide, makes a bias
    known: bool = True  # False: there is no rule, and only a measurement may admit the tensor
    unpack: Unpack | None = None
    norm: Norm | None = None  # how the op's output follows from the values (recomputed.py)
    if_vouched: "Values | None" = None  # replaces this if the op that follows allows (rules/downstream.py)


Need = Exact | Shape | Gate | Mask | Integers | Values
