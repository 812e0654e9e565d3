"""A site reuses its predictor and Huffman table for as long as they suit it."""

import pytest
import torch
import torch.nn.functional as F

import comet
from tests.training.gradients import Apply


@pytest.fixture(params=[False, True], ids=["direct", "verified"])
def step(request):
    """Runs one, and gives its bytes."""
    weight = torch.nn.Parameter(torch.randn(4, 256))
    model = Apply(lambda x: F.linear(x, weight), torch.randn(256, 256))
    compressor = comet.attach(model, comet.policies.FixedBound(abs_error=0.1), verify=request.param)

    def run(x):
        model.values[0].data = x
        model().sum().backward()
        return compressor.report().stored_bytes

    return run


def test_a_cached_table_costs_no_bytes(step):
    first, *later = (step(torch.randn(256, 256)) for _ in range(5))
    assert max(later) < (1.06 if comet._native.EMULATED else 1.01) * first  # a GPU's buffers have a margin


def test_values_that_have_moved_get_a_new_table_in_the_next_step(step):
    usual = step(torch.randn(256, 256))
    stale, renewed = (step(torch.randn(256, 256) + 50) for _ in range(2))
    assert stale > 1.5 * usual
    assert renewed < 1.05 * usual


def test_a_table_is_renewed_now_and_then(step):
    """Values that now repeat along the rows take as many bytes as before, until a new predictor is chosen."""
    usual = step(torch.randn(256, 256))
    sizes = [step(torch.randn(256, 16).repeat_interleave(16, 1)) for _ in range(201)]
    assert min(sizes[:200]) > 0.9 * usual
    assert sizes[200] < 0.6 * usual
