"""Damaged and forged .cmz files."""

import io
import struct

import pytest
import torch

import comet
from comet.files import reader
from tests.format.corpus import framed, golden


@pytest.mark.parametrize(("rounding", "key"), [("nearest", "x"), ("nearest", 0.5), ("unbiased", "x")])
def test_every_truncation_flipped_bit_and_trailing_byte(tmp_path, rounding, key):
    """In a file of each version."""
    packed = comet.compress(torch.randn(20), abs_error=0.1, rounding=rounding)
    data = {"w": packed, "n": [7, 0.5, "a"], key: torch.arange(3)}
    comet.save(data, tmp_path / "a.cmz")
    whole = (tmp_path / "a.cmz").read_bytes()
    number = int.from_bytes(whole, "little")
    damaged = [whole[:size] for size in range(len(whole))] + [whole + b"\0", whole + whole]
    damaged += [(number ^ 1 << bit).to_bytes(len(whole), "little") for bit in range(8 * len(whole))]
    for variant in damaged:
        with pytest.raises(comet.CorruptDataError):
            reader.read(io.BytesIO(variant))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short: it has 38 bytes, and its header says 39"),
        (lambda data: data + b"\n", "after its end"),
        (lambda data: data[:-5] + b"\1" + data[-4:], "checksum"),
        (lambda data: b"PK\3\4" + data, "does not start as a .cmz"),
    ],
)
def test_the_message_names_the_file_and_the_cause(tmp_path, damage, cause):
    comet.save([None], path := tmp_path / "a.cmz")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(comet.CorruptDataError, match=rf"a\.cmz: .*{cause}"):
        comet.load(path)


def counted(tag, count):
    return struct.pack("<BQ", tag, count)


def run(tag, data):
    return counted(tag, len(data)) + data


def exact(tag, dtype, shape, order, data):
    return run(tag, dtype) + struct.pack(f"<B{len(shape)}Q", len(shape), *shape) + bytes(order) + data


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (b"", "claims 1 bytes"),
        (b"\0\0", "after its last item"),
        (b"\x0f", "tag is unknown"),
        (run(3, bytes(1025)), "integer of 1025 bytes"),
        (run(5, b"\xff"), "UTF-8"),
        (counted(6, 2) + b"a", "claims 2 bytes"),
        (counted(7, 1) * 65 + b"\0", "limit of 64"),
        (counted(7, 2**22), "limit of 4194304"),
        (counted(9, 1) + counted(7, 0) + b"\0", "key"),
        (counted(9, 1) + run(3, b"\1" * 9) + b"\0", "key"),
        (counted(9, 2) + b"\2\0" + run(3, b"\1") + b"\0", "twice"),
        ((counted(9, 1) + run(5, b"k" * 513)) * 2 + b"\0", "name is past the limit"),
        (counted(14, 0), "has not come yet"),
        (run(13, golden("scalar")[:-1]), "checksum"),
        (exact(11, b"qint8", [1], [0], b"\0"), "dtype"),
        (exact(12, b"|O8", [1], [0], bytes(8)), "dtype"),
        (exact(12, b"<i3", [1], [0], bytes(3)), "dtype"),
        (exact(12, b"|S0", [2**60], [0], b""), "dtype"),
        (exact(11, b"bool", [1], [0], b"\2"), "bool"),
        (exact(11, b"int8", [1, 1], [0, 0], b"\0"), "permutation"),
        (exact(11, b"int8", [1] * 65, range(65), b"\0"), "limit of 64"),
        (exact(11, b"int8", [0, 2**63], [0, 1], b""), "too large"),
        (exact(11, b"int16", [3], [0], bytes(5)), "claims 6 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_contents_under_a_valid_checksum(item, cause):
    with pytest.raises(comet.CorruptDataError, match=cause):
        reader.read(io.BytesIO(framed(counted(9, 0) + item)))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (b"\x16", "tag is unknown"),
        (counted(16, 1) + counted(7, 0), "key"),
        (counted(16, 1) + counted(8, 1) + counted(16, 0), "key"),
        (counted(16, 2) + b"\0\0", "twice"),
        (counted(7, 2**14 + 1) + (counted(16, 1) + b"\0") * (2**14 + 1), "limit of 16384"),
        (counted(17, 1) + b"\0", "size holds"),
        (run(19, bytes(8)), "complex"),
        (run(20, b"qint8"), "dtype"),
        (run(21, b"cuda:x"), "device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_contents_of_version_2(item, cause):
    with pytest.raises(comet.CorruptDataError, match=cause):
        reader.read(io.BytesIO(framed(counted(9, 0) + item, version=2)))
