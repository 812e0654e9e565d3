"""Compiled graphs in which a saved tensor looks harmless, and is not.

They go through Inductor's decompositions and partitioner, and are then interpreted, so no C++ is compiled.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies import ACGC
from tests.integrations.common import noise
from tests.integrations.test_whole_model import fresh_compiler  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore:comet. .*compiled as a whole"),
    pytest.mark.usefixtures("without_tier"),
]


def interpreted(graph, inputs):
    return compile_fx(graph, inputs, inner_compile=lambda module, *_, **__: make_boxed_func(module.forward))


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(64, 64), nn.Linear(64, 64)
        self.kernel = nn.Parameter(torch.randn(32, 32 * 3) / 10)
        self.register_buffer("queue", torch.randn(64, 64))

    def forward(self, x):
        return self.function(self, x)


def first_noise(function, x, between=lambda model: None, policy=None, worst_of="", **options):
    """The worst weight's, of the model or of one of its layers."""
    plain = Model(function)
    model, gradients = copy.deepcopy(plain), []
    comet.attach(model, policy)
    for each in (plain, model):
        y = torch.compile(each, backend=interpreted, **options)(x)
        between(each)
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))
        gradients.append(
            [p.grad for p in each.get_submodule(worst_of).parameters() if p.grad is not None and p.ndim > 1]
        )
    return max(noise(lossy, exact) for exact, lossy in zip(*gradients, strict=True))


def weighted_mean(model, x):
    weights = (4 * model.a(x)).exp()
    return (weights * model.b(x)).cumsum(1) / weights.cumsum(1)


@pytest.mark.parametrize(
    "function",
    [weighted_mean, lambda model, x: ((6 * model.a(x)).exp() @ (torch.eye(64) + 1e-3)).log()],
    ids=["ratio", "log of exp"],
)
def test_values_that_span_many_scales(function):
    assert first_noise(function, torch.randn(8, 32, 64)) < 0.1


@pytest.mark.parametrize("after", [lambda d: (50 * d).sigmoid(), torch.square], ids=["sigmoid", "square"])
def test_a_difference_of_two_slices(after):
    def function(model, x):
        h = model.a(x)
        return after(h[:, 1:] - h[:, :-1]) + 0 * model.b(h)[:, 1:]

    assert first_noise(function, torch.randn(8, 1, 64) + 0.01 * torch.randn(8, 32, 64)) < 0.01


@pytest.mark.parametrize(("sign", "combine"), [(1, torch.sub), (-1, torch.add)])
def test_a_small_difference_of_two_saved_tensors_is_not_derived_from_them(sign, combine):
    def function(model, x):
        h, near = (F.linear(each, model.a.weight) for each in (x, sign * (x + 1e-3 * x.roll(1, 0))))
        return model.b(combine(h, near)) + F.gelu(h) + F.gelu(near)

    assert first_noise(function, torch.randn(256, 64), worst_of="b") < 0.1


def stored_forms(function):
    compressor = comet.attach(model := Model(function))
    torch.compile(model, backend=interpreted)(torch.randn(256, 64)).sum().backward()
    return [site["form"] for site in compressor.report().sites]


@pytest.mark.parametrize(("length", "derived"), [(4, 1), (40, 0)])
def test_only_a_short_chain_is_derived(length, derived):
    def function(model, x):
        y = h = model.a(x)
        for _ in range(length):
            y = 1.01 * y
        return model.b(y) + F.gelu(h)

    assert stored_forms(function).count("computed again") == derived


@pytest.mark.parametrize(("is_checkpointed", "masks"), [(False, 1), (True, 0)])
def test_no_gate_is_saved_from_behind_a_checkpointed_product(is_checkpointed, masks):
    def function(model, x):
        def block(h):
            return F.hardtanh(model.b(h))

        h = model.a(x)
        return checkpoint(block, h, use_reentrant=False) if is_checkpointed else block(h)

    assert stored_forms(function).count("lossless") == masks


@torch.library.custom_op("comet_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    return x.clone()


CALLS = []
counted.register_fake(torch.empty_like)
counted.register_autograd(lambda _, gradient: counted(gradient))


def test_probes_do_not_repeat_a_compiled_graph_with_an_op_of_another_library():
    compressor = comet.attach(model := Model(lambda model, x: model.b(counted(F.gelu(model.a(x))))))
    compiled = torch.compile(model, backend=interpreted)
    CALLS.clear()
    for _ in range(4):
        compiled(torch.randn(256, 64)).sum().backward()
    assert len(CALLS) == 2 * 4
    assert "comet_tests::counted" in " ".join(compressor.report().to_dict()["notes"])


def centred(model, x):
    h = model.a(x)
    return model.b(h - model.queue[0]) + F.gelu(h)


def against_a_queue(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.a(x) @ model.queue.clone()


@pytest.mark.parametrize("function", [centred, against_a_queue])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_that_changes_before_backward(function, through_data):
    def change(model):
        (model.queue.data if through_data else model.queue).add_(3)

    assert first_noise(function, torch.randn(256, 64), change) < 0.1


def test_a_frozen_weight_is_still_cast_again():
    model = Model(lambda model, x: model.b(model.a(x)))
    model.b.requires_grad_(False)
    compressor = comet.attach(model)
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(model, backend=interpreted)(torch.randn(256, 64)).sum().backward()
    assert "cast again" in [site["form"] for site in compressor.report().sites]


def test_a_graph_whose_saves_are_read_only_for_their_shape():
    def function(model, x):
        h = model.a(x)
        torch._dynamo.graph_break()
        return F.avg_pool2d(h, 2)

    assert first_noise(function, torch.randn(8, 32, 64)) < 0.1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_with_a_flat_weight_and_a_padding_from_the_length(dynamic):
    def function(model, x):
        return F.conv1d(F.gelu(model.a(x)), model.kernel.view(32, 32, 3), padding=x.shape[0] // 4)

    assert first_noise(function, torch.randn(8, 32, 64), policy=ACGC(), dynamic=dynamic) < 0.1
