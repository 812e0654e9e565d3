"""Forged streams with a valid checksum are refused, or decode as docs/internals/format.md says."""

import math
import random
import struct

import numpy as np
import pytest
import torch

import comet
from comet.codec import byte_form
from comet.codec.engine import CpuEngine
from comet.codec.recipe import Mode, Recipe
from tests.format import corpus, reference
from tests.format.corpus import golden, sealed, unsigned

HUFFMAN, BITPACK, CHANNEL = "float32-nearest-None", "float32-nearest-zeros", "float32-unbiased-None"
MISSING = "missing-float32"


class Forgery:
    def __init__(self, name):
        self.data = bytearray(golden(name))
        self.stream = reference.Stream(reference.split_byte_form(golden(name))[3])
        self.start = self.data.index(self.stream.data)

    def put(self, at, layout, *numbers):
        """`at` counts from the stream's start."""
        struct.pack_into(layout, self.data, self.start + at, *numbers)
        return self

    def header(self, **fields):
        return self.put(0, reference.HEADER.format, *self.stream.header._replace(**fields))

    def entry(self, number=0, *, moved=0, grown=0, kind=None):
        offset, size, name = self.stream.chunks[number]
        kind = reference.KINDS.index(name) if kind is None else kind
        entry = (offset + moved) // 8 | (size + grown) // 8 << 44 | kind << 60
        return self.put(self.stream.directory_at + 8 * number, "<Q", entry)

    def chunk(self, at, layout, *numbers):
        return self.put(self.stream.chunks[0][0] + at, layout, *numbers)

    def front(self, at, layout, *numbers):
        return self.put(at - self.start, layout, *numbers)

    def read(self):
        return comet.Compressed.from_bytes(sealed(self.data))


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        (HUFFMAN, {"size": 2**63}, "length"),
        (HUFFMAN, {"count": 2**40 + 1}, r"2\*\*40"),
        (HUFFMAN, {"count": 2**40}, "too short"),
        (HUFFMAN, {"count": 2210}, "shape"),
        (HUFFMAN, {"dtype": 8}, "dtype"),
        (HUFFMAN, {"dtype": 6, "mode": 6}, "floating-point"),
        (HUFFMAN, {"mode": 5}, "gate"),
        (HUFFMAN, {"mode": 6}, "mode"),
        (HUFFMAN, {"predictor": 5}, "predictor"),
        (HUFFMAN, {"predictor": 4}, "channels"),
        (HUFFMAN, {"chunk_log2": 14}, "chunk size"),
        (HUFFMAN, {"dither": 2}, "dither"),
        (HUFFMAN, {"step_inner": 0}, "bounds"),
        (HUFFMAN, {"step_count": 0}, "bounds"),
        (HUFFMAN, {"step_inner": 2**32, "step_count": 2**32}, "bounds"),
        (HUFFMAN, {"step_count": 2**62}, "bounds"),
        (HUFFMAN, {"centre_count": 4}, "channels"),
        (CHANNEL, {"centre_inner": 0}, "channels"),
        (CHANNEL, {"centre_count": 2**63}, "channels"),
        (HUFFMAN, {"lag": 16}, "row length"),
        ("up", {"lag": 15}, "row length"),
        ("up", {"lag": 2049}, "row length"),
        (HUFFMAN, {"width": 3}, "width"),
        (HUFFMAN, {"width": 16}, "width"),
        (HUFFMAN, {"width": 8}, "codes"),
        (HUFFMAN, {"bias": 16}, "bias"),
        (BITPACK, {"bias": 1}, "bias"),
    ],
)
def test_a_false_header(name, fields, cause):
    with pytest.raises(comet.CorruptDataError, match=cause):
        Forgery(name).header(**fields).read()


# The first chunk of HUFFMAN and of BITPACK has two outliers, so its positions are at 16 and its body at 20.
@pytest.mark.parametrize(
    ("name", "forge", "cause"),
    [
        (HUFFMAN, lambda f: f.put(88, "<f", math.nan), "step"),
        (HUFFMAN, lambda f: f.put(88, "<f", -0.0), "step"),
        ("row-bounds", lambda f: f.put(88 + 64, "<d", math.inf), "step"),
        (HUFFMAN, lambda f: f.put(f.stream.lengths_at, "128s", b"\x77" * 128), "complete code"),
        (HUFFMAN, lambda f: f.put(f.stream.lengths_at, "128s", b"\x99" * 128), "complete code"),
        (HUFFMAN, lambda f: f.put(f.stream.lengths_at, "128s", b"\x11"), "complete code"),
        (HUFFMAN, lambda f: f.put(f.stream.lengths_at, "B", 0xFF), "complete code"),
        (HUFFMAN, lambda f: f.entry(moved=2**40), "out of place"),
        (HUFFMAN, lambda f: f.entry(moved=-8), "out of place"),
        (HUFFMAN, lambda f: f.entry(grown=8), "out of place"),
        (HUFFMAN, lambda f: f.entry(grown=-16), "too short"),
        (HUFFMAN, lambda f: f.entry(kind=4), "kind"),
        (HUFFMAN, lambda f: f.entry(kind=1), "size does not match"),
        (HUFFMAN, lambda f: f.entry(kind=2), "Huffman fields"),
        (BITPACK, lambda f: f.entry(kind=3), "without a table"),
        ("three-chunks", lambda f: f.entry(1, moved=-8), "out of place"),
        ("three-chunks", lambda f: f.entry(0, kind=1), "size does not match"),
        (HUFFMAN, lambda f: f.chunk(0, "<H", 65535), "outliers"),
        (HUFFMAN, lambda f: f.chunk(16, "<2H", 7, 2211), "out of place"),
        (HUFFMAN, lambda f: f.chunk(16, "<2H", 7, 7), "out of place"),
        (HUFFMAN, lambda f: f.chunk(2, "<H", 1025), "header"),
        (HUFFMAN, lambda f: f.chunk(20, "<2I", 7, 2304), "out of place"),
        (HUFFMAN, lambda f: f.chunk(20, "<2I", 7, 7), "out of place"),
        (HUFFMAN, lambda f: f.chunk(4, "<H", 65535), "too short"),
        (HUFFMAN, lambda f: f.chunk(4, "<H", 0), "codes"),
        (HUFFMAN, lambda f: f.chunk(6, "B", 13), "header"),
        (HUFFMAN, lambda f: f.chunk(7, "B", 2), "header"),
        (BITPACK, lambda f: f.chunk(7, "B", 1), "Huffman fields"),
        ("shift", lambda f: f.chunk(8, "<I", 2**32 - 1), "size is out of range"),
        ("shift", lambda f: f.chunk(23, "B", 1), "blocks that it lacks"),
        ("shift", lambda f: f.entry(grown=16 - f.stream.chunks[0][1]), "too short for its shifts"),
        (BITPACK, lambda f: f.chunk(20, "B", 33), "width"),
        (BITPACK, lambda f: f.chunk(20, "B", 0x80), "width"),
        (BITPACK, lambda f: f.chunk(20, "B", 32), "size does not match"),
        (HUFFMAN, lambda f: f.front(4, "<H", 0), "version 0"),
        (HUFFMAN, lambda f: f.front(6, "<H", 65), "limit of 64"),
        ("scalar", lambda f: f.front(6, "<H", 64), "ends within"),
        (HUFFMAN, lambda f: f.front(8, "<2Q", 2**63 + 67, 33), "shape"),
        ("empty", lambda f: f.front(8, "<3Q", 2**62, 0, 2**62), "too large"),
        (HUFFMAN, lambda f: f.front(24, "<2Q", 2**40, 1), "strides"),
        (HUFFMAN, lambda f: f.front(24, "<2Q", 0, 1), "strides"),
        (HUFFMAN, lambda f: f.front(24, "<2Q", 1, 1), "strides"),
        (HUFFMAN, lambda f: f.front(40, "2B", 1, 1), "permutation"),
        (HUFFMAN, lambda f: f.front(40, "2B", 0, 2), "permutation"),
        (MISSING, lambda f: f.front(4, "<H", 1), "length"),
        (MISSING, lambda f: f.front(48, "<I", 6), "floating-point"),
        (MISSING, lambda f: f.front(48, "<I", 3), "not the tensor's"),
        ("lossless-bfloat16", lambda f: f.front(48, "<I", 0), "not the tensor's"),
        (MISSING, lambda f: f.front(52, "<I", 9), "limit of 8"),
        (MISSING, lambda f: f.front(52, "<I", 5), "stream"),
        (MISSING, lambda f: f.header(size=2**62), "length"),
        (MISSING, lambda f: f.put(f.stream.header.size + 80, "B", 6), "64-bit|size"),
    ],
)
def test_false_contents(name, forge, cause):
    with pytest.raises(comet.CorruptDataError, match=cause):
        forge(Forgery(name)).read()


def assert_decodes_by_the_page(forgery, device):
    values = comet.decompress(forgery.read().to(device))
    assert np.array_equal(unsigned(values), reference.decode(sealed(forgery.data)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("mode", range(5))
def test_extremes_that_no_encoder_writes(device, dtype, mode):
    """Codes that wrap, and steps that overflow or are subnormal."""
    for origin, step in [(2**31 - 3, 1e-9), (-(2**31), 3e38), (-4, 1e-44), (-4, 0), (0, 30000)]:
        forgery = Forgery(f"{dtype}-nearest-{'zeros' if dtype == 'float16' else 'None'}")
        forgery.header(mode=mode, origin=origin).put(88, "<d" if dtype == "float64" else "<f", step)
        assert_decodes_by_the_page(forgery, device)


@pytest.mark.parametrize(
    "lengths", [[5], [-3, 10], [2**62, 2**62, 2**62, 2**62 + 7], [9, 0, 0, 4, -8, 10**6]]
)
def test_any_runs_decode_by_the_page(device, lengths):
    parts = comet.Compressed.from_bytes(golden(MISSING))._parts
    runs = CpuEngine().encode(torch.tensor(lengths), Recipe(Mode.INTEGER))
    data = byte_form.write(parts._replace(missing=(parts.missing[0]._replace(runs=runs),)))
    values = comet.decompress(comet.Compressed.from_bytes(data).to(device))
    assert np.array_equal(unsigned(values), reference.decode(data))


def test_random_forgeries(device):
    chance, accepted = random.Random(0), 0
    names = sorted(path.stem for path in corpus.GOLDEN.glob("*.cmt"))
    for name in names * 8:
        forgery = Forgery(name)
        reach = chance.choice([min(400, len(forgery.data)), len(forgery.data)])
        forgery.data[chance.randrange(reach)] = chance.choice([0, 1, 0x7F, 0x80, 0xFF, chance.randrange(256)])
        try:
            assert_decodes_by_the_page(forgery, device)
            accepted += 1
        except comet.CorruptDataError:
            pass
    assert len(names) < accepted < 7 * len(names)  # both outcomes were met often
