"""A plan: what becomes of each save of a forward pass, and when."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from types import CodeType

import torch

from comet.planning.geometry import View
from comet.planning.sites import Place
from comet.planning.trace import Consumer, Formula, Kind, Route, Save
from comet.rules.requirements import Integers, Mask, Scale, Values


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
    form: str = "exact"
    reason: str = ""  # why it is exact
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
            (self.dtype, self.consumers, self.reason, self.values, self.lossless, not self.measures, gates)
        )


@lru_cache(maxsize=1024)
def _interned(terms: tuple[object, ...]) -> tuple[object, ...]:
    return terms


@dataclass(frozen=True, slots=True)
class Encode:
    """Replaces a storage by its buffers. Those are for `views`, and other sizes are laid out again."""

    guard: tuple[tuple[int, Consumer], ...]  # the number and the consumer of every save that reads it
    views: tuple[View, ...]
    buffers: tuple[Buffer, ...]
    is_new: bool  # if not, the report has counted the storage


@dataclass(frozen=True, slots=True)
class Derive:
    """Drops a storage, which backward computes again from its origins."""

    guard: tuple[tuple[int, Consumer], ...]
    origins: tuple[int, ...]
    is_new: bool


@dataclass(frozen=True, slots=True)
class Approve:
    """Lets go of the origins of a storage that will be derived, before all its consumers are known."""

    number: int  # of its first save


Action = Encode | Derive | Approve


@dataclass(frozen=True, slots=True)
class Step:
    """What a replay expects of one save, and what it does then."""

    kind: Kind | None  # None follows the last save, and matches nothing
    place: Place
    caller: CodeType | tuple[object, ...]
    module: str | None  # the innermost running module's own name, if the save names a site
    is_first: bool  # of its storage's saves
    is_root: bool  # of a route
    formula: Formula | None  # if its storage is derived
    is_offered: bool  # a formula reads it through an op that does not save it
    made_here: bool
    routes: tuple[Route, ...]
    spent_roots: tuple[int, ...]  # that no later route starts from
    actions: tuple[Action, ...]
    prefix: int  # a hash of the steps before it, by which a replay can change over to another plan


@dataclass(frozen=True, eq=False)
class Plan:
    """It holds no bound: a policy chooses those, and may change them while the plan stays."""

    trace: tuple[Save, ...]
    steps: tuple[Step, ...]  # one for each save, and one for the end

    @cached_property
    def derivations(self) -> int:
        return sum(save.formula is not None for save in self.trace)

    def _cells(self) -> Iterator[tuple[int, str, str, str]]:
        """The number of each save that has an action, its stored form, its restore and the action's time."""
        for when, step in enumerate(self.steps):
            at = "end" if step.kind is None else str(when)
            if step.kind is Kind.CAST:
                yield when, "nothing", "cast the parameter", at
            for action in step.actions:
                if isinstance(action, Approve):
                    continue
                if isinstance(action, Derive):
                    origins = ", ".join(map(str, action.origins))
                    cells = ("nothing", f"derive from {origins}") if origins else ("one repeat", "repeat")
                    yield from ((number, *cells, at) for number, _ in action.guard)
                    continue
                for buffer in action.buffers:
                    values, lead = buffer.values, action.guard[buffer.lead][0]
                    form = f"exact: {buffer.reason}" if buffer.reason else buffer.form
                    form += f", start {values.start:.2g}, cap {values.cap:.2g}" if values else ""
                    for restore in buffer.restores:
                        number = action.guard[restore.member][0]
                        yield number, form if number == lead else f"with {lead}", restore.how.value, at

    def __str__(self) -> str:
        cells = {number: rest for number, *rest in self._cells()}
        rows = [("save", "module", "consumer", "stored as", "restore", "at")]
        for save in self.trace:
            why = "held elsewhere" if save.kind is Kind.ACTIVATION else save.kind.value
            rest = cells.get(save.number, (f"exact: {why}", How.KEEP.value, ""))
            rows.append((str(save.number), save.place[0], save.consumer.name if save.consumer else "", *rest))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
