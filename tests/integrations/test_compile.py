import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies.base import Policy
from tests.integrations.common import (
    Block,
    Chain,
    comet_warnings,
    conv_block,
    gradient,
    loss_of,
    mlp_block,
    noise,
    stack,
    twins,
)

pytestmark = pytest.mark.usefixtures("without_tier")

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
    assert 0 < noise(gradients[0], exact) < 0.02
    single = sum(noise(found, exact) for found in gradients) / 8
    assert single < 0.06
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
@pytest.mark.slow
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


def test_a_view_with_gaps_is_stored_without_them():
    (model, plain), x = (
        twins(stack(lambda: Chain(nn.Linear(32, 64), Half(), nn.Linear(32, 32)), 2)),
        torch.randn(256, 32),
    )
    compressor = comet.attach(compile_blocks(model))
    assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.05
    assert {(site["form"], site["raw_bytes"]) for site in large_sites(compressor)} == {("values", x.nbytes)}


class Half(nn.Module):
    def forward(self, x):
        return x[:, :32]


def test_blocks_that_the_user_checkpoints_keep_their_plain_graph():
    class Alternating(nn.Sequential):
        def forward(self, x):
            for index, block in enumerate(self):
                x = checkpoint(block, x, use_reentrant=False) if index % 2 else block(x)
            return x

    (model, plain), x = twins(Alternating(*stack(mlp_block, 4))), torch.randn(128, 64, requires_grad=True)
    compressor = comet.attach(compile_blocks(model))
    with comet_warnings() as messages:
        assert all(0 < noise(gradient(model, x), gradient(plain, x)) < 0.1 for _ in range(4))
    assert not messages
    assert {site["readers"][0] for site in large_sites(compressor)} == {
        "CompiledFunction.tensors",
        "checkpoint.input",
    }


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
    forms = {(site["module"][0], site["form"]) for site in large_sites(compressor) if site["stored_bytes"]}
    assert forms == {("0", "values"), ("1", "exact"), ("2", "values")}


def test_exact_within_a_compiled_block():
    class Careful(Broken):
        def forward(self, x):
            with comet.exact():
                x = self.first(x)
            return self.second(x)

    (model, plain), x = twins(stack(Careful, 2)), torch.randn(128, 64)
    compressor = comet.attach(compile_blocks(model))
    with comet_warnings() as messages:
        assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.05
    assert not messages
    lossy = [site["module"] for site in large_sites(compressor) if site["form"] == "values"]
    assert {name.split(".")[1] for name in lossy} == {"second"}
    assert not traced_of_comet()


def test_the_codec_breaks_the_graph_cleanly():
    def function(x):
        return comet.decompress(comet.compress(x * 2, abs_error=0.01)) + x

    counter, x = CompileCounterWithBackend("eager"), torch.randn(64, 64)
    compiled = torch.compile(function, backend=counter)
    with comet_warnings() as messages:
        for _ in range(3):
            assert torch.equal(compiled(x), function(x))
    assert (counter.frame_count, counter.op_count, messages) == (2, 2, [])


class Written(nn.Module):
    """A function that is written out between two layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(64, 64), nn.Linear(64, 64), function

    def forward(self, x):
        return self.function(self.first(x), self.second, x)


def _attention(h, layer, x):
    return (h @ layer(x).mT / 8).softmax(-1) @ x


def _tanh_gelu(h, layer, x):
    return layer(0.5 * h * (1 + torch.tanh(0.8 * (h + 0.044715 * h**3))))


def _squared_difference(h, layer, x):
    return (h - layer(x)).square()


@pytest.mark.parametrize(
    "function",
    [
        _attention,
        _tanh_gelu,
        lambda h, layer, x: layer(F.relu6(3 * F.layer_norm(h, (64,)))),
        _squared_difference,
    ],
    ids=["attention", "tanh gelu", "a gate that is computed again", "a difference"],
)
def test_what_the_compiler_takes_apart_is_compressed_without_bias(function):
    (model, plain), x = twins(stack(lambda: Written(function), 2)), torch.randn(4, 64, 64)
    compressor = comet.attach(compile_blocks(model, DECOMPOSED), Policy())
    exact, found = gradient(plain, x), [gradient(model, x) for _ in range(16)]
    assert 0 < noise(found[0], exact) < 0.05
    assert noise(torch.stack(found).mean(0), exact) < noise(found[0], exact) / 6
    assert "exact" not in {site["form"] for site in large_sites(compressor)}
