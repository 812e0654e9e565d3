"""Probes do no harm, and judge what has no rule."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.measure.graph import obstacle_at, segment_from
from comet.measure.sketch import Sketcher
from comet.policies import GradientNoise, tuning
from comet.rules.requirements import Values
from tests.integrations.common import has_probed
from tests.training import models
from tests.training.gradients import Apply, Wrapped, flat_gradient, forms, gradient, live_bytes, noise_between
from tests.training.setups import Twins


def notes(compressor):
    return " ".join(compressor.report().to_dict()["notes"])


def settle(model, policy=None, steps=10, **options):
    compressor = comet.attach(model, policy, **options)
    for _ in range(steps):
        lossy = gradient(model)
    return compressor, lossy


@pytest.mark.usefixtures("without_tier")
def test_the_users_gradients_are_the_same_with_and_without_probes(device):
    """The second step's bounds come from the first, which has no probes."""
    original, results, passes = models.Transformer().to(device), [], []
    for probes in (True, False):
        model, kept, calls = copy.deepcopy(original), [], []

        def keep(module, inputs, output, kept=kept, calls=calls):
            output.retain_grad()
            output.register_hook(lambda _: calls.append(torch.rand(())))
            kept.append(output)

        model.layers[0].register_forward_hook(keep)
        compressor = comet.attach(model, GradientNoise(probes=probes), seed=0)
        for step in range(2):
            torch.manual_seed(step)
            model(step).backward()
        results.append([flat_gradient(model), kept[-1].grad, torch.get_rng_state()])
        passes.append(len(calls))
        assert has_probed(compressor) == probes
    assert passes == [2, 2]
    for probed, plain in zip(*results, strict=True):
        torch.testing.assert_close(probed, plain, rtol=0, atol=0 if device.type == "cpu" else 1e-6)


def test_a_probe_keeps_no_second_set_of_gradients(monkeypatch):
    model = nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(512, 512, False), nn.GELU())))
    held, add = [], Sketcher.add
    comet.attach(model)
    model(torch.randn(16, 512)).sum().backward()
    aliases = [x.detach() for p in model.parameters() for x in (p, p.grad)]  # so that the count has them
    start = live_bytes()
    assert start >= sum(alias.nbytes for alias in aliases)
    monkeypatch.setattr(Sketcher, "add", lambda *arguments: held.append(live_bytes()) or add(*arguments))
    model(torch.randn(16, 512)).sum().backward()
    assert len(held) > 2 * 4
    assert 512 * 512 * 4 < max(held) - start < 2 * 512 * 512 * 4


def test_a_probe_undoes_nothing_that_others_do_meanwhile(monkeypatch):
    model, draws, add = models.Cnn(), [], Sketcher.add
    (other := torch.ones(3, requires_grad=True) * 2).retain_grad()

    def meanwhile():
        draws.append(torch.rand((), dtype=torch.float64).item())
        other.sum().backward(retain_graph=True)

    def add_and_yield(*arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(meanwhile).result()
        add(*arguments)

    compressor = comet.attach(model)
    model(0).backward()
    monkeypatch.setattr(Sketcher, "add", add_and_yield)
    model(1).backward()
    assert has_probed(compressor)
    assert len({*draws, torch.rand((), dtype=torch.float64).item()}) == len(draws) + 1 == other.grad[0] + 1


class Overwriting(torch.autograd.Function):
    """As fused kernels do, it reuses what it saved for its result."""

    calls = 0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 2

    @staticmethod
    def backward(ctx, dy):
        Overwriting.calls += 1
        return ctx.saved_tensors[0].data.mul_(dy)


def test_a_custom_function_is_repeated_only_if_vouched_for():
    model = Apply(lambda x: Overwriting.apply(F.gelu(x)), torch.randn(64, 64))
    exact = gradient(model)
    Overwriting.calls = 0
    compressor, lossy = settle(model)
    assert Overwriting.calls == 10
    assert "Overwriting" in notes(compressor)
    assert forms(compressor.report())["Overwriting.tensors"] == "exact"
    assert noise_between(lossy, exact) < 0.05
    compressor.detach()

    compressor = comet.attach(model, GradientNoise(repeatable=[Overwriting]))
    for _ in range(10):
        assert noise_between(gradient(model), exact) < 0.1
    assert notes(compressor) == ""
    assert forms(compressor.report())["Overwriting.tensors"] == "values"


@pytest.mark.parametrize(
    ("function", "form"),
    [(torch.sin, "values"), (lambda x: torch.sin(20 * x), "exact"), (torch.digamma, "exact")],
)
def test_an_op_without_a_rule_is_admitted_only_if_it_measures_safe(function, form):
    model = Apply(function, torch.randn(96, 96) * 1.5)
    exact = gradient(model)
    compressor = comet.attach(model)
    for _ in range(10):
        assert noise_between(gradient(model), exact) < 0.075
    found = forms(compressor.report())
    assert found.get("Sin.self", found.get("Digamma.self")) == form


def sharded(x):
    class Gather(Overwriting):
        __module__ = "torch.distributed.fsdp._fully_shard"

    return Gather.apply(x)


def freed(x):
    y = x.sin()
    x.untyped_storage().resize_(0)
    return y


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (torch.sin, ""),
        (sharded, "FSDP"),
        (freed, "FSDP"),
        (lambda x: x.as_subclass(Wrapped).sin(), "a Wrapped"),
        (lambda x: torch._C._functions.DelayedError("", 1)(x), "Error, whose backward may have side effects"),
    ],
)
def test_what_a_probe_must_not_run_again(function, obstacle):
    found = obstacle_at(function(torch.ones(4, requires_grad=True) * 1).grad_fn, ())
    assert found.rpartition("::")[2] == obstacle


@pytest.mark.parametrize("seed", range(4))
def test_a_site_whose_bias_shows_is_tightened(monkeypatch, add_rule, seed):
    add_rule("SinBackward0", "self", Values(0.1, 8.0))  # a cap that is far too wide
    monkeypatch.setattr(tuning, "WHOLE_MARGIN", -0.55)  # so that only bias may bind
    monkeypatch.setattr(tuning, "MATRIX_BUDGET", 2.2)
    model = Apply(lambda x: torch.sin(x), torch.randn(128, 128) * 3)
    exact = gradient(model)
    compressor, _ = settle(model, GradientNoise(1.5), steps=16, seed=seed)
    (site,) = compressor._steps.sites
    first, second = gradient(model) - exact, gradient(model) - exact
    assert first @ first / (exact @ exact) > 0.02
    assert first @ second / (exact @ exact) < 0.4, "a quarter of the level; the noise alone would allow 1.2"
    assert 0 < site.multiple <= compressor.state_dict()["sites"][site.name]["limit"] < site.cap


class Branching(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.trunk = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(64, 64), nn.GELU())))
        self.heads = nn.ModuleList(nn.Linear(64, 64) for _ in range(outputs))

    def forward(self, x):
        hidden = self.trunk(x)
        return [hidden, *(head(hidden) for head in self.heads)]


@pytest.mark.parametrize("way", ["two outputs", "many outputs", "an inner output", "a hook that reverses"])
def test_probes_follow_the_gradient_by_every_way(way):
    model = Branching(12 if way == "many outputs" else 2)
    if way == "a hook that reverses":
        model.trunk[2].register_full_backward_hook(lambda module, dx, dy: (-3 * dx[0],))

    def loss(model, step):
        x, target = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
        outputs = model(x)[way != "an inner output" :]
        return sum(F.mse_loss(output, target) for output in outputs)

    run = Twins(model)
    settled = np.mean(run.noises(loss, 16)[-4:])
    assert has_probed(run.compressor)
    assert any(site.multiple > site.start for site in run.compressor._steps.sites if not site.terminal)
    assert settled < 0.075
    assert 0.5 < run.compressor.report().noise / settled < 2


def test_segments_are_single_nodes_once_a_probe_has_missed_the_user_s_gradient(monkeypatch):
    def recording(*arguments):
        lengths[-1].append(len((segment := segment_from(*arguments)).nodes))
        return segment

    model, lengths = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(64, 64), nn.LayerNorm(64)))), []
    model[-2].register_full_backward_hook(lambda module, dx, dy: (-3 * dx[0],))
    monkeypatch.setattr("comet.measure.probes.segment_from", recording)
    comet.attach(model)
    for _ in range(3):
        lengths.append([])
        gradient(model, torch.randn(64, 64))
    assert max(lengths[1]) > 48 > 1 == max(lengths[2])


def test_a_loss_that_is_scaled_in_place_and_module_hooks_do_not_stop_probes():
    model = models.Transformer()
    model.layers[1].register_full_backward_hook(lambda *_: None)
    compressor = comet.attach(model)
    for step in range(8):
        loss = model(step)
        loss /= 4
        loss.backward()
    assert notes(compressor) == ""
    assert compressor.report().noise is not None


def test_without_probes_closed_forms_serve_and_the_report_says_so():
    model = models.Transformer()
    exact = gradient(model)
    compressor, lossy = settle(model, GradientNoise(0.02, probes=False))
    assert "Probes are off" in notes(compressor)
    assert 0.004 < noise_between(lossy, exact) < 0.03


@pytest.mark.parametrize("shape", [(3000,), (300, 200), (64, 32, 3, 3), (20000, 8)])
def test_a_sketch_is_linear_small_and_keeps_lengths(shape):
    sketch = Sketcher()
    a, b = torch.randn(2, *shape)
    assert sketch(a).numel() <= 512
    torch.testing.assert_close(sketch(a) - Sketcher()(b), sketch(a - b), rtol=0, atol=1e-2)
    assert sketch(a).norm().item() == pytest.approx(a.norm().item(), rel=0.2)
