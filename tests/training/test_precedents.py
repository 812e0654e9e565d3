"""A site takes over its plan from an earlier step for as long as that suits it."""

import pytest
import torch
import torch.nn.functional as F

import comet
from comet.codec.engine import CpuEngine
from comet.saved import precedents
from tests.training.gradients import Apply


@pytest.fixture
def step(monkeypatch):
    """Runs one, and gives whether it followed a precedent, and its bytes."""
    followed, enqueue = [], CpuEngine.enqueue

    def watched(engine, values, recipe):
        followed.append(recipe.precedent is not None)
        return enqueue(engine, values, recipe)

    monkeypatch.setattr(CpuEngine, "enqueue", watched)
    monkeypatch.setattr(precedents, "_USES", 4)
    weight = torch.nn.Parameter(torch.randn(4, 256))
    model = Apply(lambda x: F.linear(x, weight), torch.randn(256, 256))
    compressor = comet.attach(model, comet.policies.FixedBound(abs_error=0.1), verify=True)

    def run(x):
        model.values[0].data = x
        model().sum().backward()
        return followed[-1], compressor.report().stored_bytes

    return run


def test_a_precedent_costs_no_bytes_and_is_renewed_now_and_then(step):
    followed, sizes = zip(*(step(torch.randn(256, 256)) for _ in range(7)), strict=True)
    assert followed == (False, True, True, True, True, False, True)
    assert max(sizes[1:5]) < 1.01 * sizes[0]


def test_values_that_have_moved_get_a_new_plan_in_the_next_step(step):
    _, usual = step(torch.randn(256, 256))
    (stale, large), (again, size) = (step(torch.randn(256, 256) + 50) for _ in range(2))
    assert stale and large > 1.5 * usual
    assert not again and size < 1.05 * usual
