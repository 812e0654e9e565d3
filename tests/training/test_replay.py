"""A replayed step gives what tracing it would, whatever has changed since the graph was searched."""

import copy
import gc
import itertools
import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies.base import Policy
from comet.training import steps
from tests.training import models
from tests.training.gradients import Apply, Wrapped, forms, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")


def searches(compressor):
    return compressor._steps.searches


class Twins:
    """One model may replay. Its twin traces every step, with the same seeds, and a third is plain."""

    def __init__(self, model, **options):
        self.models = [model, copy.deepcopy(model), copy.deepcopy(model)]
        self.compressor, self.tracing = (
            comet.attach(m, Policy(), seed=0, **options) for m in self.models[:2]
        )

    def step(self, *inputs, **options):
        """Returns whether it was replayed."""
        self.tracing._steps._replays, before = math.inf, searches(self.compressor)
        ours, traced, exact = (gradient(model, *inputs, **options) for model in self.models)
        assert torch.equal(ours, traced)
        assert noise_between(ours, exact) < 0.15
        reports = [c.report() for c in (self.compressor, self.tracing)]
        sites = [{(s["name"], s["form"], s["bound"], s["raw_bytes"]) for s in r.sites} for r in reports]
        assert sites[0] == sites[1]
        return searches(self.compressor) == before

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
def test_every_step_after_the_second_is_replayed(build, autocast):
    twins = Twins(build())
    assert [twins.step(seed, autocast=autocast) for seed in range(4)] == [False, False, True, True]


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
    replayed = [twins.step(function) for function in (one, one, one, other, other, other, other, one, other)]
    assert (replayed[2] and replayed[6]) or name == "a checkpoint"


def test_memory_that_is_freed_in_place_is_not_read_in_a_replayed_step():
    def freeing(x, other):
        y, kept, storage = x.abs(), x.detach().clone(), x.untyped_storage()
        storage.resize_(0 if other else kept.nbytes)
        return y, lambda: other and storage.resize_(kept.nbytes).copy_(kept.untyped_storage()) is None

    twins, (keeps, frees) = Twins(Branching()), either(freeing)
    assert [twins.step(function) for function in (keeps, keeps, keeps, frees)][2]


@pytest.mark.parametrize("kind", ["negated", "without memory"])
def test_a_replayed_step_does_not_encode_memory_that_is_not_the_values(kind):
    def function(x, other):
        factor = torch.randn(64, 64)
        if other:
            factor = factor._neg_view() if kind == "negated" else torch._efficientzerotensor(64, 64)
        return x + x * factor

    model, (usual, odd) = Branching(), either(function)
    exact, compressor = gradient(model, odd), comet.attach(model, Policy())
    assert noise_between([gradient(model, each) for each in (usual, usual, usual, odd)][-1], exact) < 0.05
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
    assert noise_between([gradient(model, each) for each in (one, one, one, two)][-1], exact) < 0.05


def test_memory_that_numpy_shares_stays_exact_in_a_replayed_step():
    def function(x, is_shared):
        nodes.append((y := F.silu(x)).grad_fn)
        arrays.append(x.detach().numpy() if is_shared else x.detach().clone().numpy())
        return y

    nodes, arrays, model = [], [], Branching()
    comet.attach(model, Policy())
    for is_shared in (False, False, False, True):
        model(partial(function, is_shared=is_shared))
        assert (nodes[-1]._saved_self.detach().numpy() == arrays[-1]).all() == is_shared


def test_a_logarithm_in_place_of_gelu_gets_exact_values():
    twins = Twins(Branching())
    for function in (*[by_name("gelu")] * 3, by_name("log")):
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
        assert [twins.step() for _ in range(4)][-1]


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
def test_stochastic_depth(exclude):
    twins = Twins(Deep(), exclude=exclude)
    patterns = list(itertools.product([True, False], repeat=4))
    for kept in patterns + patterns[::-1] + patterns:
        twins.step(kept)
    assert all(twins.step(kept) for kept in patterns)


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
    assert all([twins.step(list(each)) for each in counts * 3][-len(counts) :])


def test_an_expert_that_gets_few_tokens_keeps_them_exact():
    model = Routed()
    exact = gradient(model, [3, 64, 64])
    compressor = comet.attach(model, Policy())
    gradient(model, [64, 64, 64])
    assert 0 < noise_between(gradient(model, [3, 64, 64]), exact) < 0.1
    assert {site["form"] for site in compressor.report().sites if site["shape"] == [3, 64]} <= {
        "exact",
        "computed again",
    }


@pytest.mark.parametrize("fail_at", [0, 2])
def test_an_exception_halfway(fail_at):
    twins = Twins(Deep())
    twins.step(), twins.step()
    before = live_bytes()
    for model in twins.models:
        with pytest.raises(KeyError):
            model(fail_at=fail_at)
    assert live_bytes() <= before
    assert twins.step()


def test_a_new_batch_size_needs_no_search():
    for model, sizes in ((models.Cnn(), (16, 16, 9, 33, 12)), (models.Transformer(), (4, 4, 2, 7, 3))):
        twins = Twins(model)
        assert [twins.step(0, size) for size in sizes] == [False, False, True, True, True]


def test_a_new_sequence_length_needs_no_search():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    compressor = comet.attach(model, Policy())
    for length in (40, 40, 77, 100, 33):
        tokens = torch.randint(64, (2, length))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert searches(compressor) == 2


def test_tensors_that_were_held_in_the_first_steps_are_encoded_early_later():
    model = nn.Sequential(*[m for _ in range(40) for m in (nn.Linear(64, 64), nn.ReLU())])
    x, held, _ = torch.randn(64, 64), [], comet.attach(model, Policy())
    hooks = [layer.register_forward_hook(lambda _, inputs, output: held.append(output)) for layer in model]
    gradient(model, x), gradient(model, x)
    for hook in hooks:
        hook.remove()
    model[1].register_forward_hook(
        lambda _, inputs, output: held.append(weakref.ref(output.untyped_storage()))
    )
    model[-1].register_forward_hook(lambda *_: held.append(held[-1]() is None))
    gradient(model, x)
    assert held[-1] is True


def test_a_parameter_in_place_of_an_activation_stays_exact():
    model = Apply(None, *torch.randn(2, 64, 64))
    model.forward = lambda copied: torch.mm(
        F.relu(model.values[0]), (model.values[1] * 1 if copied else model.values[1]).T
    )
    comet.attach(model, Policy())
    for copied in (True, True, True, False):
        saved = model(copied).grad_fn._saved_mat2
        assert torch.equal(saved, model.values[1].T) != copied


def test_a_graph_that_is_dropped_during_a_replay_is_freed_without_the_collector():
    alive = []

    def with_teacher(x):
        hidden = x * 2
        teacher, marker = (hidden.log1p() * hidden).sin().detach(), weakref.ref(hidden.untyped_storage())
        del hidden
        result = x + teacher
        for _ in range(24):
            result = F.gelu(result)
        alive.append(marker() is not None)
        return result

    model = Apply(with_teacher, torch.rand(64, 64))
    compressor = comet.attach(model, Policy())
    gc.disable()
    try:
        for _ in range(3):
            gradient(model)
    finally:
        gc.enable()
    assert (alive, searches(compressor)) == ([False] * 3, 2)


def test_the_graph_is_searched_again_now_and_then(monkeypatch):
    monkeypatch.setattr(steps, "_MOST_REPLAYS", 3)
    twins = Twins(Deep())
    assert [twins.step() for _ in range(6)] == [False, False, True, True, False, True]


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
    assert searches(compressor) == 2


def test_a_change_in_place_raises_in_a_replayed_step_too():
    def spoiling(x):
        y = F.gelu(x)
        x.mul_(factors.pop(0)) if factors[0] else factors.pop(0)
        return F.gelu(y + 1)

    factors, model = [None, None, None, 3], Apply(None, torch.randn(64, 64))
    model.forward = lambda: F.silu(spoiling(model.values[0] * 1) + 1)
    comet.attach(model, Policy())
    gradient(model), gradient(model), gradient(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(model)
