"""Runs the planner's actions: it puts a stored form in the place of each handle's tensor.

If anything fails, the handles that are not replaced yet still hold their tensors.
"""

from functools import partial
from math import prod
from weakref import ref

from comet.capture.handle import Activation
from comet.capture.storage import SavedStorage
from comet.planning.actions import Derive, Store
from comet.planning.planner import store
from comet.planning.sites import Form, Site
from comet.rules.derivable import DERIVABLE, KERNEL_OUTPUTS
from comet.runtime.checks import Derivations
from comet.runtime.forms.derived import Derived, MisshapenError, Original, differs
from comet.runtime.forms.kept import Kept
from comet.runtime.store import Storer

_Outcome = tuple[list[Site], SavedStorage | None]
"""An action's sites, and the storage whose bytes they stand for, unless nothing is stored."""


class Executor:
    """Serves one forward pass."""

    def __init__(self, storer: Storer, derivations: Derivations, offloads: bool) -> None:
        """If it `offloads`, whatever is stored goes on to the offload tier."""
        self.sites: list[Site] = []
        self._storer, self._derivations = storer, derivations
        self._sender = storer.sender if offloads else None

    def run(self, action: Store | Derive, storage: SavedStorage) -> None:
        sites, stored = self._execute(action, storage)
        if self._sender is not None and stored is not None:
            self._sender.send_stored(stored, sites[0])

    def is_done_at_once(self, action: Store, handle: Activation) -> bool:
        """Whether `run` needs the values only until the device has encoded them."""
        return self._storer.is_direct(action, handle)

    def count(self, sites: list[Site]) -> object:
        """Takes sites that a compiled graph keeps itself. A budget counts them while the result is alive."""
        self.sites += sites
        return None

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        """Finds a place for an exact tensor that no handle holds, if the pass uses the offload tier."""
        return self._sender is not None and self._sender.send_exact([kept], number, site, True) is not None

    def _execute(self, action: Store | Derive, storage: SavedStorage) -> _Outcome:
        device = storage.handles[0].device
        if not device.is_gpu:
            sites, stored = self._replace(action, storage)
        else:
            for handle in storage.handles:
                handle.device.borrow(handle.held)
            with device.active():
                sites, stored = self._replace(action, storage)
        for site in sites if storage.is_held or not storage.is_new else ():
            site.raw_bytes = site.raw_bytes if storage.is_new else 0
            site.held = storage.is_held and site.form is not Form.EXACT
        self.sites += sites
        return sites, stored

    def _replace(self, action: Store | Derive, storage: SavedStorage) -> _Outcome:
        if isinstance(action, Store):
            return self._storer.store(action, storage), storage
        expression, lead, repeat, stored = storage.expression, storage.handles[0], action.first_repeat, None
        assert expression is not None
        if repeat is not None:
            # The part that the rest repeats becomes a save of its own, and the only source.
            first = Activation(lead.held.as_strided(*repeat.views[0]), lead.number, lead.place, lead.device)
            expression.sources.append(first)
            expression.term[1].append(first)
            stored = SavedStorage([first], storage.extras)
        derived = Derived(action.formula, expression, lead.device, self._storer.copies)
        nbytes = expression.nbytes
        key = lead.place, action.formula.ops, action.formula.version
        if self._derivations.checks.is_due(key, storage.is_familiar):
            try:
                nbytes += self._check(derived, action, storage.handles)
            except MisshapenError:
                self._derivations.refused.add(lead.place)
                return self._storer.store(
                    store(action.consumers, action.views, action.nbytes), storage
                ), storage
        if repeat is not None and stored is not None:
            (site,) = self._storer.store(repeat, stored)
            site.sources = ("its first repeat",)
        else:
            name, shape = Site.name_at(lead.place, action.names[0]), tuple(action.views[0][0])
            site = Site(
                name, *lead.place, action.names, shape, prod(shape), action.nbytes, nbytes, Form.DERIVED
            )
            site.sources = storage.sources
        for handle, use in zip(storage.handles, action.uses, strict=True):
            handle.replace(derived, use)
        if derived.original is not None:
            take = partial(self._derivations.take_check, ref(derived), site)
            lead.device.when_known(derived.original.is_wrong, action.nbytes, take)
        return [site], stored

    def _check(self, derived: Derived, action: Derive, handles: list[Activation]) -> int:
        """Compares the formula's result with the tensor (invariant 9), and tells a measured step's observer
        of both. Returns the bytes that the observer holds for it.
        """
        formula, observer = action.formula, self._storer.observer
        whole = handles[0].held.as_strided(formula.shape, formula.strides, 0)
        # Another library's kernel rounds in its own way, as much as a norm's cancelling terms do.
        has_norm = any("norm" in DERIVABLE[op].kind or op in KERNEL_OUTPUTS for op in formula.ops)
        derived.original = Original(whole, handles[0].version, differs(derived.try_out(), whole, has_norm))
        if observer is None:
            return 0
        derived.watcher, nbytes = observer.derived(action, handles, derived.sources, whole)
        derived.rehearsal = self._storer.rehearsal
        return nbytes
