"""A stand-in for a GPU, on which whole models train at the CPU's speed.

The CPU's codec takes the place of the kernels, and the receipts arrive late. Work on the compute stream runs
at once. The side stream is as hostile as CUDA allows:

- A copy runs only when something waits for it. Until then its target holds poison.
- The allocator reuses a block as soon as Python lets go of it. A copy from such a block reads poison, and
  one into it is recorded in `overwritten`.
- A copy that has not waited for the compute stream overtakes it, and so gives poison too.
"""

import ctypes
import threading
import weakref
from collections import deque
from contextlib import nullcontext

import torch

from comet import _native
from comet.codec import header
from comet.devices import Devices
from comet.devices.gpu import Gpu
from comet.devices.host import _INSTRUCTION_SET
from comet.offload import link, tiers
from tests.emulator.late import LateDevice

POISON = 0xFF  # which is NaN in every floating-point type


class Event:
    def __init__(self, stream, time):
        self.stream, self.time = stream, time

    def synchronize(self):
        self.stream.run_until(self.time)


class ComputeStream:
    def __init__(self):
        self.time = 0
        self.touched = weakref.WeakKeyDictionary()  # when each storage was last written or allocated

    def touch(self, tensor):
        self.time += 1
        self.touched[tensor.untyped_storage()] = self.time

    def record_event(self):
        return Event(self, self.time)

    def wait_event(self, event):
        event.synchronize()


class Block:
    """A tensor's memory, without a hold on it."""

    def __init__(self, tensor):
        self.storage, self.address = weakref.ref(tensor.untyped_storage()), tensor.data_ptr()


class SideStream:
    def __init__(self, gpu):
        self._gpu, self._seen = gpu, 0
        self._copies, self._queued, self._lock = deque(), 0, threading.RLock()

    def wait_event(self, event):
        self._seen = max(self._seen, event.time)

    def record_event(self):
        return Event(self, self._queued)

    def synchronize(self):
        self.run_until(self._queued)

    def enqueue(self, target, source):
        touched = self._gpu.compute.touched
        overtakes = any(touched.get(tensor.untyped_storage(), 0) > self._seen for tensor in (target, source))
        if target.untyped_storage() in touched:
            ctypes.memset(target.data_ptr(), POISON, target.nbytes)
        with self._lock:
            self._queued += 1
            self._copies.append((self._queued, Block(target), Block(source), target.nbytes, overtakes))
            self._gpu.copies += 1

    def run_until(self, time):
        with self._lock:
            while self._copies and self._copies[0][0] <= time:
                _, target, source, nbytes, overtakes = self._copies.popleft()
                alive = target.storage(), source.storage()
                if alive[0] is None:
                    self._gpu.overwritten += 1
                elif alive[1] is None or overtakes:
                    ctypes.memset(target.address, POISON, nbytes)
                else:
                    ctypes.memmove(target.address, source.address, nbytes)


class _Gpu(Gpu):
    def __init__(self, window, compute):
        super().__init__(window, torch.device("cpu"))
        self.cuda = compute

    def _current_target(self):
        return 0, 0

    def active(self):
        return nullcontext()

    def borrow(self, tensor):
        pass


def _store(job, inputs, table, stream, room, receipt, *rest):
    """Each stream plans its own code, so that encoding it again gives the same size."""
    data, _ = _native.cpu_store(job, inputs, _native.CachedTable(), 1, _INSTRUCTION_SET)
    ctypes.memmove(stream, data, min(len(data), room))
    ctypes.memmove(receipt, data, header.SIZE)
    return False


def _decode(stream, values, count, magnitudes, mapping, *target):
    if ctypes.string_at(stream, 8) == bytes([POISON]) * 8:
        raise RuntimeError("the stand-in GPU was given poison to decode")
    _native.cpu_decode(stream, values, count, magnitudes, mapping, 1, _INSTRUCTION_SET)


def _round_trip(job, inputs, decoded, mapping, *rest):
    _native.cpu_round_trip(job, inputs, decoded, mapping, 1, _INSTRUCTION_SET)


class StandInGpu:
    def __init__(self, monkeypatch):
        self.compute, self.copies, self.overwritten = ComputeStream(), 0, 0
        self.pinned, self.can_pin = {}, True
        self.window_bytes = 64 << 10  # for tensors whose receipts are on the way, in scale with small models
        kernels = {
            "cuda_store": _store,
            "cuda_decode": _decode,
            "cuda_round_trip": _round_trip,
            "cuda_workspace_bytes": lambda job: 0,
            "cuda_wait": None,
            "cuda_pin": self._pin,
            "cuda_unpin": lambda device, address: self.pinned.pop(address),
        }
        for name, kernel in kernels.items():
            monkeypatch.setattr(_native, name, kernel, raising=False)
        self.late = LateDevice(monkeypatch)
        monkeypatch.setattr(Devices, "current", lambda devices, tensor: self._device_of(devices))
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: SideStream(self))
        monkeypatch.setattr(link, "enqueue_copy", SideStream.enqueue)
        for tier in (tiers.PinnedTier, tiers.FileTier):
            for name in ("put", "get"):
                monkeypatch.setattr(tier, name, self._touching(getattr(tier, name)))

    def _device_of(self, devices):
        if not devices._gpus:
            devices.window.capacity = self.window_bytes
            devices._gpus[0, 0] = _Gpu(devices.window, self.compute)
        return devices._gpus[0, 0]

    def _pin(self, device, address, nbytes):
        if self.can_pin:
            self.pinned[address] = nbytes
        return self.can_pin

    def _touching(self, transfer):
        """The compute stream may have used the tensor's memory just before."""

        def touch_and_transfer(tier, offset, data, stream):
            self.compute.touch(data)
            return transfer(tier, offset, data, stream)

        return touch_and_transfer
