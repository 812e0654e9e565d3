"""The gradients of a tied weight, or of one that a chunked loss uses again and again, are summed in place."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies import FixedBound
from tests.training.gradients import gradient


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh()).square().mean()


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(700, 64), nn.Linear(64, 500, bias=False)

    def forward(self, tokens):
        chunks = self.embedding(tokens).tanh().split(32)
        return sum(checkpoint(lambda x: self.head(x).square().mean(), x, use_reentrant=False) for x in chunks)


def new_sums(model, tokens, autocast):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        result = gradient(model, tokens, autocast=autocast)
    return result, sum(e.name == "aten::add" and e.input_shapes[0] == [500, 64] for e in seen.events())


@pytest.mark.parametrize(("make", "autocast"), [(Tied, None), (Chunked, None), (Chunked, torch.bfloat16)])
def test_the_sum_is_the_same_and_takes_no_new_tensor(make, autocast):
    model, tokens = make(), torch.randint(500, (128,))
    exact, _ = new_sums(model, tokens, autocast)
    comet.attach(model, FixedBound(abs_error=0))
    for _ in range(3):  # the third pass may be replayed
        ours, sums = new_sums(model, tokens, autocast)
        assert torch.equal(ours, exact) and sums == 0


def test_a_gradient_that_a_hook_keeps_is_not_overwritten():
    model, kept = Tied(), []

    def keep(module, inputs, output):
        transpose = output.grad_fn.next_functions[1][0]
        transpose.register_prehook(lambda gradients: kept.extend([gradients[0], gradients[0].clone()]))

    model.head.register_forward_hook(keep)
    comet.attach(model, FixedBound(abs_error=0))
    gradient(model, torch.randint(500, (128,)))
    assert torch.equal(*kept)


def test_a_tangent_of_the_gradient_survives():
    model, tokens, direction = Tied(), torch.randint(500, (128,)), torch.randn(128, 500)

    def tangent():
        with forward_ad.dual_level():
            model.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
            model(tokens)
            dual = forward_ad.make_dual(torch.ones_like(direction), direction)
            (slope,) = torch.autograd.grad(outputs[-1], model.head.weight, dual)
            return forward_ad.unpack_dual(slope).tangent

    outputs = []
    exact = tangent()
    comet.attach(model, FixedBound(abs_error=0))
    assert torch.equal(tangent(), exact)
