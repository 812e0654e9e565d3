"""Decodes once for readers that follow one another, such as q, k and v's projections, or a layer and a ReLU."""

import weakref
from dataclasses import dataclass

from torch import Tensor

from comet.saved import internals
from comet.saved.handle import Disturbance, Source


class Shared:
    """One stored piece with several readers, none of which writes to it. A decoded copy lasts until all have
    read it or the backward pass decodes something else, so at most one is held.
    """

    def __init__(self, decode: Source, readers: int, latest: "Latest") -> None:
        self._decode, self._readers, self._latest = decode, readers, latest
        self._copy: tuple[int, int, Tensor] | None = None  # its backward pass, and the reads still to come

    def drop(self) -> None:
        self._copy = None

    def take(self) -> Tensor | None:
        """The copy, if the running backward pass has left one."""
        copy, self._copy = self._copy, None
        if copy is None or copy[0] != internals.backward_id():
            return None
        if copy[1] > 1:
            self._copy = copy[0], copy[1] - 1, copy[2]
        return copy[2]

    def load(self, disturbance: Disturbance | None) -> Tensor:
        if (tensor := self.take()) is None:
            tensor = self._decode(disturbance)
            if (backward := internals.backward_id()) != -1:
                self._copy = backward, self._readers - 1, tensor
                self._latest.holder = weakref.ref(self)
        return tensor


@dataclass
class Latest:
    """Who holds a copy."""

    holder: "weakref.ref[Shared] | None" = None

    def drop(self) -> None:
        holder, self.holder = self.holder, None
        if holder is not None and (shared := holder()) is not None:
            shared.drop()
