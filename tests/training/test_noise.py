"""The noise is held in every set-up, or the user is told."""

import copy
import io
import random
import statistics
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.policies import ACGC, COMET, GACT, GradientNoise
from tests.integrations.common import comet_warnings
from tests.training import models
from tests.training.gradients import flat_gradient, noise_between
from tests.training.setups import SETUPS, Gate, Scorer, Twins, batch, likelihood, ranking

pytestmark = pytest.mark.filterwarnings("ignore:comet")


def assert_held(run, loss, bad_steps):
    noises = run.noises(loss, 14)
    settled, report = statistics.mean(noises[-4:]), run.compressor.report()
    assert sum(noise > 0.5 for noise in noises) <= bad_steps
    assert 0.005 < settled < 0.075
    assert 0.5 < report.noise / settled < 2
    assert "rough" not in str(report)
    return noises


@pytest.mark.parametrize("setup", SETUPS)
def test_an_ordinary_loss_settles_with_no_warning(device, setup):
    with comet_warnings() as messages:
        assert_held(Twins(Scorer(setup).to(device)), likelihood, 0)
    assert not messages


@pytest.mark.parametrize("setup", SETUPS)
def test_without_a_tier_a_ranking_loss_over_two_calls_is_tightened_and_warned_of_once(device, setup):
    run = Twins(Scorer(setup).to(device), rules={Gate: ("smooth", "linear")}, offload=False)
    with comet_warnings() as messages:
        assert assert_held(run, ranking, 2)[0] > 10
    (message,) = messages
    assert "calibrate" in message
    assert any(name and name in message for name, _ in run.model.named_modules())
    assert run.compressor.report().ratio > 2


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.slow
def test_the_bounds_follow_a_change_between_measurements_both_ways(request, is_late):
    if is_late:
        request.getfixturevalue("late_host")
    run, easy = Twins(Scorer("plain")), partial(ranking, calls=1, apart=3)
    run.noises(easy, 18)
    ratio = run.compressor.report().ratio
    assert not run.compressor._steps.policy.is_due()
    assert assert_held(run, partial(ranking, calls=1), 2 if is_late else 1)[0] > 10
    assert run.compressor.report().ratio < ratio / 2
    assert max(run.noises(easy, 70)) < 0.1
    assert run.compressor.report().ratio > 0.8 * ratio


@pytest.mark.parametrize("into_policy", [False, True])
def test_a_resumed_run_is_watched_before_its_first_measurement(into_policy):
    first = Twins(Scorer("plain"))
    first.noises(partial(ranking, calls=1, apart=3), 10)
    state, policy = first.compressor.state_dict(), GradientNoise()
    state["phase"]["wait"] += 100
    run = Twins(copy.deepcopy(first.twin), policy)
    (policy if into_policy else run.compressor).load_state_dict(state)
    with comet_warnings() as messages:
        noises = run.noises(partial(ranking, calls=1), 4)
    assert noises[0] > 10
    assert max(noises[1:]) < 1e-6
    assert any("gradient noise was" in message for message in messages)


def test_one_hard_batch_shows_in_the_report():
    run = Twins(Scorer("plain"))
    run.noises(partial(ranking, apart=3), 10)
    (noise,) = run.noises(partial(ranking, apart=0.4), 1)
    assert noise > 0.15
    assert 0.5 < run.compressor.report().noise / noise < 2


def test_a_settled_step_does_not_wait_for_its_own_reading(late_host):
    run = Twins(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)))
    x = torch.randn(128, 64)
    run.noises(lambda model, step: model(x).square().mean(), 10)
    assert len(run.compressor._steps.window.flights) == 1


@pytest.mark.parametrize("sharpness", [30, 300])
def test_peaked_attention_is_tightened(sharpness):
    noises = Twins(Scorer("plain", sharpness)).noises(likelihood, 24)
    assert sum(noise > 0.5 for noise in noises) <= (sharpness == 300), "one batch has a noise of 0.1 to 1"
    assert statistics.median(noises[8:]) < 0.075


@pytest.mark.parametrize("sharpness", [100, 300])
def test_the_inputs_of_regions_with_peaked_attention_are_tightened(sharpness):
    noises = Twins(Scorer("all checkpoints", sharpness)).noises(likelihood, 20)
    assert sum(noise > 0.5 for noise in noises) <= (sharpness == 300), "an odd batch amplifies 100 times more"
    assert statistics.median(noises[8:]) < 0.075


def test_attention_that_turns_sharp_is_loud_only_once():
    run = Twins(Scorer("plain"))
    run.noises(likelihood, 9)
    for block in (*run.model.blocks, *run.twin.blocks):
        block.sharpness = 100
    first, *later = run.noises(likelihood, 12)
    assert first > 0.5 > max(later)


class Towers(nn.ModuleList):
    def forward(self, x):
        return self[0][2](input=self[0][1](self[0][0](input=x)))


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.utils.parametrizations.weight_norm])
def test_the_watch_finds_the_layers_that_run_however_they_are_called(wrap):
    def pairs(model, step, apart):
        x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
        return -F.logsigmoid(model(x) - model(x + apart * other)).mean()

    towers = (nn.Sequential(wrap(nn.Linear(64, 256)), nn.GELU(), wrap(nn.Linear(256, 8))) for _ in range(20))
    run = Twins(Towers(towers))
    run.noises(partial(pairs, apart=1), 30)
    assert sum(noise > 0.5 for noise in run.noises(partial(pairs, apart=0.01), 10)) == 1


class Turns(nn.ModuleList):
    def forward(self, x, labels):
        return next(network for network in self if network.head.weight.requires_grad)(x, labels)


def take_turn(run, index, apart):
    """As a GAN's loop does, it trains one network and freezes the other."""
    run.step += 1
    for model in (run.model, run.twin):
        model.zero_grad()
        model.requires_grad_(False)[index].requires_grad_(True)
        ranking(model, run.step, apart, calls=1).backward()
    return noise_between(flat_gradient(run.model[index]), flat_gradient(run.twin[index]))


def test_networks_that_are_trained_in_turns_are_both_watched_and_measured():
    run = Twins(Turns([Scorer("plain"), Scorer("plain")]))
    for step in range(20):
        take_turn(run, step % 2, 3)
    state = run.compressor.state_dict()
    assert len(state["parameters"]["shares"]) == len(list(run.model.parameters()))
    state["phase"]["wait"] += 100
    run.compressor.load_state_dict(state)
    with comet_warnings() as messages:
        noises = [(take_turn(run, 0, 3), take_turn(run, 1, 0.01))[1] for _ in range(3)]
    assert noises[0] > 10
    assert noises[-1] < 0.2
    assert any("gradient noise was" in message for message in messages)


@pytest.mark.usefixtures("without_tier")
def test_layers_that_are_unfrozen_are_watched():
    run = Twins(Scorer("plain"))
    for model in (run.model, run.twin):
        model.requires_grad_(False).head.requires_grad_(True)
    likelihood(run.model, 0).backward()
    for model in (run.model, run.twin):
        model.requires_grad_(True)
    run.noises(likelihood, 2)
    assert len(run.compressor._steps.watch._layers) == 6


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_cancel_between_backward_passes_are_tightened(set_to_none):
    run, noises = Twins(Scorer("plain"), offload=False), []
    with comet_warnings() as messages:
        for step in range(8):
            x, other, labels = batch(step)
            for model in (run.model, run.twin):
                model.zero_grad(set_to_none)
                model(x, labels).mean().backward()
                (-model(x + 0.05 * other, labels)).mean().backward()
            noises.append(noise_between(flat_gradient(run.model), flat_gradient(run.twin)))
    assert noises[0] > 1
    assert max(noises[3:]) < 0.15
    assert len(messages) == 1


@pytest.mark.usefixtures("without_tier")
def test_ordinary_gradient_accumulation_changes_no_bound():
    first = Twins(Scorer("plain"))
    second = Twins(copy.deepcopy(first.twin))
    first.noises(likelihood, 6)
    for step in range(1, 7):
        likelihood(second.model, step).backward()
    assert second.compressor.state_dict() == first.compressor.state_dict()


def test_a_run_that_resumes_at_a_lower_level_follows_it():
    first = Twins(Scorer("plain"))
    first.noises(likelihood, 10)
    state = first.compressor.state_dict()
    state["phase"]["wait"] += 100
    run = Twins(copy.deepcopy(first.twin), GradientNoise(level=0.001))
    run.compressor.load_state_dict(state)
    assert max(run.noises(likelihood, 3)[1:]) < 0.0015


def test_a_hook_that_enlarges_a_gradient_does_not_hide_its_noise():
    run = Twins(Scorer("plain"))
    for parameter in (*run.model.parameters(), *run.twin.parameters()):
        parameter.register_hook(lambda gradient: 10 * gradient)
    assert_held(run, likelihood, 0)


def test_a_norm_that_no_probe_has_measured_is_not_loosened():
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.LayerNorm(128))
    for policy in (GradientNoise(probes=False), ACGC()):
        run = Twins(copy.deepcopy(model), policy)
        x = torch.randn(256, 128)
        target = model(x).detach() / 2 + 0.2 * torch.randn(256, 128)  # the gradient lies along the output
        run.noises(lambda model, step, x=x, target=target: F.mse_loss(model(x), target), 10)
        (site,) = [site for site in run.compressor._steps.sites if "Norm" in site.name]
        assert site.multiple <= site.start


@pytest.mark.parametrize("policy", [GradientNoise, ACGC, GACT, COMET])
def test_every_adaptive_policy_gives_a_rough_noise_after_one_step(policy):
    model = Scorer("plain")
    run = Twins(
        model, COMET(torch.optim.SGD(model.parameters(), 0.0)) if policy is COMET else policy(), offload=False
    )
    (noise,) = run.noises(likelihood, 1)
    assert 1 / 3 < run.compressor.report().noise / noise < 3
    assert "rough" in str(run.compressor.report())


@pytest.mark.parametrize("policy", [ACGC, COMET, partial(GradientNoise, probes=False)])
def test_policies_without_probes_tighten_too(policy):
    model = Scorer("plain")
    run = Twins(model, COMET(torch.optim.SGD(model.parameters(), 0.0)) if policy is COMET else policy())
    assert max(run.noises(ranking, 8)[3:]) < 0.15


def test_copies_and_pickles_made_while_the_model_runs_do_not_watch():
    model = Scorer("plain")
    compressor = comet.ActivationCompressor(model)
    with compressor:
        torch.save(model, io.BytesIO())
        likelihood(copy.deepcopy(model), 0).backward()
    assert compressor._steps.watch.is_blind
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("setup", SETUPS)
def test_after_calibration_the_first_step_is_settled(device, setup):
    run = Twins(Scorer(setup).to(device))
    with comet_warnings() as messages:
        run.compressor.calibrate(lambda: ranking(run.model, 1000))
        assert run.compressor.report().to_dict()["steps"] == 0
        assert all(0.005 < noise < 0.1 for noise in run.noises(ranking, 3))
    assert not messages


@pytest.mark.parametrize("attached", [True, False])
def test_calibration_leaves_gradients_buffers_and_generators(attached):
    model, scale, stepped = models.Cnn(), torch.ones((), requires_grad=True), []
    model(0).backward()
    model.head[-1].weight.register_post_accumulate_grad_hook(stepped.append)
    compressor = comet.attach(model) if attached else comet.ActivationCompressor(model)

    def state():
        generators = torch.get_rng_state(), torch.tensor([*random.getstate()[1], np.random.get_state()[2]])
        return [flat_gradient(model), *(buffer.clone() for buffer in model.buffers()), *generators]

    before = state()
    compressor.calibrate(lambda: model(random.randrange(9)) * scale * (np.random.rand() + torch.rand(())))
    assert all(map(torch.equal, before, state()))
    assert scale.grad is None
    assert not stepped
    assert not compressor._steps.policy.is_due()
    model(0).backward()
    assert len(stepped) == 1


def test_calibration_with_odd_buffers_and_a_live_graph():
    model = models.Cnn()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    model.register_buffer("cache", None)
    compressor, earlier = comet.attach(model), model(0)
    compressor.calibrate(lambda: setattr(model, "cache", torch.ones(1)) or model(1))
    earlier.backward()
    assert model.cache is None
    assert torch.equal(model.adjacency.to_dense(), torch.eye(3))
    with pytest.raises(ValueError, match="lazy"):
        comet.attach(nn.LazyBatchNorm1d()).calibrate(lambda: None)


@pytest.mark.parametrize(
    ("closure", "cause"),
    [
        (lambda model: torch.ones(()), "a function"),
        (lambda model: lambda: {"loss": model(0)}, "as a tensor"),
        (lambda model: lambda: model(0).expand(2), "scalar"),
        (lambda model: lambda: model(0).detach(), "no gradient"),
        (lambda model: lambda: model.forward(0), "did not call"),
    ],
)
def test_a_wrong_closure_is_refused_and_loses_nothing(closure, cause):
    model = models.Cnn()
    model(0).backward()
    before = flat_gradient(model)
    with pytest.raises((TypeError, ValueError), match=cause):
        comet.attach(model).calibrate(closure(model))
    assert torch.equal(flat_gradient(model), before)
