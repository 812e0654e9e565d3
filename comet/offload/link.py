"""Copies between a GPU and host memory, on a CUDA stream beside the one that computes."""

import mmap
import os
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comet import _native

_NOT_PINNED = (
    "host memory could not be pinned, so offloading goes on through pageable memory, which is slower. Raise "
    "the limit on locked memory, give a smaller offload_budget, or give offload= a folder on a fast disk."
)


def enqueue_copy(stream: torch.cuda.Stream, target: Tensor, source: Tensor) -> None:
    with torch.cuda.stream(stream), torch.inference_mode():  # either tensor may have been made in that mode
        target.copy_(source, non_blocking=True)


def _release(stream: torch.cuda.Stream, arena: Tensor, unpin: Callable[[int], None], owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use CUDA
        stream.synchronize()
        unpin(arena.data_ptr())


class Link:
    """Its copies run in order, so a range of host memory can be reused as soon as its last copy is queued."""

    def __init__(self, where: torch.device, warn: Callable[[str], None]) -> None:
        self.where = where
        self._side, self._index, self._warn = torch.cuda.Stream(where), where.index or 0, warn

    def new_arena(self, nbytes: int) -> Tensor:
        """Host memory that stays pinned for as long as the link lives. torch's own allocator would round its
        size up to a power of two, and would never give it back.
        """
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # a data loader's workers have no use for a copy
        arena = torch.frombuffer(memory, dtype=torch.uint8)
        if _native.cuda_pin(self._index, arena.data_ptr(), nbytes):
            unpin = partial(_native.cuda_unpin, self._index)
            weakref.finalize(self, _release, self._side, arena, unpin, os.getpid()).atexit = False
        else:
            self._warn(_NOT_PINNED)
        return arena

    def copy(self, target: Tensor, source: Tensor, ready: torch.cuda.Event) -> torch.cuda.Event:
        """Starts once the GPU's tensor is `ready`, and returns the event of its end.

        A target needs that event too, since the kernels of its memory's last owner may still be queued.
        """
        self._side.wait_event(ready)
        enqueue_copy(self._side, target, source)
        return self._side.record_event()  # type: ignore[no-any-return]
