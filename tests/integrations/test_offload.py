import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import comet
from comet.policies import GradientNoise
from comet.policies.tuning import EXACT_STEPS
from tests.conftest import needs_gpu
from tests.integrations.common import (
    Block,
    comet_warnings,
    conv_block,
    flat_gradient,
    gradient,
    loss_of,
    noise,
    run_example,
    stack,
    twins,
)
from tests.integrations.test_checkpointing import KINDS, Checkpointed
from tests.integrations.test_whole_model import X, fresh_compiler, products  # noqa: F401
from tests.offload.common import on_device


@needs_gpu
def test_the_streams_leave_the_gpu():
    model, x = stack(conv_block, 8).cuda(), torch.randn(32, 8, 64, 64, device="cuda")
    gradient(model, x)  # the libraries' workspaces
    held = {}
    for offload in (False, True):
        compressor = comet.attach(model, comet.policies.FixedBound(abs_error=0.01), offload=offload)
        before = torch.cuda.memory_allocated()
        total = model(x).sum()
        stored = compressor.report().stored_bytes
        held[offload] = torch.cuda.memory_allocated() - before
        total.backward()
        compressor.detach()
    assert held[False] - held[True] > 0.8 * stored


@needs_gpu
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_gpu_that_lags_far_behind_the_host(side_stream):
    """Memory that is freed or reused before its copy has run would show as another gradient."""
    models, x = twins(stack(conv_block).cuda()), torch.randn(8, 8, 32, 32, device="cuda")
    for model, offload in zip(models, (False, True), strict=True):
        comet.attach(model, comet.policies.FixedBound(abs_error=0.05), seed=1, offload=offload)
    ballast = torch.randn(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    for _ in range(3):
        for model in models:
            model.zero_grad()
            with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
                ballast @ ballast
                output = model(x)
                ballast @ ballast
                loss_of(output).backward()
            torch.cuda.synchronize()
        torch.testing.assert_close(*map(flat_gradient, models), rtol=1e-3, atol=1e-6)


@needs_gpu
@pytest.mark.parametrize("tier", ["pinned", "file"])
def test_exact_tensors_come_back_to_the_bit_on_a_gpu_that_lags(tier, tmp_path):
    model, plain = twins(stack(Block).cuda())
    x, ballast = torch.randn(8, 256, 64, device="cuda"), torch.randn(8192, 8192, device="cuda")
    comet.attach(model, GradientNoise(0), offload=tmp_path if tier == "file" else True)
    for _ in range(3):
        ballast @ ballast
        assert noise(gradient(model, x), gradient(plain, x)) < 1e-10


@pytest.mark.parametrize("level", [0.05, 0])
def test_a_model_that_inductor_has_compiled(level):
    model, plain = twins(products())
    exact, call = gradient(plain, X), torch.compile(model)
    compressor = comet.attach(call, GradientNoise(level), offload=True)
    noises = [noise(gradient(model, X, call), exact) for _ in range(EXACT_STEPS + 1)]
    assert max(noises[:-1]) < 1e-10 and (1e-4 < noises[-1] < 0.1) == bool(level)
    assert on_device(compressor.report()) == 0


class Exponential(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).neg().exp().log1p().sin()


@pytest.mark.parametrize("options", [{"offload": True}, {"budget": "100kB"}])
def test_the_exact_tensors_of_compiled_blocks_leave_too(options):
    model, plain = twins(stack(lambda: Exponential(64, 64), 4))
    for block in model:
        block.compile(backend="aot_eager")
    with comet_warnings():
        compressor = comet.attach(model, GradientNoise(0), **options)
        for _ in range(2):
            assert noise(gradient(model, X), gradient(plain, X)) < 1e-10
            assert on_device(compressor.report()) <= 100_000 < compressor.report().stored_bytes


@pytest.mark.parametrize("kind", [*KINDS, "compiled"])
def test_the_search_for_routers_leaves_checkpoints_as_they_are(kind):
    model, plain = twins(Checkpointed(Block, KINDS.get(kind, KINDS["non-reentrant"])))
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(4, 32, 64)
    for block in model.blocks if kind == "compiled" else ():
        block.compile(backend=counter)
    compressor = comet.attach(model)
    assert max(noise(gradient(model, x), gradient(plain, x)) for _ in range(3)) < 1e-10
    assert compressor._steps.hazards.inspects and "selects" not in str(compressor.report())
    assert counter.frame_count == (kind == "compiled")


def test_the_example():
    report = run_example("offload.py")["report"]
    assert report.ratio > 4 and report.offloaded_bytes > 0.8 * report.stored_bytes
