"""Decodes once for readers that follow one another: q, k and v's projections, or a layer and a ReLU."""

import weakref
from typing import NamedTuple

from torch import Tensor

from comet.saved import internals
from comet.saved.handle import Disturbance, Source


class _Copy(NamedTuple):
    tensor: Tensor
    stamp: tuple[int, int]  # the backward pass that decoded it, and its version then
    reads: int  # still to come


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return internals.backward_id(), internals.version(tensor)


class CopySlot:
    """Lets one `Shared` at a time hold a copy."""

    def __init__(self) -> None:
        self.holder: weakref.ref[Shared] | None = None

    def clear(self) -> None:
        holder, self.holder = self.holder, None
        if holder is not None and (shared := holder()) is not None:
            shared.copy = None


class Shared:
    """One stored piece with several readers. A decoded copy lasts until all have read it, something else is
    decoded, or the backward pass ends.
    """

    def __init__(self, decode: Source, readers: int, slot: CopySlot) -> None:
        self._decode, self._readers, self._slot = decode, readers, slot
        self.copy: _Copy | None = None

    def take(self) -> Tensor | None:
        """The copy, if the running backward pass has left one and nothing has written to it."""
        copy, self.copy = self.copy, None
        if copy is None or copy.stamp != _stamp(copy.tensor):
            return None
        if copy.reads > 1:
            self.copy = copy._replace(reads=copy.reads - 1)
        return copy.tensor

    def load(self, disturbance: Disturbance | None) -> Tensor:
        if (tensor := self.take()) is None:
            tensor = self._decode(disturbance)
            if internals.backward_id() != -1 and not tensor.is_inference():
                self.copy = _Copy(tensor, _stamp(tensor), self._readers - 1)
                self._slot.holder = weakref.ref(self)
                internals.after_backward(self._slot.clear)
        return tensor
