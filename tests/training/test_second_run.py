"""A recomputed block's second run repeats the first, or comet says that it does not."""

import contextvars
import copy
import dataclasses
import itertools
from collections import OrderedDict, UserDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointError

import comet
from comet.policies import FixedBound
from tests.training.gradients import flat_gradient, gradient, noise_between

pytestmark = pytest.mark.filterwarnings("ignore:comet.*(budget|a backward pass raised|gradient noise)")

SHAPE = 4, 64, 64
NAMED = r"comet: block 'blocks\.\d'"


class Layer(nn.Module):
    def __init__(self, function, inner):
        super().__init__()
        self.function, self.up, self.down = function, nn.Linear(64, inner), nn.Linear(inner, 64)

    def forward(self, *args):
        return self.function(self, *args)


class Net(nn.Module):
    def __init__(self, function, call=lambda block, x: block(x), inner=192):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.call = nn.Linear(64, 64), call
        self.blocks = nn.ModuleList(Layer(function, inner) for _ in range(2))

    def forward(self):
        x = self.first(torch.randn(SHAPE, dtype=self.first.weight.dtype))
        for block in self.blocks:
            x = self.call(block, x)
        return (x.float() - torch.randn(SHAPE)).square().mean()


def attach(model, is_exact=True):
    policy = FixedBound(abs_error=0) if is_exact else None
    return comet.attach(model, policy, budget=0, recompute="blocks", offload=False)


def mlp(layer, x, factor=1.0):
    return layer.down(F.gelu(layer.up(x) * factor))


def changing(function):
    """The model, and a loss whose backward pass finds `setting.is_on` false."""
    setting = SimpleNamespace(generator=torch.Generator().manual_seed(0))
    model = Net(lambda layer, x: function(layer, x, setting))

    def loss():
        setting.is_on = True
        result = model()
        setting.is_on = False
        return result

    return model, loss


def _reading(first, second, use=torch.mul):
    """The block reads a tensor that is replaced before backward."""
    return lambda layer, x, s: x + use(mlp(layer, x), first if s.is_on else second)


ONE_ROW = torch.ones(*SHAPE[:2], 1).index_put_((torch.tensor(1), torch.tensor(5)), torch.tensor(50.0))
SIGNS = torch.arange(64) % 2 * 2 - 1

FAULTS = {
    "a small gate": _reading(torch.tensor(0.01), torch.tensor(0.1)),
    "small signs": _reading(SIGNS / 100, -SIGNS / 100),
    "an integer": _reading(torch.tensor(1), torch.tensor(5)),
    **{f"{t}": _reading(SIGNS.to(t), SIGNS.flip(0).to(t)) for t in (torch.uint8, torch.int8, torch.int16)},
    "another parameter": _reading(nn.Parameter(torch.eye(64)), nn.Parameter(torch.eye(64) - 1), torch.matmul),
    "one row": lambda layer, x, s: x + mlp(layer, x, ONE_ROW ** (not s.is_on)),
    "a scale": lambda layer, x, s: x + mlp(layer, x, 0.6 if s.is_on else 1.0),
    "a branch that the input dominates": lambda layer, x, s: x + 1e-6 * mlp(layer, x, 1 + s.is_on),
    "a last gate": lambda layer, x, s: x + mlp(layer, x) * torch.tensor(1.0 + s.is_on),
    "a last mask": lambda layer, x, s: x + mlp(layer, x) * (torch.rand(SHAPE, generator=s.generator) > 0.2),
    "a last permutation": lambda layer, x, s: mlp(layer, x)[:, torch.randperm(64, generator=s.generator)],
    "another shape": lambda layer, x, s: x + mlp(layer, x if s.is_on else x[:1]),
    "fewer saves": lambda layer, x, s: mlp(layer, x).tanh() if s.is_on else mlp(layer, x),
    "an exception": lambda layer, x, s: mlp(layer, x, 1 / s.is_on),
}


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_block_that_does_not_repeat_is_named(fault, is_exact):
    model, loss = changing(FAULTS[fault])
    attach(model, is_exact)
    with pytest.raises(CheckpointError, match=f"{NAMED} did not repeat.*out of `recompute`"):
        loss().backward()


def test_the_first_steps_show_a_change_of_one_percent():
    model, loss = changing(lambda layer, x, s: x + mlp(layer, x, 1 + s.is_on / 100))
    comet.attach(model, budget=0, recompute="blocks")
    with pytest.raises(CheckpointError, match=NAMED):
        loss().backward()


def test_a_settled_step_is_checked_too():
    factors = [1.0]
    model = Net(lambda layer, x: x + mlp(layer, x, factors[-1]))
    compressor = comet.attach(model, budget=0, recompute="blocks")
    for _ in range(10):
        model().backward()
    loss = model()
    assert any(site["bound"] and "checkpoint.input" in site["readers"] for site in compressor.report().sites)
    factors.append(0.5)
    with pytest.raises(CheckpointError, match=NAMED):
        loss.backward()


def test_the_host_does_not_wait_for_a_block_and_still_raises_in_backward(late_host):
    model, loss = changing(FAULTS["a scale"])
    attach(model)
    result, waits = loss(), []
    before = late_host.waits
    model.first.weight.register_hook(lambda _: waits.append(late_host.waits))
    with pytest.raises(CheckpointError, match=NAMED):
        result.backward()
    assert waits == [before]


def _attention(layer, x, is_fused):
    q, k, v = layer.up(x).unflatten(-1, (3, 8, 8)).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q * 1e3, k, v) if is_fused else (q * 1e3 @ k.mT).softmax(-1) @ v
    return x + mlp(layer, y.transpose(1, 2).flatten(2) @ layer.up.weight[:64])


def _centred(x):
    return F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x)


class _Seeded(torch.autograd.Function):
    """Like a fused kernel, it saves a seed and a workspace that hold whatever the allocator left there."""

    @staticmethod
    def forward(ctx, x):
        rng = np.random.default_rng(next(_CALLS))
        ctx.save_for_backward(
            torch.tensor(rng.integers(2**62)), torch.tensor(rng.integers(256, size=999)).byte()
        )
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy if ctx.saved_tensors else None


_CALLS = itertools.count()

SOUND = {
    "a kernel's own buffers": lambda layer, x: mlp(layer, _Seeded.apply(x)),
    "a gate that is nearly shut": lambda layer, x: (
        x + layer.down(((h := layer.up(x)) - h.detach().mean() - 4.2 * h.detach().std()).relu())
    ),
    "gates and dropout": lambda layer, x: layer.down(F.dropout(layer.up(x).relu(), 0.3)),
    "means that cancel": lambda layer, x: mlp(layer, _centred(F.layer_norm(_centred(x), [64]))),
    "centred twice": lambda layer, x: mlp(layer, _centred(_centred(x))),
    "sharp attention": lambda layer, x: _attention(layer, x, False),
    "sharp fused attention": lambda layer, x: _attention(layer, x, True),
    "a fast sine": lambda layer, x: layer.down((300 * layer.up(x)).sin()),
    "tiny values": lambda layer, x: mlp(layer, x, 1e-30) * 1e-5,
    "overflow": lambda layer, x: mlp(layer, x, 3e38),
    "a median": lambda layer, x: mlp(layer, x - x.median(1, keepdim=True).values),
    "noise that is saved unwritten": lambda layer, x: layer.down(F.rrelu(layer.up(x), training=True)),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", SOUND)
def test_a_compressed_input_raises_no_false_alarm(name, precision):
    model = Net(SOUND[name]).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    compressor = comet.attach(model, FixedBound(rel_error=0.1), budget=0, recompute="blocks", offload=False)
    for step in range(2):
        gradient(model, autocast=torch.bfloat16 if precision == "autocast" else None, seed=step)
    assert any(site["bound"] and "checkpoint.input" in site["readers"] for site in compressor.report().sites)


def assert_plain_gradients(model, loss=lambda model: model()):
    twin = copy.deepcopy(model)
    compressor = attach(model)
    for step in range(3):
        for net in (model, twin):
            net.zero_grad()
            torch.manual_seed(step)
            loss(net).backward()
        assert noise_between(flat_gradient(model), flat_gradient(twin)) < 1e-10
        assert compressor.report().to_dict()["recomputed_bytes"]
    return twin


def test_the_second_run_has_the_first_ones_context_variables():
    factor = contextvars.ContextVar("factor", default=1.0)

    def call(block, x):
        token = factor.set(3.0)
        x = block(x)
        factor.reset(token)
        return x

    assert_plain_gradients(Net(lambda layer, x: mlp(layer, x, factor.get()), call))


def test_the_second_run_has_the_blocks_own_mappings_as_they_were():
    def call(block, x):
        block.up.scales["adapter"][0] *= 2
        x = block(x)
        block.up.scales["adapter"][0] /= 2
        return x

    model = Net(lambda layer, x: mlp(layer, x, layer.up.scales["adapter"][0]), call)
    for block in model.blocks:
        block.up.scales = OrderedDict(adapter=[1.0])
    assert_plain_gradients(model)


def _with_penalty(layer, x, penalties):
    penalties.append((h := mlp(layer, x)).square().mean())
    return x + h.tanh()


def _penalised(model, penalties):
    loss = model() + sum(penalties)
    penalties.clear()
    return loss


@pytest.mark.parametrize("kind", [list, deque])
def test_the_second_run_adds_nothing_to_a_blocks_own_list(kind):
    model = Net(lambda layer, x: _with_penalty(layer, x, layer.found["penalties"]))
    model.penalties = kind()
    for block in model.blocks:
        block.found = {"penalties": model.penalties}
    assert_plain_gradients(model, lambda net: _penalised(net, net.penalties))
    assert not model.penalties and model.blocks[0].found["penalties"] is model.penalties


def test_the_second_run_leaves_a_blocks_own_tensors_and_records_alone():
    def function(layer, x):
        layer.record.calls += 1
        layer.count.add_(1)
        layer.total.add_(x.detach())
        return mlp(layer, x, layer.record.calls * layer.count)

    model = Net(function)
    for block in model.blocks:
        block.record, block.count, block.total = SimpleNamespace(calls=0), torch.zeros(()), torch.zeros(SHAPE)
    twin = assert_plain_gradients(model)
    assert torch.equal(model.blocks[1].total, twin.blocks[1].total)


def test_a_loss_on_what_the_second_run_has_left_elsewhere_is_refused():
    penalties = []
    model = Net(lambda layer, x: _with_penalty(layer, x, penalties))
    attach(model)
    _penalised(model, penalties).backward()
    with pytest.raises(CheckpointError, match=f"{NAMED} stores a tensor"):
        _penalised(model, penalties).backward()


def test_a_block_may_take_a_gradient_itself():
    def function(layer, x):
        (force,) = torch.autograd.grad(mlp(layer, x).sum(), x, create_graph=True)
        return x + force.tanh()

    model = Net(function)
    assert_plain_gradients(model)


def test_a_block_may_be_exact_throughout():
    assert_plain_gradients(Net(comet.exact()(mlp)))


def test_one_tensor_in_two_arguments_is_one_in_the_second_run():
    model = Net(lambda layer, x, y: mlp(layer, x, 1 + (x is y)), lambda block, x: block(x, x))
    assert_plain_gradients(model)


class Plain:
    def __init__(self, h):
        self.h = h


class Slotted:
    __slots__ = ("__h", "unset")
    h = property(lambda self: self.__h)

    def __init__(self, h):
        self.__h = h


class Both(OrderedDict):
    """Its items are attributes too, as those of transformers' outputs are."""

    def __init__(self, h=None):
        super().__init__(h=h)
        self.h = h


HOLDERS = {
    "dataclass": (dataclasses.make_dataclass("State", ["h"]), None),
    "frozen": (dataclasses.make_dataclass("State", ["h"], frozen=True, slots=True), None),
    "namedtuple": (namedtuple("State", ["h"]), None),
    "object": (Plain, None),
    "slots": (Slotted, None),
    "items and attributes": (Both, None),
    "OrderedDict": (lambda h: OrderedDict(h=h), lambda state: state["h"]),
    "UserDict": (lambda h: UserDict(h=h), lambda state: state["h"]),
    "nested": (lambda h: SimpleNamespace(all=[Plain(deque([h]))]), lambda state: state.all[0].h[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_inputs_within_objects_are_compressed_and_counted(holder):
    wrap, read = HOLDERS[holder]
    read, storages = read or (lambda state: state.h), []

    def call(block, x):
        storages.append(StorageWeakRef(x.untyped_storage()))
        return read(block(wrap(x)))

    model = Net(lambda layer, state: wrap(read(state) + mlp(layer, read(state))), call)
    exact = gradient(model)
    compressor = attach(model, is_exact=False)
    model.zero_grad()
    torch.manual_seed(1)
    loss = model()
    assert all(storage.expired() for storage in storages)
    inputs = [site for site in compressor.report().sites if site["readers"] == ["checkpoint.input"]]
    assert [site["form"] for site in inputs] == ["values"] * 2
    loss.backward()
    assert noise_between(flat_gradient(model), exact) < 0.05


def test_a_block_may_update_the_object_that_it_is_given():
    def function(layer, state):
        state["h"] = 2 * mlp(layer, state["h"])
        state["depth"] += 1

    def call(block, x):
        block(state := OrderedDict(h=x, depth=0))
        return state["h"] * state["depth"]

    assert_plain_gradients(Net(function, call))
