"""The scheduler on a stand-in GPU, and the proof that the stand-in catches the races that it is meant to."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.devices.window import Window
from comet.offload import link, scheduler, tiers
from comet.policies import GradientNoise
from comet.policies.base import Policy
from tests.integrations.common import comet_warnings
from tests.offload.common import gradients
from tests.training import models
from tests.training.gradients import gradient, live_bytes
from tests.training.test_budget import Tower

POLICIES = {"streams": Policy, "exact": lambda: GradientNoise(0)}


def copy_without_waiting(self, target, source, ready):
    link.enqueue_copy(self._side, target, source)
    return self._side.record_event()


def without_waiting_in(method):
    """The tier's transfers of one direction end when they are joined, with no event."""
    original = getattr(tiers.PinnedTier, method)

    def transfer(*arguments):
        copy = original(*arguments)
        copy._pending = None
        return copy

    return transfer


FAULTS = {
    "a missing event": lambda: (link.Link, "copy", copy_without_waiting),
    "an early free": lambda: (tiers.PinnedTier, "put", without_waiting_in("put")),
    "a read before arrival": lambda: (tiers.PinnedTier, "get", without_waiting_in("get")),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_race_is_caught(gpu, monkeypatch, fault, policy):
    def run():
        return gradients(lambda: Tower(2), 2, POLICIES[policy], offload=True)[0]

    assert run().isfinite().all()
    monkeypatch.setattr(*FAULTS[fault]())
    if policy == "exact":
        assert run().isnan().any()
    else:
        with pytest.raises(RuntimeError, match="poison"):
            run()


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_graph_that_is_dropped_leaves_no_copy_on_its_way_into_freed_memory(gpu, monkeypatch, is_planted):
    if is_planted:
        monkeypatch.setattr(tiers._GpuCopy, "__del__", lambda copy: None)
        monkeypatch.setattr(scheduler.Scheduler, "end_backward", lambda *_, **__: None)
    model = Tower(4)
    compressor = comet.attach(model, GradientNoise(0), offload=True)
    for _ in range(2):
        torch.autograd.grad(model(), model.layers[-1].down.weight)  # more is fetched ahead than is read
    assert bool(gpu.overwritten) == is_planted
    compressor.detach()


def test_a_stream_leaves_before_its_size_is_known_and_the_host_waits_for_no_copy(gpu, monkeypatch):
    model, gpu.window_bytes = Tower(4), 1 << 30
    compressor = comet.attach(model, Policy(), offload=True)
    for _ in range(2):
        gradient(model)
        compressor.report()
    monkeypatch.setattr("tests.offload.stand_in.ComputeStream.wait_event", lambda stream, event: None)
    monkeypatch.setattr("tests.offload.stand_in.Event.synchronize", None)
    waits, copies = len(gpu.late.waits), gpu.copies
    model()
    assert len(gpu.late.waits) == waits
    assert gpu.copies - copies >= 20


def test_streams_that_are_encoded_again_are_offloaded_again(gpu):
    """In the first step no buffer has the right size."""
    model = Tower(3)
    compressor = comet.attach(model, Policy(), offload=True, seed=0)
    loss = model()
    report = compressor.report()
    assert 0.7 * report.stored_bytes < report.offloaded_bytes <= report.stored_bytes
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_failed_pinning_warns_once_and_changes_no_value(gpu):
    expected, _ = gradients(models.Transformer, policy=POLICIES["exact"], offload=True)
    gpu.can_pin = False
    with comet_warnings() as warned:
        found, report = gradients(models.Transformer, policy=POLICIES["exact"], offload=True)
    assert torch.equal(found, expected) and report.offloaded_bytes
    assert ["could not be pinned" in message for message in warned] == [True]


def test_the_safety_net_is_a_few_large_arenas_that_are_unpinned_once_the_policy_has_settled(gpu):
    model, arenas = models.Transformer(), []
    comet.attach(model)
    for _ in range(9):
        gradient(model)
        arenas.append(len(gpu.pinned))
    assert arenas == [1] * 6 + [0] * 3


def test_a_second_backward_pass_pins_nothing_anew(gpu):
    model, arenas = Tower(1), set()
    compressor = comet.attach(model, Policy(), offload=True)
    for _ in range(3):
        first, second = model(), model()
        first.backward()
        second.backward()
        arenas.add(compressor._steps.offload._tiers[torch.device("cpu")])
    assert len(arenas) == len(gpu.pinned) == 1


def test_a_tensor_that_is_larger_than_the_staging_buffer(gpu, monkeypatch, tmp_path):
    expected, _ = gradients(models.Cnn, policy=POLICIES["exact"], offload=False)
    monkeypatch.setattr(tiers, "_STAGING_BYTES", 50_000)
    assert torch.equal(gradients(models.Cnn, policy=POLICIES["exact"], offload=tmp_path)[0], expected)


class Head(nn.Linear):
    def forward(self, x):
        return F.cross_entropy(super().forward(x), torch.arange(len(x)))


@pytest.mark.parametrize("is_planted", [False, True])
def test_log_probabilities_that_overfill_the_window_are_gone_before_backward(gpu, monkeypatch, is_planted):
    if is_planted:
        monkeypatch.setattr(Window, "trim", lambda window: None)
    model, x, logits = Head(16, 2048), torch.randn(256, 16), 256 * 2048 * 4
    compressor = comet.attach(model, Policy())
    for _ in range(2):
        model(x).backward()
    compressor.report()
    gc.collect()
    before = live_bytes()
    loss = model(x)
    assert (live_bytes() - before > logits / 4) == is_planted
    loss.backward()
