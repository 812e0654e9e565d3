"""A norm as a scale and a shift for each channel."""

import pytest
import torch
import torch.nn.functional as F

from comet.codec.backend import engine_for
from comet.codec.lines import SCALES, SHIFTS, UNITS, norm_lines
from comet.codec.recipe import FLOATS
from comet.codec.statistics import Known

# Scales of both signs, zero and nearly zero.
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
    return x, torch.empty_like(x).copy_(z), lines


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("per_sample", "layout"), LAYOUTS, ids=str)
def test_lines_give_a_norm_s_output(device, dtype, per_sample, layout):
    x, z, lines = normed(device, dtype, per_sample, layout)
    assert torch.allclose(lines[SCALES] * x + lines[SHIFTS], z.to(lines), rtol=2**-7, atol=2**-7)
    assert (lines[SCALES].abs() * lines[UNITS]).max() < 1.0001


def test_lines_need_a_dense_layout_with_one_axis(device):
    x, ones = torch.randn(3, 4, 8, 8, device=device), torch.ones(12, device=device)
    for values in (x.contiguous(memory_format=torch.channels_last), x[..., ::2]):
        assert (
            norm_lines(engine_for(device), values, True, (Known.INVERSE, ones, 0), ones, None, None) is None
        )
