"""Writes a .cmz file. It refuses whatever the reader would, so every file that it finishes opens."""

import zlib
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Hashable
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from comet.codec.compressed import Compressed
from comet.codec.layout import Layout
from comet.files import schema
from comet.files.arrays import DTYPE_NAMES, Array, bytes_of, check_plain
from comet.files.schema import COUNT, Document, Tag
from comet.files.tree import TENSORS, Keys, describe, identity


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key.item() if isinstance(key, np.integer | np.floating | np.bool_) else key


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.checksum = 0
        self.version = 1  # the earliest that holds all so far
        self.items = 0
        self.other_keys = 0
        self.tensors = 0
        self.numbers: dict[Hashable, int] = {}

    def put(self, *parts: Any) -> None:
        for part in parts:
            self.file.write(part)
            self.checksum = zlib.crc32(part, self.checksum)

    def counted(self, tag: Tag, count: int) -> None:
        self.version = max(self.version, tag.version)
        self.put(bytes([tag]) + COUNT.pack(count))

    def sized(self, tag: Tag, data: bytes) -> None:
        self.counted(tag, len(data))
        self.put(data)

    def item(self, item: Any, keys: Keys = (), name_bytes: int = 0) -> None:
        self.items += 1
        if self.items > schema.MAX_ITEMS:
            raise ValueError(f"the data has more than {schema.MAX_ITEMS} items, which is the limit")
        if isinstance(item, dict | list | tuple | set | Namespace):
            self.container(item, keys, name_bytes)
        elif isinstance(item, TENSORS):
            self.tensor(item, keys)
        else:
            self.scalar(item, keys)

    def scalar(self, item: Any, keys: Keys) -> None:
        if isinstance(item, np.generic) and item.dtype.kind in "biufc":
            item = item.item()
        if item is None or isinstance(item, bool):
            self.put(bytes([Tag.NONE if item is None else Tag.TRUE if item else Tag.FALSE]))
        elif isinstance(item, int):
            size = max(item, ~item).bit_length() // 8 + 1
            if size > schema.MAX_INTEGER_BYTES:
                raise ValueError(
                    f"{describe(keys)} is an integer past the limit of {schema.MAX_INTEGER_BYTES} bytes"
                )
            self.sized(Tag.INTEGER, item.to_bytes(size, "little", signed=True))
        elif isinstance(item, float):
            self.put(bytes([Tag.FLOAT]) + schema.FLOAT.pack(item))
        elif isinstance(item, str):
            self.sized(Tag.STRING, _encoded(item))
        elif isinstance(item, schema.Original):
            self.sized(Tag.ORIGINAL, item)
        elif isinstance(item, PurePosixPath):
            self.sized(Tag.PATH, _encoded(str(item)))
        elif isinstance(item, bytes | bytearray):
            self.sized(Tag.BYTES if isinstance(item, bytes) else Tag.BYTEARRAY, bytes(item))
        elif isinstance(item, complex):
            self.sized(Tag.COMPLEX, schema.COMPLEX.pack(item.real, item.imag))
        elif isinstance(item, torch.dtype) and item in DTYPE_NAMES:
            self.sized(Tag.DTYPE, DTYPE_NAMES[item].encode())
        elif isinstance(item, torch.device):
            self.sized(Tag.DEVICE, str(item).encode())
        else:
            raise TypeError(
                f"{describe(keys)} is of type {type(item).__name__}, and a .cmz file holds dicts, lists, "
                "tuples, sets, Namespaces, tensors, arrays, Compressed, numbers, strings, bytes, paths, "
                "dtypes, devices and None"
            )

    def container(self, item: Any, keys: Keys, name_bytes: int) -> None:
        if len(keys) >= schema.MAX_DEPTH:
            raise ValueError(f"the data contains itself, or is nested past the limit of {schema.MAX_DEPTH}")
        if isinstance(item, set):
            self.counted(Tag.SET, len(item))
            for member in sorted(item, key=repr):
                self.key(member, keys)
            return
        if not isinstance(item, dict | Namespace):
            tag = (
                Tag.LIST
                if isinstance(item, list)
                else Tag.SIZE
                if isinstance(item, torch.Size)
                else Tag.TUPLE
            )
            self.counted(tag, len(item))
            for index, value in enumerate(item):
                self.item(value, (*keys, index), name_bytes)
            return
        tag = Tag.COUNTER if isinstance(item, Counter) else Tag.DICT
        if isinstance(item, Namespace):
            tag, item = Tag.NAMESPACE, vars(item)
        self.counted(Tag.ORDERED_DICT if isinstance(item, OrderedDict) else tag, len(item))
        for key, value in item.items():
            length = name_bytes + (len(_encoded(key)) if isinstance(key, str) else 0)
            if length > schema.MAX_NAME_BYTES:
                raise ValueError(
                    f"the name {describe((*keys, key))} is past the limit of {schema.MAX_NAME_BYTES} bytes"
                )
            self.key(key, keys)
            self.item(value, (*keys, key), length)
        if isinstance(item, OrderedDict):  # load_state_dict reads each module's version from there
            self.item(getattr(item, "_metadata", None), (*keys, "_metadata"), name_bytes)

    def key(self, key: Any, keys: Keys) -> None:
        key = _plain_key(key)
        if not schema.is_plain_key(key):
            if isinstance(key, int):
                raise ValueError(f"{describe(keys)} has an integer key past the limit of 64 bits")
            if not schema.is_key(key):
                kind = type(key).__name__
                raise TypeError(
                    f"{describe(keys)} has a key of type {kind}: use strings, numbers or tuples of those"
                )
            self.version, self.other_keys = max(self.version, 2), self.other_keys + 1
            if self.other_keys > schema.MAX_OTHER_KEYS:
                raise ValueError(
                    f"the data has more than {schema.MAX_OTHER_KEYS} keys besides strings and integers"
                )
        self.item(key, (*keys, key))

    def tensor(self, item: "Tensor | Array | Compressed", keys: Keys) -> None:
        self.tensors += 1
        if self.tensors > schema.MAX_TENSORS:
            raise ValueError(f"the data has more than {schema.MAX_TENSORS} tensors, which is the limit")
        if isinstance(item, Tensor):
            check_plain(item, describe(keys))
        if identity(item) in self.numbers:
            self.counted(Tag.REPEAT, self.numbers[identity(item)])
            return
        self.numbers[identity(item)] = len(self.numbers)
        if isinstance(item, Compressed):
            self.version = max(self.version, item._parts.version)
            self.sized(Tag.COMPRESSED, item.to_bytes())
        elif isinstance(item, Tensor):
            layout = Layout.of(item)
            data = bytes_of(layout.coded(item))
            data = np.minimum(data, 1) if item.dtype == torch.bool else data
            self.exact(Tag.TENSOR, DTYPE_NAMES[item.dtype], layout.shape, layout.order, data)
        else:
            if not schema.NUMPY_DTYPE.fullmatch(item.dtype.str) or np.ma.isMaskedArray(item):
                kind = "masked" if np.ma.isMaskedArray(item) else item.dtype
                raise TypeError(f"{describe(keys)} is a NumPy array of a kind that cannot be stored: {kind}")
            order = tuple(range(item.ndim))[:: -1 if np.isfortran(item) else 1]
            data = np.ascontiguousarray(item.transpose(order)).reshape(-1).view(np.uint8)
            self.exact(Tag.ARRAY, item.dtype.str, item.shape, order, data)

    def exact(self, tag: Tag, dtype: str, shape: Keys, order: Keys, data: Array) -> None:
        self.sized(tag, dtype.encode())
        self.put(bytes([len(shape)]), *map(COUNT.pack, shape), bytes(order), data.data)


def write(document: Document, file: BinaryIO) -> None:
    """`file` is empty and can seek: the size in front is known last."""
    file.write(bytes(schema.HEADER.size))
    writer = _Writer(file)
    writer.item(document.notes)
    writer.item(document.tree)
    header = schema.HEADER.pack(schema.MAGIC, writer.version, 0, file.tell() + schema.CHECKSUM.size)
    file.write(schema.CHECKSUM.pack(writer.checksum))
    file.seek(0)
    file.write(header)
