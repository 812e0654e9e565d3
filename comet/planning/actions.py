"""What the planner can decide to do with a storage. An action has no bound: the policy chooses that."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from comet.planning.geometry import Geometry, View
from comet.planning.sites import Form
from comet.planning.trace import Consumer, Formula
from comet.rules.requirements import Exact, Integers, Mask, Scale, Values


class How(Enum):
    KEEP = "keep"
    SHAPE = "shape only"
    DECODE = "decode"
    NONZERO = "decode, as a gate"  # a ReLU's gate is the magnitudes of values whose zeros are exact
    GATE = "its own gate"


@dataclass(frozen=True, slots=True)
class Restore:
    """How one save comes back."""

    member: int  # its place among the storage's saves
    how: How
    view: View  # of the buffer's dense copy
    whole: bool = False  # that view is the copy itself
    shared: bool = False  # it only reads, so consumers that follow one another can share a decoded copy
    renormalise: int | None = None  # the dimension along which the values must sum to 1
    thresholds: tuple[float, ...] = ()  # of its own gate


@dataclass(frozen=True, slots=True)
class Measure:
    """One consumer's scale."""

    member: int
    scale: Scale
    dim: int  # of a softmax
    elementwise: bool  # its table lines up with the buffer; if not, its least entry counts


@dataclass(frozen=True, eq=False)
class Buffer:
    """A part of a storage that is stored once. It names no module, so repeated layers share one."""

    span: View  # within the storage
    dtype: torch.dtype
    lead: int  # the member that names its site
    consumers: tuple[str, ...]
    restores: tuple[Restore, ...]
    as_saved: bool = False  # the span is that member's own view
    form: Form = Form.EXACT
    exact: Exact | None = None  # why it is
    values: Values | None = None  # the strictest of its consumers' requirements, if it may be lossy
    lossless: Mask | Integers | None = None
    measures: tuple[Measure, ...] = ()
    table_shape: tuple[int, ...] = ()  # of its bounds, which vary along one axis of its memory

    @cached_property
    def nbytes(self) -> int:
        return self.span.size * self.dtype.itemsize

    @cached_property
    def terms(self) -> tuple[object, ...]:
        """All that its bound depends on. Buffers that agree in this give the same object."""
        gates = frozenset(restore.thresholds for restore in self.restores)
        return _interned(
            (self.dtype, self.consumers, self.exact, self.values, self.lossless, not self.measures, gates)
        )


@lru_cache(maxsize=1024)
def _interned(terms: tuple[object, ...]) -> tuple[object, ...]:
    return terms


@dataclass(frozen=True, slots=True)
class Action:
    consumers: tuple[Consumer, ...]  # of its saves, with their final requirements
    views: tuple[Geometry, ...]
    nbytes: int  # of the storage
    lead: int  # the member that names its site
    names: tuple[str, ...]  # of the consumers, with that member's first


@dataclass(frozen=True, slots=True)
class Store(Action):
    """Replaces the storage by its buffers."""

    buffers: tuple[Buffer, ...]


class DerivedUse(NamedTuple):
    """How one save reads a derived storage."""

    view: Geometry | None  # None for the whole tensor
    is_shared: bool  # with other saves
    keeps_sources: bool  # their decoded copies stay for their own consumers, which come next


@dataclass(frozen=True, slots=True)
class Derive(Action):
    """Drops the storage, which backward computes again from its sources."""

    formula: Formula
    uses: tuple[DerivedUse, ...]
    lossy: tuple[int, ...]  # the places, among the formula's sources, of those whose error it takes on
    first_repeat: Store | None  # which is the only source, if there is one
