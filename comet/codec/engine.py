"""The two native backends behind one interface.

`values` is always a contiguous tensor in the coding order. Python allocates every buffer.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from comet import _native
from comet.codec.recipe import DTYPE_CODES, Predictors, Recipe

_NEED_ROWS = int(Predictors.UP | Predictors.LEFT_UP)
_NEED_VALUES = int(Predictors.CHANNEL)

# A buffer this large is always fresh pages, whose faults cost more than the coding. NumPy asks for huge
# pages, and shrinks an array without a copy.
_FRESH_BYTES = 32 << 20


def native_job(recipe: Recipe, count: int, dtype: torch.dtype, address: int = 0) -> _native.EncodeJob:
    if count > _native.MAX_VALUES:
        raise ValueError(f"the tensor has {count} values, and the limit is 2**40")
    predictors = int(recipe.predictors) & ~(0 if recipe.lag else _NEED_ROWS) & ~(0 if count else _NEED_VALUES)
    return _native.EncodeJob(
        address,
        count,
        DTYPE_CODES[dtype],
        recipe.mode,
        recipe.seed,
        recipe.unit,
        recipe.ceiling,
        recipe.scale,
        0 if recipe.bounds is None else recipe.bounds.data_ptr(),
        recipe.bound_axis,
        recipe.thresholds,
        predictors or 1,
        recipe.channels if predictors & _NEED_VALUES else (0, 0),
        recipe.lag,
        recipe.huffman,
        recipe.cached_table,
        recipe.mapping,
    )


def _job(values: Tensor, recipe: Recipe) -> _native.EncodeJob:
    return native_job(recipe, values.numel(), values.dtype, values.data_ptr())


def _prepared(values: Tensor, recipe: Recipe) -> tuple[_native.PreparedJob, "_native._Inputs"]:
    bounds, bound = (
        0 if recipe.bounds is None else recipe.bounds.data_ptr(),
        (recipe.scale, recipe.unit, recipe.ceiling),
    )
    return _native.PreparedJob(_job(values, recipe), None), (values.data_ptr(), bounds, 0, bound, recipe.seed)


def empty_bytes(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


@dataclass(frozen=True)
class CpuEngine:
    instruction_set: int = len(_native.instruction_sets()) - 1

    def _write(self, job: _native.EncodeJob, address: int) -> int:
        return _native.cpu_encode(job, address, torch.get_num_threads(), self.instruction_set)

    def encode(self, values: Tensor, recipe: Recipe) -> Tensor:
        """A stream of its exact size."""
        job = _job(values, recipe)
        if (capacity := job.capacity()) < _FRESH_BYTES:
            scratch = empty_bytes(capacity, values.device)
            return scratch[: self._write(job, scratch.data_ptr())].clone()
        array = np.empty(capacity, np.uint8)
        array.resize(self._write(job, array.ctypes.data), refcheck=False)
        return torch.from_numpy(array)

    def decode(
        self, stream: Tensor, values: Tensor, magnitudes: bool = False, mapping: _native.Mapping | None = None
    ) -> None:
        threads = torch.get_num_threads()
        _native.cpu_decode(
            stream.data_ptr(),
            values.data_ptr(),
            values.numel(),
            magnitudes,
            mapping,
            threads,
            self.instruction_set,
        )

    def round_trip(
        self, values: Tensor, recipe: Recipe, decoded: Tensor, mapping: _native.Mapping | None = None
    ) -> None:
        """Writes what encoding, and decoding with `mapping`, would give. `decoded` may be `values`."""
        threads = torch.get_num_threads()
        _native.cpu_round_trip(
            *_prepared(values, recipe), decoded.data_ptr(), mapping, threads, self.instruction_set
        )

    def measure(self, job: "_native._Measurement", results: Tensor) -> None:
        _native.cpu_measure(job, results.data_ptr(), torch.get_num_threads(), self.instruction_set)


@dataclass(frozen=True)
class CudaEngine:
    """Works on the current stream of `device`, which is the CPU under the emulator."""

    device: torch.device

    def _target(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return 0, 0
        return self.device.index, torch.cuda.current_stream(self.device).cuda_stream

    def _launch(self, launcher: Callable[..., None], *arguments: object) -> None:
        # The launcher would switch devices too, but switching back could create a context on an unused GPU.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            launcher(*arguments, *self._target())

    def enqueue(self, values: Tensor, recipe: Recipe) -> Tensor:
        """Scratch that will start with the stream, whose first 8 bytes are its size. Does not wait."""
        job = _job(values, recipe)
        room = -(-job.capacity() // 16) * 16
        scratch = empty_bytes(room + _native.cuda_workspace_bytes(job), self.device)
        self._launch(_native.cuda_encode, job, scratch.data_ptr(), scratch.data_ptr() + room)
        return scratch

    def encode(self, values: Tensor, recipe: Recipe) -> Tensor:
        """A stream of its exact size, after one wait."""
        scratch = self.enqueue(values, recipe)
        return scratch[: int(scratch[:8].view(torch.int64))].clone()

    def decode(
        self, stream: Tensor, values: Tensor, magnitudes: bool = False, mapping: _native.Mapping | None = None
    ) -> None:
        addresses = stream.data_ptr(), values.data_ptr()
        self._launch(_native.cuda_decode, *addresses, values.numel(), magnitudes, mapping)

    def round_trip(
        self, values: Tensor, recipe: Recipe, decoded: Tensor, mapping: _native.Mapping | None = None
    ) -> None:
        job, inputs = _prepared(values, recipe)
        workspace = empty_bytes(_native.cuda_workspace_bytes(job), self.device)
        self._launch(_native.cuda_round_trip, job, inputs, decoded.data_ptr(), mapping, workspace.data_ptr())

    def measure(self, job: "_native._Measurement", results: Tensor) -> None:
        self._launch(_native.cuda_measure, job, results.data_ptr())


Engine = CpuEngine | CudaEngine
