"""Backward passes that come later than other forward passes, or in parts, as a pipeline's do."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import comet
from tests.integrations.common import flat_gradient, has_probed, mlp_block, noise, stack


def in_parts(model, y, x, dy):
    """The inputs' gradient, and then each layer's by itself."""
    torch.autograd.grad(y, x, dy, retain_graph=True)
    for block in model:
        y.backward(dy, inputs=list(block.parameters()), retain_graph=True)


def whole(model, y, x, dy):
    y.backward(dy)


@pytest.mark.parametrize("policy", ["GradientNoise", "ACGC"])
@pytest.mark.parametrize("in_flight", [1, 3])
@pytest.mark.parametrize("backward", [whole, in_parts])
def test_each_micro_batch_is_a_step_and_the_policy_settles_as_usual(backward, in_flight, policy):
    model = stack(mlp_block)
    plain, reference = copy.deepcopy(model), copy.deepcopy(model)
    compressor, usual = (comet.attach(each, getattr(comet.policies, policy)()) for each in (model, reference))
    waiting = []
    for _ in range(30):
        x, dy = torch.randn(128, 64, requires_grad=True), torch.randn(128, 64)
        waiting.append((model(x), x, dy))
        reference.zero_grad()
        reference(x).backward(dy)
        if len(waiting) == in_flight:
            model.zero_grad()
            backward(model, *(latest := waiting.pop(0)))
    plain(latest[1]).backward(latest[2])
    report, measured = compressor.report(), noise(flat_gradient(model), flat_gradient(plain))
    assert report.to_dict()["steps"] == 31 - in_flight
    bounds = [[site["bound"] or 0 for site in each.report().sites] for each in (compressor, usual)]
    assert bounds[0] == pytest.approx(bounds[1], rel=0.5)
    assert 0.5 < report.noise / measured < (2 if policy == "GradientNoise" else 6)
    assert has_probed(compressor) == (policy == "GradientNoise")


def test_probes_of_one_loss_are_not_taken_for_another():
    compressor = comet.attach(model := stack(mlp_block))
    for _ in range(4):
        y = model(x := torch.randn(128, 64, requires_grad=True))
        torch.autograd.grad(y.sum(), x, retain_graph=True)
        y.square().mean().backward()
    assert "different losses" in str(compressor.report()) and not has_probed(compressor)


def test_a_graph_whose_weights_are_never_asked_for_is_freed():
    comet.attach(model := nn.Sequential(mlp_block(), nn.Tanh()))
    for _ in range(3):
        y = model(x := torch.randn(128, 64, requires_grad=True))
        torch.autograd.grad(y.sum(), x, retain_graph=True)
        handle = weakref.ref(y.grad_fn._raw_saved_result.data)
        del y
        gc.collect()
        assert handle() is None
