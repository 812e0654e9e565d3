"""Runs a forward pass that has no plan: finds out when each storage can be encoded, and writes the trace.

As a rule a storage waits until nothing else holds it, since until then compressing it would save nothing, and
more consumers may come. Invariant 1 has the exceptions.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import Tensor, UntypedStorage, nn

from comet import internals
from comet.planning.buffers import SMALL, lay_out
from comet.planning.trace import AFTER_END, END, Kind, Route, Save
from comet.rules.derivable import AWAITING
from comet.rules.requirements import Values
from comet.runtime.devices import Host
from comet.runtime.handle import Activation, Handle, Provenance
from comet.runtime.modules import EXCLUDED
from comet.runtime.saves import Saves, Stack
from comet.runtime.storer import described

_PATIENCE = 25  # later nodes to wait for an op that makes a softmax safe
# A storage waits for more saves of it, or for one that follows from it, until the pass has saved this many
# times its values. An adapter's saves may come between a gate's activation and its product.
_QUIET = 2
# A derivable storage that is still held also waits for this many saves, however large. A gated MLP saves its
# wide gate between the two projections of its input.
_BRANCH = 6
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_LAST_OCCURRENCE = 255  # a long loop's later saves share their sites
# Compressing it on one would read values that the other has yet to write.
_TWO_STREAMS = "it is saved on two CUDA streams"


def kind_of(tensor: Tensor) -> Kind:
    """A cast counts as an activation here."""
    base = internals.viewed(tensor)
    base = tensor if base is None else base
    if type(base) is nn.Parameter and base.is_leaf:
        return Kind.PARAMETER
    storage = internals.storage_of(tensor) if type(tensor) is Tensor and type(base) is Tensor else None
    # Memory that cannot be resized is not torch's own, and its owner may still hold it.
    if storage is None or not storage.resizable():
        return Kind.FOREIGN
    if storage.nbytes() < SMALL * tensor.itemsize:
        return Kind.SMALL
    is_usable = tensor.nbytes and not (tensor.is_neg() or internals.is_zero_tensor(tensor))
    return Kind.ACTIVATION if is_usable else Kind.FOREIGN


@dataclass(eq=False)
class _Pending:
    """A storage that has been saved and not yet encoded."""

    key: int
    first: int
    numbers: list[int]
    is_new: bool
    patient_until: int = 0  # a node's number
    touched: float = 0  # the values that the pass had saved by its latest save, or that of a follower
    followers: "list[_Pending]" = field(default_factory=list)  # which may be derived from it
    let_go: int | None = None  # the save by which it would have been ready but for followers


class Tracer:
    def __init__(self, saves: Saves, trace: Sequence[Save] = (), followed: Sequence[Route] = ()) -> None:
        """It can take over from a replay, which has made the saves in `trace` and `followed` routes since."""
        self.trace = list(trace)
        self._saves = saves
        self._occurrences: Counter[str] | None = None
        self._pending: dict[int, _Pending] = {}  # by the storage's key
        self._homes: dict[int, _Pending] = {}  # by the number of each of its saves
        self._polls: dict[int, list[_Pending]] = defaultdict(list)  # by the save at which to look again
        self._firsts: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._retired: WeakSet[UntypedStorage] = WeakSet()  # dropped or encoded
        self._followed = followed
        self._values = 0
        for number in sorted(saves.waiting):
            handle = saves.waiting[number]()
            self.trace[number] = self.trace[number]._replace(last_use=None, is_derived=False)
            if not (handle and handle.provenance and handle.provenance.approval):
                self.trace[number] = self.trace[number]._replace(formula=None, origins=(), approved_at=None)
            if handle is not None and kind_of(handle.held) in (Kind.ACTIVATION, Kind.SMALL):
                self._link(self._add(handle), handle)

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        saves, number, kind = self._saves, len(self.trace), kind_of(tensor)
        if kind is Kind.PARAMETER or isinstance(tensor, nn.Parameter):
            self.trace.append(Save(number, kind))
            return Handle(tensor)
        if kind is Kind.ACTIVATION and (device := saves.runtime.devices.current(tensor)) is not None:
            stack = saves.inspect(frame)
            activation = self._save_activation(tensor, number, device, frame, stack)
            if routes := saves.graph.run(self._followed):
                self.trace[number] = self.trace[number]._replace(routes=tuple(routes))
            self._followed = ()
            if isinstance(stack.module, _CONVOLUTIONS) and number in self._homes:
                self._approve(self._homes[number], number)
            self._poll(number)
            return activation
        handle = Handle(tensor.detach())
        if kind is Kind.SMALL:
            first = self._first_save(handle.held, number)
            saves.small_bytes += tensor.untyped_storage().nbytes() * (first == number)
            self.trace.append(Save(number, kind, storage=first))
        else:
            self.trace.append(Save(number, Kind.FOREIGN))
        return handle

    def finish(self) -> None:
        """What the pass made is encoded now even if it is still held, as a key-value cache in the model's
        output is, since the caller is likely to drop it.
        """
        for pending in sorted(self._pending.values(), key=attrgetter("first"), reverse=True):
            self._decide(pending, END)
        for pending in list(self._pending.values()):
            if handles := self._alive(pending):
                is_held = internals.storage_users(handles[0].held) > len(handles)
                for handle in handles:
                    if is_held and handle.unrelaxed:  # a loss may read it, as it may read a result
                        self._saves.graph.search.hazards.never_relax(handle)
                if not is_held or handles[0].made_here or any(handle.followers for handle in handles):
                    self._encode(pending, handles, AFTER_END if is_held else END)

    def _first_save(self, tensor: Tensor, number: int) -> int:
        """The report counts a storage once."""
        storage = tensor.untyped_storage()
        return self._firsts.setdefault(storage, number)

    def _place(self, name: str) -> tuple[str, int]:
        if self._occurrences is None:
            self._occurrences = Counter(
                s.place[0] for s in self.trace if s.kind in (Kind.ACTIVATION, Kind.CAST)
            )
        self._occurrences[name] += 1
        return name, min(self._occurrences[name] - 1, _LAST_OCCURRENCE)

    def _save_activation(
        self, tensor: Tensor, number: int, device: Host, frame: FrameType | None, stack: Stack
    ) -> Activation:
        saves, base = self._saves, internals.viewed(tensor)
        base, code = tensor if base is None else base, None if frame is None else frame.f_code
        handle = Activation(tensor, number, self._place(stack.name), device, code)
        # A replay can spare itself the look at the stack only if the calling code tells all.
        is_usual = not (any(stack.guard[1:]) or saves.runtime.modules.excludes_any)
        caller = frame.f_code if is_usual and frame and not internals.hides_caller(frame) else stack.guard
        saves.graph.roots.append((tensor.grad_fn, number))

        producer = base.grad_fn
        if stack.reason != EXCLUDED and (producer is None or type(producer).__name__ == "ToCopyBackward0"):
            first = self._first_save(tensor, number)
            if saves.take_cast(handle, base, stack.module, first == number, True):
                self.trace.append(Save(number, Kind.CAST, handle.place, storage=first, caller=caller))
                return handle
        handle.made_here = (
            producer is not None and internals.sequence_number(producer) >= saves.graph.first_node
        )
        self.trace.append(
            Save(number, Kind.ACTIVATION, handle.place, made_here=handle.made_here, caller=caller)
        )
        saves.waiting[number] = ref(handle)
        handle.token = handle.sought_by = saves.graph.token
        saves.graph.sought += 1
        saves.apply(stack, handle)
        if handle.number in saves.graph.search.awaited:
            saves.graph.search.watch_second_run(frame)
        self._values += tensor.numel()
        if (pending := self._add(handle)).first == number:
            handle.provenance = saves.formulas.read(base, None)
            self._link(pending, handle)
        saves.formulas.offer(handle, tensor)
        return handle

    def _link(self, pending: _Pending, handle: Activation) -> None:
        """The origins now wait for the decision on the handle's storage."""
        for origin in handle.provenance.origins if handle.provenance else ():
            if (home := self._homes.get(origin.number)) is not None and home is not pending:
                home.followers.append(pending)
                home.touched = self._values

    def _add(self, handle: Activation) -> _Pending:
        key = internals.storage_key(handle.held.untyped_storage())
        pending = self._pending.get(key)
        if pending is None or (other := next(iter(self._alive(pending)), None)) is None:
            is_new = handle.held.untyped_storage() not in self._retired and self.trace[handle.number].is_new
            pending = self._pending[key] = _Pending(key, handle.number, [], is_new)
            self._polls[max(handle.number, len(self.trace) - 1)].append(pending)
        elif handle.device is not other.device:
            handle.device.borrow(handle.held)
            handle.reason, handle.consumer, handle.sought_by = _TWO_STREAMS, None, self._saves.graph.token
        pending.numbers.append(handle.number)
        self._homes[handle.number], pending.touched = pending, self._values
        return pending

    def _alive(self, pending: _Pending) -> list[Activation]:
        waiting = self._saves.waiting
        return [handle for number in pending.numbers if number in waiting and (handle := waiting[number]())]

    def _poll(self, number: int) -> None:
        """Followers are decided before their origins, whose turn may then have come."""
        due: set[_Pending] = set()
        while new := {p for when in [w for w in self._polls if w <= number] for p in self._polls.pop(when)}:
            due |= new
            for pending in sorted(new, key=attrgetter("first"), reverse=True):
                if self._provenance_of(pending) and self._is_due(pending, self._alive(pending), number, True):
                    self._decide(pending, number)
        for pending in sorted(due, key=attrgetter("first")):
            if self._pending.get(pending.key) is not pending:
                continue
            if not (handles := self._alive(pending)):
                del self._pending[pending.key]
            elif not self._provenance_of(pending) and self._is_due(pending, handles, number, False):
                self._encode(pending, handles, number)
            else:  # the longer a storage has lived, the less often it is looked at
                self._polls[number + 1 + (number - pending.first) // 32].append(pending)

    def _provenance_of(self, pending: _Pending) -> Provenance | None:
        """None once it has been decided whether the storage is derived."""
        reference = self._saves.waiting.get(pending.first)
        handle = None if reference is None else reference()
        return None if handle is None else handle.provenance

    def _has_waiting_followers(self, pending: _Pending) -> bool:
        return any(
            provenance and provenance.approval is None
            for provenance in map(self._provenance_of, pending.followers)
        )

    def _note_origins(self, pending: _Pending, provenance: Provenance, **fields: Any) -> None:
        leaves = provenance.origins if provenance.first_repeat is None else []
        for origin in leaves:  # one that stays exact may be in the trace already
            self.trace[origin.number] = self.trace[origin.number]._replace(consumer=origin.consumer)
        origins = tuple([origin.number for origin in leaves])
        self.trace[pending.first] = self.trace[pending.first]._replace(
            formula=provenance.formula, origins=origins, **fields
        )
        self._polls[0] += [self._homes[number] for number in origins if number in self._homes]

    def _approve(self, pending: _Pending, number: int) -> None:
        provenance, handles = self._provenance_of(pending), self._alive(pending)
        if provenance is None or provenance.first_repeat or self._has_waiting_followers(pending):
            return
        if self._saves.storer.approve(handles[0]):
            self._note_origins(pending, provenance, approved_at=number)
            for origin in provenance.origins:
                self._homes[origin.number].touched = -math.inf

    def _is_due(
        self, pending: _Pending, handles: Sequence[Activation], number: int, may_be_held: bool
    ) -> bool:
        """Whether nothing more is to be expected of the storage: no save, and none that follows from it.

        An origin is encoded even if it is held, so that no change in place can reach what is derived from it.
        """
        waits = False
        for handle in handles:
            if handle.consumer is None or handle.number in self._saves.graph.search.awaited:
                return False
            required, node = handle.consumer.requirement, self._saves.graph.next_node
            if type(required) is Values and required.if_safe:
                pending.patient_until = pending.patient_until or node + _PATIENCE
                if node < pending.patient_until:
                    return False
            may_be_held |= handle.followers != ()
            waits |= handle.consumer.name in AWAITING and handle.gate is None
        if internals.storage_users(handles[0].held) > len(handles):
            provenance = handles[0].provenance
            is_recent = (
                provenance is not None
                and provenance.approval is None
                and number - pending.numbers[-1] < _BRANCH
            )
            if is_recent or not may_be_held:
                return False
            waits = True
        elif pending.let_go is None:
            pending.let_go = number
        is_quiet = not waits or self._values - pending.touched >= _QUIET * handles[0].held.numel()
        return is_quiet and not self._has_waiting_followers(pending)

    @contextmanager
    def _retiring(self, pending: _Pending, handles: Sequence[Activation], last_use: int) -> Iterator[None]:
        """Adds the saves to the trace, if they are no longer waiting once the block has run."""
        (consumers, views), storage = described(handles), handles[0].held.untyped_storage()
        yield
        if handles[0].number in self._saves.waiting:
            return
        del self._pending[pending.key]
        self._retired.add(storage)
        last_use = last_use if pending.let_go is None else pending.let_go
        for handle, found, view in zip(handles, consumers, views, strict=True):
            self.trace[handle.number] = self.trace[handle.number]._replace(
                consumer=found, view=view, storage=pending.first, last_use=last_use, is_new=pending.is_new
            )

    def _encode(self, pending: _Pending, handles: list[Activation], last_use: int) -> None:
        """As the plan of this trace will."""
        if nbytes := handles[0].held.untyped_storage().nbytes():
            with self._retiring(pending, handles, last_use):
                buffers = lay_out(*described(handles))
                self._saves.storer.encode(buffers, handles, nbytes, pending.is_new, last_use == AFTER_END)
        else:  # it has been freed in place
            del self._pending[pending.key]

    def _decide(self, pending: _Pending, last_use: int) -> None:
        """Derives the storage, if that is possible."""
        if (provenance := self._provenance_of(pending)) is None:
            return
        handles = self._alive(pending)
        is_held = last_use == END and internals.storage_users(handles[0].held) > len(handles)
        nbytes = handles[0].held.untyped_storage().nbytes()
        with self._retiring(pending, handles, last_use):
            is_derived = self._saves.storer.derive(
                handles, *described(handles), nbytes, pending.is_new, is_held
            )
        if is_derived:
            self._note_origins(pending, provenance, is_derived=True)
