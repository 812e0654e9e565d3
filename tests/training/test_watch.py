"""The watch reads lengths in every step, and must not add a weight's size to the peak for them."""

import pytest
import torch
from torch import nn

import comet
from comet.cli.demo import _allocated
from comet.measure.closed_forms import length
from comet.policies import GradientNoise


def peak_of(step):
    return max(_allocated(step, torch.device("cpu")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_watching_a_layer_whose_gradient_accumulates_copies_no_weight(dtype):
    model = nn.Sequential(nn.Linear(2048, 4096, bias=False, dtype=dtype), nn.Tanh())
    x = torch.randn(4, 2048, dtype=dtype)

    def step():
        model(x).sum().backward()

    step()
    plain = peak_of(step)
    compressor = comet.attach(model, GradientNoise(probes=False))
    for _ in range(8):
        step()
    assert not compressor._steps.watch.is_blind
    assert model[0].weight.nbytes <= peak_of(step) < plain + model[0].weight.nbytes / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (5,), (1, 3, 1 << 20), (1025, 4099)])
def test_a_length_in_parts_is_the_whole_one(shape, dtype):
    first, second = torch.randn(2, *shape).to(dtype)
    second = second.transpose(0, -1).contiguous().transpose(0, -1)
    for found, whole in (length(first), first), (length(first, plus=second), first + second):
        assert found.item() == pytest.approx(whole.double().norm().item(), rel=1e-3)
