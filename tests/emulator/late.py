"""Makes the emulated device run as far behind the host as a card may.

On one CUDA stream, every kernel sees the results of those before it, torch's too, however late they run. So
all that lateness can change is what the host sees: the receipts, and the copies to pinned memory. Here those
land only when the host waits for them or asks an event, in the order of their launches. Until then a
receipt's size reads 0, and a copy holds poison.
"""

import ctypes
from collections import deque
from functools import partial

import torch

from comet import _native
from comet.devices.gpu import Gpu

POISON = 0xA5


class LateDevice:
    def __init__(self, monkeypatch):
        self.waits = []  # the receipts that the host has waited for
        self._pending = deque()  # each write's address, and the function that lands it
        self._launched = self._landed = 0
        self._receipts = []  # a card's are kept alive for as long as a kernel may write to them
        self._store, launch = _native.cuda_store, Gpu._launch

        def launch_keeping_receipts(gpu, *arguments):
            if not any(receipts is gpu._receipts for receipts in self._receipts):
                self._receipts.append(gpu._receipts)
            launch(gpu, *arguments)

        monkeypatch.setattr(_native, "cuda_store", self._store_late)
        monkeypatch.setattr(_native, "cuda_wait", self._wait)
        monkeypatch.setattr(Gpu, "_launch", launch_keeping_receipts)
        monkeypatch.setattr(Gpu, "_to_host", lambda gpu, tensor: self._copy_late(tensor))
        monkeypatch.setattr(Gpu, "_event", lambda gpu: self._event())

    def _enqueue(self, address, land):
        self._pending.append((address, land))
        self._launched += 1

    def _land(self, count):
        while self._landed < count:
            self._pending.popleft()[1]()
            self._landed += 1
        return True

    def _land_through(self, address):
        addresses = [own for own, _ in self._pending]
        if address in addresses:
            self._land(self._landed + addresses.index(address) + 1)

    def _store_late(self, job, inputs, table, stream, room, receipt, *rest):
        written = ctypes.create_string_buffer(_native.RECEIPT_BYTES)
        used_table = self._store(job, inputs, table, stream, room, ctypes.addressof(written), *rest)
        ctypes.c_uint64.from_address(receipt).value = 0  # as the launcher leaves it
        self._enqueue(receipt, partial(ctypes.memmove, receipt, written, len(written)))
        return used_table

    def _wait(self, receipt, *target):
        self.waits.append(receipt)
        self._land_through(receipt)

    def _copy_late(self, tensor):
        source, copy = (
            tensor.detach().clone(memory_format=torch.contiguous_format),
            tensor.new_empty(tensor.shape),
        )
        ctypes.memset(copy.data_ptr(), 1 if copy.dtype is torch.bool else POISON, copy.nbytes)
        self._enqueue(
            copy.data_ptr(), lambda: ctypes.memmove(copy.data_ptr(), source.data_ptr(), copy.nbytes)
        )
        return copy

    def _event(self):
        return (land := partial(self._land, self._launched)), land
