"""The maps that the codec applies as it codes, held to torch's float64 arithmetic."""

import pytest
import torch
import torch.nn.functional as F

from comet import _native
from comet.codec.backend import engine_for
from comet.codec.engine import CpuEngine
from comet.codec.layout import Layout
from comet.codec.mapping import Map, float_mapping, mapped, pooling_mapping
from comet.codec.recipe import Mode, Recipe, Scale, real_dtype
from comet.codec.statistics import Reading, new_tally, softmax_unit
from tests.codec.contract import CHUNK, DTYPES, same_bits

# The function, its inverse, and the range of its results that is tried.
FUNCTIONS = {
    Map.LOGARITHM: (torch.log, torch.exp, (-110, 0)),
    Map.EXPONENTIAL: (torch.exp, torch.log, (0, 1)),
    Map.ATANH: (torch.atanh, torch.tanh, (-12, 12)),
    Map.LOGIT: (torch.logit, torch.sigmoid, (-110, 20)),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def arguments(function, count):
    low, high = FUNCTIONS[function][2]
    spread = torch.rand(count, dtype=torch.float64) ** 8
    return torch.where(torch.rand(count) < 0.5, low, high) * spread


def outputs(function, dtype, count, device):
    """What an op of this kind saves, with NaN and with values that have saturated."""
    y = FUNCTIONS[function][1](arguments(function, count)).to(device, dtype)
    y[5::999] = torch.nan
    return y


def decoded(engine, stream, like, mapping=None):
    engine.decode(stream, result := torch.empty_like(like), mapping=mapping)
    return result


@each_function
@each_dtype
def test_a_map_is_right_to_a_few_ulps(device, function, dtype):
    y = outputs(function, dtype, CHUNK + 77, device)
    ours = mapped(engine_for(device), y, float_mapping(function, dtype)).double()
    exact, kind = FUNCTIONS[function][0](y.double()), torch.finfo(real_dtype(dtype))
    # Near 1/2 the logit is a small difference, of which the type cannot hold more.
    error = (ours - exact).abs() / (exact.abs() + (1 if function is Map.LOGIT else kind.tiny))
    assert error[exact.isfinite()].max() < 6 * kind.eps
    assert torch.equal(ours.isnan(), y.isnan()) and not ours.isinf().any()


@each_function
@each_dtype
def test_an_inverse_is_right_to_a_few_ulps(device, function, dtype):
    engine, x = engine_for(device), arguments(function, CHUNK + 77).to(device, real_dtype(dtype))
    stream = engine.encode(x, Recipe(Mode.NEAREST))
    ours = decoded(engine, stream, x.to(dtype), float_mapping(function, dtype)).double()
    exact, kind = FUNCTIONS[function][1](x.double()), torch.finfo(dtype)
    error = (ours - exact).abs() / (exact.abs() + kind.tiny)
    assert error[exact.isfinite()].max() < (6 if dtype.itemsize > 2 else 0.51) * kind.eps


@each_dtype
@pytest.mark.parametrize(
    ("function", "ends"), [(Map.LOGARITHM, [0]), (Map.ATANH, [-1, 1]), (Map.LOGIT, [0, 1])], ids=str
)
def test_what_has_saturated_comes_back_exactly(device, dtype, function, ends):
    y = torch.tensor([*ends, 0.25] * 500, dtype=dtype, device=device)
    recipe = Recipe(Mode.DITHER, 1.5, mapping=float_mapping(function, dtype))
    engine_for(device).round_trip(y, recipe, result := torch.empty_like(y), recipe.mapping)
    assert torch.equal(result[y != 0.25], y[y != 0.25]) and not torch.equal(result, y)


@each_function
@each_dtype
def test_a_mapped_stream_is_the_stream_of_the_mapped_values(device, function, dtype):
    """There are more chunks than the emulator has stages, and one of them is constant."""
    engine, mapping = engine_for(device), float_mapping(function, dtype)
    y = outputs(function, dtype, 6 * CHUNK + 130, device)[1:]
    y[CHUNK : 2 * CHUNK] = y[0]
    mode = Mode.STOCHASTIC_SIGN if function is Map.EXPONENTIAL else Mode.DITHER_ZEROS
    options = {"scale": Scale.MAGNITUDE, "seed": 3, "channels": (1, 64), "lag": 64}
    x, recipe = mapped(engine, y, mapping), Recipe(mode, 0.1, mapping=mapping, **options)
    fused, apart = engine.encode(y, recipe), engine.encode(x, Recipe(mode, 0.1, **options))
    assert len(fused) == len(apart) < x.nbytes / 3
    assert same_bits(decoded(engine, fused, x), decoded(engine, apart, x))
    expected = decoded(engine, fused, y, mapping)
    for instruction_set in range(len(_native.instruction_sets())):
        cpu = CpuEngine(instruction_set)
        assert same_bits(decoded(cpu, cpu.encode(y.cpu(), recipe), y.cpu(), mapping), expected.cpu())
    engine.round_trip(y, recipe, y, mapping)
    assert same_bits(y, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("function", [Map.NONE, Map.LOGARITHM], ids=lambda function: function.name)
@pytest.mark.parametrize(("rows", "length"), [(3000, 3), (700, 64), (430, 197), (5, 20_011), (90, 1024)])
def test_decoded_rows_sum_to_one(device, dtype, function, rows, length):
    y = (3 * torch.randn(rows, length, dtype=torch.float64)).softmax(1).to(device, dtype)
    y[1], y[2], y[3] = 0, torch.nan, torch.arange(length) == 1
    engine, plain = engine_for(device), float_mapping(function, dtype)
    mapping = float_mapping(function, dtype, length)
    recipe = (
        Recipe(Mode.DITHER, 0.3, mapping=plain) if function else Recipe(Mode.STOCHASTIC_SIGN, 0.5 / length)
    )
    stream = engine.encode(y, recipe)
    result, before = decoded(engine, stream, y, mapping), decoded(engine, stream, y, plain).double()
    expected = (before / before.sum(1, keepdim=True))[4:]
    rounding = torch.finfo(dtype).eps + (6 + length / 32) * torch.finfo(real_dtype(dtype)).eps  # of the sum
    assert ((result[4:] - expected).abs() <= rounding * expected).all()
    assert not result[1].any() and result[2].isnan().all() and torch.equal(result[3], y[3])
    assert same_bits(decoded(CpuEngine(), stream.cpu(), y.cpu(), mapping), result.cpu())
    engine.round_trip(y, recipe, y, mapping)
    assert same_bits(y, result)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "window", [((2,), (), (0,), (1,)), ((3,), (2,), (1,), (1,)), ((2, 3), (1, 2), (1, 0), (2, 3))], ids=str
)
def test_pooling_indices_come_back_exactly_and_take_few_bits(device, memory_format, window):
    x = torch.randn(3, 7, 75, 82, device=device).contiguous(memory_format=memory_format)
    indices = F.max_pool2d(x, window[0], window[1] or None, *window[2:], return_indices=True)[1]
    indices[0, 0, 3, :3] = torch.tensor([-1, 0, 75 * 82 - 1])  # as for a window without a maximum
    engine = engine_for(device)
    recipe = Recipe(Mode.INTEGER, mapping=pooling_mapping(Layout.of(indices), window, (75, 82)))
    stream = engine.encode(indices, recipe)
    assert torch.equal(decoded(engine, stream, indices, recipe.mapping), indices)
    assert 8 * len(stream) < 4.2 * indices.numel()


@each_dtype
@pytest.mark.parametrize(
    ("shape", "dim"), [((50, 333), -1), ((3, 21, 17, 9), 1), ((40, 2100), 0), ((9000, 5), 1)]
)
def test_a_softmax_s_unit_follows_its_rows_peaks(device, dtype, shape, dim):
    engine, tally = engine_for(device), new_tally(device)
    logarithms = (4 * torch.randn(shape, device=device)).log_softmax(dim).to(dtype)
    for reading in Reading:
        x = logarithms.exp() if reading is Reading.ATTENTION_WEIGHTS else logarithms
        peaks = x.double().amax(dim) if reading is Reading.ATTENTION_WEIGHTS else x.double().amax(dim).exp()
        typical = float((1 - peaks).square().sum() / (1 - peaks).sum())
        expected = [min(typical / 16, 1 / shape[dim]), typical, min(typical, float(peaks.square().mean()))]
        assert float(softmax_unit(engine, x, dim, reading, tally)) == pytest.approx(expected[reading], 1e-4)
    assert not tally.any()
