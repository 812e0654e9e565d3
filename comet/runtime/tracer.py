"""Runs a forward pass that has no plan: finds out when each storage can be encoded, and writes the trace.

A tensor is left as it is for as long as anything else holds its memory. Until then compressing it would save
nothing, and more consumers may come. So parameters, buffers and the caller's inputs are never touched.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage, nn

from comet import internals
from comet.planning.buffers import SMALL, lay_out
from comet.planning.geometry import View
from comet.planning.trace import AFTER_END, END, Consumer, Kind, Route, Save
from comet.rules.requirements import Values
from comet.runtime import derived
from comet.runtime.devices import Host
from comet.runtime.handle import Activation, Handle, StandIn
from comet.runtime.modules import EXCLUDED
from comet.runtime.saves import Saves, consumer_of

_PATIENCE = 25  # later nodes to wait for an op that makes a softmax safe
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
    patient_until: int = 0  # a node's number


class Tracer:
    def __init__(self, saves: Saves, trace: Sequence[Save] = (), followed: Sequence[Route] = ()) -> None:
        """It can take over from a replay, which has made the saves in `trace` and `followed` routes since."""
        self.trace = list(trace)
        self._saves = saves
        self._occurrences: Counter[str] | None = None
        self._pending: dict[int, _Pending] = {}  # by the storage's key
        self._polls: dict[int, list[_Pending]] = defaultdict(list)  # by the save at which to look again
        self._firsts: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._followed = followed
        for number in sorted(saves.waiting):
            handle = saves.waiting[number]()
            if handle is None or not isinstance(handle, StandIn):
                self.trace[number] = self.trace[number]._replace(last_use=None, origin=None)
            if handle is not None and (
                isinstance(handle, StandIn) or kind_of(handle.held) in (Kind.ACTIVATION, Kind.SMALL)
            ):
                self._add(handle)

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        saves, number, kind = self._saves, len(self.trace), kind_of(tensor)
        if kind is Kind.PARAMETER or isinstance(tensor, nn.Parameter):
            self.trace.append(Save(number, kind))
            return Handle(tensor)
        if kind is Kind.ACTIVATION and (device := saves.runtime.devices.current(tensor)) is not None:
            activation = self._save_activation(tensor, number, device, frame)
            if routes := saves.graph.run(self._followed):
                self.trace[number] = self.trace[number]._replace(routes=tuple(routes))
            self._followed = ()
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
        for pending in list(self._pending.values()):
            self._derive(pending, END)
        for pending in list(self._pending.values()):
            if handles := list(self._alive(pending)):
                is_held = internals.storage_users(handles[0].held) > len(handles)
                if not is_held or handles[0].made_here:
                    before = len(sites := self._saves.executor.sites)
                    self._encode(pending, handles, AFTER_END if is_held else END)
                    for site in sites[before:]:
                        site.held = is_held and site.form != "exact"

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
        self, tensor: Tensor, number: int, device: Host, frame: FrameType | None
    ) -> Activation:
        saves, base, stack = self._saves, internals.viewed(tensor), self._saves.inspect(frame)
        base, code = tensor if base is None else base, None if frame is None else frame.f_code
        handle = Activation(tensor, number, self._place(stack.name), device, code)
        # A replay can spare itself the look at the stack only if the calling code tells all.
        is_usual = not (any(stack.guard[1:]) or saves.runtime.modules.excludes_any)
        caller = frame.f_code if is_usual and frame and not internals.is_function_call(frame) else stack.guard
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
        saves.waiting[number], handle.sought_by = ref(handle), saves.graph.token
        saves.graph.sought += 1
        saves.apply(stack, handle)
        if self._add(handle).first == number and producer is not None and saves.runtime.derives:
            derived.note_origin(handle, producer)
        return handle

    def _add(self, handle: Activation) -> _Pending:
        key = internals.storage_key(handle.held.untyped_storage())
        pending = self._pending.get(key)
        if pending is None or (other := next(self._alive(pending), None)) is None:
            pending = self._pending[key] = _Pending(key, handle.number, [])
            self._polls[max(handle.number, len(self.trace) - 1)].append(pending)
        elif handle.device is not other.device:
            handle.device.borrow(handle.held)
            handle.reason, handle.consumer, handle.sought_by = _TWO_STREAMS, None, self._saves.graph.token
        pending.numbers.append(handle.number)
        return pending

    def _alive(self, pending: _Pending) -> Iterator[Activation]:
        waiting = self._saves.waiting
        return (handle for number in pending.numbers if number in waiting and (handle := waiting[number]()))

    def _poll(self, number: int) -> None:
        due = [
            pending for when in [w for w in self._polls if w <= number] for pending in self._polls.pop(when)
        ]
        due.sort(key=attrgetter("first"))
        for pending in due:
            self._derive(pending, number)
        for pending in due:
            if self._pending.get(pending.key) is not pending:
                continue
            if not (handles := list(self._alive(pending))):
                del self._pending[pending.key]
            elif self._is_ready(pending, handles):
                self._encode(pending, handles, number)
            else:  # the longer a storage has lived, the less often it is looked at
                self._polls[number + 1 + (number - pending.first) // 32].append(pending)

    def _is_ready(self, pending: _Pending, handles: Sequence[Activation]) -> bool:
        """Whether the forward pass has let go of the storage, and its requirements are final."""
        if internals.storage_users(handles[0].held) > len(handles):
            return False
        for handle in handles:
            follower = handle.follower and handle.follower()
            if handle.number in self._saves.graph.search.awaited:
                return False
            if handle.consumer is None or (
                follower and follower.origin and follower.number in self._saves.waiting
            ):
                return False
            required, node = handle.consumer.requirement, self._saves.graph.next_node
            if type(required) is Values and required.if_safe:
                pending.patient_until = pending.patient_until or node + _PATIENCE
                if node < pending.patient_until:
                    return False
        return True

    def _record(self, handle: Activation, storage: int, last_use: int | None) -> tuple[Consumer, View]:
        """A stand-in has no entry of its own, since the plan's passes make it again."""
        found, view = consumer_of(handle), View.of(handle.held)
        if not isinstance(handle, StandIn):
            entry = self.trace[handle.number]
            self.trace[handle.number] = entry._replace(
                consumer=found, view=view, storage=storage, last_use=last_use
            )
        return found, view

    def _encode(self, pending: _Pending, handles: list[Activation], last_use: int) -> None:
        """Adds a storage to the trace, and encodes it as the plan of that trace will."""
        del self._pending[pending.key]
        if nbytes := handles[0].held.untyped_storage().nbytes():  # it may have been freed in place
            consumers, views = zip(*[self._record(h, pending.first, last_use) for h in handles], strict=True)
            self._saves.encode(lay_out(consumers, views), handles, nbytes)

    def _derive(self, pending: _Pending, last_use: int) -> None:
        """The decision falls as soon as the consumer is known. A tensor with a second one is stored."""
        reference = self._saves.waiting.get(pending.first)
        handle = None if reference is None else reference()
        if handle is None or handle.origin is None or handle.consumer is None:
            return
        origin = handle.origin.handle()
        if len(pending.numbers) > 1 or origin is None or (save := self._saves.derive(handle)) is None:
            handle.origin = None
            return
        earlier = self.trace[handle.number]
        self.trace[handle.number] = save._replace(
            storage=pending.first, last_use=last_use, caller=earlier.caller, routes=earlier.routes
        )._replace(made_here=earlier.made_here)
        home = self._pending[internals.storage_key(origin.held.untyped_storage())]
        self._record(origin, home.first, None)
        home.numbers = sorted([*home.numbers, handle.number])
        del self._pending[pending.key]
