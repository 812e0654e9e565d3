"""Runs the planner's actions: it puts a stored form in the place of each handle's tensor.

If anything fails, the handles that are not replaced yet still hold their tensors.
"""

from collections.abc import Sequence
from typing import Protocol

from comet.capture.graph.consumers import LayerObserver
from comet.capture.handle import Activation
from comet.capture.storage import SavedStorage
from comet.planning.actions import Derive, Store
from comet.planning.sites import Form, Site
from comet.runtime.derive import DerivedObserver, Deriver
from comet.runtime.forms.kept import Kept
from comet.runtime.sender import Sender
from comet.runtime.store import StoredObserver, Storer


class Observer(LayerObserver, StoredObserver, DerivedObserver, Protocol):
    """Watches the steps that a policy wants measured."""


class Runner(Protocol):
    """The executor, or the queue that a budget puts in front of it."""

    sites: list[Site]  # of the pass, which this adds to

    def run(self, action: Store | Derive, storage: SavedStorage) -> object: ...

    def is_done_at_once(self, action: Store, handle: Activation) -> bool:
        """Whether `run` needs the values only until the device has encoded them."""

    def count(self, sites: list[Site]) -> object:
        """Takes sites that a compiled graph keeps itself. A budget counts them while the result is alive."""

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        """Finds a place for an exact tensor that no handle holds, if the pass uses the offload tier."""


class Executor:
    """Serves one forward pass."""

    def __init__(self, storer: Storer, deriver: Deriver, sender: Sender | None) -> None:
        """With a `sender`, whatever is stored goes on to the offload tier."""
        self.sites: list[Site] = []
        self._storer, self._deriver, self._sender = storer, deriver, sender

    def run(
        self, action: Store | Derive, storage: SavedStorage
    ) -> tuple[Sequence[Site], SavedStorage | None]:
        """Returns the new sites, and the storage whose bytes they stand for, unless nothing is stored."""
        if (lead := storage.handles[0]).device.is_gpu:
            for handle in storage.handles:
                handle.device.borrow(handle.held)
            with lead.device.active():
                sites, stored = self._replace(action, storage)
        else:
            sites, stored = self._replace(action, storage)
        if storage.is_held or not storage.is_new:
            for site in sites:
                site.raw_bytes = site.raw_bytes if storage.is_new else 0
                site.held = storage.is_held and site.form is not Form.EXACT
        if self._sender is not None and stored is not None:
            self._sender.send_stored(stored, sites[0])
        self.sites += sites
        return sites, stored

    def _replace(
        self, action: Store | Derive, storage: SavedStorage
    ) -> tuple[Sequence[Site], SavedStorage | None]:
        if isinstance(action, Store):
            return self._storer.store(action, storage), storage
        if (repeat := action.first_repeat) is None:
            return [self._deriver.derive(action, storage)], None
        # The part that the rest repeats becomes a save of its own, and the only source.
        lead, expression = storage.handles[0], storage.expression
        assert expression is not None
        first = Activation(lead.held.as_strided(*repeat.views[0]), lead.number, lead.place, lead.device)
        expression.sources.append(first)
        expression.term[1].append(first)
        own = SavedStorage([first], storage.extras)
        site = self._deriver.derive(action, storage, lambda: self._storer.store(repeat, own)[0])
        site.sources = ("its first repeat",)
        return [site], own

    def is_done_at_once(self, action: Store, handle: Activation) -> bool:
        return self._storer.is_direct(action.buffers, handle)

    def count(self, sites: list[Site]) -> None:
        self.sites += sites

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        return self._sender is not None and self._sender.send_exact([kept], number, site, True) is not None
