"""By default a tensor stays exact, in the tier, until its bound has been measured."""

import copy
import gc
import statistics
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from comet.cli import demo
from comet.policies import ACGC, COMET, GACT, GradientNoise
from comet.policies.tuning import EXACT_STEPS, FIRST_CHECK
from tests.integrations.common import comet_warnings, mlp_block, stack
from tests.offload.common import gradients, on_device, open_files
from tests.training import models
from tests.training.gradients import Apply, flat_gradient, gradient, noise_between
from tests.training.setups import Scorer, Twins, likelihood, ranking

ROUNDING = 1e-10  # a derived tensor is computed again


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Of the safety net."""
    monkeypatch.setattr("comet.offload.room.default_folder", lambda: tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", [GradientNoise, ACGC, GACT, COMET])
def test_they_are_exact_and_off_the_device_and_then_the_tier_is_given_back(folder, kind):
    model = models.Transformer()
    exact, optimizer = gradient(model), torch.optim.SGD(model.parameters(), 0.0, 0.9)
    compressor = comet.attach(model, COMET(optimizer) if kind is COMET else kind())
    for step in range(EXACT_STEPS):
        assert noise_between(gradient(model), exact) < ROUNDING
        optimizer.step()
        report = compressor.report()
        assert "still measuring" in str(report) and report.noise == 0
        assert on_device(report) < 0.02 * report.raw_bytes
        assert bool(open_files(folder)) == (step < EXACT_STEPS - 1)
    assert ROUNDING < noise_between(gradient(model), exact) < 0.3
    report = compressor.report()
    assert report.ratio > 8 and not report.offloaded_bytes and "measuring" not in str(report)
    assert report.to_dict()["exact_steps"] == EXACT_STEPS < 8


@pytest.mark.parametrize("make", [models.Cnn, models.UNet, lambda: models.Transformer(0.1)])
def test_they_find_the_bounds_that_compressed_steps_would(make):
    torch.manual_seed(0)
    exact = gradient(make())
    found, report = gradients(make, 9, GradientNoise)
    _, without = gradients(make, 9, GradientNoise, offload=False)
    noises = [noise_between(row, exact) for row in found]
    assert max(noises[:EXACT_STEPS]) < ROUNDING
    assert 0.5 < report.noise / statistics.mean(noises[EXACT_STEPS:]) < 2
    assert report.ratio == pytest.approx(without.ratio, rel=0.1)


def test_the_first_routine_check_comes_when_the_benchmarks_expect_it():
    torch.manual_seed(0)
    model, policy, due = models.Transformer(), GradientNoise(), []
    comet.attach(model, policy)
    for step in range(FIRST_CHECK + 1):
        due += [step] * policy.is_due()
        gradient(model)
    assert due == [*range(EXACT_STEPS), FIRST_CHECK]
    assert due[-1] < demo._FIRST_STEPS


def test_they_are_exact_on_a_gpu_too(gpu):
    noises = Twins(Scorer("plain")).noises(likelihood, 9)
    assert max(noises[:EXACT_STEPS]) < ROUNDING < min(noises[EXACT_STEPS:])
    assert max(noises) < 0.1 and gpu.copies and not gpu.overwritten


@pytest.mark.parametrize("setup", ["plain", "custom Function", "checkpoints", "reentrant checkpoints"])
def test_a_hard_loss_has_no_loud_step(setup):
    with comet_warnings() as warned:
        noises = Twins(Scorer(setup)).noises(ranking, 11)
    assert max(noises[:EXACT_STEPS]) < 1e-6 and max(noises) < 0.2 and not warned


def test_steps_that_overflow_do_not_use_them_up():
    run = Twins(Scorer("plain"))
    run.noises(lambda model, step: likelihood(model, step) * torch.inf, EXACT_STEPS)
    assert max(run.noises(likelihood, 1)) < ROUNDING


class Changing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.layers = kind, nn.Linear(64, 64), stack(mlp_block, 12)

    def forward(self, step):
        x = self.first(torch.randn(128, 64, generator=torch.Generator().manual_seed(step)))
        if self.kind == "a longer rollout":
            layers = [self.layers[0]] * (1 + step // 2)
        else:  # the last ones are first seen after the policy has settled
            layers = [self.layers[index % 12] for index in (step // 2, step // 2 + 1)]
        for layer in layers:
            x = x + 0.3 * layer(x)
        return x.square().mean()


@pytest.mark.parametrize("kind", ["a longer rollout", "layers that come and go"])
def test_a_new_site_takes_the_bound_of_its_kin(folder, kind):
    run = Twins(Changing(kind))
    assert max(run.noises(lambda model, step: model(step), 20)) < 0.1
    assert run.compressor.report().to_dict()["exact_steps"] == EXACT_STEPS
    assert not open_files(folder)


def test_another_use_of_a_known_op_does_not_take_a_bound_that_was_loosened_for_the_first():
    uses = [nn.functional.gelu]
    model = Apply(lambda x: sum(use(x + 1) for use in uses), torch.randn(128, 64))
    compressor = comet.attach(model)
    for _ in range(9):
        gradient(model)
    uses.append(nn.functional.gelu)
    gradient(model)
    known, new = sorted(compressor._steps.sites, key=lambda site: site.occurrence)
    assert new.is_lossy and new.multiple <= new.start < known.multiple


def test_only_a_site_of_a_new_kind_waits(folder):
    model, x = stack(mlp_block), torch.randn(128, 64)
    compressor = comet.attach(model)
    for _ in range(9):
        gradient(model, x)
    model.append(nn.Softplus())
    waiting = []
    for _ in range(EXACT_STEPS + 4):
        gradient(model, x)
        waiting.append(
            [site["readers"] for site in compressor.report().sites if "measured" in site["reason"]]
        )
    assert len(waiting.pop(1)) > 1, "one exact step checks that the loss is still the same"
    assert waiting == [[["Softplus.self"]]] * (EXACT_STEPS + 1) + [[]] * 2
    assert not open_files(folder)


@pytest.mark.parametrize("how", ["resumed", "resumed early", "calibrated"])
def test_a_run_goes_on_from_what_has_been_measured(how):
    run = Twins(Scorer("plain"))
    if how == "calibrated":
        run.compressor.calibrate(partial(likelihood, run.model, 0))
    else:
        run.noises(likelihood, 5 if how == "resumed early" else 8)
        state, run = run.compressor.state_dict(), Twins(copy.deepcopy(run.twin))
        run.compressor.load_state_dict(state)
    exact = [noise < ROUNDING for noise in run.noises(likelihood, 3)]
    assert exact == [how == "resumed early"] * 2 + [False]


@pytest.mark.parametrize("options", [{}, {"budget": 60_000}])
def test_a_gradient_penalty_is_never_biased(options):
    def penalty(model, step):
        x = torch.randn(128, 64, generator=torch.Generator().manual_seed(step)).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    with comet_warnings() as warned:
        assert max(Twins(stack(mlp_block), **options).noises(penalty, 20)) < ROUNDING
    assert not any("create_graph" in message for message in warned)


class Mixture(nn.Module):
    """Its graph has nothing but products."""

    def __init__(self, is_reentrant, routes):
        super().__init__()
        self.first, self.router, self.experts = nn.Linear(64, 64), nn.Linear(64, 2), stack(mlp_block, 2)
        self.is_reentrant, self.routes = is_reentrant, routes

    def block(self, x):
        scores = self.router(x).detach()
        assert scores.isfinite().all() and x.new_ones(2, dtype=torch.long).sum() == 2  # no selections
        gates = nn.functional.one_hot(scores.argmax(1), 2) if self.routes else scores.softmax(1)
        return sum(expert(x) * gates[:, index, None] for index, expert in enumerate(self.experts))

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("routes", [True, False])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_router_that_no_graph_shows_keeps_its_checkpoint_s_input_exact(is_reentrant, routes):
    model, x = Mixture(is_reentrant, routes), torch.randn(256, 64)
    exact = gradient(model, x)
    with comet_warnings() as warned:
        compressor = comet.attach(model)
        noises = [noise_between(gradient(model, x), exact) for _ in range(9)]
    assert (max(noises) == 0) == routes == ("selects by value" in str(compressor.report()))
    assert not warned


def test_looking_for_routers_changes_nothing_that_a_checkpoint_saves():
    """CTC's loss saves other tensors under a dispatch mode."""
    labels, lengths = torch.randint(1, 64, (4, 5)), (torch.full((4,), 16), torch.full((4,), 5))

    def region(x):
        return nn.functional.ctc_loss(x.log_softmax(-1), labels, *lengths)

    model = Apply(lambda x: checkpoint(region, x, use_reentrant=False), torch.randn(16, 4, 64))
    exact = gradient(model)
    comet.attach(model)
    assert all(torch.equal(gradient(model), exact) for _ in range(3))


def test_backward_passes_that_reach_only_the_input_do_not_use_them_up():
    def adversarial(model, step):
        x = torch.randn(64, 64, generator=torch.Generator().manual_seed(step), requires_grad=True)
        for _ in range(20):
            torch.autograd.grad(model(x).sum(), x)
        return model(x).square().mean()

    assert max(Twins(mlp_block()).noises(adversarial, 2)) < ROUNDING


def test_a_metric_that_was_not_detached_does_not_keep_the_tier(folder):
    model, x = stack(mlp_block, 8), torch.randn(1024, 64)
    compressor = comet.ActivationCompressor(model)
    for step in range(EXACT_STEPS):
        with compressor:
            output = model(x)
            if not step:
                metric = (leaf := torch.randn(2048, requires_grad=True)).exp().sum()
        output.sum().backward()
    assert not open_files(folder)
    metric.backward()
    assert torch.equal(leaf.grad, leaf.exp())


def test_a_model_that_is_dropped_takes_its_tier_with_it(folder):
    comet.attach(model := mlp_block())
    gradient(model, torch.randn(64, 64))
    assert open_files(folder)
    del model
    gc.collect()
    assert not open_files(folder)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"budget": "1GiB"}, {"budget": 30_000}])
@pytest.mark.parametrize("change", [lambda p: p.detach().mul_(0.9), lambda p: p.data.mul_(0.9)])
def test_weights_that_change_before_backward_under_autocast_lose_no_gradient(change, options):
    def step(model):
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(x).float().square().mean()
        for parameter in model.parameters():
            change(parameter)
        loss.backward()
        return flat_gradient(model)

    x, model = torch.randn(64, 64), stack(mlp_block, 2)
    twin = copy.deepcopy(model)
    with comet_warnings():
        compressor = comet.attach(model, GradientNoise(0.001), **options)
        assert max(noise_between(step(model), step(twin)) for _ in range(9)) < 0.005
        state = compressor.state_dict()
        compressor.detach()
        comet.attach(model, GradientNoise(0.001), **options).load_state_dict(state)
        assert noise_between(step(model), step(twin)) < 0.005
