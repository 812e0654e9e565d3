"""The constants and limits of a .cmz file, which docs/internals/format.md specifies."""

import re
import struct
from enum import IntEnum
from typing import Any, NamedTuple

import torch

MAGIC = b"\x89CMZ"
VERSION = 3
HEADER = struct.Struct("<4sHHQ")  # magic, version, 0, the file's size
CHECKSUM = struct.Struct("<I")
COUNT = struct.Struct("<Q")
FLOAT = struct.Struct("<d")
COMPLEX = struct.Struct("<2d")

MAX_DEPTH = 64
MAX_ITEMS = 2**22
MAX_TENSORS = 2**20
MAX_NAME_BYTES = 1024  # of the string keys on the way to an item, together
MAX_INTEGER_BYTES = 1024
INTEGER_KEYS = range(-(2**63), 2**63)  # larger ones could be made to share a hash
MAX_OTHER_KEYS = 2**14  # in a file, that are neither strings nor integers, and so could be made to

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for group in (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64",
        "float16 bfloat16 float32 float64 complex32 complex64 complex128",
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    )
    for name in group.split()
}
NUMPY_DTYPE = re.compile(r"[<>|]([biufcSU][1-9][0-9]{0,7}|[mM]8(\[([1-9][0-9]{0,7})?[A-Za-z]{1,2}\])?)")


class Tag(IntEnum):
    NONE = 0
    FALSE = 1
    TRUE = 2
    INTEGER = 3
    FLOAT = 4
    STRING = 5
    BYTES = 6
    LIST = 7
    TUPLE = 8
    DICT = 9
    ORDERED_DICT = 10
    TENSOR = 11
    ARRAY = 12
    COMPRESSED = 13
    REPEAT = 14
    COUNTER = 15  # this and those after it are new in version 2
    SET = 16
    SIZE = 17
    BYTEARRAY = 18
    COMPLEX = 19
    DTYPE = 20
    DEVICE = 21
    NAMESPACE = 22  # this and those after it are new in version 3
    PATH = 23
    ORIGINAL = 24

    @property
    def version(self) -> int:
        return 1 + (self > Tag.REPEAT) + (self > Tag.DEVICE)


class Original(bytes):
    """A whole input file, which stands for the data if compressing that would have made it larger."""


def is_plain_key(key: object) -> bool:
    """Version 1 has no others."""
    return isinstance(key, str) or (isinstance(key, int) and key in INTEGER_KEYS)


def is_key(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(is_key, key))
    return is_plain_key(key) or key is None or isinstance(key, float | bytes)


class Document(NamedTuple):
    """What a file of any format holds."""

    tree: Any
    notes: dict[str, Any]  # docs/internals/format.md lists them
