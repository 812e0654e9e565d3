"""The storages that a forward pass has saved, until their time comes to be compressed.

A tensor is left as it is for as long as anything else holds its memory. Until then compressing it would
save nothing, and more readers may come. So parameters, buffers and the caller's inputs are never touched.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import Node

from comet.codec.statistics import is_freed
from comet.saved import internals
from comet.saved.handle import Handle
from comet.saved.queues import Queue
from comet.saved.rules import downstream


@dataclass
class Memory:
    """The handles of one storage. They are held weakly, as a graph may be dropped during the pass."""

    queue: Queue
    made_here: bool
    activation: Node | None  # that made it, if recomputed.py knows that op
    patient_until: int = 0  # a node number; see rules/downstream.py
    references: list["weakref.ref[Handle]"] = field(default_factory=list)

    def add(self, handle: Handle) -> None:
        self.references.append(weakref.ref(handle))

    def is_shared(self) -> bool:
        """A quick test, which may miss, of whether more than its handles hold the storage."""
        handle = self.references[-1]()
        tensor = None if handle is None else handle.tensor
        return tensor is not None and internals.storage_users(tensor) > len(self.references)

    def handles(self) -> list[Handle]:
        return [h for reference in self.references if (h := reference()) is not None and h.tensor is not None]

    def knows_enough(self, handles: list[Handle], next_node: int) -> bool:
        if patience := max(map(downstream.patience, handles)):
            self.patient_until = self.patient_until or next_node + patience
            if next_node < self.patient_until:
                return False
        return all(handle.need and not handle.awaits_follower() for handle in handles)


class Waiting(dict[int, Memory]):
    """By the storage's key."""

    def of(self, tensor: Tensor) -> Memory | None:
        return self.get(internals.storage_key(tensor.untyped_storage()))

    def drop(self, tensor: Tensor) -> None:
        del self[internals.storage_key(tensor.untyped_storage())]

    def take_ready(self, next_node: int, last: bool) -> Iterator[tuple[list[Handle], Queue]]:
        """At the end, what the pass made is ready even if it is still held, as a key-value cache in the
        model's output is: the caller is likely to drop it.
        """
        for key, memory in list(self.items()):
            if not last and memory.is_shared():
                continue
            if handles := memory.handles():
                if not (last or memory.knows_enough(handles, next_node)):
                    continue
                held_elsewhere = internals.storage_users(handles[0].held) > len(handles)
                if held_elsewhere and not (last and memory.made_here):
                    continue
                if not is_freed(handles[0].held):
                    yield handles, memory.queue
            del self[key]
        if last:
            self.clear()
