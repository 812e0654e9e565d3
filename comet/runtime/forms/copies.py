"""Lets consumers that follow one another share one restored copy of a tensor (invariant 12)."""

from typing import Protocol
from weakref import ref

from torch import Tensor

from comet import internals
from comet.capture.handle import Perturbation

Copy = tuple[Tensor, int, Perturbation | None]
"""It serves for as long as its version stays the same, and only the probe that it was decoded for."""


class _Holder(Protocol):
    copy: Copy | None


class SharedCopies:
    """Consumers that follow one another read one decoded copy, as the projections of q, k and v do. So do a
    derived tensor and its sources. A copy lasts until autograd frees its saves, something unrelated is
    restored, or the backward pass ends.
    """

    def __init__(self) -> None:
        self.holders: list[tuple[ref[_Holder], bool]] = []  # each with whether it may outlast the next tensor
        self.keeps_sources: bool | None = None  # None unless a tensor is being derived
        self._watched = -1  # the backward pass whose end clears them

    def keep(
        self, holder: _Holder, tensor: Tensor, perturbation: Perturbation | None, is_source: bool
    ) -> None:
        """A source's copy outlasts one unrelated tensor, since the branches of a gated MLP take turns."""
        if (backward := internals.backward_id()) == -1:
            return
        try:
            holder.copy = tensor, internals.version(tensor), perturbation
        except RuntimeError:  # an inference tensor has no version
            return
        self.holders.append((ref(holder), is_source))
        if backward != self._watched:
            self._watched = backward
            internals.after_backward(self.clear)

    def clear(self, keep_sources: bool = False) -> None:
        holders, self.holders = self.holders, []
        for reference, is_source in holders:
            if (holder := reference()) is None:
                continue
            if is_source and keep_sources:
                self.holders.append((reference, False))
            else:
                holder.copy = None
