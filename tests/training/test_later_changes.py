"""What a model begins to do after comet has learned its graph."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.policies.base import Policy
from tests.training.gradients import noise_between


class Layers(nn.ModuleList):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(nn.Linear(64, 64) for _ in range(6))
        self.function, self.step = function, 0

    def forward(self, x):
        return self.function(self, x)


def noises(function, steps, *policy, **options):
    """Also returns the compressor."""
    plain = Layers(function)
    compressor, found = comet.attach(model := copy.deepcopy(plain), *policy, **options), []
    for step in range(steps):
        x, dy, gradients = torch.randn(128, 64), torch.randn(128 * 64), []
        for each in (model, plain):
            each.zero_grad()
            each.step = step
            each(x).flatten().backward(dy)
            gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]))
        found.append(noise_between(*gradients))
    return found, compressor


@pytest.mark.parametrize("op", [torch.mul, torch.div])
def test_a_number_may_be_the_first_operand(op):
    found, _ = noises(lambda m, x: m[1](op(0.5, F.softplus(m[0](x)))), 2, Policy())
    assert max(found) < 0.1


def test_an_edit_under_no_grad_is_found_in_its_first_step():
    def clamping(m, x):
        for index, layer in enumerate(m):
            x = F.silu(3 * layer(x))
            if m.step >= 4 and index == 1:
                with torch.no_grad():
                    x.clamp_(max=0.2)
        return x

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "comet: a tensor that")
        assert max(noises(clamping, 8, Policy())[0]) < 0.15


def test_a_logarithm_of_attentions_weights_is_seen_although_the_graph_has_the_same_nodes():
    def attending(m, x):
        h = m[0](x).view(2, 64, 64)
        other, p = h * 0 + 1, (8 * h).softmax(-1)
        y = m[2](torch.bmm(p, m[1](x).view(2, 64, 64)))
        return y + ((p if m.step >= 4 else other) + 1e-12).log()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "comet: the loss needs")
        assert max(noises(attending, 8, Policy())[0][5:]) < 0.05


def test_a_mask_that_began_with_zeros_is_stored_without_loss():
    def masking(m, x):
        mask = (torch.arange(128 * 64) % 3 > 0).view(128, 64).float()
        mask[: 8 * (m.step < 4)] = 0
        return m[1](m[0](x) * mask + 1)

    _, compressor = noises(masking, 5, Policy())
    assert [site["form"] for site in compressor.report().sites if "Mul" in site["name"]] == ["lossless"]


def test_limits_that_keep_changing_leave_no_tables_behind():
    _, compressor = noises(lambda m, x: m[1](m[0](x).clamp(max=1 + m.step / 100)), 20, Policy())
    assert max(len(entry.tables) for entry in compressor._steps._cache.entries.values()) <= 2


def test_a_roomy_budget_stays_exact_if_an_exact_consumer_comes_late():
    def late(m, x):
        y = m[1](F.gelu(h := m[0](x)))
        for layer in list(m)[2:]:
            y = layer(y)
        return y + h / h.norm(dim=-1, keepdim=True)

    assert max(noises(late, 10, budget="1GiB")[0]) == 0
