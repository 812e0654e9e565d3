"""Writes and reads streams on one CUDA stream of a GPU, without waiting for it."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from comet import _native, internals
from comet.codec.backend import engine_for
from comet.codec.engine import empty_bytes
from comet.codec.statistics import new_tally
from comet.devices.host import Bound, Host, Launch, Stream, record
from comet.devices.window import Flight, Window
from comet.planning.sites import Site

_MARGIN = 1.02  # on a site's highest recent size
_SIZE_CLASS_BITS = 5  # 32 sizes an octave, so that the caching allocator can reuse a buffer
_MOST_SLACK = 1.25  # a buffer that is larger than its stream by more than this is not kept


def _size_class(nbytes: int) -> int:
    step = 1 << max(nbytes.bit_length() - 1 - _SIZE_CLASS_BITS, 4)
    return -(-nbytes // step) * step


class Gpu(Host):
    """Its kernels write each stream straight into a buffer of the size that the site has lately needed, and
    send a receipt with the true size to pinned memory. Under the emulator the device is the CPU, and there is
    no CUDA stream.
    """

    def __init__(self, window: Window, device: torch.device) -> None:
        super().__init__(window)
        self.engine = engine_for(device)  # runs the self-check
        self.where, self.is_gpu = device, True
        self.cuda = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._target = self._current_target()
        self._workspace, self.tally = empty_bytes(0, device), new_tally(device)
        # Flights finish in order, so the slots are a ring. A retry takes one while its own is being read.
        self._slots, self._launches = 2 * Window.MOST, 0
        with torch.inference_mode(False):
            self._receipts = self._pinned((self._slots, _native.RECEIPT_BYTES), torch.uint8)
        if self.cuda is not None:  # a late receipt must not land in memory that has a new owner
            weakref.finalize(
                self, lambda cuda, _: cuda.synchronize(), self.cuda, self._receipts
            ).atexit = False

    def _current_target(self) -> tuple[int, int]:
        index = self.where.index
        return (0, 0) if self.cuda is None else (index, internals.current_raw_stream(index))

    def _pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.cuda is not None)

    def encode(
        self,
        stream: Stream,
        job: _native.PreparedJob,
        values: Tensor,
        bounds: Tensor | None,
        statistics: Tensor | None,
        bound: Bound,
        seed: int,
        table: _native.CachedTable,
        site: Site,
    ) -> None:
        """A site without a history gets room for no chunk at all, so its first launch only finds the size."""
        stream.launch = Launch(job, values, bounds, statistics, bound, seed, internals.version(values))
        expected = job.front_bytes + int(_MARGIN * table.highest_rate * values.numel())
        with self.window.lock:
            self.window.advance(values.nbytes)
            self._launch(stream, stream.launch, table, _size_class(expected), site, False)

    def _launch(
        self,
        stream: Stream,
        launch: Launch,
        table: _native.CachedTable,
        room: int,
        site: Site,
        is_retry: bool,
    ) -> None:
        if self._workspace.nbytes < (needed := _native.cuda_workspace_bytes(launch.job)):
            self._workspace = empty_bytes(needed, self.where)
        stream.data = data = empty_bytes(room, self.where)
        site.stored_bytes += room
        receipt = self._receipts.data_ptr() + self._launches % self._slots * _native.RECEIPT_BYTES
        self._launches += 1
        buffers = data.data_ptr(), room, receipt, self._workspace.data_ptr()
        used_table = _native.cuda_store(launch.job, launch.inputs(), table, *buffers, *self._target)
        if stream.parcel is not None:  # the buffer that was too small or too large has been offloaded
            stream.parcel = stream.parcel.replaced_by(data)
            stream.data = data if stream.parcel is None else None
        # The flight holds the stream weakly, so that backward frees the values as it would without comet.
        finish = partial(
            self._settle, weakref.ref(stream), receipt, room, table, used_table, site, launch.bound
        )
        wait = partial(self._wait, receipt)
        self.window.add(Flight(partial(self._size_in, receipt), wait, finish, launch.values.nbytes, is_retry))

    def _size_in(self, receipt: int) -> int:
        """0 until the receipt has arrived."""
        return ctypes.c_uint64.from_address(receipt).value

    def _wait(self, receipt: int) -> None:
        _native.cuda_wait(receipt, *self._target)

    def _settle(
        self,
        reference: "weakref.ref[Stream]",
        receipt: int,
        room: int,
        table: _native.CachedTable,
        used_table: bool,
        site: Site,
        bound: Bound,
    ) -> None:
        size, unit, stream = self._size_in(receipt), table.observe(receipt, used_table), reference()
        site.stored_bytes -= room
        if stream is None or (launch := stream.launch) is None:
            record(site, size, unit, bound)
            return
        stream.unit = unit
        exact = max(-(-size // 16) * 16, launch.job.front_bytes)
        if not size <= room <= _MOST_SLACK * exact + 1024 and launch.is_intact():
            same = _native.CachedTable()  # with this stream's own code, the size will be the same
            same.observe(receipt, False)
            record(site, 0, unit, bound)
            with self.active():
                self._launch(stream, launch, same, exact, site, True)
        elif size <= room:
            stream.launch = None
            record(site, room, unit, bound)
        else:  # backward will raise, as it does for any saved tensor that was changed in place
            record(site, launch.values.nbytes, unit, bound)

    def decode(
        self, stream: Stream, values: Tensor, count: int, magnitudes: bool, mapping: _native.Mapping | None
    ) -> None:
        """Until the receipt is in, the values are quantized again, to the same result and with no wait."""
        if self.window.flights:
            self.window.advance()
        if (launch := stream.launch) is None:
            data = self.hand_over(self.bytes_of(stream) if stream.parcel is None else stream.parcel.get())
            target = self._current_target()
            _native.cuda_decode(data.data_ptr(), values.data_ptr(), count, magnitudes, mapping, *target)
            return
        internals.check_version(launch.values, launch.version)
        if not launch.is_intact():
            raise RuntimeError("the memory of a tensor that autograd saved has been freed")
        for tensor in launch[1:4]:
            if tensor is not None:
                self.hand_over(tensor)
        workspace = empty_bytes(_native.cuda_workspace_bytes(launch.job), self.where)
        output = values.data_ptr(), mapping, workspace.data_ptr()
        _native.cuda_round_trip(launch.job, launch.inputs(), *output, *self._current_target())
        if magnitudes:
            values.abs_()

    def _to_host(self, tensor: Tensor) -> Tensor:
        return self._pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def when_known(self, tensor: Tensor, nbytes: int, finish: Callable[[Tensor], None]) -> None:
        self.window.advance(nbytes)
        copy = self._to_host(tensor)
        self.window.add(Flight(*self._event(), partial(finish, copy), nbytes))

    def _event(self) -> tuple[Callable[[], bool], Callable[[], None]]:
        """How to ask whether the work so far is done, and how to wait for it."""
        if self.cuda is None:
            return (lambda: True), (lambda: None)
        event = self.cuda.record_event()
        return event.query, event.synchronize

    def active(self) -> AbstractContextManager[object]:
        """It is nearly always active already, and switching costs as much as a launch."""
        if self.cuda is None or (torch.cuda.current_device(), self._current_target()[1]) == self._target:
            return nullcontext()
        return self._switched(self.cuda)

    @contextmanager
    def _switched(self, cuda: torch.cuda.Stream) -> Iterator[None]:
        with torch.cuda.device(self.where), torch.cuda.stream(cuda):
            yield

    def borrow(self, tensor: Tensor) -> None:
        if self.cuda is not None:
            tensor.record_stream(self.cuda)

    def hand_over(self, tensor: Tensor) -> Tensor:
        if self.cuda is not None and self._current_target() != self._target:
            current = torch.cuda.current_stream(self.where)
            current.wait_stream(self.cuda)
            if tensor.is_cuda:
                tensor.record_stream(current)
        return tensor
