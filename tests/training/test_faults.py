"""After a fault the compressor is usable and holds nothing."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.devices.host import Host
from tests.training import models
from tests.training.gradients import Apply, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")


@pytest.mark.parametrize("exception", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_a_fault_at_any_point_of_a_step(monkeypatch, method, exception):
    """Forward, a probe and backward all come by, as the countdown grows."""
    model = models.Cnn()
    exact = gradient(model, 0, 8)
    compressor = comet.attach(model)
    gradient(model, 0, 8)
    start, working, raised = live_bytes(), getattr(Host, method), 0
    for countdown in (0, 3, 7, 12, 20, 35, *range(8)):
        calls = iter(range(10**6))

        def failing(*arguments, calls=calls, countdown=countdown):
            if next(calls) == countdown:
                raise exception("planted")
            return working(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Host, method, failing)
            try:
                gradient(model, 0, 8)
            except exception:
                raised += 1
        assert live_bytes() < start + 100_000
    assert raised >= 2
    for _ in range(3):
        assert noise_between(gradient(model, 0, 8), exact) < 0.1
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    assert compressor.report().ratio > 8


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        F.relu,
        torch.tanh,
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: F.layer_norm(x, (64,)),
        lambda x: x.relu() @ x,
        lambda x: F.scaled_dot_product_attention(x[None, None], x[None, None] + 1, x[None, None] + 2),
    ],
)
def test_nan_and_infinity_reach_the_gradient_as_they_would(function, poison):
    values = torch.randn(64, 64)
    values[3, 5] = poison
    model = Apply(function, values)
    exact = gradient(model)
    comet.attach(model)
    lossy = gradient(model)
    assert torch.equal(lossy.isfinite(), exact.isfinite())
    if (finite := exact.isfinite()).any():
        assert noise_between(lossy[finite], exact[finite]) < 0.1


@pytest.mark.parametrize("where", ["input", "loss"])
def test_a_bad_step_does_not_poison_the_policy(where):
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 64))
    x = torch.randn(128, 64)
    exact = gradient(model, x)
    compressor = comet.attach(model)
    for step in range(16):
        if step % 3 == 0:
            (model(x * math.nan) if where == "input" else model(x) * math.inf).sum().backward()
        assert noise_between(gradient(model, x), exact) < 0.1
    assert 0.01 < compressor.report().noise < 0.075


@pytest.mark.slow
def test_thousands_of_steps_with_changing_shapes_grow_nothing():
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    comet.attach(model)

    def run(steps):
        for step in range(steps):
            model(torch.randn(32 + step * 7 % 101, 8)).sum().backward()
        return live_bytes(), len(gc.get_objects())

    before, after = run(500), run(4500)
    assert after[0] <= before[0]
    assert after[1] < before[1] + 200
