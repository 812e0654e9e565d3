"""A budget across threads and across a resumed run, and what `detach()` leaves."""

import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import comet
from comet.policies import FixedBound
from comet.policies.base import Policy
from tests.integrations.common import mlp_block
from tests.training.gradients import noise_between

pytestmark = pytest.mark.filterwarnings("ignore:comet.*budget")


def tower(block=mlp_block):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), *[block() for _ in range(4)])


def train(model, compressor, steps):
    """Returns each step's gradient and checkpointed blocks."""
    found = []
    for step in steps:
        x = torch.randn(256 - 64 * (step % 2), 64, generator=torch.Generator().manual_seed(step))
        parts = torch.autograd.grad((model(x) - x).square().mean(), list(model.parameters()))
        sites = compressor.report().sites if compressor else []
        blocks = [site["module"] for site in sites if site["form"] == "checkpointed"]
        found.append((torch.cat([part.flatten() for part in parts]), blocks))
    return found


@pytest.mark.parametrize(("budget", "recompute"), [(250_000, "[1-4]"), (700_000, "[1-4]"), (700_000, ())])
def test_a_resumed_run_repeats_an_uninterrupted_one(budget, recompute):
    first, second = tower(), tower()
    whole, resumed = (comet.attach(m, seed=0, budget=budget, recompute=recompute) for m in (first, second))
    train(first, whole, range(12))
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    pairs = zip(train(first, whole, range(12, 16)), train(second, resumed, range(12, 16)), strict=True)
    for (expected, expected_blocks), (found, blocks) in pairs:
        assert blocks == expected_blocks and torch.equal(found, expected)


@pytest.mark.parametrize("earlier", [{}, {"budget": "1GiB"}, {"budget": "1GiB", "recompute": "[12]"}])
def test_after_a_state_without_these_blocks_the_first_step_checkpoints_them_all(earlier):
    other = comet.attach(model := tower(), **earlier)
    train(model, other, range(2))
    compressor = comet.attach(model := tower(), budget=700_000, recompute="[1-4]")
    compressor.load_state_dict(other.state_dict())
    assert train(model, compressor, [0])[0][1] == ["1", "2", "3", "4"]


def test_a_damaged_budget_state_is_refused_before_anything_is_loaded():
    compressor = comet.attach(model := tower(), budget=700_000, recompute="[1-4]")
    state = compressor.state_dict()
    train(model, compressor, range(2))
    before = compressor.state_dict()
    del state["budget"]["chooser"]["blocks"]["2"]["raw"]
    with pytest.raises(ValueError, match="damaged"):
        compressor.load_state_dict(state)
    assert compressor.state_dict() == before


def traces(model):
    """All that comet could leave on the modules and their parameters."""
    tables = [
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(m).items()} for m in model.modules()
    ]
    hooks = [[*(p._backward_hooks or ()), *(p._post_accumulate_grad_hooks or ())] for p in model.parameters()]
    return tables, hooks, [dict(vars(type(module))) for module in model.modules()]


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("hasty_threads")
@pytest.mark.parametrize(("policy", "most"), [(FixedBound(abs_error=0), 1e-10), (Policy(), 0.1), (None, 0.2)])
def test_threads_train_one_model(policy, most):
    model = tower(lambda: nn.Sequential(mlp_block(), nn.BatchNorm1d(64)))
    exact, before = train(model, None, range(12)), traces(model)
    compressor = comet.attach(model, policy, budget=200_000, recompute="[1-4]")
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: train(model, None, range(12)), range(3)))
    compressor.detach()
    for run in runs:
        assert max(noise_between(ours[0], plain[0]) for ours, plain in zip(run, exact, strict=True)) < most
    assert [block[1].num_batches_tracked for block in model[1:]] == [4 * 12] * 4
    assert traces(model) == before


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, dy):
        (weight,) = ctx.saved_tensors
        weight.reads += 1
        return dy * weight, dy.sum(0)


class ClearingScale(Scale):
    clear_saved_tensors_on_access = True


@pytest.mark.parametrize("function", [Scale, ClearingScale])
@pytest.mark.parametrize("options", [{}, {"budget": "1GiB"}, {"budget": 0, "recompute": "[12]"}])
def test_a_function_gets_its_parameter_in_every_step_and_nothing_is_patched(function, options):
    class Scaled(nn.Linear):
        def forward(self, x):
            return function.apply(super().forward(x), self.bias)

    model = nn.Sequential(Scaled(64, 64), mlp_block(), mlp_block(), Scaled(64, 64))
    model[0].bias.reads = model[3].bias.reads = 0
    before = traces(model), dict(vars(function._backward_cls))
    compressor = comet.attach(model, FixedBound(abs_error=0.01), **options)
    train(model, compressor, [0] * 4)
    loss = model(torch.randn(256, 64)).sum()
    compressor.detach()
    assert (traces(model), dict(vars(function._backward_cls))) == before
    loss.backward()
    assert model[0].bias.reads == model[3].bias.reads == 5
