import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import comet
from comet.policies.base import Policy
from comet.runtime.forward import ForwardPass
from tests.integrations.common import (
    Block,
    Chain,
    comet_warnings,
    conv_block,
    gradient,
    loss_of,
    mlp_block,
    noise,
    run_example,
    stack,
    twins,
)

# Inductor's decompositions and partitioner, and so its backward graphs, without its C++ compiler.
DECOMPOSED = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compile_blocks(model, backend="aot_eager", **options):
    for block in model:
        block.compile(backend=backend, **options)
    return model


def traced_of_comet():
    """The functions of comet's that the compiler was handed as frames."""
    codes = [code for reference in input_codes.seen if (code := reference()) is not None]
    assert __file__ in {code.co_filename for code in codes}
    return [code.co_name for code in codes if code.co_filename.startswith(comet.__path__[0])]


def large_sites(compressor):
    return [site for site in compressor.report().sites if site["shape"]]


class Pointwise(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(64, 64), function

    def forward(self, x):
        return self.function(self.linear(x)) + x


@pytest.mark.parametrize("backend", ["aot_eager", DECOMPOSED])
@pytest.mark.parametrize(("block", "shape"), [(Block, (4, 32, 64)), (conv_block, (4, 8, 16, 16))])
def test_compiled_blocks_save_memory(backend, block, shape):
    (model, plain), x = twins(stack(block)), torch.randn(shape)
    counter = CompileCounterWithBackend(backend)
    compressor = comet.attach(compile_blocks(model, counter), verify=True)
    exact = gradient(plain, x)
    with comet_warnings() as messages:
        gradients = [gradient(model, x) for _ in range(8)]
    single = noise(gradients[0], exact)
    assert 0 < single < 0.02
    assert noise(torch.stack(gradients).mean(0), exact) < single / 4  # it averages out
    assert compressor.report().ratio > 5
    assert counter.frame_count == 2  # the first block's input needs no gradient
    assert not messages


@pytest.mark.parametrize("backend", ["aot_eager", DECOMPOSED])
def test_a_norms_channel_with_a_tiny_variance_and_a_large_mean(backend):
    model = stack(lambda: Chain(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), 2)
    with torch.no_grad():
        for convolution, _ in model:
            convolution.weight[0] *= 0.01
            convolution.bias[0] = 5
    (model, plain), x = twins(model), torch.randn(4, 8, 16, 16)
    compressor = comet.attach(compile_blocks(model, backend))
    assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.05
    assert compressor.report().ratio > 5


@inductor_config.patch({"cpp.vec_isa_ok": False})  # or it compiles a trial program for each instruction set
def test_inductor_and_its_cache(tmp_path, monkeypatch):
    """Inductor asserts each saved tensor's strides, and a graph from its cache has no shapes."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    class Products(nn.Module):  # all in library calls, so no C++ is compiled
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 128, bias=False), nn.Linear(64, 64, bias=False)

        def forward(self, x):
            return self.second(self.first(x)[:, :64])

    (model, plain), x = twins(stack(Products, 2)), torch.randn(128, 64, requires_grad=True)
    compressor = comet.attach(model)
    for hits in (0, 1):
        torch.compiler.reset()
        compile_blocks(model, "inductor")
        assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.05
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        assert compressor.report().ratio > 5


def test_a_view_with_gaps_comes_back_with_its_strides():
    model = stack(lambda: Chain(nn.Linear(32, 64), Half(), nn.Linear(32, 32)), 2)
    compressor = comet.attach(compile_blocks(model))
    output = model(torch.randn(256, 32))
    saved = output.grad_fn.saved_tensors
    assert (64, 1) in [tensor.stride() for tensor in saved if tensor.shape == (256, 32)]
    assert all(site["form"] == "values" for site in large_sites(compressor))


class Half(nn.Module):
    def forward(self, x):
        return x[:, :32]


def test_earlier_blocks_are_compressed_while_later_ones_run(monkeypatch):
    model = compile_blocks(stack(mlp_block, 6))
    compressor = comet.attach(model, Policy())
    take_results, before_the_end = ForwardPass.take_results, []

    def spy(self, nodes):
        sites = [] if before_the_end else self.saves.executor.sites
        before_the_end.extend([site.module for site in sites if site.form == "values"] + ["the output"])
        take_results(self, nodes)

    monkeypatch.setattr(ForwardPass, "take_results", spy)
    for _ in range(2):  # traced, and then replayed
        before_the_end.clear()
        model(torch.randn(4, 32, 64))
        assert set(before_the_end) >= {"0", "1", "2", "3"}
    assert compressor.report().ratio > 5


@pytest.mark.parametrize(
    "function",
    [
        lambda h: (h.abs() + 1e-3).log(),
        lambda h: 1 / h,
        torch.exp,
        lambda h: torch.sigmoid(h * 100) * h,
        lambda h: h.amax(-1, keepdim=True),
        lambda h: h.softmax(-1),
    ],
    ids=["log", "reciprocal", "exp", "steep", "amax", "softmax"],
)
def test_what_is_not_linear_stays_exact(function):
    """The input's gradient reads all that the function saved, and nothing that feeds only a weight's."""
    model, plain = twins(stack(lambda: Pointwise(function), 2))
    compressor = comet.attach(compile_blocks(model, DECOMPOSED))
    compile_blocks(plain, DECOMPOSED)
    x = torch.randn(128, 64, requires_grad=True)
    found, exact = (torch.autograd.grad(loss_of(m(x)), x)[0] for m in (model, plain))
    assert torch.equal(found, exact)
    assert "values" in {site["form"] for site in large_sites(compressor)}


def test_gates_stay_exact():
    model, plain = twins(stack(lambda: Pointwise(lambda h: F.relu(h) + F.hardtanh(2 * h)), 2))
    compressor = comet.attach(compile_blocks(model))
    x = torch.randn(128, 64, requires_grad=True)
    found, exact = (torch.autograd.grad(loss_of(m(x)), x)[0] for m in (model, plain))
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-9)
    assert "gate" in {site["form"] for site in large_sites(compressor)}


def test_autocast_and_dynamic_shapes():
    model, plain = twins(stack(mlp_block, 2))
    compressor = comet.attach(compile_blocks(model, dynamic=True))
    for rows in (96, 160):
        x = torch.randn(rows, 64, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            found, exact = (torch.autograd.grad(loss_of(m(x)), x)[0] for m in (model, plain))
        assert 0 < noise(found, exact) < 2e-3
        weights = [site for site in large_sites(compressor) if rows not in site["shape"]]
        assert len(weights) == 4
        assert "values" not in {site["form"] for site in weights}


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp_block(), mlp_block()

    def forward(self, x):
        return self.second(_eager_between(self.first(x)))


@torch.compiler.disable(recursive=False)
def _eager_between(x):
    return x * x.sigmoid()


def test_the_compiler_keeps_out_of_the_hooks_at_a_graph_break():
    (model, plain), x = twins(stack(Broken, 2)), torch.randn(128, 64, requires_grad=True)
    compressor = comet.attach(compile_blocks(model))
    for _ in range(3):
        found = gradient(model, x)
    assert not traced_of_comet()
    assert 0 < noise(found, gradient(plain, x)) < 0.05
    assert compressor.report().ratio > 5


def test_an_exclusion_within_a_compiled_block_covers_the_block():
    model = stack(mlp_block)
    for index, block in enumerate(model):
        model[index] = torch.compile(block, backend="aot_eager")
    compressor = comet.attach(model, exclude="1.*.2")
    model(torch.randn(128, 64))
    forms = {(site["module"][0], site["form"]) for site in large_sites(compressor)}
    assert forms == {("0", "values"), ("1", "exact"), ("2", "values")}


def test_exact_within_a_compiled_block():
    class Careful(Broken):
        def forward(self, x):
            with comet.exact():
                x = self.first(x)
            return self.second(x)

    (model, plain), x = twins(stack(Careful, 2)), torch.randn(128, 64)
    compressor = comet.attach(compile_blocks(model))
    assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.05
    lossy = [site["module"] for site in large_sites(compressor) if site["form"] == "values"]
    assert {name.split(".")[1] for name in lossy} == {"second"}
    assert not traced_of_comet()


def _compiled(model):
    return torch.compile(model, backend="aot_eager")


def _attach_then_wrap(model):
    comet.attach(model)
    return _compiled(model)


def _wrap_then_attach(model):
    comet.attach(wrapper := _compiled(model))
    return wrapper


def _attach_then_in_place(model):
    comet.attach(model)
    model.compile(backend="aot_eager")
    return model


def _in_place_then_attach(model):
    model.compile(backend="aot_eager")
    comet.attach(model)
    return model


def _forward_alone(model):
    model.forward = _compiled(model.forward)
    comet.attach(model)
    return model


def _within_a_block(model):
    compressor, wrapper = comet.ActivationCompressor(model), _compiled(model)

    def call(x):
        with compressor:
            return wrapper(x)

    return call


@pytest.mark.parametrize(
    "set_up",
    [
        _attach_then_wrap,
        _wrap_then_attach,
        _attach_then_in_place,
        _in_place_then_attach,
        _forward_alone,
        _within_a_block,
    ],
)
def test_a_model_compiled_as_a_whole_is_exact_and_warns_once(set_up):
    (model, plain), x = twins(stack(mlp_block, 2)), torch.randn(1024, 64)
    with comet_warnings() as messages:
        call = set_up(model)
        for _ in range(17):
            found = gradient(model, x, call)
    assert noise(found, gradient(plain, x)) < 1e-10
    assert len(messages) == 1
    assert "blocks one by one" in messages[0]


def test_the_codec_breaks_the_graph_cleanly():
    def function(x):
        return comet.decompress(comet.compress(x * 2, abs_error=0.01)) + x

    counter, x = CompileCounterWithBackend("eager"), torch.randn(64, 64)
    compiled = torch.compile(function, backend=counter)
    with comet_warnings() as messages:
        for _ in range(3):
            assert torch.equal(compiled(x), function(x))
    assert (counter.frame_count, counter.op_count, messages) == (2, 2, [])


def test_the_example():
    compressor = run_example("compile_blocks.py", "--backend", "aot_eager")["compressor"]
    assert compressor.report().ratio > 4
    assert {site["readers"][0] for site in large_sites(compressor)} == {"CompiledFunction.tensors"}
