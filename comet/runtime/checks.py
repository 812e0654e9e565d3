"""Says when to compare a dropped tensor with what backward will compute in its place.

An edit through `.data` changes no version, so only a comparison finds one. Comparing every tensor in every
step would cost as much as dropping them saves.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from weakref import ref

from torch import Tensor

from comet.planning.sites import Place, Site
from comet.rules.reasons import Reason
from comet.runtime.forms.derived import Derived

_EDITED = (
    "a tensor that {} saves is not what the ops before it give: it was edited in a way that autograd does "
    "not see, as through `.data`, or rounding has spoilt it. comet had been computing it again from those "
    "ops, so the latest steps' gradients may have been off. From now on the tensor is stored."
)


class SpotChecks:
    """A thorough pass checks every tensor. Any other checks those that are new, and one more in turn."""

    def __init__(self) -> None:
        self.has_trusted = False  # a check has been left out
        self._turns: dict[Hashable, int] = {}  # the pass in which each is next checked
        self._pass = self._last_turn = 0

    def begin_pass(self, is_thorough: bool) -> None:
        self._pass += 1
        if is_thorough:
            self.forget()

    def forget(self) -> None:
        self._turns, self._last_turn = {}, 0

    def is_due(self, key: Hashable, is_familiar: bool = True) -> bool:
        if self._turns.get(key, 0) > self._pass and is_familiar:
            self.has_trusted = True
            return False
        if self._turns.get(key, 0) <= self._pass:
            self._turns[key] = self._last_turn = max(self._last_turn, self._pass) + 1
        return True


@dataclass
class Derivations:
    """The checks of one compressor's derived tensors."""

    warn: Callable[[str], None]
    refused: set[Place]  # where a check has failed
    checks: SpotChecks = field(default_factory=SpotChecks)

    def take_check(self, derived: ref[Derived], site: Site, is_wrong: Tensor) -> None:
        if not is_wrong.item():
            if (alive := derived()) is not None:
                alive.original = None
            return
        self.refused.add((site.module, site.occurrence))
        site.keep_exact(Reason.EDITED, site.stored_bytes + site.raw_bytes)
        if self.checks.has_trusted:
            self.checks.forget()  # other layers may have the same edit
            self.warn(_EDITED.format(site.module or "the model"))
