"""A loss that changes is loud once, and leads back to exact steps."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from comet.policies.tuning import EXACT_STEPS, FIRST_CHECK
from tests.integrations.common import comet_warnings
from tests.training.gradients import flat_gradient, noise_between
from tests.training.setups import Twins


class Bare(nn.Module):
    """No module of it is a layer that is called."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.unused = kind, nn.Linear(64, 64) if kind == "weights of a layer" else None
        self.up, self.down = nn.Parameter(torch.randn(64, 64) / 8), nn.Parameter(torch.randn(64, 4) / 8)
        self.rnn = nn.GRU(64, 64) if kind == "recurrent" else None

    def forward(self, x):
        if self.kind == "einsum":
            return torch.einsum("bi,ij->bj", F.silu(torch.einsum("bi,ij->bj", x, self.up)), self.down)
        if self.kind == "checkpointed":
            return F.silu(checkpoint(torch.mm, x, self.up, use_reentrant=False)) @ self.down
        x = x if self.unused is None else F.linear(x, self.unused.weight, self.unused.bias)
        x = x if self.rnn is None else self.rnn(x.view(2, -1, 64))[0].flatten(0, 1)
        return F.silu(x @ self.up) @ self.down


def layers():
    return nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 4))


def easy(model, step, apart=3.0):
    x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
    return F.softplus(model(x) - model((x + apart * other) / (1 + apart**2) ** 0.5)).mean()


def hard(model, step):
    return easy(model, step, apart=0.02)


@pytest.mark.parametrize(
    "kind", ["layers", "products", "einsum", "checkpointed", "recurrent", "weights of a layer"]
)
@pytest.mark.parametrize("is_late", [False, True])
def test_only_the_step_that_changes_is_loud(request, kind, is_late):
    if is_late:
        request.getfixturevalue("late_host")
    run = Twins(layers() if kind == "layers" else Bare(kind))
    with comet_warnings() as warned:
        run.noises(easy, EXACT_STEPS + 2)
        for _ in range(1 + is_late):
            assert run.noises(hard, 1)[0] > 2 and run.compressor.report().noise > 0.5
        assert max(run.noises(hard, EXACT_STEPS)) < 1e-6
        assert 1e-3 < max(run.noises(hard, 4)) < 0.1
    assert run.compressor.report().to_dict()["exact_steps"] == 2 * EXACT_STEPS
    assert len(warned) == 1 and "gradient noise was" in warned[0]


@pytest.mark.filterwarnings("ignore:comet")
def test_an_alarm_in_a_step_that_is_checked_leads_to_as_many_exact_steps():
    run = Twins(layers())
    run.noises(easy, EXACT_STEPS + 1)
    run.noises(easy, run.compressor.state_dict()["phase"]["wait"])
    first, *later = run.noises(hard, 1 + EXACT_STEPS)
    assert first > 2 and max(later) < 1e-6


@pytest.mark.filterwarnings("ignore:comet")
def test_alarms_that_recur_tighten_the_bounds_for_good():
    run, noises = Twins(layers()), []
    for _ in range(3):
        run.noises(easy, 75)
        noises += run.noises(lambda model, step: easy(model, step, apart=0.15), 1)
    assert min(noises[:2]) > 0.5 > noises[2]


def test_passes_that_cancel_in_the_accumulated_gradient_are_measured_together():
    run, found = Twins(layers()), []
    for step in range(EXACT_STEPS + 8):
        x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
        for model in (run.model, run.twin):
            model.zero_grad()
            model(x).mean().backward()
            (-model(x + 0.05 * other)).mean().backward()
        found.append(
            (noise_between(flat_gradient(run.model), flat_gradient(run.twin)), run.compressor.report().noise)
        )
    true, told = torch.tensor(found[-6:]).mean(0)
    assert max(found)[0] < 0.1 and 0.5 < told / true < 2 and true > 0.005


@pytest.mark.filterwarnings("ignore:comet")
def test_a_change_is_seen_although_the_watched_layers_stop_running():
    run = Twins(nn.Sequential(nn.Linear(64, 64), Bare("products")))
    run.noises(easy, EXACT_STEPS + 2)
    run.model[0] = run.twin[0] = nn.Identity()
    first, *later = run.noises(hard, 12)
    assert first > 2 and max(later) < 0.1


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight.T, x.T @ dy


class Products(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.weights = nn.ParameterList(torch.randn(64, width) / 8 for width in (64, 64, 4))

    def forward(self, x):
        for weight in self.weights[:-1]:
            x = F.gelu(self.product(x, weight))
        return self.product(x, self.weights[-1])


def pairwise(outputs):
    return torch.sub(*outputs.chunk(2)).square().mean()


def near_pairs(step):
    x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
    return torch.cat([x, x + 0.02 * other])


@pytest.mark.parametrize("product", [Product.apply, partial(checkpoint, torch.mm, use_reentrant=False)])
def test_a_hard_loss_is_held_where_nothing_can_measure_the_layers(product):
    run = Twins(Products(product), rules={Product: ("input", "exact")})
    noises = run.noises(lambda model, step: pairwise(model(near_pairs(step))), EXACT_STEPS + 6)
    assert 1e-3 < max(noises) < 0.1
    assert 1 / 4 < run.compressor.report().noise / noises[-1] < 4


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.round(decimals=2)

    @staticmethod
    def backward(ctx, dy):
        return dy


COMPUTED = {
    "quantized": Rounded.apply,
    "masked": lambda w: w * (torch.arange(64) % 8 > 0).unsqueeze(1),
    "squashed": lambda w: 0.9 * w.tanh(),
    "joined": lambda w: torch.cat(w.chunk(2)),
    "of two factors": lambda w: w + w @ (w.T @ w),
}


@pytest.mark.filterwarnings("ignore:comet")
@pytest.mark.parametrize("kind", COMPUTED)
def test_the_watch_follows_a_weight_to_its_product(kind):
    run = Twins(Products(lambda x, weight: x @ COMPUTED[kind](weight)))
    run.noises(lambda model, step: model(near_pairs(step)).square().mean(), EXACT_STEPS + 2)
    first, *later = run.noises(lambda model, step: pairwise(model(near_pairs(step))), EXACT_STEPS + 3)
    assert first > 1 and 0 < max(later) < 0.1


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU())))
        self.heads = nn.ModuleList(nn.Linear(64, 16) for _ in range(6))

    def forward(self, x):
        x = x + self.trunk(x)
        return [head(x) for head in self.heads]


@pytest.mark.filterwarnings("ignore:comet")
def test_the_next_check_finds_a_gradient_that_has_drowned_in_an_unwatched_layer():
    def loss(model, step):
        outputs = model(x := near_pairs(step))
        terms = [F.cross_entropy(each, x[:, :8].argmax(1)) for each in outputs]
        terms[1] = terms[1] if step < 10 else 100 * pairwise(outputs[1])
        return sum(terms)

    def noise_in_head(steps):
        run.noises(loss, steps)
        return noise_between(*(model.heads[1].weight.grad for model in (run.model, run.twin)))

    run = Twins(Heads())
    assert noise_in_head(12) > 10
    assert 1e-3 < noise_in_head(FIRST_CHECK + EXACT_STEPS + 4 - 12) < 0.5
