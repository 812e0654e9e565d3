"""Splits the saved views of one storage into pieces that are each stored once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from operator import mul
from typing import NamedTuple

from torch import Tensor

from comet.codec.layout import contiguous_strides, is_dense, memory_order, remembered

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""A view's shape, strides and offset, as a tensor gives them."""


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

    def footprint(self) -> "View":
        """Without its broadcast dimensions' repeats."""
        if all(self.strides):
            return self
        return self._replace(
            shape=tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))
        )

    @remembered
    def closed_up(self) -> "View":
        """The same dimensions in the same order in memory, without gaps, from offset 0."""
        order = memory_order(self.strides)
        dense = contiguous_strides([self.shape[dim] for dim in order])
        return View(self.shape, tuple(dense[order.index(dim)] for dim in range(len(order))), 0)

    def onto(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides, self.offset)


def with_strides(x: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """A dense copy of a slice with its gaps back, since torch chooses some kernels by the strides."""
    if strides is None or x.stride() == strides:
        return x
    part = x[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return x.new_empty_strided(part.shape, strides).copy_(part).expand(x.shape)


@dataclass
class Piece:
    """`span` is the part of the storage. It comes back closed up, and `members` are views of that."""

    span: View
    members: dict[int, View] = field(default_factory=dict)  # by their place in the list of views

    def take(self, index: int, view: View) -> bool:
        span, footprint = self.span, view.footprint()
        if is_dense(span.shape, span.strides):
            if view.offset < span.offset or view.end > span.end:
                return False
            self.members[index] = view._replace(offset=view.offset - span.offset)
        elif footprint == span:
            strides = (
                new if old else 0 for new, old in zip(span.closed_up().strides, view.strides, strict=True)
            )
            self.members[index] = View(view.shape, tuple(strides), 0)
        else:
            return False
        return True


def _span(views: Sequence[View]) -> View:
    start = min(view.offset for view in views)
    return View((max(view.end for view in views) - start,), (1,), start)


def split(views: tuple[View, ...], keep_strides: bool) -> Sequence[Piece]:
    """A view with gaps comes back without them, unless `keep_strides`. Earlier views shape a piece."""
    footprints = [view.footprint() for view in views]
    pieces: list[Piece] = []
    for index in sorted(range(len(views)), key=lambda index: -footprints[index].size):
        if not any(piece.take(index, views[index]) for piece in pieces):
            pieces.append(Piece(footprints[index]))
            pieces[-1].take(index, views[index])
    whole = _span(views)
    gaps = keep_strides and not all(is_dense(piece.span.shape, piece.span.strides) for piece in pieces)
    if gaps or sum(piece.span.size for piece in pieces) > whole.size:
        pieces = [Piece(whole)]
        for index, view in enumerate(views):
            pieces[0].take(index, view)
    return pieces
