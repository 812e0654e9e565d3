"""`recompute=`: as few blocks as fit are checkpointed, and nothing but the memory shows it."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies import FixedBound
from tests.integrations.common import Block, comet_warnings, conv_block, mlp_block
from tests.training.gradients import flat_gradient, gradient, live_bytes, noise_between
from tests.training.test_budget import SLACK, Tower, held_by_step, plain_bytes

pytestmark = [pytest.mark.filterwarnings("ignore:comet.*budget"), pytest.mark.usefixtures("without_tier")]


def recomputed(compressor):
    return [site["module"] for site in compressor.report().sites if site["form"] == "checkpointed"]


class Net(nn.Module):
    def __init__(self, block, shape, call=lambda block, x: block(x)):
        super().__init__()
        self.scale, self.blocks = (
            nn.Parameter(torch.ones(shape[-1])),
            nn.ModuleList(block() for _ in range(3)),
        )
        self.x, self.call = torch.randn(shape), call

    def forward(self):
        x = self.x * self.scale
        for block in self.blocks:
            x = self.call(block, x)
        return (x.float() - self.x).square().mean()


class Keywords(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, *, hidden, options, use_reentrant, debug=None):
        return super().forward(hidden * options["factor"]).tanh() * use_reentrant + options["shift"][0]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 4), nn.ModuleList(mlp_block() for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == index)
            x = x.index_add(0, rows, expert(x[rows]) * weights[rows, None])
        return x


class Stateful(nn.Linear):
    """It counts its calls, draws from Python's generator, and keeps a running mean that it uses."""

    def __init__(self):
        super().__init__(64, 64)
        self.calls = 0
        self.register_buffer("mean", torch.zeros(64))

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return (super().forward(x - self.mean) * random.uniform(0.5, 1.5) * (1 + self.calls % 2)).tanh()


class Seeded(nn.Linear):
    """It has a generator of its own, and keeps a result for logging."""

    def __init__(self):
        super().__init__(64, 64)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        y = (super().forward(x) * torch.rand(x.shape, generator=self.generator)).tanh()
        self.rms = y.square().mean()
        return y


class Counted(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, pair, state):
        state.position.add_(1)
        return (super().forward(pair[0] * state.position) + pair[1]).tanh()


def _under_passing_settings(block, x):
    with block[1].register_forward_hook(lambda _, args, y: 2 * y), sdpa_kernel(SDPBackend.MATH):
        block[0].requires_grad_(False)
        x = block(x)
        block[0].requires_grad_(True)
    return x


def _by_keyword(block, x):
    return block(hidden=x, options={"factor": 0.5, "shift": [x]}, use_reentrant=2.0, debug="any")


NETS = {
    "dropout": lambda: Net(lambda: nn.Sequential(mlp_block(), nn.Dropout(0.3), nn.Tanh()), (256, 64)),
    "batch norm": lambda: Net(conv_block, (8, 8, 16, 16)),
    "keywords": lambda: Net(Keywords, (256, 64), _by_keyword),
    "experts": lambda: Net(Routed, (512, 64)),
    "state": lambda: Net(Stateful, (256, 64)),
    "in place": lambda: Net(lambda: nn.Sequential(nn.ReLU(inplace=True), mlp_block()), (256, 64)),
    "spectral norm": lambda: Net(
        lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), nn.GELU()),
        (256, 64),
    ),
    "generator": lambda: Net(Seeded, (256, 64)),
    "counter": lambda: Net(
        Counted, (256, 64), lambda block, x: block((x, x * 2), SimpleNamespace(position=torch.ones(())))
    ),
    "settings": lambda: Net(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), Block()),
        (2, 64, 64),
        _under_passing_settings,
    ),
    "twice": lambda: Net(mlp_block, (256, 64), lambda block, x: block(block(x) + x)),
}


@pytest.mark.parametrize(
    ("name", "autocast"), [*[(name, None) for name in NETS], ("dropout", torch.bfloat16)]
)
def test_a_block_runs_again_as_it_ran_and_leaves_no_trace(name, autocast):
    model = NETS[name]()
    twin = copy.deepcopy(model)
    compressor = comet.attach(model, FixedBound(abs_error=0), budget=0, recompute="blocks")
    for step in range(3):
        results = []
        for net in (model, twin):
            random.seed(step)
            results.append((gradient(net, autocast=autocast, seed=step), random.random(), torch.rand(1)))
        assert noise_between(results[0][0], results[1][0]) < (1e-4 if autocast else 1e-10)
        assert results[0][1:] == results[1][1:]
        assert all(map(torch.equal, model.buffers(), twin.buffers()))
        assert getattr(model.blocks[0], "calls", 0) == getattr(twin.blocks[0], "calls", 0)
        if step == 0:
            assert set(recomputed(compressor)) == {"blocks.0", "blocks.1", "blocks.2"}


@pytest.mark.parametrize("name", NETS)
def test_with_compressed_inputs_the_noise_holds(name):
    model = NETS[name]()
    twin = copy.deepcopy(model)
    comet.attach(model, budget=0, recompute=model.blocks)
    for step in range(4):
        gradients = []
        for net in (model, twin):
            random.seed(step)
            gradients.append(gradient(net, seed=step))
        assert noise_between(*gradients) < 0.1


def test_it_takes_as_few_blocks_as_fit():
    model = Tower(8)
    exact, raw = gradient(model), plain_bytes(model)
    counts = []
    for share in (0.5, 0.055, 0.025):
        compressor = comet.attach(model, budget=int(share * raw), recompute="layers.*")
        counts.append([])
        for _ in range(8):
            assert held_by_step(model) <= (share + SLACK) * raw
            counts[-1].append(len(recomputed(compressor)))
        assert compressor.report().stored_bytes <= share * raw
        assert noise_between(flat_gradient(model), exact) < 0.1
        compressor.detach()
    ample, middling, tight = counts
    assert middling == sorted(middling, reverse=True) and len(set(middling)) > 3  # as the bounds settle
    assert ample[-1] == 0 and middling[-1] < 4 and tight[-1] == 8


def test_a_block_that_cannot_be_compressed_is_not_released_into_too_little_room():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.repeat(1, 16))
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient + 0 * ctx.saved_tensors[0].mean()

    class Layer(nn.Linear):
        def forward(self, x):
            return Opaque.apply(super().forward(x))

    model = Net(lambda: Layer(64, 64), (512, 64))
    gradient(model)
    raw = plain_bytes(model)
    comet.attach(model, budget=int(0.25 * raw), recompute="blocks")
    assert max(held_by_step(model) for _ in range(6)) <= (0.25 + SLACK) * raw


def test_the_warning_says_if_the_blocks_may_hold_less_without_checkpoints():
    def notes(recomputes):
        layers = [nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)) for _ in range(8)]
        compressor = comet.ActivationCompressor(
            nn.ModuleList(layers), budget=750_000, recompute=layers * recomputes, seed=0
        )
        for _ in range(6):
            with compressor:
                x = torch.randn(768, 128)
                for layer in layers:
                    x = x + layer(x)
            x.square().mean().backward()
        return " ".join(compressor.report().to_dict()["notes"])

    with comet_warnings():
        assert "save only 4.0 times their inputs" in notes(True)
        assert "budget" not in notes(False)


def test_a_longer_sequence_takes_more_blocks():
    model = Tower(8)
    gradient(model)
    raw = plain_bytes(model, 1024)
    compressor = comet.attach(model, budget=int(0.04 * raw), recompute="layers.*")
    for _ in range(10):
        gradient(model, 64)
    assert not recomputed(compressor)
    assert held_by_step(model, (1024,)) <= (0.04 + SLACK) * raw
    assert recomputed(compressor)


def test_with_room_for_everything_the_gradient_is_the_plain_one():
    model = Tower(3)
    exact = gradient(model)
    compressor = comet.attach(model, budget="1GiB", recompute="layers.*")
    for _ in range(3):
        assert torch.equal(gradient(model), exact)
    assert not recomputed(compressor)


def test_detach_leaves_the_model_as_it_was():
    model = Tower(2)
    exact, before = gradient(model), [dict(vars(module)) for module in model.modules()]
    compressor = comet.attach(model, budget=0, recompute="layers.*")
    loss = model()
    compressor.detach()
    model.zero_grad()
    loss.backward()
    assert 0 < noise_between(flat_gradient(model), exact) < 0.1
    assert [dict(vars(module)) for module in model.modules()] == before
    assert torch.equal(gradient(model), exact)


def test_a_parameter_that_changes_before_backward_raises():
    model = Tower(2)
    comet.attach(model, budget=0, recompute="layers.*")
    loss = model()
    with torch.no_grad():
        model.layers[0].up.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


def test_a_result_that_a_block_keeps_does_not_keep_earlier_steps_alive():
    model = NETS["generator"]()
    comet.attach(model, FixedBound(abs_error=0), budget=0, recompute="blocks")
    sizes = [(gradient(model), live_bytes())[1] for _ in range(6)]
    assert sizes[5] <= sizes[2]


def test_inputs_in_a_tuple_are_compressed_and_counted():
    model = NETS["counter"]()
    compressor = comet.attach(model, budget=0, recompute="blocks")
    gradient(model)
    inputs = [site for site in compressor.report().sites if site["readers"] == ["checkpoint.input"]]
    assert [site["form"] for site in inputs] == ["values"] * 6


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: SimpleNamespace(values=x)])
def test_a_block_that_changes_a_later_argument_in_place_is_refused(wrap):
    class Adds(nn.Linear):
        def forward(self, x, total):
            (total if isinstance(total, torch.Tensor) else total.values).add_(x)
            return super().forward(x)

    model = Net(lambda: Adds(64, 64), (256, 64), lambda block, x: block(x, wrap(x * 2)))
    comet.attach(model, budget=0, recompute="blocks")
    with pytest.raises(ValueError, match="Adds changes one of its arguments in place"):
        model()


def test_an_excluded_block_has_an_exact_gradient():
    model = Net(mlp_block, (256, 64))
    gradient(model)
    exact = flat_gradient(model.blocks[2])
    comet.attach(model, budget=0, recompute="blocks", exclude=["blocks.2"])
    gradient(model)
    assert noise_between(flat_gradient(model.blocks[2]), exact) < 0.01


def test_blocks_that_the_user_checkpoints_are_left_alone_and_the_warning_says_so():
    model = Net(mlp_block, (256, 64), lambda block, x: checkpoint(block, x, use_reentrant=False))
    exact = gradient(model)
    with comet_warnings() as warned:
        compressor = comet.attach(model, budget=0, recompute="blocks")
        assert noise_between(gradient(model), exact) < 0.1
    assert not recomputed(compressor)
    assert len(warned) == 1
    assert "No block in `recompute` could be checkpointed" in warned[0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"recompute": "layers.*"}, ValueError, "only to meet a budget"),
        ({"recompute": "decoder.*", "budget": 1}, ValueError, "decoder"),
        ({"recompute": [nn.Linear(1, 1)], "budget": 1}, ValueError, "not part of the model"),
        ({"recompute": [F.relu], "budget": 1}, TypeError, "recompute"),
        ({"recompute": 3, "budget": 1}, TypeError, "recompute"),
    ],
)
def test_wrong_blocks_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        comet.attach(Tower(1), **options)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(ValueError, match="names no block within the model"):
        comet.attach(model := nn.Linear(4, 4), budget=1, recompute=[model])


def test_a_budget_that_recomputing_cannot_meet_says_that_nothing_is_left():
    comet.attach(model := Tower(2), budget=0, recompute="layers.*")
    with comet_warnings() as warned:
        gradient(model)
    assert ["is checkpointed already" in message for message in warned] == [True]


def test_true_finds_the_repeated_blocks():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mixture = nn.LayerNorm(2), nn.Module()
            self.mixture.gate, self.mixture.experts = (
                nn.Linear(2, 2),
                nn.ModuleList(layer() for _ in range(4)),
            )

    def layer():
        return nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))

    def found(model):
        return [block.name for block in comet.attach(model, budget=1, recompute=True)._steps.budget.blocks]

    assert found(nn.ModuleDict({"head": nn.Linear(2, 2), "layers": nn.ModuleList([Block(), Block()])})) == [
        "layers.0",
        "layers.1",
    ]
    stages = nn.Sequential(nn.Linear(2, 2), *(nn.Sequential(Block(), Block()) for _ in range(2)))
    assert found(stages) == ["1.0", "1.1", "2.0", "2.1"]
    with pytest.raises(ValueError, match="recompute=True found no repeated"):
        found(layer())
