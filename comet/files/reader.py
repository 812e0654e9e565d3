"""Reads a .cmz file. No size in it is believed before it is compared with the bytes that are left."""

import os
import zlib
from collections import Counter, OrderedDict
from collections.abc import Container
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from comet.codec.byte_form import MAX_DIMENSIONS
from comet.codec.compressed import Compressed
from comet.errors import CorruptDataError
from comet.files import schema
from comet.files.arrays import bytes_of
from comet.files.schema import CHECKSUM, COUNT, HEADER, Document, Tag
from comet.files.tree import namespace_of

_BLOCK = 1 << 20
_CONSTANTS: dict[int, bool | None] = {Tag.NONE: None, Tag.FALSE: False, Tag.TRUE: True}
_SEQUENCES: dict[int, Any] = {Tag.LIST: list, Tag.TUPLE: tuple, Tag.SIZE: torch.Size}
_MAPPINGS: dict[int, Any] = {
    Tag.DICT: dict,
    Tag.ORDERED_DICT: OrderedDict,
    Tag.COUNTER: Counter,
    Tag.NAMESPACE: dict,
}


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise CorruptDataError(fault)


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise CorruptDataError("a string is not UTF-8") from None


def _numpy_dtype(name: str) -> "np.dtype[Any]":
    try:
        if schema.NUMPY_DTYPE.fullmatch(name):
            return np.dtype(name)
    except (TypeError, ValueError):
        pass
    raise CorruptDataError(f"an array's dtype is unknown: {name!r}")


class _Reader:
    def __init__(self, file: BinaryIO, size: int, version: int) -> None:
        self.file, self.version = file, version
        self.other_keys = 0
        self.has_version_3 = False  # any item so far
        self.left = size
        self.items = 2  # the notes and the tree
        self.tensors = 0
        self.stored: list[Any] = []

    def claim(self, size: int) -> None:
        if size > self.left:
            raise CorruptDataError(f"an item claims {size} bytes, and the file has {self.left} left")
        self.left -= size

    def take(self, size: int) -> bytes:
        self.claim(size)
        data = self.file.read(size)
        _require(len(data) == size, "the file shrank while it was read")
        return data

    def count(self) -> int:
        return int.from_bytes(self.take(COUNT.size), "little")

    def limited(self, limit: int, what: str) -> bytes:
        size = self.count()
        _require(size <= limit, f"{what} of {size} bytes is past the limit of {limit}")
        return self.take(size)

    def item(self, depth: int = 0, name_bytes: int = 0) -> Any:
        tag = self.take(1)[0]
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag == Tag.INTEGER:
            return int.from_bytes(self.limited(schema.MAX_INTEGER_BYTES, "an integer"), "little", signed=True)
        if tag == Tag.FLOAT:
            return schema.FLOAT.unpack(self.take(schema.FLOAT.size))[0]
        if tag == Tag.BYTES:
            return self.take(self.count())
        if tag == Tag.STRING:
            return _text(self.take(self.count()))
        _require(tag <= max(Tag) and Tag(tag).version <= self.version, f"an item's tag is unknown: {tag}")
        self.has_version_3 |= Tag(tag).version == 3
        _require(tag != Tag.ORIGINAL or not depth, "a whole file lies within a container")
        if tag in _SEQUENCES or tag in _MAPPINGS or tag == Tag.SET:
            return self.container(tag, depth + 1, name_bytes)
        return self.tensor(tag) if tag <= Tag.REPEAT else self.value(tag, self.take(self.count()))

    @staticmethod
    def value(tag: int, data: bytes) -> Any:
        if tag == Tag.BYTEARRAY:
            return bytearray(data)
        if tag == Tag.ORIGINAL:
            return schema.Original(data)
        if tag == Tag.PATH:
            return Path(_text(data))
        if tag == Tag.COMPLEX:
            _require(len(data) == schema.COMPLEX.size, "a complex number is not two floats")
            return complex(*schema.COMPLEX.unpack(data))
        name = data[:64].decode("latin-1")
        if tag == Tag.DTYPE:
            _require(name in schema.DTYPES, f"a dtype is unknown: {name!r}")
            return schema.DTYPES[name]
        with suppress(RuntimeError, ValueError):
            if str(device := torch.device(name)) == name:
                return device
        raise CorruptDataError(f"a device is unknown: {name!r}")

    def key(self, depth: int, others: Container[Any]) -> Any:
        if not schema.is_plain_key(key := self.item(depth)):
            self.other_keys += 1
            _require(
                self.version > 1 and schema.is_key(key), "a key is of a type or a size that keys cannot have"
            )
            _require(
                self.other_keys <= schema.MAX_OTHER_KEYS,
                f"the keys are past the limit of {schema.MAX_OTHER_KEYS}",
            )
        _require(key not in others, "a dict or a set has a key twice")
        return key

    def container(self, tag: int, depth: int, name_bytes: int) -> Any:
        _require(depth <= schema.MAX_DEPTH, f"the items are nested past the limit of {schema.MAX_DEPTH}")
        count = self.count()
        self.items += 2 * count + (tag == Tag.ORDERED_DICT) if tag in _MAPPINGS else count
        _require(self.items <= schema.MAX_ITEMS, f"the items are past the limit of {schema.MAX_ITEMS}")
        if tag in _SEQUENCES:
            values = [self.item(depth, name_bytes) for _ in range(count)]
            fits = tag != Tag.SIZE or all(
                type(size) is int and size in schema.INTEGER_KEYS for size in values
            )
            _require(fits, "a size holds something else than integers of 64 bits")
            return _SEQUENCES[tag](values)
        if tag == Tag.SET:
            members: set[Any] = set()
            for _ in range(count):
                members.add(self.key(depth, members))
            return members
        mapping = _MAPPINGS[tag]()
        for _ in range(count):
            key, length = self.key(depth, mapping), name_bytes
            if isinstance(key, str):
                length += len(key.encode("utf-8", "surrogatepass"))
                _require(
                    length <= schema.MAX_NAME_BYTES,
                    f"a name is past the limit of {schema.MAX_NAME_BYTES} bytes",
                )
            mapping[key] = self.item(depth, length)
        if tag == Tag.ORDERED_DICT and (metadata := self.item(depth, name_bytes)) is not None:
            mapping._metadata = metadata
        return namespace_of(mapping) if tag == Tag.NAMESPACE else mapping

    def tensor(self, tag: int) -> Any:
        self.tensors += 1
        _require(
            self.tensors <= schema.MAX_TENSORS, f"the tensors are past the limit of {schema.MAX_TENSORS}"
        )
        if tag == Tag.REPEAT:
            number = self.count()
            _require(number < len(self.stored), "a tensor repeats one that has not come yet")
            return self.stored[number]
        self.stored.append(self.compressed() if tag == Tag.COMPRESSED else self.exact(tag))
        return self.stored[-1]

    def compressed(self) -> Compressed:
        packed = Compressed.from_bytes(self.take(self.count()))
        self.has_version_3 |= packed._parts.version == 3
        return packed

    def exact(self, tag: int) -> Any:
        name = self.limited(32, "a dtype's name").decode("latin-1")
        _require(tag == Tag.ARRAY or name in schema.DTYPES, f"a tensor's dtype is unknown: {name!r}")
        dtype = _numpy_dtype(name) if tag == Tag.ARRAY else schema.DTYPES[name]
        rank = self.take(1)[0]
        _require(rank <= MAX_DIMENSIONS, f"{rank} dimensions are past the limit of {MAX_DIMENSIONS}")
        shape = [self.count() for _ in range(rank)]
        order = list(self.take(rank))
        _require(sorted(order) == list(range(rank)), "the order of the dimensions is not a permutation")
        _require(prod(max(size, 1) for size in shape) * dtype.itemsize < 2**63, "a shape is too large")
        self.claim(prod(shape) * dtype.itemsize)

        sizes, back = [shape[dim] for dim in order], [order.index(dim) for dim in range(rank)]
        if isinstance(dtype, torch.dtype):
            tensor = torch.empty(sizes, dtype=dtype, device="cpu")
            data, result = bytes_of(tensor), tensor.permute(back)
        else:
            data = np.empty(prod(shape) * dtype.itemsize, np.uint8)
            result = data.view(dtype).reshape(sizes).transpose(back)  # type: ignore[assignment]
        _require(self.file.readinto(data.data) == len(data), "the file shrank while it was read")  # type: ignore[attr-defined]
        _require(dtype is not torch.bool or data.max(initial=0) <= 1, "a bool is neither 0 nor 1")
        return result


def _open(file: BinaryIO) -> tuple[_Reader, dict[str, Any]]:
    """Checks the header and the checksum, and reads the notes."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    front = file.read(HEADER.size)
    _require(schema.MAGIC.startswith(front[:4]), "the file does not start as a .cmz file does")
    _require(size >= HEADER.size + CHECKSUM.size, f"the file is cut short, at {size} bytes")
    _, version, reserved, stated = HEADER.unpack(front)
    _require(
        version <= schema.VERSION,
        f"the file has format version {version}, and this release reads {schema.VERSION}: upgrade cometz",
    )
    _require(version >= 1 and reserved == 0, "the file's header is damaged")
    fault = "is cut short" if size < stated else "has bytes after its end"
    _require(size == stated, f"the file {fault}: it has {size} bytes, and its header says {stated}")
    body, checksum = size - HEADER.size - CHECKSUM.size, 0
    for start in range(0, body, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, body - start)), checksum)
    _require(file.read() == CHECKSUM.pack(checksum), "the checksum does not match: the file is damaged")
    file.seek(HEADER.size)
    notes = (reader := _Reader(file, body, version)).item()
    _require(isinstance(notes, dict), "the file's notes are not a dict")
    return reader, notes


def read_notes(file: BinaryIO) -> dict[str, Any]:
    return _open(file)[1]


def read(file: BinaryIO) -> Document:
    reader, notes = _open(file)
    tree = reader.item()
    _require(reader.left == 0, "the file has bytes after its last item")
    # The checksum leaves the header out, and one flipped bit leads to version 3 or from it.
    _require(reader.has_version_3 == (reader.version == 3), "the file's version is damaged")
    return Document(tree, notes)
