import pytest
import torch
from torch import nn


def test_noise_alone_is_no_bias_and_an_offset_is(script):
    exact, bias_of = torch.randn(100_000), script("networks").bias_of
    for scale in (1.0, 1.2):
        draws = ([scale * exact + torch.randn_like(exact)] for _ in range(4))
        assert bias_of(draws, [exact]) == pytest.approx((scale - 1) ** 2, abs=0.005)


def test_a_network_is_compared_with_its_twin(script, monkeypatch):
    def batch(files, size, step):
        generator = torch.Generator().manual_seed(step)
        return torch.randn(size, 64, generator=generator), torch.arange(size) % 10

    networks = script("networks")
    layers = nn.Linear(64, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 10)
    monkeypatch.setattr(networks, "build", lambda name: nn.Sequential(*layers))
    monkeypatch.setattr(networks, "photographs", batch)
    found = networks.measure("tiny", "GradientNoise", [], 256, repeats=4)
    assert found.ratio > 4
    assert 0 < found.noise < 0.1 and 0 < found.high < 0.3
    assert abs(found.bias) < found.noise / 2
