"""Reads memory from outside comet: from torch on a GPU, and from glibc and Linux on the CPU."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MAPPED, IN_ARENAS = 4, 7  # among the ten fields of mallinfo2
LARGE = 64 << 10  # bytes, from which a block gets a mapping of its own while a peak is read


class Heap(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def allocated(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    fields = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))().fields
    return fields[MAPPED] + fields[IN_ARENAS]


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def keep_freed_memory() -> None:
    """A time is fair only if freed memory is kept, as it is on a GPU."""
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def freed_at_once() -> Iterator[None]:
    """Resident memory shows a peak only if each large block is mapped, and unmapped when it is freed.

    malloc prefers the holes that earlier steps have left in its heap, whose pages would then stay resident
    after the block is gone. So those holes are filled first.
    """
    libc, fillers = ctypes.CDLL(None), []
    libc.malloc.restype = ctypes.c_void_p
    for option, value in (M_MMAP_MAX, 65536), (M_TRIM_THRESHOLD, 2 * LARGE), (M_MMAP_THRESHOLD, LARGE):
        libc.mallopt(option, value)
    for size in 1024 * LARGE, 32 * LARGE, LARGE:
        fillers.append(ctypes.c_void_p(libc.malloc(size)))
        while 0 < libc.malloc_usable_size(fillers[-1]) < size + 1024:  # a mapping is rounded up by a page
            fillers.append(ctypes.c_void_p(libc.malloc(size)))
    libc.malloc_trim(0)
    try:
        yield
    finally:
        for filler in fillers:
            libc.free(filler)


@contextmanager
def reading_peak(peaks: list[float], device: torch.device) -> Iterator[None]:
    """Appends the most that the block has added to the memory in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield
        peaks.append(torch.cuda.max_memory_allocated(device) - before)
        return
    with freed_at_once():
        Path("/proc/self/clear_refs").write_text("5")  # restarts VmHWM
        before = resident("VmRSS")
        yield
        peaks.append(resident("VmHWM") - before)


def peak_of(step: Callable[[], object], device: torch.device) -> float:
    peaks: list[float] = []
    with reading_peak(peaks, device):
        step()
    return peaks[0]


def largest(peak: Callable[[int], float], cap: float) -> int:
    """The peak is nearly linear in the batch, so interpolating takes few trials. 0 if not even 2 fit."""
    fits, over, batch = (1, 0.0), None, 2
    while True:
        if (used := peak(batch)) <= cap:
            before, fits = fits, (batch, used)
        else:
            before, over = over, (batch, used)
        if over is not None and over[0] <= fits[0] + 1:
            return fits[0] if fits[0] > 1 else 0
        other = over or before
        slope = max((other[1] - fits[1]) / (other[0] - fits[0]), 1)
        guess = fits[0] + max(int((cap - fits[1]) / slope), 1)
        batch = min(guess, over[0] - 1 if over else 8 * fits[0])
