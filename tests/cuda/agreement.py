"""Holds the CUDA backend to the CPU's results."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import CpuEngine, CudaEngine
from comet.codec.header import SIZE, Header
from comet.codec.recipe import Recipe

CHUNK = _native.CHUNK
CONSTANT, RAW, BITPACK, HUFFMAN = range(4)
GUARD = 0x5A


@dataclass
class Stream:
    """Validated, with its chunks in order."""

    data: Tensor

    @classmethod
    def of(cls, written: Tensor) -> "Stream":
        written = written.cpu()
        data = torch.empty_like(written)
        assert _native.sort_chunks(written.data_ptr(), len(written), data.data_ptr())
        fault = _native.find_fault(data.data_ptr(), len(data))
        assert fault is None, fault
        return cls(data)

    @property
    def header(self) -> Header:
        return Header.read(self.data)

    @property
    def lengths_at(self) -> int:
        header = self.header
        steps, centres = header.step_count * (8 if header.dtype == 3 else 4), header.centre_count * 2
        return SIZE + -(-steps // 8) * 8 + -(-centres // 8) * 8

    @property
    def directory(self) -> list[int]:
        start = self.lengths_at + (128 if self.header.width else 0)
        return self.data[start:].view(torch.int64)[: -(-self.header.values // CHUNK)].tolist()

    @property
    def kinds(self) -> list[int]:
        return [entry >> 60 for entry in self.directory]

    def offset(self, chunk: int) -> int:
        return self.directory[chunk] % 2**44 * 8

    def shifts(self, chunk: int) -> list[int]:
        """Of a Huffman chunk without outliers."""
        front = self.data[self.offset(chunk) :][:24].tolist()
        return [shift * front[7] for pair in front[8:] for shift in (pair & 15, pair >> 4)]

    def outliers_and_escapes(self, chunk: int) -> list[int]:
        return self.data[self.offset(chunk) :].view(torch.int16)[:2].tolist()


def as_bytes(x: Tensor) -> Tensor:
    return x.cpu().reshape(-1).view(torch.uint8) if x.numel() else torch.empty(0, dtype=torch.uint8)


def placed(x: Tensor, device: torch.device, offset: int) -> Tensor:
    """A copy that starts `offset` values past an aligned address, and ends where its allocation does."""
    return torch.empty(offset + x.numel(), dtype=x.dtype, device=device)[offset:].copy_(x.reshape(-1))


def on_device(recipe: Recipe, device: torch.device) -> Recipe:
    return recipe if recipe.bounds is None else replace(recipe, bounds=recipe.bounds.to(device))


def decoded_alike(
    engine: CudaEngine, stream: Stream, like: Tensor, offset: int = 0, **options: bool
) -> Tensor:
    """Decodes on both backends, which must agree, and write nothing beside the values."""
    expected = torch.empty(like.numel(), dtype=like.dtype)
    CpuEngine().decode(stream.data, expected, **options)
    size = like.element_size()
    start, end = 16 + offset * size, 16 + (offset + like.numel()) * size
    buffer = torch.full((end + 16,), GUARD, dtype=torch.uint8, device=engine.device)
    # A stream need only be aligned to 8 bytes.
    engine.decode(placed(stream.data, engine.device, 8), buffer[start:end].view(like.dtype), **options)
    assert torch.equal(buffer[start:end].cpu(), as_bytes(expected))
    assert (buffer[:start] == GUARD).all() and (buffer[end:] == GUARD).all()
    return expected


def agree(engine: CudaEngine, x: Tensor, recipe: Recipe, offset: int = 0) -> tuple[Stream, Stream]:
    """Either encoder with either decoder gives the same bits. Returns the CUDA stream, and the CPU's."""
    reference = Stream.of(CpuEngine().encode(x.contiguous(), recipe))
    stream = Stream.of(engine.encode(placed(x, engine.device, offset), on_device(recipe, engine.device)))
    ours, theirs = (decoded_alike(engine, each, x, offset) for each in (stream, reference))
    assert torch.equal(as_bytes(ours), as_bytes(theirs))
    assert stream.header.unit == reference.header.unit
    return stream, reference


def rough(count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Noise with zeros, and with values that must be escaped or stored exactly."""
    x = torch.randn(count, dtype=torch.float64)
    x[::7] = 0
    x[3::701] *= 200
    for start, value in enumerate([torch.nan, torch.inf, -torch.inf, -0.0, 1e-42, torch.finfo(dtype).min]):
        x[11 + 37 * start :: 3001] = value
    return x.to(dtype)


def field(rows: int, columns: int) -> Tensor:
    """Smooth along both dimensions, with a little noise."""
    return torch.randn(rows, columns).cumsum(0).cumsum(1) / 8
