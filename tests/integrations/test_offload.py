import pytest
import torch

import comet
from tests.conftest import needs_gpu
from tests.integrations.common import conv_block, flat_gradient, gradient, loss_of, run_example, stack, twins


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


def test_the_example():
    report = run_example("offload.py")["report"]
    assert report.ratio > 4 and report.offloaded_bytes > 0.8 * report.stored_bytes
