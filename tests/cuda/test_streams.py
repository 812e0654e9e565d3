"""What the CUDA encoder chooses and writes, and streams that only another encoder would write."""

import heapq
import struct

import pytest
import torch

from comet.codec.engine import CpuEngine
from comet.codec.header import SIZE
from comet.codec.recipe import FLOATS, Mode, Predictors, Recipe
from tests.cuda.agreement import (
    BITPACK,
    CHUNK,
    CONSTANT,
    HUFFMAN,
    RAW,
    Stream,
    agree,
    decoded_alike,
    field,
    on_device,
    rough,
)

PLAIN_INTEGERS = Recipe(Mode.INTEGER, predictors=Predictors.NONE)


def every_kind(dtype):
    """Mostly noise, and then a chunk for each other kind."""
    x = torch.randn(44, CHUNK, dtype=torch.float64)
    x[-4, ::100] = -torch.inf
    x[-3] = -0.3
    x[-2, torch.arange(CHUNK) % 50 > 0] = torch.nan
    x[-1] = torch.rand(CHUNK) / 100
    return x.to(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_kind_of_chunk(engine, dtype):
    x = every_kind(dtype)
    stream, reference = agree(engine, x, Recipe(Mode.NEAREST, 0.25, predictors=Predictors.NONE))
    assert stream.kinds[-4:] == reference.kinds[-4:] == [HUFFMAN, CONSTANT, RAW, BITPACK]
    assert stream.outliers_and_escapes(40)[0] == len(x[40, ::100])
    for offset in (0, 1):
        assert not decoded_alike(engine, stream, x, offset, magnitudes=True).signbit().any()


@pytest.mark.parametrize("position", [0, 1, 4097, CHUNK - 1])
@pytest.mark.parametrize("offset", [0, 1])
def test_one_different_bit_makes_a_chunk_not_constant(engine, position, offset):
    x = torch.zeros(2, CHUNK, dtype=torch.bfloat16)
    x[1, position] = -0.0
    stream, _ = agree(engine, x, Recipe(Mode.DITHER, 0.25), offset)
    assert stream.kinds[0] == CONSTANT != stream.kinds[1]


@pytest.mark.parametrize(("width", "shift"), [(1, 0), (2, 0), (4, 0), (8, 0), (4, 3), (4, 14), (8, 5)])
def test_every_window(engine, width, shift):
    """Half of the values are 0 where a width of 8 is wanted, which low bits would be wasted on."""
    x = torch.randint(0, 2 ** (width + shift), (6 * CHUNK + 700,))
    x = x * (torch.rand(len(x)) < 0.5) if width == 8 else x
    x[::40] = 0
    x[100::4001] = -(2 ** (width + shift)) * 9
    for stream in agree(engine, x, PLAIN_INTEGERS):
        assert stream.header.width == width
        assert set(stream.kinds) == {HUFFMAN}
        assert stream.shifts(0) == [shift] * 32
        assert stream.outliers_and_escapes(0)[1] >= 3


def test_each_block_has_its_own_shift(engine):
    shifts = torch.arange(4 * 32) % 13
    x = torch.randint(-(2**20), 2**20, (len(shifts), 256)) >> (17 - shifts[:, None])
    x[::5, 77] = 2**17
    for stream in agree(engine, x, PLAIN_INTEGERS):
        assert stream.header.width == 4
        assert [shift for chunk in range(4) for shift in stream.shifts(chunk)] == shifts.tolist()


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("widest", [8, 16, 32])
def test_every_block_width(engine, signed, widest):
    widths = torch.arange(64)[:, None] % (widest + 1)
    x = torch.randint(0, 2**62, (64, 256)) % 2**widths
    x = (x - 2**widths // 2 if signed else x).clamp(1 - 2**31, 2**31 - 1)
    stream, reference = agree(engine, x, Recipe(Mode.INTEGER, predictors=Predictors.NONE, huffman=False))
    assert stream.kinds == [BITPACK, BITPACK]
    assert torch.equal(stream.data, reference.data)


@pytest.mark.parametrize("cause", ["a far escape", "many escapes", "long codes"])
def test_a_chunk_that_does_not_suit_the_table_is_bitpacked(engine, cause):
    x = (torch.randn(64, CHUNK) * 1.5).long().abs()
    if cause == "a far escape":
        x[9, 1234] = -(2**30)
    elif cause == "many escapes":
        x[9, ::7] = 2**24
    else:
        x = torch.randint(0, 100, (64, CHUNK)) * (torch.rand(64, CHUNK) < 0.5)
        x[9] = torch.randint(200, 256, (CHUNK,))
    stream, _ = agree(engine, x, PLAIN_INTEGERS)
    assert stream.kinds == [BITPACK if chunk == 9 else HUFFMAN for chunk in range(64)]


def code_lengths(stream):
    pairs = stream.data[stream.lengths_at :][:128].tolist()
    return [length for pair in pairs for length in (pair & 15, pair >> 4)]


def least_bits(weights, limit):
    """The cost of the best code of at most `limit` bits: the sum of what package-merge takes."""
    items = leaves = sorted(weights)
    for _ in range(limit - 1):
        items = list(heapq.merge(leaves, map(sum, zip(items[::2], items[1::2], strict=False))))
    return sum(items[: 2 * len(weights) - 2])


@pytest.mark.parametrize("spread", [15, 30, 45])
def test_the_code_is_the_best_for_its_sample(engine, spread):
    """The sample of a single chunk is all of it, and gives a symbol the weight 4 × count + 1."""
    x = (torch.randn(CHUNK) * spread).long().relu()
    stream, _ = agree(engine, x, PLAIN_INTEGERS)
    assert (stream.header.width, stream.header.origin, stream.header.bias, *stream.shifts(0)) == (
        8,
        *[0] * 34,
    )
    weights = (4 * torch.bincount(x % 256, minlength=256) + 1).tolist()
    lengths = code_lengths(stream)
    assert min(lengths) >= 1 and max(lengths) == 12
    assert sum(w * n for w, n in zip(weights, lengths, strict=True)) == least_bits(weights, 12)


def activations(kind):
    noise = torch.randn(8, 16, 32, 64)
    if kind == "noise":
        return noise, Predictors.NONE
    if kind == "relu":
        return noise.relu(), Predictors.NONE
    if kind == "channels":
        return noise + 5 * torch.randn(16, 1, 1), Predictors.CHANNEL
    if kind == "rows":
        return noise.cumsum(3), Predictors.LEFT
    if kind == "columns":
        return noise.cumsum(2), Predictors.UP
    return field(4096, 64) * 8, Predictors.LEFT_UP


@pytest.mark.parametrize("kind", ["noise", "relu", "channels", "rows", "columns", "field"])
@pytest.mark.parametrize(("mode", "bound"), [(Mode.DITHER, 0.5), (Mode.NEAREST, 0.1), (Mode.NEAREST, 0.002)])
def test_the_plan_is_about_as_good_as_the_cpus(engine, kind, mode, bound):
    x, predictor = activations(kind)
    recipe = Recipe(mode, bound, channels=(32 * 64, 16), lag=64)
    stream = Stream.of(engine.encode(x.to(engine.device), recipe))
    assert 1 << stream.header.predictor == predictor
    assert len(stream.data) < 1.04 * len(CpuEngine().encode(x, recipe))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("huffman", [True, False])
@pytest.mark.parametrize("unit", [0.0, 0.25])
def test_the_stream_does_not_depend_on_what_memory_held(engine, monkeypatch, dtype, huffman, unit):
    """Padding included; and so it is the same whichever order the blocks ran in."""
    x = rough(5 * CHUNK + 601, dtype).to(engine.device)
    recipe = Recipe(
        Mode.DITHER, unit, bounds=torch.ones(3), bound_axis=(1, 3), channels=(1, 5), huffman=huffman
    )
    recipe.predictors = Predictors.CHANNEL
    streams = []
    for fill in (0, 255):
        monkeypatch.setattr(
            "comet.codec.engine.empty_bytes",
            lambda size, device, fill=fill: torch.full((size,), fill, dtype=torch.uint8, device=device),
        )
        streams.append(Stream.of(engine.encode(x, on_device(recipe, engine.device))).data)
    assert torch.equal(*streams)


def rewritten(stream, offset, layout, *fields):
    data = stream.data.clone()
    patch = struct.pack(layout, *fields)
    data[offset : offset + len(patch)] = torch.tensor(list(patch), dtype=torch.uint8)
    return Stream.of(data)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", [mode for mode in Mode if mode <= Mode.GATE], ids=lambda mode: mode.name)
@pytest.mark.parametrize("origin", [-(2**31), 2**31 - 3])
def test_codes_that_no_encoder_would_write(engine, dtype, mode, origin):
    x = torch.randn(CHUNK + 300).to(dtype)
    stream, _ = agree(engine, x, Recipe(mode, 0.1, predictors=Predictors.LEFT))
    decoded_alike(engine, rewritten(stream, 72, "<i", origin), x)


def test_a_stream_written_by_hand_with_an_odd_number_of_byte_outliers(engine):
    """256 uint8 values in one Huffman block. Each code is its own symbol, highest bit first."""
    lengths = b"\x88" * 128
    chunk = struct.pack("<4HBHx", 1, 0, 256, 0, 77, 200) + b"\xff\x00\x80" + bytes(29 + 4)
    at = SIZE + 8 + len(lengths) + 8
    header = struct.pack(
        "<7Q2diI8B", at + len(chunk), 256, 0, 1, 1, 0, 0, 0, 0, 0, 0, 4, 6, 0, 1, 0, 13, 0, 0
    )
    entry = struct.pack("<Q", at // 8 | len(chunk) // 8 << 44 | HUFFMAN << 60)
    stream = Stream.of(torch.tensor(list(header + bytes(8) + lengths + entry + chunk), dtype=torch.uint8))
    expected = torch.zeros(256, dtype=torch.uint8)
    expected[:8], expected[16], expected[200] = 1, 1, 77
    assert torch.equal(decoded_alike(engine, stream, expected), expected)
