"""Writes and reads streams on the CPU. A GPU's class has the same methods."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from comet import _native, internals
from comet.codec.engine import CpuEngine, Engine
from comet.codec.statistics import is_freed
from comet.devices.window import Window
from comet.offload.scheduler import Parcel
from comet.planning.sites import Site

Bound = tuple[int, float, float]
"""A recipe's scale, unit and ceiling."""

LOSSLESS: Bound = (0, 0.0, 0.0)

_INSTRUCTION_SET = CpuEngine().instruction_set


class Launch(NamedTuple):
    """All that it takes to encode a stream again, to the same bytes."""

    job: _native.PreparedJob
    values: Tensor
    bounds: Tensor | None
    statistics: Tensor | None
    bound: Bound
    seed: int
    version: int  # of the values

    def inputs(self) -> "_native._Inputs":
        bounds, statistics = (0 if table is None else table.data_ptr() for table in self[2:4])
        return self.values.data_ptr(), bounds, statistics, self.bound, self.seed

    def is_intact(self) -> bool:
        return internals.version(self.values) == self.version and not any(map(is_freed, self[1:4]))


class Stream:
    """On a GPU, `launch` keeps the values until the host has read that the stream fitted (invariant 10)."""

    __slots__ = ("__weakref__", "data", "launch", "parcel", "unit")
    data: Tensor | bytes | None  # bytes on the CPU, since a tensor costs as much to make as a small stream
    parcel: Parcel | None  # in place of `data`, once it has been sent to the offload tier
    unit: float  # the bound that the codec settled on
    launch: Launch | None


class Host:
    """The CPU, whose work is done when a call returns."""

    def __init__(self, window: Window) -> None:
        self.window, self.where = window, torch.device("cpu")
        self.is_gpu = False
        self.cuda: torch.cuda.Stream | None = None
        self.engine: Engine = CpuEngine()
        self.tally: Tensor | None = None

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
        """`values` are dense. The stream's size and bound are added to `site`. A GPU corrects them later."""
        inputs = (
            values.data_ptr(),
            0 if bounds is None else bounds.data_ptr(),
            0 if statistics is None else statistics.data_ptr(),
            bound,
            seed,
        )
        threads = torch.get_num_threads()
        stream.data, stream.unit = _native.cpu_store(job, inputs, table, threads, _INSTRUCTION_SET)
        record(site, len(stream.data), stream.unit, bound)

    def decode(
        self, stream: Stream, values: Tensor, count: int, magnitudes: bool, mapping: _native.Mapping | None
    ) -> None:
        if stream.parcel is not None:
            self.engine.decode(stream.parcel.get(), values, magnitudes, mapping)
            return
        assert type(stream.data) is bytes
        threads = torch.get_num_threads()
        _native.cpu_load(
            stream.data, values.data_ptr(), count, magnitudes, mapping, threads, _INSTRUCTION_SET
        )

    def bytes_of(self, stream: Stream) -> Tensor:
        """Of a stream that is on the device."""
        assert stream.data is not None
        if isinstance(stream.data, Tensor):
            return stream.data
        return torch.frombuffer(bytearray(stream.data), dtype=torch.uint8)

    def when_known(self, tensor: Tensor, nbytes: int, finish: Callable[[Tensor], None]) -> None:
        """Calls `finish` with a host copy of `tensor`, now or later. Until then `nbytes` are in flight."""
        finish(tensor)

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def borrow(self, tensor: Tensor) -> None:
        """Keeps the allocator from reusing the tensor's memory before this CUDA stream has read it."""

    def hand_over(self, tensor: Tensor) -> Tensor:
        """What this CUDA stream made, ready for the current one."""
        return tensor


def record(site: Site, nbytes: int, unit: float, bound: Bound) -> None:
    site.stored_bytes += nbytes
    if site.multiple and bound[1] and (site.bound is None or site.bound < unit):
        site.bound = unit
