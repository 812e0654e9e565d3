"""A replayed step gives what tracing it would, whatever has changed since its plan was made."""

import copy
import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies.base import Policy
from comet.runtime import plan_cache
from comet.runtime.plan_cache import PlanCache
from tests.training import models
from tests.training.gradients import Apply, Wrapped, forms, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")


class Twins:
    """One model may replay. Its twin traces every step, with the same seeds, and a third is plain."""

    def __init__(self, model, **options):
        self.models = [model, copy.deepcopy(model), copy.deepcopy(model)]
        self.compressor, self.tracing = (
            comet.attach(m, Policy(), seed=0, **options) for m in self.models[:2]
        )
        self.plans = self.compressor._steps.runtime.plans

    def step(self, *inputs, **options):
        """Returns whether it was replayed."""
        self.tracing._steps.runtime.plans = PlanCache()
        before = self.plans.replayed
        ours, traced, exact = (gradient(model, *inputs, **options) for model in self.models)
        assert torch.equal(ours, traced)
        assert noise_between(ours, exact) < 0.15
        reports = [c.report() for c in (self.compressor, self.tracing)]
        sites = [{(s["name"], s["form"], s["bound"], s["raw_bytes"]) for s in r.sites} for r in reports]
        assert sites[0] == sites[1]
        return self.plans.replayed > before

    def change(self, action):
        for model in self.models:
            action(model)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "build",
    [
        models.Cnn,
        lambda: models.Transformer(0.1),
        models.EncoderDecoder,
        models.UNet,
        models.Experts,
        models.lora,
    ],
)
def test_every_step_after_the_first_is_replayed(build, autocast):
    twins = Twins(build())
    assert [twins.step(seed, autocast=autocast) for seed in range(3)] == [False, True, True]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, function):
        """The function may also return what to add at the end, by when a plan has stored its tensors."""
        x = function(self.first(torch.linspace(-2, 2, 64 * 64).sin().view(64, 64) * 3))
        x, later = x if isinstance(x, tuple) else (x, lambda: 0)
        for _ in range(3):
            x = F.gelu(self.last(x))
        return x + later()


def edited(x):
    y = F.gelu(x)
    with torch.no_grad():
        y.mul_(-3)
    return y


def edited_through_data(x):
    y = F.gelu(x)
    y.data.neg_()
    return y


def by_name(name, *arguments):
    """One call site for all of them, so that only the consumer tells them apart."""
    return lambda x: getattr(F, name, getattr(torch, name, None))(x.abs() + 0.5, *arguments)


def attending(follow):
    return lambda x: follow(x.view(1, 64, 64).softmax(-1), x.view(1, 64, 64) + 1)[0]


def exactly(x):
    with comet.exact():
        return F.silu(x)


def either(function):
    """Two functions that call their ops from the same code, so that no guard tells them apart by that."""
    return partial(function, other=False), partial(function, other=True)


PAIRS = {
    "gelu, log": (by_name("gelu"), by_name("log")),
    "relu, sqrt": (by_name("relu"), by_name("sqrt")),
    "tanh, sigmoid": (by_name("tanh"), by_name("sigmoid")),
    "exponent": (by_name("pow", 2), by_name("pow", 0.5)),
    "thresholds": (by_name("clamp", 0.6, 1.0), by_name("clamp", 0.7, 0.8)),
    "softmax's dimension": (by_name("softmax", 0), by_name("softmax", 1)),
    "softplus's beta": (by_name("softplus", 1), by_name("softplus", 20)),
    "dropout's rate": (by_name("dropout", 0.1), by_name("dropout", 0.4)),
    "gelu's formula": (F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "what follows a softmax": (attending(torch.bmm), attending(lambda p, v: p.log() + v)),
    "a second consumer": (F.silu, lambda x: F.silu(x) + x.sin()),
    "a much later consumer": either(lambda x, other: (x.abs(), x.atan if other else int)),
    "one storage or two": either(lambda x, other: x.abs() + (x + 1 if other else x).clamp_min(0)),
    "a subclass": (F.silu, lambda x: F.silu(x.as_subclass(Wrapped))),
    "an edit under no_grad": (F.gelu, edited),
    "an edit through data": (F.gelu, edited_through_data),
    "dtype": (lambda x: F.silu(x.float()).float(), lambda x: F.silu(x.double()).float()),
    "layout": (lambda x: F.silu(x), lambda x: F.silu(x.T.contiguous().T)),
    "a view with gaps": (lambda x: F.silu(x.repeat(1, 2)[:, :64]), lambda x: F.silu(x.repeat(1, 2)[:, ::2])),
    "a negated view": (
        lambda x: F.silu(torch.complex(x, x).imag),
        lambda x: F.silu(torch.complex(x, x).conj().imag),
    ),
    "an exact region": (F.silu, exactly),
    "a checkpoint": (F.silu, lambda x: checkpoint(F.silu, x, use_reentrant=False)),
    "fewer saves": (F.silu, lambda x: x),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", PAIRS)
def test_the_same_shapes_with_another_meaning(name, order):
    twins, (one, other) = Twins(Branching()), PAIRS[name][::order]
    replayed = [twins.step(function) for function in (one, one, one, other, other, other, one, other, one)]
    assert replayed[2] and replayed[5]
    assert all(replayed[-2:]), "both plans are kept"


def test_memory_that_is_freed_in_place_is_not_read_in_a_replayed_step():
    def freeing(x, other):
        y, kept, storage = x.abs(), x.detach().clone(), x.untyped_storage()
        storage.resize_(0 if other else kept.nbytes)
        return y, lambda: other and storage.resize_(kept.nbytes).copy_(kept.untyped_storage()) is None

    twins, (keeps, frees) = Twins(Branching()), either(freeing)
    assert [twins.step(function) for function in (keeps, keeps, frees)] == [False, True, False]


@pytest.mark.parametrize("kind", ["negated", "without memory"])
def test_a_replayed_step_does_not_encode_memory_that_is_not_the_values(kind):
    def function(x, other):
        factor = torch.randn(64, 64)
        if other:
            factor = factor._neg_view() if kind == "negated" else torch._efficientzerotensor(64, 64)
        return x + x * factor

    model, (usual, odd) = Branching(), either(function)
    exact, compressor = gradient(model, odd), comet.attach(model, Policy())
    assert noise_between([gradient(model, each) for each in (usual, usual, odd)][-1], exact) < 0.05
    assert "Mul.other" not in forms(compressor.report())


def test_a_replayed_step_does_not_take_two_storages_for_one():
    """Each is held once elsewhere, so that it has as many users as the one storage had."""

    def function(x, other):
        first = torch.randn(64, 64)
        second = torch.randn(64, 64) if other else first
        kept[:] = [first, second] * other
        return x * first + x * second

    kept, model, (one, two) = [], Branching(), either(function)
    exact, _ = gradient(model, two), comet.attach(model, Policy())
    assert noise_between([gradient(model, each) for each in (one, one, two)][-1], exact) < 0.05


def test_memory_that_numpy_shares_stays_exact_in_a_replayed_step():
    def function(x, is_shared):
        nodes.append((y := F.silu(x)).grad_fn)
        arrays.append(x.detach().numpy() if is_shared else x.detach().clone().numpy())
        return y

    nodes, arrays, model = [], [], Branching()
    comet.attach(model, Policy())
    for is_shared in (False, False, True):
        model(partial(function, is_shared=is_shared))
        assert (nodes[-1]._saved_self.detach().numpy() == arrays[-1]).all() == is_shared


def test_a_logarithm_in_place_of_gelu_gets_exact_values():
    twins = Twins(Branching())
    for function in (by_name("gelu"), by_name("gelu"), by_name("log")):
        twins.step(function)
    assert forms(twins.compressor.report())["Log.self"] == "exact"


@pytest.mark.parametrize("build", [models.Cnn, lambda: models.Transformer(0.1)])
def test_freezing_unfreezing_train_and_eval(build):
    twins = Twins(build())
    changes = [
        lambda model: next(model.children()).requires_grad_(False),
        lambda model: model.eval(),
        lambda model: list(model.parameters())[5].requires_grad_(False),
        lambda model: model.requires_grad_(),
        lambda model: model.train(),
    ]
    for change in changes:
        twins.change(change)
        twins.step()
        assert twins.step()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(4)
        )

    def forward(self, kept=(True,) * 4, rows=64, fail_at=None):
        x = self.first(torch.randn(rows, 64))
        for index, block in itertools.compress(enumerate(self.blocks), kept):
            if index == fail_at:
                raise KeyError(index)
            x = x + block(x)
        return x


@pytest.mark.parametrize("exclude", [(), "blocks.2"])
def test_stochastic_depth_and_the_limit_on_plans(exclude):
    twins = Twins(Deep(), exclude=exclude)
    patterns = list(itertools.product([True, False], repeat=4))
    for kept in patterns + patterns[::-1]:
        twins.step(kept)
    assert len(twins.plans.plans) == plan_cache.MOST_PLANS
    assert all(twins.step(kept) for kept in patterns[:3] * 2)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64)) for _ in range(3)
        )

    def forward(self, counts):
        parts = self.first(torch.randn(sum(counts), 64)).split(counts)
        return torch.cat(
            [expert(part.clone()) for expert, part in zip(self.experts, parts, strict=True) if len(part)]
        )


def test_routed_experts_that_get_many_tokens_or_none():
    twins = Twins(Routed())
    counts = [(64, 64, 64), (100, 40, 52), (0, 96, 96), (96, 0, 96), (50, 0, 142), (40, 80, 72), (0, 40, 152)]
    assert [twins.step(list(each)) for each in counts] == [False, True, False, False, True, True, True]


def test_an_expert_that_gets_few_tokens_is_no_miss():
    model = Routed()
    exact = gradient(model, [3, 64, 64])
    compressor = comet.attach(model, Policy())
    gradient(model, [64, 64, 64])
    assert 0 < noise_between(gradient(model, [3, 64, 64]), exact) < 0.1
    assert compressor._steps.runtime.plans.traced == 1
    assert {site["form"] for site in compressor.report().sites if site["shape"] == [3, 64]} <= {
        "exact",
        "computed again",
    }


@pytest.mark.parametrize("fail_at", [0, 2])
def test_an_exception_halfway(fail_at):
    twins = Twins(Deep())
    twins.step()
    before = live_bytes()
    for model in twins.models:
        with pytest.raises(KeyError):
            model(fail_at=fail_at)
    assert live_bytes() <= before
    assert twins.step()


def test_a_new_batch_size_is_no_miss():
    for model, sizes in ((models.Cnn(), (16, 9, 33, 12)), (models.Transformer(), (4, 2, 7, 3))):
        twins = Twins(model)
        assert [twins.step(0, size) for size in sizes] == [False, True, True, True]


def test_a_new_sequence_length_is_no_miss():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    plans = comet.attach(model, Policy())._steps.runtime.plans
    for length in (140, 40, 77, 200, 33):
        tokens = torch.randint(64, (2, length))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert (plans.traced, plans.replayed) == (1, 4)


def test_a_tensor_that_was_held_for_one_step_is_encoded_early_again():
    twins = Twins(nn.Sequential(*[m for _ in range(8) for m in (nn.Linear(64, 64), nn.ReLU())]))
    x, held = torch.randn(64, 64), []
    with twins.models[0][1].register_forward_hook(lambda module, inputs, output: held.append(output)):
        twins.step(x)
    held.clear()
    assert [twins.step(x) for _ in range(3)] == [True, False, True]
    assert max(save.last_use for save in twins.plans.plans[0].trace if save.place[0] == "1") < 8


def test_a_parameter_in_place_of_an_activation_stays_exact():
    model = Apply(None, *torch.randn(2, 64, 64))
    model.forward = lambda copied: torch.mm(
        F.relu(model.values[0]), (model.values[1] * 1 if copied else model.values[1]).T
    )
    comet.attach(model, Policy())
    for copied in (True, True, False):
        saved = model(copied).grad_fn._saved_mat2
        assert torch.equal(saved, model.values[1].T) != copied


def test_a_graph_that_is_dropped_during_a_replay_is_freed_at_once():
    alive = []

    def with_teacher(x):
        hidden = x * 2
        teacher, marker = (hidden.log1p() * hidden).sin().detach(), weakref.ref(hidden.untyped_storage())
        del hidden
        result = F.gelu(F.gelu(x + 1) + teacher)
        alive.append(marker() is not None)
        return result

    model = Apply(with_teacher, torch.rand(64, 64))
    plans = comet.attach(model, Policy())._steps.runtime.plans
    gc.disable()
    try:
        for _ in range(3):
            gradient(model)
    finally:
        gc.enable()
    assert (alive, plans.replayed) == ([False] * 3, 2)


def test_a_plan_is_traced_again_now_and_then(monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_REPLAYS", 3)
    twins = Twins(Deep())
    assert [twins.step() for _ in range(6)] == [False, True, True, True, False, True]


def test_a_block_around_the_loss_is_replayed():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 100)), torch.randn(64, 64)
    compressor = comet.ActivationCompressor(model, Policy())
    for _ in range(3):
        with compressor:
            F.cross_entropy(model(x), torch.arange(64)).backward()
        assert [site["form"] for site in compressor.report().sites][:3] == [
            "computed again",
            "values",
            "probabilities",
        ]
    assert compressor._steps.runtime.plans.traced == 1


def test_a_change_in_place_raises_in_a_replayed_step_too():
    def spoiling(x):
        y = F.gelu(x)
        x.mul_(factors.pop(0)) if factors[0] else factors.pop(0)
        return F.gelu(y + 1)

    factors, model = [None, None, 3], Apply(None, torch.randn(64, 64))
    model.forward = lambda: F.silu(spoiling(model.values[0] * 1) + 1)
    comet.attach(model, Policy())
    gradient(model), gradient(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(model)
