"""A small linear image of a gradient that keeps its length, on average, so that no second copy is needed."""

from math import sqrt
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from comet import internals
from comet.codec.recipe import real_dtype
from comet.internals import dtensor

_COLUMNS, _ROWS = 4, 128
SKETCH_SIZE = _COLUMNS * _ROWS
_SIGNS = 4093  # they repeat along a longer side, at a length that no layer's width divides
_BATCH = 64  # blank rows that are allocated together

Sketches = dict[Tensor, Tensor]
"""By parameter."""


def is_measurable(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return (
        gradient is not None and gradient.is_floating_point() and internals.is_plain(dtensor.local(gradient))
    )


class Blanks:
    """Rows of zeros that last through a backward pass. Allocating each by itself, between larger temporaries,
    would fragment the host's heap for good. A GPU's allocator has its own pool for small blocks.
    """

    def __init__(self) -> None:
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    def like(self, row: Tensor) -> Tensor:
        if not row.is_cpu:
            return torch.zeros_like(row)
        if not self._spare.get(key := (len(row), row.dtype)):
            self._spare[key] = list(row.new_zeros(_BATCH, len(row)))
        return self._spare[key].pop()


class Sketcher:
    """Every one gives the same image of the same gradient."""

    def __init__(self) -> None:
        self._signs: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._blanks = Blanks()

    def _signs_like(self, like: Tensor, count: int) -> Tensor:
        key = like.device, like.dtype
        if key not in self._signs:
            bits = np.random.default_rng(0).integers(2, size=(_SIGNS, _COLUMNS))
            self._signs[key] = torch.from_numpy(2 * bits - 1).to(*key)
        signs = self._signs[key]
        return signs[:count] if count <= len(signs) else signs.repeat(-(-count // len(signs)), 1)[:count]

    def add(self, sketches: Sketches, parameter: Tensor, term: Tensor, factor: float = 1.0) -> None:
        """Adds one term of a parameter's gradient."""
        sketch = self(term)
        if parameter not in sketches:
            sketches[parameter] = self._blanks.like(sketch)
        sketches[parameter].add_(sketch, alpha=factor)

    def __call__(self, gradient: Tensor) -> Tensor:
        gradient, real = dtensor.local(gradient).detach(), real_dtype(gradient.dtype)
        if gradient.numel() <= SKETCH_SIZE:
            return gradient.to(real, copy=True).flatten()
        rows = gradient.flatten(1) if gradient.dim() > 1 else gradient[:, None]
        # 16-bit gradients are widened a part at a time: a rounded sum would pass for noise.
        parts = [rows] if rows.dtype == real else rows.split(max((1 << 22) // rows.shape[1], 1))
        with torch.autocast(gradient.device.type, enabled=False):
            image = torch.cat(
                [(wide := part.to(real)) @ self._signs_like(wide, rows.shape[1]) for part in parts]
            )
        image *= self._signs_like(image, len(image)).flip(1) / sqrt(_COLUMNS)
        return torch.nn.functional.pad(image, (0, 0, 0, -len(image) % _ROWS)).view(-1, SKETCH_SIZE).sum(0)
