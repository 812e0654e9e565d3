"""The places to which bytes are offloaded. A tier only puts, gets and frees them, and waits for nothing."""

import ctypes
import errno
import os
import tempfile
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, NamedTuple, Protocol

import torch
from torch import Tensor
from xxhash import xxh3_64

from comet.offload.link import Link
from comet.offload.space import Space

_ALIGNMENT = 256
# Pinning takes milliseconds however little is pinned, so each arena doubles the tier, within these limits.
_SMALLEST_ARENA, _LARGEST_ARENA = 32 << 20, 1 << 30
_STAGING_BYTES = 16 << 20  # through which a GPU's bytes pass on their way to a file and back


class Transfer(Protocol):
    """It keeps the device's tensor alive for as long as the copy needs it."""

    def join(self) -> None:
        """Whatever the device does next comes after the copy. Raises OSError if that failed."""


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Tier:
    """Its transfers run in order. `stream` is the CUDA stream that owns `data`, which is a row of bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._space = Space()
        self._freed: deque[tuple[int, int]] = deque()
        self._failure = ""

    def reserve(self, nbytes: int, elsewhere: int) -> int:
        """Returns an offset, or raises OSError. Other tiers have taken `elsewhere` of the capacity."""
        if self._failure:
            raise OSError(self._failure)
        while self._freed:
            self._space.give(*self._freed.popleft())
        nbytes = _aligned(nbytes)
        while (offset := self._space.take(nbytes)) is None:
            self._grow(nbytes, self.capacity - self.size - elsewhere)
        return offset

    def free(self, offset: int, nbytes: int) -> None:
        """The garbage collector calls this in any thread and at any time, so it only takes a note."""
        self._freed.append((offset, offset + _aligned(nbytes)))

    def close(self, error: OSError) -> None:
        """It takes nothing more, since a write has failed."""
        self._failure = str(error)

    def _check_room(self, needed: int, room: int) -> None:
        if needed > room:
            raise OSError(f"it has reached its offload_budget of {self.capacity:,} bytes")

    def _grow(self, nbytes: int, room: int) -> None:
        raise NotImplementedError

    def put(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        raise NotImplementedError

    def get(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        raise NotImplementedError


class _GpuCopy:
    """Joining it makes the CUDA stream wait, and not the host. The allocator may then reuse the tensor's
    memory, since it gives that only to later work on the same CUDA stream.
    """

    def __init__(self, stream: torch.cuda.Stream, done: torch.cuda.Event, data: Tensor) -> None:
        self._pending: tuple[torch.cuda.Stream, torch.cuda.Event, Tensor] | None = stream, done, data
        self._owner = os.getpid()

    def join(self) -> None:
        if self._pending is not None and os.getpid() == self._owner:
            stream, done, _ = self._pending
            stream.wait_event(done)
            self._pending = None

    def __del__(self) -> None:
        self.join()


class PinnedTier(Tier):
    def __init__(self, capacity: int, link: Link) -> None:
        super().__init__(capacity)
        self._link = link
        self._starts: list[int] = []
        self._arenas: list[Tensor] = []

    def _grow(self, nbytes: int, room: int) -> None:
        self._check_room(nbytes, room)
        size = min(max(nbytes, _SMALLEST_ARENA, min(self.size, _LARGEST_ARENA)), room)
        start = self.size + len(self._arenas)  # the gap keeps a free range from spanning two arenas
        self._arenas.append(self._link.new_arena(size))
        self._starts.append(start)
        self._space.give(start, start + size)
        self.size += size

    def _at(self, offset: int, nbytes: int) -> Tensor:
        index = bisect(self._starts, offset) - 1
        return self._arenas[index].narrow(0, offset - self._starts[index], nbytes)

    def put(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        assert stream is not None
        done = self._link.copy(self._at(offset, data.nbytes), data, stream.record_event())
        return _GpuCopy(stream, done, data)

    def get(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        assert stream is not None
        done = self._link.copy(data, self._at(offset, data.nbytes), stream.record_event())
        return _GpuCopy(stream, done, data)


def unnamed_file(folder: Path) -> IO[bytes]:
    """Only this process can reach it, and the system deletes it however the process ends."""
    return tempfile.TemporaryFile(buffering=0, dir=folder)


class _Part(NamedTuple):
    offset: int  # in the file
    data: Tensor
    host: Tensor  # the memory that it passes through, which on the CPU is its own
    memory: memoryview  # of that


def _memory_of(data: Tensor) -> memoryview:
    """`data.numpy()` would mark the storage as not resizable, for good."""
    return memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr())).cast("B")


_Jobs = SimpleQueue[tuple[Future[None], Callable[[], None]] | None]


def _work(jobs: _Jobs, device: torch.device | None) -> None:
    """A ThreadPoolExecutor would refuse the jobs of a thread that trains on after the main one has ended."""
    if device is not None and device.type == "cuda":
        torch.cuda.set_device(device)  # or leaving a stream's context would make a context on the first GPU
    while job := jobs.get():
        future, work = job
        try:
            work()
        except Exception as error:
            future.set_exception(error)
        del job, work  # so that the tensor is free by the time that anyone hears of it
        if not future.done():
            future.set_result(None)
        del future


def _close(file: IO[bytes], jobs: _Jobs, owner: int) -> None:
    with file:
        if os.getpid() == owner:
            jobs.put(None)
            file.truncate(0)  # a data loader's forked workers may still have it open


class _FileJob:
    def __init__(self, future: Future[None], owner: int) -> None:
        self._future, self._owner = future, owner

    def join(self) -> None:
        if os.getpid() != self._owner:  # the worker thread does not run here
            raise OSError("the file belongs to the process that this one was forked from")
        self._future.result()


class FileTier(Tier):
    """One thread reads and writes. It maps nothing, since mapped pages would count as the process's."""

    def __init__(self, capacity: int, folder: Path, link: Link | None) -> None:
        super().__init__(capacity)
        self._file, self._owner = unnamed_file(folder), os.getpid()
        self._jobs = _Jobs()
        self._staging = None if link is None else (link, link.new_arena(_STAGING_BYTES))
        self._checksums: dict[int, int] = {}  # by offset
        weakref.finalize(self, _close, self._file, self._jobs, self._owner).atexit = False
        where = None if link is None else link.where
        Thread(target=_work, args=(self._jobs, where), name="comet-offload", daemon=True).start()

    def _grow(self, nbytes: int, room: int) -> None:
        """Allocating the blocks now shows a full disk in time to store the tensor in another way."""
        more = nbytes - self._space.free_before(self.size)
        self._check_room(more, room)
        try:
            os.posix_fallocate(self._file.fileno(), self.size, more)
        except OSError:
            self._file.truncate(self.size)  # the part that it did get is the last of the disk
            raise
        self._space.give(self.size, self.size + more)
        self.size += more

    def free(self, offset: int, nbytes: int) -> None:
        self._checksums.pop(offset, None)
        super().free(offset, nbytes)

    def put(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        return self._submit(self._write, offset, data, stream)

    def get(self, offset: int, data: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        return self._submit(self._read, offset, data, stream)

    def _submit(
        self, work: Callable[..., None], offset: int, data: Tensor, stream: torch.cuda.Stream | None
    ) -> Transfer:
        future: Future[None] = Future()
        parts = list(self._parts(offset, data))
        if os.getpid() == self._owner:
            self._jobs.put((future, partial(work, parts, None if stream is None else stream.record_event())))
        return _FileJob(future, self._owner)

    def _parts(self, offset: int, data: Tensor) -> Iterator[_Part]:
        if self._staging is None:
            yield _Part(offset, data, data, _memory_of(data))
            return
        for index, part in enumerate(data.split(_STAGING_BYTES)):
            host = self._staging[1][: len(part)]
            yield _Part(offset + index * _STAGING_BYTES, part, host, _memory_of(host))

    def _write(self, parts: list[_Part], ready: torch.cuda.Event) -> None:
        checksum = xxh3_64()  # zlib's CRC-32 would take longer than a read from the page cache
        for offset, data, host, memory in parts:
            if self._staging is not None:
                self._staging[0].copy(host, data, ready).synchronize()
            checksum.update(memory)
            done = 0
            while done < len(memory):
                done += os.pwrite(self._file.fileno(), memory[done:], offset + done)
        self._checksums[parts[0].offset] = checksum.intdigest()

    def _read(self, parts: list[_Part], ready: torch.cuda.Event) -> None:
        checksum = xxh3_64()
        for offset, data, host, memory in parts:
            done = 0
            while done < len(memory):
                if not (count := os.preadv(self._file.fileno(), [memory[done:]], offset + done)):
                    raise OSError(errno.EIO, "the file has been cut short")
                done += count
            checksum.update(memory)
            if self._staging is not None:
                self._staging[0].copy(data, host, ready).synchronize()
        if checksum.intdigest() != self._checksums.get(parts[0].offset):
            raise OSError(errno.EIO, "the file does not hold what was written to it")
