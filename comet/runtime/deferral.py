"""Under a budget, a storage that a forward pass is done with stays exact until the ledger needs its bytes.

The tracer and the replay see no difference, so the same plans serve whatever the budget is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import ref

from comet import internals
from comet.codec.statistics import is_freed
from comet.planning.buffers import lay_out
from comet.planning.plan import Buffer
from comet.planning.sites import FITS, Site
from comet.planning.trace import Consumer
from comet.runtime.deriver import Derivations
from comet.runtime.executor import Executor
from comet.runtime.handle import SPARED, Activation, Geometry, Provenance
from comet.runtime.kept import Kept
from comet.runtime.ledger import Charge, Ledger, Pool, departure
from comet.runtime.sender import Sender, Sent
from comet.runtime.storer import Storer, described


class _Deferred(Charge):
    """Its handles own it. It drops the storer once it has shrunk, since a measured step's leads to nodes."""

    __slots__ = ("flags", "handles", "number", "provenance", "size", "storer")
    storer: "DeferringStorer | None"
    handles: list[ref[Activation]]
    number: int  # of its first save
    size: int  # of the storage, which a later charge for the same one may have taken over
    provenance: Provenance | None  # if it can be derived
    flags: tuple[bool, bool]  # whether it is new, and whether it is held

    def shrink(self) -> None:
        if (storer := self.storer) is not None:
            self.storer = None
            storer.commit(self)


class DeferringStorer(Storer):
    defers = True

    def __init__(self, executor: Executor, derivations: Derivations, ledger: Ledger) -> None:
        """A measured step defers nothing, since the policy must see every site compressed."""
        super().__init__(executor, derivations)
        self._ledger, self._is_eager = ledger, ledger.is_eager or executor.observer is not None
        self._tab, self.account = ledger.open(executor.sites)
        self.account.is_eager = self._is_eager
        # Dropping a tensor that is read through a norm's input frees nothing until that has been encoded.
        self._riders: dict[int, list[ref[_Deferred]]] = {}  # by the number of that input's save
        self._latest: dict[int, ref[_Deferred]] = {}  # by the key of its storage

    def derive(
        self,
        handles: list[Activation],
        consumers: tuple[Consumer, ...],
        views: tuple[Geometry, ...],
        nbytes: int,
        is_new: bool,
        is_held: bool,
    ) -> bool:
        provenance = handles[0].provenance
        with handles[0].device.active():
            site = self.deriver.derive(handles, consumers, views, nbytes, only_decide=True)
        if site is None:
            return False
        assert provenance is not None and provenance.approval is not None
        rides = provenance.approval.decision.gate is not None
        pool = Pool.LOSSY if rides or provenance.first_repeat else Pool.LOSSLESS
        charge = self._defer(handles, site, pool, provenance, (is_new, is_held))
        if self._is_eager or (rides and provenance.origins[0].gate is None):
            charge.shrink()
        elif rides:
            self._riders.setdefault(provenance.origins[0].number, []).append(ref(charge))
        else:
            self._ledger.offer(charge)
        self._ledger.make_room()
        return True

    def encode(
        self, buffers: Sequence[Buffer], handles: list[Activation], nbytes: int, is_new: bool, is_held: bool
    ) -> None:
        last = buffers[-1]
        site = Site.at(handles[last.lead].place, last.consumers, last.span.shape, nbytes)
        is_lossy = any(buffer.values is not None and not buffer.reason for buffer in buffers)
        charge = self._defer(
            handles, site, Pool.LOSSY if is_lossy else Pool.LOSSLESS, None, (is_new, is_held)
        )
        if self._is_eager or all(buffer.reason for buffer in buffers):
            charge.shrink()
        else:
            self._ledger.offer(charge)
        self._ledger.make_room()

    def count(self, sites: list[Site]) -> object:
        super().count(sites)
        charge = Charge(self._tab, Pool.FINAL, sum([site.stored_bytes for site in sites]))
        self._ledger.make_room()
        return charge

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        if (sender := self.executor.sender) is None:
            return False
        kept.charge = charge = Charge(self._tab, Pool.FINAL, kept.tensor.nbytes)
        self._ledger.offer_to_tier(charge, partial(_send_kept, sender, ref(kept), number, site), True)
        self._ledger.make_room()
        return True

    def _defer(
        self,
        handles: list[Activation],
        site: Site,
        pool: Pool,
        provenance: Provenance | None,
        flags: tuple[bool, bool],
    ) -> _Deferred:
        charge = _Deferred(self._tab, pool, site.raw_bytes)
        charge.storer, charge.handles, charge.number = self, list(map(ref, handles)), handles[0].number
        charge.provenance, charge.flags, charge.size = provenance, flags, site.raw_bytes
        key = internals.storage_key(handles[0].held.untyped_storage())
        if not flags[0] and key in self._latest:
            self._take_over(self._latest[key](), charge)
        self._latest[key] = ref(charge)
        site.stored_bytes, site.raw_bytes, site.reason = site.raw_bytes, site.raw_bytes * flags[0], FITS
        self.account.spared[charge.number] = site, pool
        for handle in handles:
            handle.charge = charge
            handle.replace(SPARED, (handle.tensor, handle.version))
        self._retire(handles, site.name)
        return charge

    def _take_over(self, earlier: _Deferred | None, charge: _Deferred) -> None:
        """A storage that is saved again while it is still exact counts once, and shrinks as a whole."""
        if earlier is not None and earlier.storer is not None:
            earlier.move(earlier.pool, 0)
            self.account.spared[earlier.number][0].stored_bytes = 0
            self._riders.setdefault(charge.number, []).append(ref(earlier))

    def commit(self, charge: _Deferred) -> None:
        """Gives the handles their tensors back, and stores them as their consumers require by now."""
        handles = [handle for reference in charge.handles if (handle := reference()) is not None]
        provenance, charge.provenance = charge.provenance, None
        if not (handles and handles[0].restore[0].untyped_storage().nbytes()):  # it has been freed in place
            charge.move(Pool.FINAL, 0)
            return
        for handle in handles:
            for reference in self._riders.pop(handle.number, ()):
                if (rider := reference()) is not None:
                    rider.shrink()
        for handle in handles:
            handle.tensor, handle.restore = handle.restore[0], None
            self.waiting[handle.number] = ref(handle)
        executor, ledger, account, device = self.executor, self._ledger, self.account, handles[0].device
        before, (consumers, views) = len(executor.sites), described(handles)
        flights = device.window.added
        stored: list[tuple[list[ref[Activation]], Site]] = []
        executor.after_store = lambda saves, site: stored.append((list(map(ref, saves)), site))

        # After a change in place to an origin, the tensor is stored itself.
        if provenance is not None and not any(map(_has_changed, provenance.origins)):
            handles[0].provenance = provenance
            super().derive(handles, consumers, views, charge.size, *charge.flags)
        if handles[0].number in self.waiting:
            super().encode(lay_out(consumers, views), handles, charge.size, *charge.flags)

        sites = executor.sites[before:]
        del account.spared[charge.number]
        if charge.pool is Pool.LOSSY:
            account.coded.extend(sites)
        send = None if executor.sender is None or not stored else partial(_send, executor.sender, stored)
        recount = partial(_recount, ledger, ref(charge), sites, send)
        if device.window.added > flights:
            charge.move(Pool.IN_FLIGHT, 2 * charge.size)
            ledger.expect(partial(recount, device.window.mark()))
        else:
            recount(None)


def _has_changed(origin: Activation) -> bool:
    if origin.tensor is None and origin.stored is SPARED:
        return internals.version(origin.restore[0]) != origin.version or is_freed(origin.restore[0])
    return origin.is_stale()


def _send(sender: Sender, stored: list[tuple[list[ref[Activation]], Site]]) -> Sent:
    sent: Sent = []
    for references, site in stored:
        sent += sender.send_stored([handle for each in references if (handle := each()) is not None], site)
    return sent


def _send_kept(sender: Sender, reference: ref[Kept], number: int, site: Site) -> Sent:
    return [] if (kept := reference()) is None else [sender.send_exact([kept], number, site, True)]


def _recount(
    ledger: Ledger,
    reference: ref[_Deferred],
    sites: list[Site],
    send: Callable[[], Sent] | None,
    wait: Callable[[], None] | None,
) -> None:
    if wait is not None:
        wait()
    if (charge := reference()) is None:
        return
    charge.move(Pool.FINAL, sum([site.stored_bytes for site in sites]))
    if send is not None and any(site.waiting_bytes for site in sites):  # it has been sent already
        departure(charge, send())()
    elif send is not None:
        ledger.offer_to_tier(charge, send)
