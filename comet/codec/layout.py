"""The order in which a tensor's values are coded, and the strides that they come back with."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from torch import Tensor

Axis = tuple[int, int]
"""(inner, count): value i belongs to entry i // inner % count."""

WHOLE: Axis = (1, 1)

remembered = lru_cache(maxsize=1024)
"""For functions of shapes and strides, which come again in every step."""


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Dimensions from the outermost to the innermost."""
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the values fill their span of memory exactly once."""
    expected = 1
    for dim in reversed(memory_order(strides)):
        if shape[dim] != 1 and strides[dim] != expected:
            return False
        expected *= shape[dim]
    return True


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # dense
    order: tuple[int, ...]  # the stream holds the values of tensor.permute(order), row by row

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        """A dense tensor is coded as it lies in memory, and any other as if it were contiguous."""
        shape, strides = tuple(x.shape), x.stride()
        logical = tuple(range(len(shape)))
        if x.is_contiguous() and 0 not in shape:
            return cls(shape, strides, logical)
        if 0 not in shape and is_dense(shape, strides):
            return cls.dense(shape, strides)
        return cls(shape, contiguous_strides(shape), logical)

    @classmethod
    @remembered
    def dense(cls, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Layout":
        return cls(shape, strides, memory_order(strides))

    def coded(self, x: Tensor) -> Tensor:
        """A view of `x` with its dimensions in the coding order."""
        return x if self.order == tuple(range(len(self.order))) else x.permute(self.order)

    def axis(self, dims: Sequence[int]) -> Axis | None:
        """The axis that runs over `dims`, or None if they are not neighbours in the coding order."""
        sizes = [self.shape[dim] for dim in self.order]
        places = [place for place, dim in enumerate(self.order) if dim in dims and sizes[place] > 1]
        if not places:
            return WHOLE
        count = prod(sizes[place] for place in places)
        if count != prod(sizes[places[0] : places[-1] + 1]):
            return None
        return prod(sizes[places[-1] + 1 :]), count

    @remembered
    def axis_of(self, shape: tuple[int, ...]) -> Axis | None:
        """The axis along which a table of this shape, and of the same rank, varies."""
        return self.axis([dim for dim, size in enumerate(shape) if size > 1])

    @remembered
    def channels(self) -> Axis:
        """Dimension 1 of images and volumes, and the last of matrices and sequences."""
        rank = len(self.shape)
        return self.axis([1 if rank > 3 else rank - 1] if rank > 1 else []) or WHOLE

    @remembered
    def row_length(self, shortest: int, longest: int) -> int:
        """The shortest distance in the range between neighbours along an outer dimension, or 0."""
        length = 1
        for dim in reversed(self.order[1:]):
            length *= self.shape[dim]
            if length >= shortest:
                return length if length <= longest else 0
        return 0
