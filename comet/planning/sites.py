"""The record of one forward pass, which is all that policies and reports see of it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import NamedTuple

from comet.rules.reasons import Reason

Place = tuple[str, int]
"""A module's name, and how many saves that are not small it had made before in the same pass."""

CALLS = ".>"
"""Joins a caller's name to that of a module which it calls and which is not its child."""

SMALL_TENSORS, OTHER_TENSORS, CAST_WEIGHT = UNCHARGED = "small tensors", "other tensors", "autocast.weight"
"""These stand for the consumers of the sites that no action stores."""


class Form(str, Enum):
    """How a site is stored. The values are the report's words, which users' programs may read."""

    EXACT = "exact"
    VALUES = "values"
    LOGARITHM = "logarithm"
    PROBABILITIES = "probabilities"
    ATANH = "atanh"
    LOGIT = "logit"
    GATE = "gate"
    LOSSLESS = "lossless"
    # No values are stored in these forms.
    NOTHING = "nothing"
    DERIVED = "computed again"
    CAST = "cast again"
    RECOMPUTED = "checkpointed"


def layer_of(module: str) -> str:
    """The module's name, with a star for each index, which repeated layers share."""
    return ".".join("*" if part.isdigit() else part for part in module.split("."))


@dataclass(slots=True)
class Site:
    """One stored piece of memory. Its name is the same in every step, and a policy's state refers to it."""

    name: str
    module: str
    occurrence: int
    consumers: tuple[str, ...]  # each op.slot; the first names the site
    shape: tuple[int, ...]
    values: int
    raw_bytes: int
    stored_bytes: int = 0
    form: Form = Form.EXACT
    sources: Sequence[str] = ()  # the names of the sites that it is derived from
    reason: Reason | None = None  # why it is exact
    detail: str = ""  # the dtype or the op that the reason names
    bound: float | None = None  # the widest of its streams', in `unit`s
    unit: str = ""  # empty for an absolute bound

    # For values that a policy chooses a bound for, the rules' terms; `start` is 0 for all others.
    start: float = 0.0
    cap: float = 0.0
    multiple: float = 0.0  # in use; 0 while the values stay exact
    known: bool = True
    terminal: bool = False
    is_source: bool = False

    held: bool = False  # it was compressed at the end of the pass, while the caller still held it
    # If its exact values wait in the offload tier, their bytes. The fields above then tell the policy and the
    # budget how it would have been stored.
    waiting_bytes: int | None = None
    offloaded_bytes: int = 0  # of its storage, that have left the device

    @staticmethod
    def name_at(place: Place, consumer: str) -> str:
        return f"{place[0]}:{consumer}#{place[1]}"

    @classmethod
    def at(cls, place: Place, consumers: tuple[str, ...], shape: tuple[int, ...], raw_bytes: int) -> "Site":
        return cls(cls.name_at(place, consumers[0]), *place, consumers, shape, math.prod(shape), raw_bytes)

    @property
    def is_lossy(self) -> bool:
        return bool(self.multiple) and self.waiting_bytes is None

    @property
    def explanation(self) -> str:
        return "" if self.reason is None else self.reason.value.format(self.detail)

    def keep_exact(self, reason: Reason, stored_bytes: int) -> None:
        self.form, self.reason, self.stored_bytes = Form.EXACT, reason, stored_bytes
        self.sources, self.unit, self.multiple = (), "", 0

    def as_stored(self) -> "Site":
        """What the step has really done with it."""
        if (nbytes := self.waiting_bytes) is None:
            return self
        reason = self.reason or Reason.MEASURING
        return replace(
            self, stored_bytes=nbytes, form=Form.EXACT, reason=reason, bound=None, unit="", multiple=0
        )

    @property
    def is_stream(self) -> bool:
        return self.form not in (Form.EXACT, Form.NOTHING, Form.DERIVED, Form.CAST, Form.RECOMPUTED)

    @property
    def layer(self) -> str:
        return layer_of(self.module)

    @property
    def is_region_input(self) -> bool:
        """Whether a checkpointed region is computed again from it."""
        return "checkpoint.input" in self.consumers

    @property
    def role(self) -> str:
        """Shared by the sites that have the same place in repeated blocks."""
        width = self.shape[1] if len(self.shape) > 3 else ""
        return f"{self.layer}:{self.consumers[0]}#{min(self.occurrence, 15)}/{width}"


def values_in(sites: Iterable[Site]) -> int:
    return sum(site.values for site in sites)


class Scope(IntEnum):
    """What a policy's guarantee allows to be derived."""

    REPEATS = 0  # which have the error of the one that is stored
    ONE_SOURCE = 1  # a layer's input with one lossy source, so that the layer's closed form still holds
    ALL = 2


class Choice(NamedTuple):
    """A policy's bound for a site: a multiple of the rule's scale, or 0 to keep it exact, and limits."""

    multiple: float
    abs_error: float | None = None
    rel_error: float | None = None
    waits: bool = False  # the bound is not to be trusted yet, so the values stay exact if the tier has room
