"""The native statistics, against torch's in float64."""

import pytest
import torch

from comet.codec.backend import engine_for
from comet.codec.recipe import FLOATS
from comet.codec.statistics import LEAST_UNIT, Known, attention_units, deviations

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gaps": lambda x: x.repeat_interleave(2, 3).repeat(2, 2, 2, 2)[
        : len(x), : x.shape[1], : x.shape[2], : 2 * x.shape[3] : 2
    ],
    "broadcast": lambda x: x[:1].expand_as(x),
}


def close(found, expected, tolerance=2e-3):
    return found.shape == expected.shape and torch.allclose(found.double(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [[3], [2, 3], [0, 2, 3], [1], [0, 1, 2, 3]], ids=str)
def test_deviations_in_any_layout(device, layout, dims):
    x = LAYOUTS[layout]((torch.randn(2, 6, 5, 37) * torch.logspace(-1, 1, 5)[:, None] + 100).to(device))
    assert close(deviations(engine_for(device), x, dims), x.double().std(dims, correction=0, keepdim=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_deviations_of_long_rows_come_from_a_sample(device, dtype):
    x = (torch.randn(3, 40_000) * torch.linspace(0.5, 1.5, 40_000)).to(device, dtype)
    assert close(deviations(engine_for(device), x, [1]), x.double().std(1, keepdim=True), 0.05)


def test_a_sample_reaches_the_ends_of_rows(device):
    x = torch.randn(64, 4, 14, 14, device=device)
    x[:, :, :10] = 0
    assert close(deviations(engine_for(device), x, [0, 2, 3]), x.double().std([0, 2, 3], keepdim=True), 0.4)


def test_units_are_never_zero_or_not_finite(device):
    x = torch.randn(4, 64, device=device)
    x[0], x[1, 5], x[2, 7], x[3] = 3, torch.nan, torch.inf, x[3] * 1e30
    least = torch.tensor(LEAST_UNIT).item()
    assert deviations(engine_for(device), x, [1]).flatten().tolist() == [least] * 4
    for operand in (x[None], torch.zeros_like(x)[None]):
        assert [unit.item() for unit in attention_units(engine_for(device), [operand] * 3, -2, 1)] == [
            least
        ] * 3


def test_a_norm_s_statistics_serve_unless_epsilon_hides_the_spread(device):
    x = torch.randn(4, 64, device=device) * 1e-5
    inverse = torch.tensor([4 + 1e-4, 1e-4], device=device).rsqrt()
    found = deviations(engine_for(device), x, [1], (Known.INVERSE, inverse, 1e-4)).flatten()
    assert close(found, torch.cat([x.new_full((2,), 2), x[2:].std(1, correction=0)]).double())
    found = deviations(engine_for(device), x, [1], (Known.VARIANCE, x.new_full((1,), 9), 0))
    assert found.flatten().tolist() == [3] * 4


def test_freed_memory_is_not_read(device):
    x = torch.randn(4, 64, device=device)[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        deviations(engine_for(device), x, [1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("tokens", "scale", "width"), [(-2, 0.01, 40), (-3, 2.0, 150)])
def test_attention_units(device, dtype, tokens, scale, width):
    fused = (torch.randn(1, 300, 3, 2, width) + torch.randn(3, 2, width)).to(device, dtype)
    fused[0, 299, 1, 1] *= 3
    operands = fused[:, :70, 0], fused[:, :, 1, :1], fused[:, :, 2]
    found = attention_units(engine_for(device), [x.movedim(1, tokens) for x in operands], tokens, scale)

    def size(x):
        return x.square().mean().sqrt()

    def varying(x):
        return size(torch.cat([part - part.mean(1, keepdim=True) for part in x.split(256, 1)], 1)) / size(x)

    q, k, v = (x.double() for x in operands)
    query, key = (size(x).minimum(1 / scale / other.norm(dim=-1).max()) for x, other in ((q, k), (k, q)))
    expected = query, key * varying(k), size(v) * varying(v) * varying(k)
    assert close(torch.stack(found), torch.stack(expected))
