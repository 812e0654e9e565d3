"""The first step of a saved tensor's way: a forward pass takes it, and decides when the executor gets it.

The pass replays a plan for as long as the plan's guards hold, and goes on by tracing when one fails.
docs/architecture.md numbers the invariants that this package cites.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.planning.buffers import SMALL, TOO_SMALL, lay_out
from comet.planning.passes import make_plan
from comet.planning.plan import Approve, Derive, Encode, Plan, Step
from comet.planning.sites import SMALL_TENSORS, Site
from comet.planning.trace import AFTER_END, END, Consumer, Kind, Route
from comet.runtime.handle import Activation, Handle
from comet.runtime.modules import in_exact_region
from comet.runtime.saves import Runtime, Saves
from comet.runtime.storer import Storer, consumer_of
from comet.runtime.tracer import Tracer, kind_of

_PARAMETER, _SMALL, _CAST, _ACTIVATION = Kind.PARAMETER, Kind.SMALL, Kind.CAST, Kind.ACTIVATION


class ForwardPass:
    def __init__(self, runtime: Runtime, first_node: int, storer: Storer) -> None:
        """`first_node` is the sequence number of the pass's first autograd node. A measured step traces."""
        self.saves = Saves(runtime, first_node, storer)
        self._plans, self._devices, self._modules = runtime.plans, runtime.devices, runtime.modules
        self._plan = None if storer.executor.observer else runtime.plans.find()
        storer.deriver.turn = -1 if self._plan is None else runtime.plans.turn_of(self._plan)
        self._tracer = Tracer(self.saves)  # which has nothing to do while there is a plan
        self._tried: list[Plan] = []
        self._number = 0  # of the next save
        self._followed: tuple[int, tuple[Route, ...]] = -1, ()  # the routes that held at a save that missed
        self._roots: dict[int, Node | None] = {}

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        """The pack hook calls this, with the frame that called the op."""
        if self._plan is None:
            return self._tracer.save(tensor, frame)
        step = self._plan.steps[self._number]
        kind = step.kind
        handle: Handle | None = None
        if kind is _ACTIVATION or kind is _CAST:
            handle = self._save_activation(step, tensor, frame)
        elif kind is _PARAMETER:
            base = internals.viewed(tensor)
            base = tensor if base is None else base
            if type(base) is nn.Parameter and base.is_leaf:
                handle = Handle(tensor)
        elif (
            kind is _SMALL
            and type(tensor) is Tensor
            and (storage := internals.storage_of(tensor)) is not None
        ):
            if (nbytes := storage.nbytes()) < SMALL * tensor.itemsize:
                handle = Handle(tensor.detach())
                self.saves.small_bytes += nbytes * step.is_first
        elif kind is kind_of(tensor):
            handle = Handle(tensor if isinstance(tensor, nn.Parameter) else tensor.detach())
        if handle is None:
            self._miss(self._plan)
            return self.save(tensor, frame)
        self._number += 1
        return handle

    @property
    def next_node(self) -> int:
        """The sequence number from which nodes belong to a later pass."""
        return self.saves.graph.next_node

    def take_results(self, nodes: Sequence[Node]) -> None:
        """Takes the nodes of what an op or the model has returned to the caller."""
        for node in nodes:
            self.saves.graph.search.see_result(node)
        self._reach(nodes)

    def _reach(self, nodes: Iterable[Node]) -> None:
        """The nodes of finished ops may be the only way to some consumers."""
        graph = self.saves.graph
        graph.roots += [(node, None) for node in nodes]
        graph.run(finished=True, exhaustive=self._plan is None or graph.search.has_regions)

    def finish(self) -> list[Site]:
        """What a replay has left is decided afresh, since only now can it be seen what the caller holds."""
        saves, plan, plans = self.saves, self._plan, self._plans
        self._reach(node for node in self._roots.values() if node is not None)
        if plan is None:
            self._tracer.finish()
            plans.add(make_plan(self._tracer.trace))
        else:
            left = list(saves.waiting)
            tracer = Tracer(saves, plan.trace[: self._number])
            tracer.finish()
            # A tensor that was held to the end when it was traced could now be encoded earlier.
            let_go = any(
                tracer.trace[number].last_use == END and plan.trace[number].last_use in (None, AFTER_END)
                for number in left
            )
            plans.record_replay(plan, is_outdated=let_go and self._number == len(plan.trace))
        if saves.small_bytes:
            site = Site.at(("", 0), (SMALL_TENSORS,), (), saves.small_bytes)
            site.stored_bytes, site.reason = site.raw_bytes, TOO_SMALL.reason
            saves.executor.sites.append(site)
        return saves.executor.sites

    def _save_activation(self, step: Step, tensor: Tensor, frame: FrameType | None) -> Activation | None:
        """Runs the plan's step, and returns None if a guard fails."""
        saves, number, stack, module = self.saves, self._number, None, None
        if type(tensor) is not Tensor or frame is None or (device := self._devices.current(tensor)) is None:
            return None
        caller = frame.f_code
        if caller is not step.caller:
            stack = saves.inspect(frame)
            if stack.guard != step.caller:
                return None
            module = stack.module
        elif in_exact_region.get():
            return None
        elif step.module is not None:
            module = internals.innermost_module(frame)
            if self._modules.own_name(module) != step.module:
                return None

        graph = saves.graph
        if step.is_root:
            self._roots[number] = tensor.grad_fn
        if step.routes and (failed := graph.follow(step.routes, self._roots)) is not None:
            self._followed = number, step.routes[:failed]
            return None
        if graph.search.awaited:  # the nodes of a checkpointed region
            graph.roots.append((tensor.grad_fn, None))
        if graph.roots:
            graph.run()
        handle = Activation(tensor, number, step.place, device, caller)
        base = internals.viewed(tensor)
        if base is None:
            base = tensor
        if step.kind is _ACTIVATION:
            handle.made_here = step.made_here and not base.is_leaf
            handle.token = handle.sought_by = graph.token
            saves.waiting[number] = ref(handle)
            if step.formula is not None:
                handle.provenance = saves.formulas.read(base, step.formula)
            if step.is_offered:
                saves.formulas.offer(handle, tensor)
        for action in step.actions:
            if not (self._approve(action) if type(action) is Approve else self._run(action)):  # type: ignore[arg-type]
                self._followed = number, step.routes
                saves.waiting.pop(number, None)
                return None
        for root in step.spent_roots:
            del self._roots[root]

        if step.kind is _CAST:
            self._followed = number, step.routes
            is_cast = kind_of(tensor) is not Kind.FOREIGN and saves.take_cast(
                handle, base, module, step.is_first, False
            )
            return handle if is_cast else None
        graph.sought += 1
        if stack is not None:
            saves.apply(stack, handle)
        elif saves.exact:
            handle.reason = saves.exact.get(step.place, "")
        return handle

    def _approve(self, action: Approve) -> bool:
        reference = self.saves.waiting.get(action.number)
        lead = None if reference is None else reference()
        return (
            lead is not None
            and lead.provenance is not None
            and bool(lead.provenance.approval or self.saves.storer.approve(lead))
        )

    def _run(self, action: Encode | Derive) -> bool:
        """Drops or encodes a storage, if it and all its consumers are as planned (invariant 2)."""
        waiting, awaited, storage = self.saves.waiting, self.saves.graph.search.awaited, None
        if action.guard[0][0] not in waiting:  # another plan has dealt with it
            return all(number not in waiting for number, _ in action.guard)
        handles: list[Activation] = []
        views: tuple[Any, ...] = ()
        consumers: tuple[Consumer, ...] = ()
        may_be_held = type(action) is Derive
        try:
            for number, planned in action.guard:
                handle = waiting[number]()
                if handle is None or (x := handle.tensor) is None or x.is_neg() or number in awaited:
                    return False
                is_usual = handle.consumer is planned and internals.version(x) == handle.version
                if not (is_usual or consumer_of(handle) is planned):
                    return False
                if storage is None:
                    storage, first = x.untyped_storage(), handle
                elif x.untyped_storage() is not storage or handle.device is not first.device:
                    return False
                handles += (handle,)
                views += ((x.shape, x.stride(), x.storage_offset()),)
                consumers += (planned,)
                may_be_held |= handle.followers != ()
        except (KeyError, RuntimeError):  # a save is gone, or its tensor is sparse or nested now
            return False
        assert storage is not None and x is not None
        # Only handles may hold it (invariant 1). The storage's Python object counts as a user too.
        if not (may_be_held or internals.use_count(internals.storage_key(storage)) == len(handles) + 1):
            return False
        if not (storage.resizable() and (nbytes := storage.nbytes())) or internals.is_zero_tensor(x):
            return False
        if type(action) is Derive:
            return self.saves.storer.derive(handles, consumers, views, nbytes, action.is_new, False)
        assert type(action) is Encode
        buffers = action.buffers if views == action.views else lay_out(consumers, views)
        self.saves.storer.encode(buffers, handles, nbytes, action.is_new, False)
        return True

    def _miss(self, plan: Plan) -> None:
        """Changes over to another plan that began as this one did, or else to tracing."""
        number, saves = self._number, self.saves
        self._tried.append(plan)
        self._plan = self._plans.find(number, plan.steps[number].prefix, self._tried)
        if self._plan is not None:
            saves.storer.deriver.turn = self._plans.turn_of(self._plan)
        else:
            self._tracer = Tracer(
                saves, plan.trace[:number], self._followed[1] if self._followed[0] == number else ()
            )
            self.saves.graph.roots += [(node, root) for root, node in self._roots.items() if root < number]
            self._roots = {}


class LockedPass(ForwardPass):
    """Under a budget, another thread's pass may make room by storing this one's tensors."""

    def __init__(
        self, runtime: Runtime, first_node: int, storer: Storer, lock: AbstractContextManager[object]
    ) -> None:
        super().__init__(runtime, first_node, storer)
        self._lock = lock

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        with self._lock:
            return super().save(tensor, frame)

    def take_results(self, nodes: Sequence[Node]) -> None:
        with self._lock:
            super().take_results(nodes)

    def finish(self) -> list[Site]:
        with self._lock:
            return super().finish()
