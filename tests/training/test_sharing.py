"""Readers of one tensor that follow one another get one decoded copy, and never a spoiled one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.policies.base import Policy
from comet.runtime.forms.copies import SharedCopies
from comet.runtime.forms.encoded import Encoded
from tests.training.gradients import gradient, live_bytes

pytestmark = pytest.mark.usefixtures("without_tier")


class Projections(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.between = nn.Linear(64, 64), between
        self.heads = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.first(x).relu()
        return sum(self.between(head(x)) for head in self.heads)


@pytest.fixture
def decoded(monkeypatch):
    loads, load = [], Encoded.decode
    monkeypatch.setattr(Encoded, "decode", lambda *args, **kw: loads.append(args[0]) or load(*args, **kw))
    return loads


def test_three_projections_and_their_relu_decode_once(decoded):
    model = Projections()
    comet.attach(model, Policy())
    loss = model(torch.randn(256, 64)).sum()
    before = live_bytes()
    for passes in (1, 2):
        torch.autograd.grad(loss, model.first.weight if passes == 2 else [*model.parameters()], None, True)
        assert len(decoded) == passes
        assert live_bytes() <= before


def test_no_copy_outlives_a_backward_pass_that_skips_a_reader():
    model, outputs = Projections(), []
    model.heads[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    comet.attach(model, Policy())
    unused = model(torch.randn(256, 64))
    before = live_bytes()
    torch.autograd.grad(outputs[0].sum(), model.heads[0].weight)
    assert live_bytes() <= before and unused.grad_fn


def test_a_copy_that_a_hook_wrote_to_is_not_handed_on():
    def spoil(module, inputs, output):
        node = output.grad_fn
        node.register_hook(lambda *_: node._saved_mat1.detach().zero_() is None or None)

    model = Projections()
    model.heads[2].register_forward_hook(spoil)
    comet.attach(model, Policy())
    gradient(model, torch.randn(256, 64))
    assert all(head.weight.grad.any() for head in model.heads)


def test_a_copy_goes_when_something_else_is_decoded(decoded):
    model = Projections(F.gelu)
    comet.attach(model, Policy())
    gradient(model, torch.randn(256, 64))
    assert len(decoded) == 3 + 3


@pytest.mark.parametrize("between", [lambda x: x, F.gelu])
def test_the_gradient_is_that_of_separate_copies(monkeypatch, between):
    def run():
        torch.manual_seed(0)
        model = Projections(between)
        comet.attach(model, seed=1)  # its probes must leave no copy behind for the user's pass
        return torch.cat([gradient(model, torch.randn(256, 64)) for _ in range(4)])

    shared = run()
    monkeypatch.setattr(SharedCopies, "keep", lambda *_: None)
    assert torch.equal(shared, run())
