"""A norm's lines, and the gaps by which a stream of its input gives its activation's gate exactly."""

import math

import pytest
import torch
import torch.nn.functional as F

from comet.codec.backend import engine_for
from comet.codec.layout import Layout
from comet.codec.lines import SCALES, SHIFTS, UNITS, GapMap, Gaps, gap_layout, norm_lines
from comet.codec.recipe import FLOATS, Mode, Recipe, real_dtype
from comet.codec.statistics import Known

# Scales of both signs, zero and nearly zero, with thresholds within the values and far from them.
WEIGHTS = 1, -2, 5, -7, 0, 0, 0, 1e-6, -1e-6, 1e-30, 0.01, 0.5
BIASES = 0, 1, 3, 2, 0, 1, 7, 0, 1e-6, 1, 6, -3
LAYOUTS = [(True, torch.contiguous_format), (False, torch.contiguous_format), (False, torch.channels_last)]


def normed(device, dtype, per_sample, layout):
    x = torch.randn(3, 12, 17, 19) * torch.logspace(-1, 1, 12)[:, None, None] + 3
    x, weight, bias = (torch.as_tensor(t).to(device, dtype) for t in (x, WEIGHTS, BIASES))
    x = x.contiguous(memory_format=layout)
    groups = x.double().reshape(3, 12, -1) if per_sample else x.double().transpose(0, 1).flatten(1)
    variances, means = torch.var_mean(groups, -1, correction=0)
    operands = weight.double(), bias.double()
    z = (
        F.group_norm(x.double(), 12, *operands)
        if per_sample
        else F.batch_norm(x.double(), None, None, *operands, True)
    )
    lines = norm_lines(
        engine_for(device), x, per_sample, (Known.VARIANCE, variances, 1e-5), means, weight, bias
    )
    return (
        x,
        torch.empty_like(x).copy_(z),
        lines,
        variances.sqrt().to(real_dtype(dtype)).view(lines.shape[1:]),
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("per_sample", "layout"), LAYOUTS, ids=str)
def test_lines_give_a_norm_s_output(device, dtype, per_sample, layout):
    x, z, lines, _ = normed(device, dtype, per_sample, layout)
    assert torch.allclose(lines[SCALES] * x + lines[SHIFTS], z.to(lines), rtol=2**-7, atol=2**-7)
    assert (lines[SCALES].abs() * lines[UNITS]).max() < 1.0001


def test_lines_need_a_dense_layout_with_one_axis(device):
    x, ones = torch.randn(3, 4, 8, 8, device=device), torch.ones(12, device=device)
    for values in (x.contiguous(memory_format=torch.channels_last), x[..., ::2]):
        assert (
            norm_lines(engine_for(device), values, True, (Known.INVERSE, ones, 0), ones, None, None) is None
        )


def through_gaps(x, sides, lines, bounds, multiple, thresholds):
    engine, layout = engine_for(x.device), gap_layout(x.shape, x.stride(), x.dtype, lines.shape, thresholds)
    gaps = Gaps(layout, lines, bounds, multiple)
    decoded = gaps.apply(engine, GapMap.OPEN, x, sides, torch.empty_like(x))
    axis = Layout.dense(x.shape, x.stride()).axis_of(bounds.shape)
    engine.round_trip(decoded, Recipe(Mode.DITHER, multiple, bounds=bounds, bound_axis=axis), decoded)
    maps = GapMap.INPUT, GapMap.OUTPUT, GapMap.CLAMPED, GapMap.LEAKY
    return [gaps.apply(engine, gap_map, decoded, decoded, torch.empty_like(x), 0.25) for gap_map in maps]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("per_sample", "layout"), LAYOUTS, ids=str)
@pytest.mark.parametrize("thresholds", [(0, math.inf), (0, 6), (-3, 3)], ids=str)
@pytest.mark.parametrize("multiple", [2.5, 0.25, 1e-4])
def test_the_gate_is_exact_and_the_input_within_its_bound(
    device, dtype, per_sample, layout, thresholds, multiple
):
    x, z, lines, bounds = normed(device, dtype, per_sample, layout)
    (low, high), engine_sides = thresholds, z.clamp(*thresholds)
    found, output, clamped, _ = through_gaps(x, engine_sides, lines, bounds, multiple, thresholds)
    assert torch.equal(output <= low, z <= low) and torch.equal(output >= high, z >= high)
    closed = (z <= low) | (z >= high)
    assert torch.equal(clamped[closed], engine_sides[closed]) and clamped[~closed].all()
    # Moving a value across the gaps and back rounds it twice.
    rounding = max(torch.finfo(dtype).eps, 1e-12) * 2 * (x.double().abs() + 6 * multiple * bounds + 3)
    assert ((found.double() - x.double()).abs() <= multiple * bounds.double() + rounding).all()


def test_the_clamp_is_unbiased(device):
    x, z, lines, bounds = normed(device, torch.float32, False, torch.contiguous_format)
    errors = (through_gaps(x, z, lines, bounds, 1.0, (0, 6))[2] - z.clamp(0, 6))[:, :4]
    assert errors.mean().abs() < 3 * errors.std() / errors.numel() ** 0.5 < 0.1


def test_the_leaky_output_is_unbiased_on_each_side(device):
    x, z, lines, bounds = normed(device, torch.float32, False, torch.contiguous_format)
    errors = (through_gaps(x, z, lines, bounds, 1.0, (0, math.inf))[3] - F.leaky_relu(z, 0.25))[:, :4]
    for side in (errors[z[:, :4] > 0], errors[z[:, :4] <= 0]):
        assert side.mean().abs() < 3 * side.std() / side.numel() ** 0.5 < 0.2


def test_sides_that_were_edited_do_not_move_the_input(device):
    x, z, lines, bounds = normed(device, torch.float32, False, torch.contiguous_format)
    found = through_gaps(x, -z, lines, bounds, 0.01, (0, math.inf))[0]
    assert ((found - x).abs() / bounds).max() < 0.14


def test_nan_and_infinities_pass_through(device):
    x, z, lines, bounds = normed(device, torch.float32, False, torch.contiguous_format)
    x[0, 0, 0, :3] = z[0, 0, 0, :3] = special = torch.tensor([math.nan, math.inf, -math.inf], device=device)
    found, _, clamped, _ = through_gaps(x, z, lines, bounds, 0.25, (0, math.inf))
    torch.testing.assert_close(found[0, 0, 0, :3], special, equal_nan=True)
    torch.testing.assert_close(clamped[0, 0, 0, :3], special.relu(), equal_nan=True)


def test_a_threshold_that_the_dtype_cannot_hold_gets_no_gaps():
    assert gap_layout((8, 4), (4, 1), torch.bfloat16, (4, 1, 4), (0, 0.1)) is None
