"""Set-ups in which nothing can be compressed. Training stays correct, and one message says what to do."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap

import comet
from tests.conftest import needs_gpu
from tests.integrations.common import (
    comet_warnings,
    flat_gradient,
    gradient,
    loss_of,
    mlp_block,
    noise,
    stack,
    twins,
)

pytestmark = pytest.mark.usefixtures("without_tier")


def test_torch_func_around_the_model():
    (model, plain), x = twins(stack(mlp_block)), torch.randn(128, 64)
    compressor = comet.attach(model)
    with comet_warnings() as messages:
        for _ in range(2):
            found = grad(lambda p: loss_of(functional_call(model, p, x)))(dict(model.named_parameters()))
    assert noise(torch.cat([g.detach().flatten() for g in found.values()]), gradient(plain, x)) < 1e-12
    assert len(messages) == 1
    assert "torch.func" in messages[0]
    gradient(model, x)
    assert compressor.report().ratio > 5


class Derivative(nn.Module):
    def __init__(self, guard):
        super().__init__()
        self.field, self.head, self.guard = (
            nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)),
            mlp_block(),
            guard,
        )

    def forward(self, x):
        with self.guard():
            jacobians = vmap(jacrev(self.field))(x)
        return self.head(jacobians.flatten(1))


@pytest.mark.parametrize("guard", [torch.enable_grad, comet.exact])
def test_torch_func_runs_within_the_model(guard):
    (model, plain), x = twins(Derivative(guard)), torch.randn(128, 8)
    compressor = comet.attach(model)
    for _ in range(4):
        for m in (model, plain):
            m.zero_grad()
            loss_of(m(x)).backward()
        for layer in ("field.0", "head.2"):
            assert 0 < noise(*(m.get_submodule(layer).weight.grad for m in (model, plain))) < 0.3
    assert "values" in {site["form"] for site in compressor.report().sites}


def test_torch_func_runs_within_a_compiled_part_of_the_model():
    (model := Derivative(torch.enable_grad)).field[2].bias.requires_grad_(False)
    (model, plain), x = twins(model), torch.randn(128, 8)
    model.forward = partial(torch.compile(Derivative.forward, backend="eager"), model)
    comet.attach(outer := nn.Sequential(model))
    assert noise(gradient(outer, x), gradient(plain, x)) < 0.1


def test_a_transform_that_raises_leaves_the_hooks_in_place_and_torch_as_it_was():
    class Failing(nn.Sequential):
        def forward(self, x):
            with pytest.raises(ZeroDivisionError):
                grad(lambda x: 1 / 0)(x)
            return super().forward(x)

    before = dict(vars(torch._C._autograd))
    compressor = comet.attach(model := Failing(mlp_block()))
    model(torch.randn(128, 64))
    assert compressor.report().ratio > 5 and vars(torch._C._autograd) == before


def test_a_recomputed_block_that_calls_torch_func_is_an_error_that_says_what_to_do():
    comet.attach(model := nn.Sequential(Derivative(torch.enable_grad)), budget=1, recompute="0")
    with pytest.raises(RuntimeError, match="leave that block out"):
        model(torch.randn(128, 8))


def test_a_tensor_that_the_codec_does_not_take_is_counted_and_named():
    class Subclass(torch.Tensor):
        pass

    compressor = comet.attach(model := mlp_block())
    model(torch.randn(128, 64).as_subclass(Subclass))
    (site,) = (
        site for site in compressor.report().sites if site["reason"] == "the codec does not take a Subclass"
    )
    assert site["stored_bytes"] == site["raw_bytes"] == 2 * 128 * 128 * 4


def test_a_module_that_is_no_part_of_the_model_goes_by_its_callers_name():
    class Wrapping(nn.Linear):
        def forward(self, x):
            return nn.GELU()(super().forward(x))

    compressor = comet.attach(model := nn.Sequential(Wrapping(64, 64), nn.Linear(64, 64)))
    model(torch.randn(128, 64))
    assert {site["module"] for site in compressor.report().sites} == {"0", "1"}


def test_the_report_counts_what_exact_keeps():
    model = stack(mlp_block)
    model[1].forward = comet.exact()(model[1].forward)
    compressor = comet.attach(model)
    model(torch.randn(128, 64))
    kept = [site["module"] for site in compressor.report().sites if site["reason"] == "it is excluded"]
    assert sorted(kept) == ["1.0", "1.1", "1.2"]


def test_a_simulated_graph_capture(monkeypatch):
    (model, plain), x = twins(stack(mlp_block)), torch.randn(128, 64)
    compressor = comet.attach(model)
    with comet_warnings() as messages, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr("comet.training.compressor.is_capturing", lambda device: True)
        for _ in range(2):
            assert torch.equal(gradient(model, x), gradient(plain, x))
    assert len(messages) == 1
    assert "CUDA graph" in messages[0]
    gradient(model, x)
    assert compressor.report().ratio > 5


@needs_gpu
def test_a_captured_step_replays():
    (model, plain), x = twins(stack(mlp_block).cuda()), torch.randn(128, 64, device="cuda")
    comet.attach(model)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            model(x).square().mean().backward()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with comet_warnings() as messages, torch.cuda.graph(graph):
        model(x).square().mean().backward()
    x.normal_()
    graph.replay()
    plain(x).square().mean().backward()
    for found, exact in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, exact.grad)
    assert len(messages) == 1


@pytest.mark.parametrize("where", ["around", "within"])
def test_jvp_trains_correctly(where):
    class Slope(nn.Sequential):
        def forward(self, x):
            return sum(torch.func.jvp(self[0], (x,), (x.flip(0),)))

    inner, x = stack(mlp_block), torch.randn(128, 64)
    model, plain = twins(Slope(inner))
    comet.attach(inner if where == "around" else model)
    with comet_warnings() as messages:
        for _ in range(3):
            assert noise(gradient(model, x), gradient(plain, x)) < 0.05
    assert ["jvp" in message for message in messages] == [True] * (where == "around")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_jit_trace():
    model, x = mlp_block(), torch.randn(128, 64)
    comet.attach(model)
    with comet_warnings() as messages:
        assert torch.equal(torch.jit.trace(model, x, check_trace=False)(x), model(x))
    assert "jit.trace" in messages[0]


def test_batched_gradients():
    (model, plain), x, rows = twins(stack(mlp_block)), torch.randn(128, 64), torch.randn(3, 128, 64)
    comet.attach(model)
    for _ in range(4):
        found = [
            torch.autograd.grad(m(x), m[0][0].weight, rows, is_grads_batched=True) for m in (model, plain)
        ]
        assert 0 < noise(found[0][0], found[1][0]) < 0.1


@pytest.mark.parametrize("in_place", [True, False])
def test_compiling_the_whole_model_after_some_steps_is_told(in_place):
    model, x = mlp_block(), torch.randn(128, 64)
    compressor = comet.attach(model)
    gradient(model, x)
    exact = gradient(copy.deepcopy(model), x)
    compiled = model.compile(backend="aot_eager") if in_place else torch.compile(model, backend="aot_eager")
    with comet_warnings() as messages:
        for _ in range(5):
            assert noise(gradient(model, x, compiled), exact) < 1e-10
    assert len(messages) == 1
    assert "compiled as a whole" in messages[0]
    assert all(site["form"] != "values" for site in compressor.report().sites)


def test_compiled_autograd():
    (model, plain), x = twins(stack(mlp_block, 1)), torch.randn(128, 64)
    comet.attach(model)
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="eager")
        for _ in range(3):
            model.zero_grad()
            backward(loss_of(model(x)))
    assert 0 < noise(flat_gradient(model), gradient(plain, x)) < 0.05
