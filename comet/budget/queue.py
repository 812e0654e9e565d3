"""The executor under a budget, which holds each action back until the ledger needs its bytes.

The recorder and the planner see no difference, so a budget never changes what a save requires (invariant 15).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import ref

from comet import internals
from comet.budget.ledger import Entry, Ledger, Pool, departure
from comet.capture.graph.hazards import Hazards
from comet.capture.handle import Activation
from comet.capture.storage import Extras, SavedStorage
from comet.codec.statistics import is_freed
from comet.planning.actions import Derive, Store
from comet.planning.planner import store
from comet.planning.requirement import final_consumer
from comet.planning.sites import Site
from comet.planning.trace import Remarks
from comet.rules.reasons import Reason
from comet.runtime.checks import Derivations
from comet.runtime.executor import Executor
from comet.runtime.forms.kept import Kept
from comet.runtime.sender import Sender, Sent
from comet.runtime.store import Storer


class _WeakStorage:
    """A storage whose handles may go, since they own the entry that leads here."""

    def __init__(self, storage: SavedStorage) -> None:
        self.references = list(map(ref, storage.handles))
        extras = {x.number: storage.extras[x.number] for x in storage.handles if x.number in storage.extras}
        self._rest = replace(storage, handles=[], extras=extras)

    def get(self) -> SavedStorage:
        return replace(self._rest, handles=[handle for each in self.references if (handle := each())])


@dataclass(slots=True)
class _Work:
    action: Store | Derive
    storage: _WeakStorage
    number: int  # of its first save
    hazards: int  # how many were known when it was planned
    earlier: ref[Entry] | None = None  # the entry for earlier saves of the same memory


def _pool_of(action: Store | Derive) -> Pool:
    if isinstance(action, Derive):
        return Pool.LOSSY if action.first_repeat else Pool.LOSSLESS
    return Pool.LOSSY if any(buffer.values for buffer in action.buffers) else Pool.LOSSLESS


def _taken_over(reference: ref[Entry], site: Site) -> Entry | None:
    """A storage that is saved again while it is still exact counts once, and shrinks as a whole."""
    if (earlier := reference()) is None or earlier.pool > Pool.LOSSY:
        return None
    earlier.move(earlier.pool, 0)
    site.stored_bytes = 0
    return earlier


class ActionQueue(Executor):
    """Serves one forward pass. Another thread's pass may make room by running this one's actions."""

    def __init__(
        self, storer: Storer, derivations: Derivations, ledger: Ledger, hazards: Hazards, is_eager: bool
    ) -> None:
        """If it `is_eager` it holds nothing back, as when the policy must see every site compressed."""
        super().__init__(storer, derivations, offloads=True)
        self._ledger, self._hazards = ledger, hazards
        self._owner, self.account = ledger.open(self.sites, is_eager)
        self._latest: dict[int, tuple[ref[Entry], Site]] = {}  # by the key of its storage

    def run(self, action: Store | Derive, storage: SavedStorage) -> None:
        handles = storage.handles
        key = internals.storage_key(handles[0].held.untyped_storage())
        site = Site.at(handles[action.lead].place, action.names, tuple(action.views[action.lead][0]), 0)
        site.raw_bytes = action.nbytes if storage.is_new else 0
        site.keep_exact(Reason.FITS, action.nbytes)
        work = _Work(action, _WeakStorage(storage), handles[0].number, self._hazards.count)
        with self._ledger.lock:
            pool = _pool_of(action)
            if not storage.is_new and key in self._latest and (earlier := _taken_over(*self._latest[key])):
                work.earlier, pool = ref(earlier), max(pool, earlier.pool)
            entry = Entry(self._owner, pool, action.nbytes, partial(self._commit, work))
            self.account.queued[work.number], self._latest[key] = (site, pool), (ref(entry), site)
            for handle in handles:
                handle.entry = entry
            is_final = isinstance(action, Store) and all(buffer.exact for buffer in action.buffers)
            if self.account.is_eager or (is_final and work.earlier is None):
                entry.shrink()
            else:
                self._ledger.offer(entry)
            self._ledger.make_room()

    def is_done_at_once(self, action: Store, handle: Activation) -> bool:
        return False

    def count(self, sites: list[Site]) -> object:
        with self._ledger.lock:
            self.sites += sites
            entry = Entry(self._owner, Pool.FINAL, sum(site.stored_bytes for site in sites))
            self._ledger.make_room()
        return entry

    def hold(self, kept: Kept, number: int, site: Site) -> bool:
        if self._sender is None:
            return False
        with self._ledger.lock:
            kept.entry = entry = Entry(self._owner, Pool.FINAL, kept.tensor.nbytes)
            self._ledger.offer_to_tier(
                entry, partial(_send_kept, self._sender, ref(kept), number, site), True
            )
            self._ledger.make_room()
        return True

    def _commit(self, work: _Work, entry: Entry) -> None:
        """Runs the action, and counts what it has left."""
        storage = work.storage.get()
        if not storage.handles or is_freed(storage.handles[0].tensor):
            entry.move(Pool.FINAL, 0)
            return
        if work.earlier is not None and (earlier := work.earlier()) is not None:
            earlier.shrink()
        window = storage.handles[0].device.window
        pending = window.added
        sites, stored = self._execute(self._still_valid(work, storage), storage)
        del self.account.queued[work.number]
        if entry.pool is Pool.LOSSY:
            self.account.coded.extend(sites)
        send = None
        if self._sender is not None and stored is not None:
            extras = {n: Extras(shortcut=each.shortcut) for n, each in stored.extras.items() if each.shortcut}
            weak = _WeakStorage(SavedStorage(stored.handles, extras, is_source=stored.is_source))
            send = partial(_send_stored, self._sender, weak, sites[0])
        recount = partial(_recount, self._ledger, ref(entry), sites, send)
        if window.added > pending:
            entry.move(Pool.IN_FLIGHT, 2 * work.action.nbytes)
            self._ledger.expect(partial(recount, window.mark()))
        else:
            recount(None)

    def _still_valid(self, work: _Work, storage: SavedStorage) -> Store | Derive:
        """The action, or one that stores the saves if anything has happened to them since it was planned."""
        action, has_new_hazards = work.action, self._hazards.count > work.hazards

        def remarks_on(handle: Activation) -> Remarks:
            hazard = self._hazards.at(handle.place) if has_new_hazards else None
            return Remarks(Reason.CHANGED if handle.is_stale() or is_freed(handle.tensor) else None, hazard)

        sources = storage.expression.sources if storage.expression and isinstance(action, Derive) else []
        is_unchanged = not any(any(remarks_on(handle)) for handle in storage.handles + sources)
        if is_unchanged and len(storage.handles) == len(action.consumers):
            return action
        alive = [member for member, reference in enumerate(work.storage.references) if reference()]
        consumers = tuple(
            map(final_consumer, [action.consumers[n] for n in alive], map(remarks_on, storage.handles))
        )
        views = tuple(action.views[member] for member in alive)
        return store(consumers, views, action.nbytes)


def _send_stored(sender: Sender, storage: _WeakStorage, site: Site) -> Sent:
    return sender.send_stored(storage.get(), site)


def _send_kept(sender: Sender, reference: ref[Kept], number: int, site: Site) -> Sent:
    return [] if (kept := reference()) is None else [sender.send_exact([kept], number, site, True)]


def _recount(
    ledger: Ledger,
    reference: ref[Entry],
    sites: Sequence[Site],
    send: Callable[[], Sent] | None,
    wait: Callable[[], None] | None,
) -> None:
    if wait is not None:
        wait()
    if (entry := reference()) is None:
        return
    entry.move(Pool.FINAL, sum(site.stored_bytes for site in sites))
    if send is not None and any(site.waiting_bytes for site in sites):  # it has been sent already
        departure(entry, send())()
    elif send is not None:
        ledger.offer_to_tier(entry, send)
