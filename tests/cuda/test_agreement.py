"""The CPU and CUDA backends give the same values, and each decodes the other's streams."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comet.codec.recipe import FLOATS, Mode, Predictors, Recipe, Scale, real_dtype
from tests.cuda.agreement import CHUNK, agree, decoded_alike, field, rough

BOUNDED = [mode for mode in Mode if mode < Mode.GATE]
PREDICTORS = [Predictors(1 << p) for p in range(5)]

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_coder = pytest.mark.parametrize("huffman", [True, False], ids=["huffman", "bitpack"])


@each_float
@pytest.mark.parametrize("mode", BOUNDED, ids=lambda mode: mode.name)
@pytest.mark.parametrize("scale", [Scale.ABSOLUTE, Scale.MAGNITUDE], ids=lambda scale: scale.name)
def test_bounded_modes(engine, dtype, mode, scale):
    agree(engine, rough(CHUNK + 1500, dtype), Recipe(mode, 0.125, scale, seed=2**63 + 5))


@each_float
@pytest.mark.parametrize("unit", [0.0, 2.0**-140, 2.0**-9, 2.0**127])
def test_extreme_bounds(engine, dtype, unit):
    agree(engine, rough(CHUNK + 77, dtype), Recipe(Mode.DITHER, unit))


@each_float
@pytest.mark.parametrize("thresholds", [(0.0, 0.0), (0.0, 1.0), (-1.0, 1.0)])
def test_gates(engine, dtype, thresholds):
    x = (rough(CHUNK + 900, dtype) * 2).round() / 2
    stream, _ = agree(engine, x, Recipe(Mode.GATE, thresholds=thresholds))
    assert (stream.header.unit, stream.header.high) == thresholds


@each_float
def test_a_lattice(engine, dtype):
    x = torch.randint(0, 3, (CHUNK + 300,)).to(dtype) * 1.25
    x[::997] = 0.3
    stream, _ = agree(engine, x, Recipe(Mode.NEAREST, 1.25, Scale.LATTICE))
    assert torch.equal(decoded_alike(engine, stream, x), x)


@each_coder
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_integers(engine, dtype, huffman, offset):
    x = torch.randint(0, 2 if dtype == torch.bool else 9, (2 * CHUNK + 123,)).to(dtype)
    if dtype != torch.bool:
        x[5::2500], x[6::2500] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    stream, _ = agree(engine, x, Recipe(Mode.INTEGER, huffman=huffman), offset)
    assert torch.equal(decoded_alike(engine, stream, x), x)


# Axes that groups do and do not straddle, and that are shorter and longer than a chunk.
AXES = [
    (1, 3),
    (1, 64),
    (1, 9001),
    (1, 24000),
    (3, 7),
    (8, 5),
    (9, 5),
    (196, 20),
    (49, 37),
    (200, 120),
    (8192, 2),
    (9001, 2),
    (12000, 2),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("axis", AXES, ids=str)
def test_tables_of_bounds(engine, dtype, axis):
    bounds = torch.rand(axis[1], dtype=real_dtype(dtype)) + 0.05
    bounds[2::11], bounds[7::23], bounds[9::31] = 0, torch.nan, -1
    agree(engine, rough(3 * CHUNK + 5, dtype), Recipe(Mode.DITHER, 0.5, bounds=bounds, bound_axis=axis))


@pytest.mark.parametrize("axis", [*AXES, (1, 1)], ids=str)
def test_channels(engine, axis):
    inner, channels = axis
    index = torch.arange(3 * CHUNK + 5)
    x = torch.randn(len(index)) + 40 * torch.randn(channels)[index // inner % channels]
    x[::1999] = torch.nan
    stream, reference = agree(
        engine, x, Recipe(Mode.NEAREST, 0.5, predictors=Predictors.CHANNEL, channels=axis)
    )
    assert len(stream.data) < 1.1 * len(reference.data)


@each_coder
@pytest.mark.parametrize("predictor", [Predictors.UP, Predictors.LEFT_UP], ids=lambda p: p.name)
@pytest.mark.parametrize("lag", [16, 17, 56, 255, 256, 257, 1000, 2047, 2048])
def test_row_lengths(engine, predictor, lag, huffman):
    x = field(-(-20000 // lag), lag)
    stream, _ = agree(engine, x, Recipe(Mode.NEAREST, 0.05, predictors=predictor, lag=lag, huffman=huffman))
    assert (1 << stream.header.predictor, stream.header.lag) == (predictor, lag)


@each_coder
@pytest.mark.parametrize("predictor", PREDICTORS, ids=lambda p: p.name)
def test_residuals_wrap(engine, predictor, huffman):
    x = torch.randint(-(2**31), 2**31, (CHUNK + 512,))
    recipe = Recipe(Mode.INTEGER, predictors=predictor, channels=(1, 64), lag=64, huffman=huffman)
    stream, _ = agree(engine, x, recipe)
    assert torch.equal(decoded_alike(engine, stream, x), x)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 9, 255, 256, 257, 2047, 2048, CHUNK - 1, CHUNK, CHUNK + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sizes(engine, count, dtype):
    agree(engine, rough(count, dtype), Recipe(Mode.DITHER, 0.25, lag=16))


@each_float
@pytest.mark.parametrize("offset", [1, 2, 3, 4])
def test_addresses(engine, dtype, offset):
    x = torch.cat([rough(CHUNK, dtype), torch.ones(CHUNK, dtype=dtype), rough(3, dtype)])
    agree(engine, x, Recipe(Mode.DITHER_ZEROS, 0.25), offset)


@given(st.data())
def test_any_combination(engine, data):
    dtype, mode = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from(BOUNDED))
    shape = data.draw(st.tuples(st.integers(1, 6), st.integers(1, 70), st.integers(1, 130)))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    x = rough(math.prod(shape), dtype) * 2.0 ** data.draw(st.integers(-12, 12))
    axes = st.sampled_from([(1, 1), (1, shape[2]), (shape[2], shape[1]), (shape[2], shape[0] * shape[1])])
    axis = data.draw(axes)
    recipe = Recipe(
        mode,
        2.0 ** data.draw(st.integers(-14, 6)),
        bounds=torch.rand(axis[1], dtype=real_dtype(dtype)),
        bound_axis=axis,
        seed=data.draw(st.integers(0, 2**64 - 1)),
        predictors=data.draw(st.integers(1, Predictors.ALL)),
        channels=data.draw(axes),
        lag=shape[2] if shape[2] >= 16 else 0,
        huffman=data.draw(st.booleans()),
    )
    agree(engine, x, recipe, data.draw(st.sampled_from([0, 0, 1])))
