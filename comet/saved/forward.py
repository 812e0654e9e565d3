"""One forward pass: takes each saved tensor, finds its reader, and has it compressed when its time comes."""

import weakref
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet.codec.backend import is_capturing
from comet.codec.recipe import FLOATS
from comet.saved import casts, internals, recomputed, rules
from comet.saved.handle import Handle
from comet.saved.needs import Exact, Integers
from comet.saved.places import Place, Places
from comet.saved.plans import SMALL
from comet.saved.queues import Queue, current_queue
from comet.saved.reading import Reading
from comet.saved.recomputed import Recomputer
from comet.saved.rules import downstream
from comet.saved.sealing import Sealer
from comet.saved.sites import Site
from comet.saved.tied import TiedWeights
from comet.saved.waiting import Memory, Waiting

_EXCLUDED = Exact("it is excluded")
# Its backward takes every saved tensor at once, so compressing them would only raise the peak.
COMPILED_WHOLE = Exact("the model is compiled as a whole")
# Compressing it on one would read bounds that the other has yet to write.
_TWO_STREAMS = Exact("it is saved on two CUDA streams")
_CHECKPOINTED = "checkpoint.input"
_LAST_OCCURRENCE = 255  # a long loop's later saves share their sites


class ForwardPass:
    def __init__(
        self,
        places: Places,
        tied: TiedWeights,
        recomputer: Recomputer | None,
        sealer: Sealer,
        first_node: int,
    ) -> None:
        """`first_node` is the sequence number from which autograd's nodes belong to this pass."""
        self.sites: list[Site] = []
        self._places, self._tied, self._recomputer, self._sealer = places, tied, recomputer, sealer
        self._first_node = self.next_node = first_node
        # Each thread numbers its own nodes, and a GPU's backward thread makes some under `create_graph`.
        self._own_numbers_end = first_node
        self._occurrences: Counter[str] = Counter()
        self._waiting = Waiting()
        self._counted: dict[int, weakref.ref[Handle]] = {}  # storages that are in `sites` without waiting
        self._unlabelled: weakref.WeakKeyDictionary[Handle, Queue] = weakref.WeakKeyDictionary()
        self._roots: list[Node] = []
        self._candidates: list[tuple[Node, Handle]] = []  # to compute again, from the running walk
        self._walked: set[tuple[int, type]] = set()
        self._saves_since_sweep = 0

    def pack(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        """`frame` is that of the op that saves the tensor."""
        handle = Handle(tensor)
        self._own_numbers_end = internals.next_sequence_number()
        if not internals.is_plain(tensor) or isinstance(base := internals.base(tensor), nn.Parameter):
            return handle
        storage = tensor.untyped_storage()
        if not tensor.numel() or not storage.resizable() or is_capturing(tensor.device):
            return handle  # memory that cannot be resized is not torch's own, and its owner may still hold it
        key, nbytes = internals.storage_key(storage), storage.nbytes()
        if nbytes < SMALL * tensor.element_size():
            self._count(
                key, handle, Site("", 0, ("small tensors",), (), nbytes, nbytes, reason="it is small")
            )
            return handle

        if (compiled := internals.compiled_inputs(frame)) is not None:
            # What it saves may have no history, and then only its inputs lead to the nodes before it.
            self._roots.extend(x.grad_fn for x in compiled if isinstance(x, Tensor) and x.grad_fn is not None)
        place = self._places.find(frame, compiled=compiled is not None)
        handle.place = place.name, min(self._occurrences[place.name], _LAST_OCCURRENCE)
        handle.caller = frame and frame.f_code
        self._occurrences[place.name] += 1
        queue = current_queue(tensor.device)
        if not place.excluded and self._take_cast(key, handle, base, place, queue):
            return handle
        memory = self._waiting.get(key)
        if memory is None or not memory.handles():  # a freed storage's key is used again
            made_here = (
                base.grad_fn is not None and internals.sequence_number(base.grad_fn) >= self._first_node
            )
            memory = self._waiting[key] = Memory(queue, made_here, recomputed.follow(handle, base))
        memory.add(handle)
        self._unlabelled[handle] = queue
        if queue != memory.queue:
            queue.borrow(tensor)
            handle.need = _TWO_STREAMS
        elif place.excluded:
            handle.need = _EXCLUDED
        elif compiled and self._places.is_whole_model(compiled):
            handle.need = COMPILED_WHOLE
        elif internals.saved_by_checkpoint(frame):
            handle.reader = _CHECKPOINTED
            floats = tensor.dtype in FLOATS
            handle.need = rules.CHECKPOINT_INPUT(handle.held, handle.needs_grad) if floats else Integers()
        if tensor.grad_fn is not None:
            self._roots.append(tensor.grad_fn)

        # Some storages wait long, so the more there are, the less often they are looked at.
        self._saves_since_sweep += 1
        if 32 * self._saves_since_sweep >= len(self._waiting):
            self._label(before=self._own_numbers_end - 1)
            self._sweep(last=False)
        return handle

    def reach(self, nodes: Iterable[Node]) -> None:
        """Takes the nodes of finished ops, which may be the only way to some readers."""
        self._roots.extend(nodes)
        self._own_numbers_end = internals.next_sequence_number()
        self._label(before=None)

    def finish(self) -> None:
        self._label(before=None)
        self._sweep(last=True)

    def _count(self, key: int, handle: Handle, site: Site) -> None:
        earlier = self._counted.get(key)
        if earlier is None or earlier() is None:
            self._counted[key] = weakref.ref(handle)
            self.sites.append(site)

    def _take_cast(self, key: int, handle: Handle, base: Tensor, place: Place, queue: Queue) -> bool:
        """Whether the tensor is, or may be, a view of autocast's copy of a parameter."""
        if handle.held.dtype != base.dtype:
            return False
        if (parameter := casts.trainable_original(base)) is not None:
            handle.replace(casts.cast_again(parameter, handle.held))
            self._count(key, handle, casts.cast_site(handle, base))
            return True
        if base.requires_grad or place.module is None:
            return False
        if candidates := casts.frozen_candidates(base, place.module.parameters()):
            self.sites.append(
                casts.replace_if_equal(handle, base, candidates, queue, self._sealer.options.window)
            )
        return bool(candidates)

    def _label(self, before: int | None) -> None:
        """Walks the nodes that are new. Those numbered from `before` on may not have saved everything yet."""
        stack, self._roots = self._roots, []
        while stack:
            node = stack.pop()
            number, kind = internals.sequence_number(node), type(node)
            if (
                number < self._first_node
                or (number, kind) in self._walked
                or not (parents := node.next_functions)
            ):
                continue
            if before is not None and number >= before:
                self._roots.append(node)
                continue
            self._walked.add((number, kind))
            self.next_node = max(self.next_node, min(number + 1, self._own_numbers_end))
            stack += [parent for parent, _ in parents if parent is not None]
            downstream.vouch(node)
            self._tied.watch(node)
            shared: dict[str, object] = {}
            for slot in internals.slots_of(kind):
                for handle in internals.saved_in(node, slot):
                    if isinstance(handle, Handle) and (queue := self._unlabelled.pop(handle, None)):
                        self._read(node, slot, handle, queue, shared)
        # The walk goes backwards, so it comes to an origin after what follows from it.
        while self._recomputer and self._candidates:
            node, handle = self._candidates.pop()
            if site := self._recomputer.take(node, handle, self._waiting):
                self.sites.append(site)

    def _read(self, node: Node, slot: str, handle: Handle, queue: Queue, shared: dict[str, object]) -> None:
        op = type(node).__name__.removesuffix("0").removesuffix("Backward").replace("Backward", "")
        handle.reader = handle.reader or f"{op}.{slot}"
        # A checkpoint computes its region again, from inputs of any strides.
        handle.strided = handle.reader != _CHECKPOINTED and rules.needs_strides(node, slot)
        if handle.need is None and handle.tensor is not None:
            with queue.active():
                handle.need = rules.need_of(
                    Reading(node, slot, handle.tensor, handle.needs_grad, handle.caller, shared)
                )
            if self._sealer.observer is not None:
                self._sealer.observer.labelled(node, slot, handle)
            if self._recomputer and recomputed.is_candidate(handle):
                self._candidates.append((node, handle))

    def _sweep(self, last: bool) -> None:
        self._saves_since_sweep = 0
        for handles, queue in self._waiting.take_ready(self.next_node, last):
            self.sites += self._sealer.seal(handles, queue)
