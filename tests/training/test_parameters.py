"""Each parameter's own gradient is held, unless it is rounding error without comet too."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.policies import GradientNoise, tuning
from tests.training.gradients import gradient
from tests.training.setups import Twins, nearly_cancelled


class Kernelized(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(32, 32), nn.Linear(32, 32)
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        query, key = F.softplus(self.query(x)), F.softplus(self.key(x) - 2)
        weights = query @ key.mT
        return self.head(x + weights @ self.value(x) / weights.sum(-1, keepdim=True))


def regression(model, step, autocast=False):
    x, target = torch.randn(2, 8, 24, 32, generator=torch.Generator().manual_seed(step))
    with torch.autocast("cpu", enabled=autocast):
        y = model(x)
    return F.mse_loss(y.float(), target)


def each_noise(run, loss, steps=8):
    sums = 0
    for _ in range(steps):
        run.noises(loss, 1)
        pairs = zip(run.model.parameters(), run.twin.parameters(), strict=True)
        sums += torch.tensor([[(p.grad - q.grad).square().sum(), q.grad.square().sum()] for p, q in pairs])
    return dict(zip(dict(run.model.named_parameters()), (sums[:, 0] / sums[:, 1]).tolist(), strict=True))


def settled_noises(loss):
    torch.manual_seed(0)
    run = Twins(nearly_cancelled())
    run.noises(loss, tuning.EXACT_STEPS + 1)
    return each_noise(run, loss), run.compressor.report()


def test_a_gradient_that_nearly_cancels_is_held_and_named(monkeypatch):
    noises, report = settled_noises(regression)
    worst = max(noises, key=noises.get)
    assert noises[worst] < 0.7 and report.ratio > 4
    assert worst in report.to_dict()["noisiest"] and worst in str(report)
    monkeypatch.setattr(tuning, "PARAMETER_BUDGET", 1e6)
    assert max(settled_noises(regression)[0].values()) > 1, "the model does not need the budget"


def test_it_is_held_under_autocast():
    noises, report = settled_noises(partial(regression, autocast=True))
    assert max(noises.values()) < 1 and report.ratio > 2


def convolutions(trains_biases):
    torch.manual_seed(0)
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)]
    for convolution, _, _ in layers:
        convolution.bias.requires_grad_(trains_biases)
    return nn.Sequential(*sum(layers, ()))


@pytest.mark.parametrize("offload", [None, False])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_bias_that_the_next_op_cancels_does_not_tighten_the_bounds(autocast, offload):
    def settle(trains_biases):
        compressor = comet.attach(model := convolutions(trains_biases), offload=offload)
        for step in range(10):
            gradient(model, torch.randn(8, 8, 16, 16), seed=step, autocast=autocast)
        return compressor

    compressor = settle(True)
    most = 1.15 if offload is False else 1.08  # without exact steps, it takes a few more to tell
    assert compressor.report().stored_bytes < most * settle(False).report().stored_bytes
    left_out = {
        name for name, is_rounding in compressor.state_dict()["parameters"]["rounding"].items() if is_rounding
    }
    assert left_out == {f"{index}.bias" for index in (0, 3, 6, 9)}


class OneQuery(nn.Module):
    """Only the first token's output counts, as in the last layer of a classifier."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        return F.scaled_dot_product_attention(q, k, v + 4)[:, :, 0]


def test_a_gradient_that_is_the_forward_pass_s_rounding_error_is_left_out():
    torch.manual_seed(0)
    compressor = comet.attach(model := OneQuery().bfloat16())
    for step in range(tuning.EXACT_STEPS):
        gradient(model, torch.randn(8, 64, 64).bfloat16(), seed=step)
    assert compressor.state_dict()["parameters"]["rounding"]["key.bias"]
    assert not compressor.state_dict()["parameters"]["rounding"]["key.weight"]


def test_a_policy_without_probes_names_its_noisiest_layers():
    run = Twins(Kernelized(), GradientNoise(probes=False))
    assert run.noises(regression, 1) and run.compressor.report().to_dict()["noisiest"] == []
    run.noises(regression, 8)
    assert all(name.endswith("weight") for name in run.compressor.report().to_dict()["noisiest"])
    assert len(run.compressor.report().to_dict()["noisiest"]) == 3


def test_a_state_of_the_second_release_starts_settled_and_learns_each_parameter():
    state = json.loads((Path(__file__).parent / "golden" / "state-v1-watched.json").read_text())
    torch.manual_seed(0)
    run = Twins(Kernelized())
    run.compressor.load_state_dict(state)
    assert 1e-4 < run.noises(regression, 1)[0] < 0.1
    assert {site.name: site.multiple for site in run.compressor._steps.sites if site.multiple} == {
        name: site["multiple"] for name, site in state["sites"].items() if site["multiple"]
    }
    run.noises(regression, 12)
    assert max(each_noise(run, regression).values()) < 1
    assert run.compressor.report().to_dict()["exact_steps"] == 0


@pytest.mark.parametrize("frozen", ["1.0.bias", "0."])
def test_it_is_held_from_the_step_in_which_something_is_unfrozen(frozen):
    run = Twins(
        nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)), nearly_cancelled())
    )
    chosen = [
        p
        for model in (run.model, run.twin)
        for name, p in model.named_parameters()
        if name.startswith(frozen)
    ]
    for is_trained in (False, True):
        for parameter in chosen:
            parameter.requires_grad_(is_trained)
        run.noises(regression, 0 if is_trained else 17)
    assert all(max(each_noise(run, regression, 10).values()) < 1 for _ in range(2))


def test_parameters_outside_the_model_have_names_of_their_own():
    model, outside = nn.Linear(32, 32), [nn.Linear(32, 32) for _ in range(2)]
    compressor = comet.ActivationCompressor(model)
    with compressor:
        loss = regression(nn.Sequential(model, *outside), 0)
    loss.backward()
    assert len(compressor.state_dict()["parameters"]["shares"]) == 6
