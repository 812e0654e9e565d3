"""Lets a site's stream take over the predictor and the code of its stream in an earlier step.

That saves the planning, which is a launch and the longest serial stretch. It never changes a decoded value.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from comet import _native
from comet.codec.header import Header

_USES = 200
_DRIFT = 1.08  # the factor by which the bits a value may move


@dataclass(slots=True)
class _Entry:
    precedent: _native.Precedent
    unit: float  # the recipe's
    rate: float  # bytes a value
    uses: int  # that are left


class Precedents:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def find(self, key: Hashable, unit: float) -> _native.Precedent | None:
        entry = self._entries.get(key)
        return entry.precedent if entry is not None and entry.unit == unit else None

    def planned(self, key: Hashable, unit: float, header: Header, front: Tensor) -> None:
        """`front` is the new stream up to its directory, on the host."""
        self._entries[key] = _Entry(
            _native.Precedent(front.data_ptr()), unit, header.size / header.values, _USES
        )

    def followed(self, key: Hashable, header: Header) -> None:
        """Drops a precedent that is old, or that the values have moved away from."""
        if (entry := self._entries.get(key)) is not None:
            entry.uses -= 1
            if not (entry.uses > 0 and 1 / _DRIFT < header.size / header.values / entry.rate < _DRIFT):
                self._entries.pop(key, None)
