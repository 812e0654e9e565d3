"""A compressed tensor's parts, and their byte form (docs/internals/format.md)."""

import struct
import zlib
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import empty_bytes
from comet.codec.header import Header
from comet.codec.layout import Layout, contiguous_strides, is_dense
from comet.codec.missing import MOST_FILLS, Missing
from comet.codec.recipe import DTYPE_CODES, FLOATS, Mode
from comet.errors import CorruptDataError

MAGIC = b"\x89CMT"
VERSION = 3
MAX_DIMENSIONS = 64

_PREFIX = struct.Struct("<4sHH")  # magic, version, dimensions
_EXTENSION = struct.Struct("<II")  # from version 2 on: the dtype, and the number of fills
_CHECKSUM = struct.Struct("<I")
_FILL_BYTES = 8
_CPU = torch.device("cpu")


class Parts(NamedTuple):
    stream: Tensor
    layout: Layout
    dtype: torch.dtype
    as_integers: bool = False  # the stream holds 16-bit floats as lossless.py turns them into integers
    missing: tuple[Missing, ...] = ()
    has_group_dither: bool = False  # as the stream's header says, which may be on a GPU

    @property
    def version(self) -> int:
        """The earliest that can hold them, so that earlier releases read all that they can."""
        return 3 if self.has_group_dither else 2 if self.as_integers or self.missing else 1

    @property
    def streams(self) -> list[Tensor]:
        return [self.stream, *(each.runs for each in self.missing)]

    def with_streams(self, streams: list[Tensor]) -> "Parts":
        missing = (each._replace(runs=runs) for each, runs in zip(self.missing, streams[1:], strict=True))
        return self._replace(stream=streams[0], missing=tuple(missing))


def _geometry(rank: int) -> struct.Struct:
    """Shape, strides and order, padded so that the stream starts at a multiple of 8."""
    return struct.Struct(f"<{2 * rank}Q{rank}B{-rank % 8}x")


def _front(parts: Parts) -> bytes:
    shape, strides, order = parts.layout
    front = _PREFIX.pack(MAGIC, parts.version, len(shape)) + _geometry(len(shape)).pack(
        *shape, *strides, *order
    )
    if parts.version == 1:
        return front
    fills = (each.bits.to_bytes(parts.dtype.itemsize, "little", signed=True) for each in parts.missing)
    extension = _EXTENSION.pack(DTYPE_CODES[parts.dtype], len(parts.missing))
    return b"".join([front, extension, *(fill.ljust(_FILL_BYTES, b"\0") for fill in fills)])


def size_of(parts: Parts) -> int:
    return len(_front(parts)) + sum(map(len, parts.streams)) + _CHECKSUM.size


def write(parts: Parts) -> bytes:
    pieces: list[bytes | memoryview] = [_front(parts)]
    for stream in map(Tensor.cpu, parts.streams):
        ordered = np.empty(len(stream), np.uint8)
        if not _native.sort_chunks(stream.data_ptr(), len(stream), ordered.ctypes.data):
            raise CorruptDataError("the compressed data was overwritten in memory")
        pieces.append(ordered.data)
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return b"".join([*pieces, _CHECKSUM.pack(checksum)])


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise CorruptDataError(fault)


def _validate_layout(layout: Layout, count: int) -> None:
    shape, strides, order = layout
    _require(prod(shape) == count, f"the shape does not hold the stream's {count} values")
    _require(prod(max(size, 1) for size in shape) < 2**63, "the shape is too large")
    _require(sorted(order) == list(range(len(shape))), "the order of the dimensions is not a permutation")
    dense = is_dense(shape, strides) if count else strides == contiguous_strides(shape)
    _require(dense and all(stride < 2**63 for stride in strides), "the strides do not fit the shape")


def _read_streams(view: memoryview, count: int) -> list[tuple[Tensor, Header]]:
    """Each starts with its size, and the last must end where the view does."""
    streams = []
    for left in reversed(range(count)):
        size = min(int.from_bytes(view[:8], "little"), len(view)) if left else len(view)
        stream = empty_bytes(size, _CPU)
        stream.numpy()[:] = np.frombuffer(view[:size], np.uint8)
        if fault := _native.find_fault(stream.data_ptr(), size):
            raise CorruptDataError(fault)
        streams.append((stream, Header.read(stream)))
        view = view[size:]
    return streams


def _read_frame(view: memoryview) -> tuple[int, Layout, memoryview]:
    """The version, the layout, and what lies between that and the checksum."""
    _require(
        len(view) >= _PREFIX.size + _CHECKSUM.size, f"{len(view)} bytes are too few: the data is cut short"
    )
    magic, version, rank = _PREFIX.unpack_from(view)
    _require(magic == MAGIC, "the data does not start as a compressed tensor does")
    _require(
        version <= VERSION,
        f"the data is in format version {version}, and this release reads {VERSION}: upgrade cometz",
    )
    end = len(view) - _CHECKSUM.size
    _require(
        _CHECKSUM.unpack_from(view, end)[0] == zlib.crc32(view[:end]),
        "the checksum does not match: the data is damaged, cut short or has bytes after its end",
    )
    _require(version >= 1, "there is no format version 0")
    _require(rank <= MAX_DIMENSIONS, f"{rank} dimensions are past the limit of {MAX_DIMENSIONS}")
    geometry = _geometry(rank)
    start = _PREFIX.size + geometry.size
    _require(start + _EXTENSION.size < end, "the data ends within its shape")
    numbers = geometry.unpack_from(view, _PREFIX.size)
    return version, Layout(numbers[:rank], numbers[rank : 2 * rank], numbers[2 * rank :]), view[start:end]


def read(view: memoryview) -> Parts:
    version, layout, rest = _read_frame(view)
    code, fills = _EXTENSION.unpack_from(rest) if version > 1 else (None, 0)
    _require(fills <= MOST_FILLS, f"{fills} fills are past the limit of {MOST_FILLS}")
    start = 0 if code is None else _EXTENSION.size + fills * _FILL_BYTES
    (stream, header), *others = _read_streams(rest[start:], 1 + fills)
    code = header.dtype if code is None else code
    _require(code < len(FLOATS), "the stream does not hold floating-point values")
    dtype, as_integers = FLOATS[code], header.dtype == DTYPE_CODES[torch.int16]
    _require(
        dtype.itemsize == 2 if as_integers else header.dtype == code, "the stream's dtype is not the tensor's"
    )
    _require(header.mode != Mode.GATE, "the stream holds a gate, which has no error bound and no byte form")
    _validate_layout(layout, header.values)

    missing = []
    for number, (runs, own) in enumerate(others):
        _require(own.dtype == DTYPE_CODES[torch.int64], "a fill's runs are not 64-bit integers")
        _require(0 < own.values <= header.values + 1, "a fill has no runs, or more than the values allow")
        fill = rest[_EXTENSION.size + number * _FILL_BYTES :][: dtype.itemsize]
        missing.append(Missing(int.from_bytes(fill, "little", signed=True), runs, own.values))
    parts = Parts(stream, layout, dtype, as_integers, tuple(missing), bool(header.dither))
    _require(parts.version == version, f"the data claims format version {version}, and is of {parts.version}")
    return parts
