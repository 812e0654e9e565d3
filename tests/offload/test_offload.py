"""`offload=`: it changes where saved tensors are, and nothing else."""

import gc
import threading
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.offload.scheduler import Scheduler
from comet.offload.tiers import FileTier
from comet.policies import GradientNoise
from comet.policies.base import Policy
from tests.integrations.common import comet_warnings
from tests.offload.common import gradients, on_device, open_files
from tests.training import models
from tests.training.gradients import Apply, flat_gradient, gradient, live_bytes, noise_between
from tests.training.test_budget import SLACK, Tower, held_by_step, plain_bytes

MODELS = [models.Cnn, models.Transformer, models.UNet, models.Recurrent, models.Experts]


@pytest.mark.parametrize("make", MODELS)
def test_the_gradient_is_the_same_to_the_bit(offload, make):
    found, report = gradients(make, offload=offload)
    expected, without = gradients(make, offload=False)
    assert torch.equal(found, expected)
    assert report.offloaded_bytes > 0.6 * report.stored_bytes
    assert without.offloaded_bytes == 0


@pytest.mark.parametrize("make", MODELS)
def test_a_level_of_zero_loses_nothing(make):
    torch.manual_seed(0)
    exact = gradient(make())
    with comet_warnings() as warned:
        found, report = gradients(make, 2, lambda: GradientNoise(0), offload=True)
    assert max(noise_between(row, exact) for row in found) < 1e-10
    assert report.noise == 0 and not warned
    assert all(site["bound"] is None for site in report.sites)


def test_a_level_of_zero_still_derives():
    _, report = gradients(Tower, 1, lambda: GradientNoise(0), offload=True)
    assert 0.5 < report.offloaded_bytes / report.raw_bytes < 0.7


@pytest.mark.parametrize("policy", [Policy, lambda: GradientNoise(0)])
def test_what_the_device_holds_does_not_grow_with_depth(policy):
    held = []
    for depth in (8, 20):
        model = Tower(depth)
        comet.attach(model, policy(), offload=True)
        held.append(held_by_step(model))
    assert held[1] - held[0] < SLACK * plain_bytes(Tower(12))


@pytest.mark.parametrize("make", [lambda: Tower(4), models.UNet])
def test_backward_finds_what_it_reads_fetched_ahead(monkeypatch, make):
    model, missed, receive = make(), [], Scheduler.receive
    comet.attach(model, Policy(), offload=True)
    gradient(model)
    monkeypatch.setattr(
        Scheduler, "receive", lambda *given: missed.append(given[1].data is None) or receive(*given)
    )
    gradient(model)
    assert len(missed) > 5 and not any(missed)


def test_graphs_that_run_backward_in_their_own_order_read_each_byte_about_once(monkeypatch):
    model, read, get = Tower(3), [], FileTier.get
    compressor = comet.attach(model, Policy(), offload=True)
    losses = [model(seed=seed) for seed in range(3)]
    monkeypatch.setattr(FileTier, "get", lambda *given: read.append(given[2].nbytes) or get(*given))
    for loss in losses:
        loss.backward()
    assert 2.5 < sum(read) / compressor.report().stored_bytes < 4


def test_retain_graph_and_several_live_graphs(offload):
    def run(offload):
        torch.manual_seed(0)
        model = Tower(2)
        comet.attach(model, Policy(), offload=offload, seed=0)
        first, skipped, last = model(seed=1), model(seed=2), model(128, 3)
        del skipped
        first.backward(retain_graph=True)
        (model(seed=4) + last).backward()
        first.backward()
        return flat_gradient(model)

    assert torch.equal(run(offload), run(False))


def test_an_exception_and_an_evaluation_in_between_change_nothing(offload):
    model = Tower(2)
    exact = gradient(model)
    comet.attach(model, GradientNoise(0), offload=offload)
    for register in (model.layers[1].register_forward_hook, model.layers[1].register_full_backward_hook):
        hook = register(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gradient(model)
        hook.remove()
        with torch.inference_mode():
            model()
        assert noise_between(gradient(model), exact) < 1e-10


def test_threads_share_one_tier():
    model, found = Tower(2), {}
    exact = [torch.autograd.grad(model(seed=seed), model.first.weight)[0] for seed in range(3)]
    comet.attach(model, GradientNoise(0), offload=True)

    def work(seed):
        found[seed] = [torch.autograd.grad(model(seed=seed), model.first.weight)[0] for _ in range(4)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(noise_between(each, exact[seed]) for seed in range(3) for each in found[seed]) < 1e-10


def test_nothing_grows_over_a_thousand_steps(tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU())
    compressor = comet.attach(model, offload=tmp_path)

    def train(steps):
        for step in range(steps):
            loss = model(torch.randn(64 + step % 16, 32)).sum()
            if step % 7:
                loss.backward()
        del loss
        gc.collect()
        return (
            tracemalloc.get_traced_memory()[0],
            sum(open_files(tmp_path).values()),
            threading.active_count(),
        )

    train(100)
    tracemalloc.start()
    try:
        before, after = train(50), train(850)
    finally:
        tracemalloc.stop()
    compressor.detach()
    assert after[0] - before[0] < 50_000
    assert after[1] <= 1.5 * before[1] and after[2] <= before[2]


def test_an_exact_tensor_that_is_changed_in_place_raises_as_in_torch(offload):
    model = Apply(torch.exp, torch.randn(64, 64))
    comet.attach(model, offload=offload)
    output = model()
    output.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"inplace operation.*\[64, 64\]"):
        output.sum().backward()


def test_an_exact_tensor_that_the_caller_holds_is_not_held_twice_and_may_be_freed_in_place(offload):
    model = Apply(torch.exp, torch.randn(64, 64))
    comet.attach(model, offload=offload)
    output = model()
    assert output.grad_fn._saved_result.data_ptr() == output.data_ptr()
    loss = output.sum()
    output.untyped_storage().resize_(0)
    loss.backward()
    assert torch.equal(model.values[0].grad, model.values[0].exp())


def test_a_function_that_overwrites_what_it_saved_harms_no_other_reader(offload):
    class Overwrites(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return ctx.saved_tensors[0].mul_(2) * dy

    model = Apply(lambda x: Overwrites.apply(x.exp()).sum(), torch.randn(64, 64))
    comet.attach(model, offload=offload)
    model().backward()
    torch.testing.assert_close(model.values[0].grad, 2 * (2 * model.values[0]).exp())


def test_a_storage_with_several_views_moves_once_and_keeps_their_strides():
    model = Apply(lambda x: (x[:, 1::2].log() * x.T[::2].sqrt().T).sum(), torch.rand(128, 128) + 1)
    exact = gradient(model)
    compressor = comet.attach(model, GradientNoise(0), offload=True)
    assert torch.equal(gradient(model), exact)
    report = compressor.report()
    assert report.offloaded_bytes == report.stored_bytes <= report.raw_bytes


def test_exact_log_probabilities_give_the_plain_gradient_to_the_bit(offload):
    labels = torch.randint(1100, (1001,))
    model = Apply(lambda x: F.cross_entropy(x, labels), torch.randn(1001, 1100))
    exact = gradient(model)
    comet.attach(model, offload=offload)
    assert all(torch.equal(gradient(model), exact) for _ in range(3))


@pytest.mark.parametrize("share", [0.3, 0.01])
def test_a_budget_is_met_in_every_step_with_one_warning_if_it_takes_the_tier(share):
    model = Tower(4)
    exact, raw = gradient(model), plain_bytes(model)
    with comet_warnings() as warned:
        compressor = comet.attach(model, budget=int(share * raw))
        for _ in range(10):
            assert held_by_step(model) <= (share + SLACK) * raw
            assert on_device(compressor.report()) <= share * raw
    assert noise_between(flat_gradient(model), exact) < 0.1
    assert bool(compressor.report().offloaded_bytes) == (share == 0.01)
    assert ["costs time" in message for message in warned] == [True] * (share == 0.01)


def test_under_a_budget_the_tier_takes_only_what_it_must_and_comes_before_checkpoints(offload):
    model = Tower(4)
    budget = int(0.04 * plain_bytes(model))
    with comet_warnings() as warned:
        compressor = comet.attach(model, Policy(), budget=budget, recompute="layers", offload=offload)
        for _ in range(3):
            assert gradient(model).isfinite().all()
            report = compressor.report()
            assert 0.6 * budget < on_device(report) <= budget
    assert report.to_dict()["recomputed_bytes"] == 0 and not warned


def test_blocks_are_checkpointed_once_the_tier_is_full():
    model = Tower(4)
    budget = int(0.03 * plain_bytes(model))
    with comet_warnings():
        compressor = comet.attach(
            model, Policy(), budget=budget, recompute="layers", offload=True, offload_budget=budget // 2
        )
        for _ in range(4):
            gradient(model)
    report = compressor.report()
    assert report.to_dict()["recomputed_bytes"] and on_device(report) <= budget


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_budget_with_room_for_everything_never_touches_the_tier(monkeypatch, autocast):
    monkeypatch.setattr(Scheduler, "send", None)
    model = Tower(1)
    exact = gradient(model, 64, autocast=autocast)
    comet.attach(model, budget="1GiB", offload=True)
    assert all(torch.equal(gradient(model, 64, autocast=autocast), exact) for _ in range(3))


@pytest.mark.parametrize("offload", [None, False])
def test_no_forecast_lets_a_longer_step_go_over(offload):
    model = Tower(1)
    budget = int(2.1 * plain_bytes(model))
    compressor = comet.attach(model, Policy(), budget=budget, offload=offload)
    for _ in range(3):
        gradient(model)
    with comet_warnings():
        loss = sum(model() for _ in range(14))
        assert on_device(compressor.report()) <= budget
        loss.backward()


def test_what_a_norm_leaves_on_the_device_counts_against_the_budget():
    blocks = [
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU()) for _ in range(8)
    ]
    model, x = nn.Sequential(*blocks), torch.randn(16, 32, 4, 4)
    compressor = comet.attach(model, Policy(), budget=100_000, offload=True)
    gradient(model, x)
    assert compressor.report().offloaded_bytes
    assert on_device(compressor.report()) <= compressor._steps.budget.most_held


def test_a_dropped_graph_gives_everything_back():
    model = Tower(2)
    gradient(model)
    compressor = comet.attach(model, budget=plain_bytes(model) // 50, offload=True)
    model()
    before = live_bytes()
    model()
    assert live_bytes() == before
    assert not any(compressor._steps.budget.ledger.totals)


@pytest.mark.parametrize(
    ("make", "options", "largest", "advice"),
    [
        (lambda: Tower(24), {}, "saved", "offload=True"),
        (lambda: Tower(24), {"offload": True}, "backward", "smaller batch"),
        (
            lambda: Apply(lambda x: F.cross_entropy(x, torch.arange(64)), torch.randn(64, 512)),
            {},
            "logits",
            "chunked",
        ),
    ],
)
def test_the_report_says_what_sets_the_peak(make, options, largest, advice):
    _, report = gradients(make, 1, **options)
    parts = report.to_dict()["peak_bytes"]
    assert max(parts, key=parts.get) == largest
    assert parts["saved"] == on_device(report)
    assert advice in str(report)
