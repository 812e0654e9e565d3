"""Runs a Derive action: drops a storage, and checks that its formula gives it (invariant 9)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Protocol
from weakref import ref

from torch import Tensor

from comet.capture.handle import Activation, Perturbation
from comet.capture.storage import SavedStorage
from comet.planning.actions import Derive
from comet.planning.sites import Form, Place, Site
from comet.rules.derivable import DERIVABLE
from comet.rules.reasons import Reason
from comet.rules.requirements import Values
from comet.runtime.checks import SpotChecks
from comet.runtime.forms.copies import SharedCopies
from comet.runtime.forms.derived import Derived, differs

_EDITED = (
    "a tensor that {} saves is not what the ops before it give: it was edited in a way that autograd does "
    "not see, as through `.data`, or rounding has spoilt it. comet had been computing it again from those "
    "ops, so the latest steps' gradients may have been off. From now on the tensor is stored."
)


class DerivedObserver(Protocol):
    def derived(
        self,
        handles: list[Activation],
        readers: list[Activation],
        sources: Sequence[Activation],
        exact: Tensor,
    ) -> tuple[Callable[[Tensor], None] | None, int]: ...


@dataclass
class Derivations:
    """What one compressor's forward passes share."""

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


@dataclass
class Deriver:
    """Serves one forward pass."""

    shared: Derivations
    copies: SharedCopies
    observer: DerivedObserver | None
    rehearsal: (
        Perturbation  # which shows an observer the errors that sources will have once they stop waiting
    )

    def derive(
        self,
        action: Derive,
        storage: SavedStorage,
        store_source: Callable[[], Site] | None = None,
    ) -> Site:
        """If the storage has its source within itself, `store_source` stores that, and gives the site."""
        expression, handles = storage.expression, storage.handles
        place, device = handles[0].place, handles[0].device
        assert expression is not None
        derived, sample_bytes = Derived(action.formula, expression, device, self.copies), 0
        if is_checked := self.shared.checks.is_due((place, action.formula.ops), storage.is_familiar):
            sample_bytes = self._check(derived, action, handles)
        if store_source is not None:
            site = store_source()
        else:
            shape = tuple(action.views[0][0])
            name, nbytes = Site.name_at(place, action.names[0]), expression.nbytes + sample_bytes
            site = Site(
                name,
                *place,
                action.names,
                shape,
                prod(shape),
                action.nbytes,
                nbytes,
                Form.DERIVED,
                storage.sources,
            )
        for handle, use in zip(handles, action.uses, strict=True):
            handle.replace(derived, use)
        if is_checked and derived.original is not None:
            take = partial(self.shared.take_check, ref(derived), site)
            device.when_known(derived.original.is_wrong, action.nbytes, take)
        return site

    def _check(self, derived: Derived, action: Derive, handles: list[Activation]) -> int:
        """Compares the formula's result with the tensor, and tells a measured step's observer of both.
        Returns the bytes that the observer holds for it.
        """
        formula = action.formula
        whole = handles[0].held.as_strided(formula.shape, formula.strides, 0)
        has_norm = any("norm" in DERIVABLE[op].kind for op in formula.ops)
        derived.keep_original(whole, handles[0].version, differs(derived.evaluate(None), whole, has_norm))
        if self.observer is None:
            return 0
        pairs = zip(handles, action.consumers, strict=True)
        readers = [handle for handle, found in pairs if isinstance(found.requirement, Values)]
        sources = [derived.sources[index] for index in action.lossy]
        derived.watcher, nbytes = self.observer.derived(handles, readers, sources, whole)
        derived.rehearsal = self.rehearsal
        return nbytes
