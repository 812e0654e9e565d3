"""Takes each storage that a forward pass is done with, and has it derived or encoded at once."""

from collections.abc import Sequence
from weakref import ref

from comet import internals
from comet.planning.buffers import lay_out
from comet.planning.geometry import View
from comet.planning.plan import Buffer
from comet.planning.sites import Site
from comet.planning.trace import CHANGED, Consumer, consumer
from comet.rules.requirements import Exact
from comet.rules.table import LAYER_INPUT
from comet.runtime.consumers import consumer_in
from comet.runtime.deriver import Derivations, Deriver
from comet.runtime.executor import Executor
from comet.runtime.handle import Activation, Geometry
from comet.runtime.kept import Kept


def consumer_of(handle: Activation) -> Consumer:
    """A save stays exact if its consumer was never found, or if its tensor has changed since."""
    if handle.consumer is not None and not handle.is_stale():
        return handle.consumer
    required = CHANGED if handle.is_stale() else Exact(handle.reason or "its consumer was not found")
    return consumer(handle.consumer.name if handle.consumer else "?", handle.held.dtype, required, True)


def described(handles: Sequence[Activation]) -> tuple[tuple[Consumer, ...], tuple[View, ...]]:
    return tuple(map(consumer_of, handles)), tuple([View.of(handle.held) for handle in handles])


class Storer:
    """Serves one forward pass. It holds no node, so a handle may refer to it (invariant 8).

    Its methods take the saves of one storage, which has `nbytes`. Unless the storage `is_new`, it has been
    dropped or encoded before, and the report counts it once. If it `is_held`, the caller still has it.
    """

    defers = False  # it may keep a tensor, and encode it later

    def __init__(self, executor: Executor, derivations: Derivations) -> None:
        self.executor, self.deriver = executor, Deriver(derivations, executor)
        # The activations that have yet to be stored, held weakly since a graph may be dropped.
        self.waiting: dict[int, ref[Activation]] = {}

    def approve(self, lead: Activation) -> bool:
        """Approves deriving a convolution's input before the op has run, and so before its consumer can be
        found. The origins are then encoded before the op's peak.
        """
        if (x := lead.tensor) is None or internals.version(x) != lead.version:
            return False
        expected = (
            *filter(None, [lead.consumer]),
            consumer_in((*LAYER_INPUT, x.dtype, x.ndim, True, True, 0.0, ()), "", False).consumer,
        )
        with lead.device.active():
            return self.deriver.approve(lead, expected, x.untyped_storage().nbytes(), True)

    def derive(
        self,
        handles: list[Activation],
        consumers: tuple[Consumer, ...],
        views: tuple[Geometry, ...],
        nbytes: int,
        is_new: bool,
        is_held: bool,
    ) -> bool:
        """Returns whether the storage was dropped."""
        device = handles[0].device
        before = len(self.executor.sites) if is_held or not is_new else None
        if device.is_gpu:
            with device.active():
                device.borrow(handles[0].held)
                site = self.deriver.derive(handles, consumers, views, nbytes)
        else:
            site = self.deriver.derive(handles, consumers, views, nbytes)
        if site is None:
            return False
        self._retire(handles, site.name)
        if before is not None:
            self._mark(before, is_new, is_held)
        return True

    def encode(
        self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int, is_new: bool, is_held: bool
    ) -> None:
        device, store, sites = handles[0].device, self.executor.store, self.executor.sites
        for handle in handles:
            if handle.gate is not None and handles[0] is not handles[-1]:  # the others need it without gaps
                others = [other for other in handles if other is not handle]
                Storer.encode(self, lay_out(*described([handle])), [handle], nbytes, is_new, is_held)
                Storer.encode(self, lay_out(*described(others)), others, nbytes, False, is_held)
                return
        before = len(sites) if is_held or not is_new else None
        if device.is_gpu:
            with device.active():
                device.borrow(handles[0].held)
                store(buffers, handles, nbytes)
        else:
            store(buffers, handles, nbytes)
        self._retire(handles, sites[-1].name)
        if before is not None:
            self._mark(before, is_new, is_held)

    def take(
        self, buffers: Sequence[Buffer], handle: Activation, nbytes: int, is_new: bool, is_held: bool
    ) -> None:
        """Encodes a tensor that a compiled graph is done with."""
        self.waiting[handle.number] = ref(handle)
        self.encode(buffers, [handle], nbytes, is_new, is_held)

    def count(self, sites: list[Site]) -> object:
        """Takes sites that a compiled graph keeps itself. A budget counts them while the result is alive."""
        self.executor.sites += sites
        return None

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        """Finds a place for an exact tensor that no handle holds, if the pass uses the offload tier."""
        sender = self.executor.sender
        if sender is None or self.executor.after_store is None:
            return False
        return sender.send_exact([kept], number, site, True) is not None

    def _mark(self, first: int, is_new: bool, is_held: bool) -> None:
        for site in self.executor.sites[first:]:
            site.raw_bytes *= is_new
            site.held = is_held and site.form != "exact"

    def _retire(self, handles: list[Activation], name: str) -> None:
        for handle in handles:
            del self.waiting[handle.number]
            for names in handle.followers:
                names += [name] * (name not in names)
