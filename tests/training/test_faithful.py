"""No site is loosened by a probe that missed one of its consumers, or brought one another gradient."""

import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from tests.training.gradients import Apply, forms, gradient, noise_between
from tests.training.setups import Twins


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.softmax, self.out = nn.Linear(48, 144), nn.Softmax(-1), nn.Linear(48, 48)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        return self.out(self.softmax(query @ key.mT) @ value)


def guided(model, step, share, output):
    """The loss reads the attention weights, which leave through a hook."""
    x, target = torch.randn(2, 4, 48, 48, generator=torch.Generator().manual_seed(step))
    kept = []
    with model.softmax.register_forward_hook(lambda module, inputs, weights: kept.append(weights)):
        y = model(x)
    guidance = -(target.softmax(-1) * (kept[0] + 1e-12).log()).sum(-1).mean()
    return share * guidance + y.square().mean() if output else guidance


@pytest.mark.parametrize(("share", "output"), [(0.1, True), (0.001, True), (1, False)])
def test_a_loss_on_an_inner_tensor_is_measured(share, output):
    run = Twins(Attends())
    noises = run.noises(lambda model, step: guided(model, step, share, output), 14)
    settled = statistics.mean(noises[8:])
    assert max(noises) < 0.15 and 1 / 3 < run.compressor.report().noise / settled < 3


def test_a_term_that_reaches_only_the_weights_leaves_the_segments_whole():
    def penalised(model, step):
        x = torch.randn(4, 48, 48, generator=torch.Generator().manual_seed(step))
        return (model(x) @ model.out.weight).square().mean() + 0.01 * model.project.weight.square().sum()

    run = Twins(Attends())
    assert max(run.noises(penalised, 10)) < 0.1
    probes = run.compressor.state_dict()["probes"]
    assert not probes["stepwise"] and not probes["reproduced"]


class Top(torch.autograd.Function):
    """Its backward tests for equality."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, top := x.amax(0))
        return top

    @staticmethod
    def backward(ctx, dy):
        x, top = ctx.saved_tensors
        return dy * (x == top)


@pytest.mark.parametrize("other", [F.gelu, torch.sin, torch.square])
@pytest.mark.parametrize("from_step", [0, 10])
def test_a_tensor_that_a_custom_function_shares_stays_exact(other, from_step):
    shares = []
    model = Apply(lambda x: other(x) + (Top.apply(x) if shares else 0), torch.randn(128, 64))
    run = Twins(model)
    for step in range(from_step + 12):
        shares += [True] if step == from_step else []
        assert run.noises(lambda model, step: model().square().mean(), 1)[0] < 0.2
    assert forms(run.compressor.report())["Top.tensors"] == "exact"


def test_a_site_with_a_consumer_that_no_probe_runs_is_not_loosened():
    model = Apply(lambda x: F.gelu(x) + Square.apply(x), torch.randn(128, 64))
    compressor = comet.attach(model, rules={Square: ("smooth",)})
    for _ in range(10):
        gradient(model)
    (site,) = (site for site in compressor._steps.sites if "Gelu.self" in site.consumers)
    assert 0 < site.multiple <= site.start


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


@pytest.mark.parametrize("kinds", [(False, True, False), (True, True, True), (True, False, False)])
def test_a_maximum_within_a_region_keeps_that_region_s_input_exact(kinds):
    regions = torch.sin, lambda x: x + Top.apply(Square.apply(x).sin()), torch.cos

    def function(x):
        for region, is_reentrant in zip(regions, kinds, strict=True):
            x = checkpoint(region, x, use_reentrant=is_reentrant)
        return x

    model = Apply(function, torch.randn(128, 64))
    exact, compressor = gradient(model), comet.attach(model)
    assert max(noise_between(gradient(model), exact) for _ in range(9)) < 1e-3
    inputs = sorted(
        (site for site in compressor._steps.sites if site.is_region_input), key=lambda s: s.occurrence
    )
    assert inputs[1].form == "exact" and any(site.is_lossy for site in inputs)
