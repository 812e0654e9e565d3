"""A loss that changes is loud once, and leads back to exact steps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from comet.policies.tuning import EXACT_STEPS
from tests.integrations.common import comet_warnings
from tests.training.gradients import flat_gradient, noise_between
from tests.training.setups import Twins


class Bare(nn.Module):
    """No module of it is a layer that is called."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.unused = kind, nn.Linear(64, 64) if kind == "weights of a layer" else None
        self.up, self.down = nn.Parameter(torch.randn(64, 64) / 8), nn.Parameter(torch.randn(64, 4) / 8)
        self.rnn = nn.GRU(64, 64) if kind == "recurrent" else None

    def forward(self, x):
        if self.kind == "einsum":
            return torch.einsum("bi,ij->bj", F.silu(torch.einsum("bi,ij->bj", x, self.up)), self.down)
        if self.kind == "checkpointed":
            return F.silu(checkpoint(torch.mm, x, self.up, use_reentrant=False)) @ self.down
        x = x if self.unused is None else F.linear(x, self.unused.weight, self.unused.bias)
        x = x if self.rnn is None else self.rnn(x.view(2, -1, 64))[0].flatten(0, 1)
        return F.silu(x @ self.up) @ self.down


def layers():
    return nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 4))


def easy(model, step, apart=3.0):
    x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
    return F.softplus(model(x) - model((x + apart * other) / (1 + apart**2) ** 0.5)).mean()


def hard(model, step):
    return easy(model, step, apart=0.02)


@pytest.mark.parametrize(
    "kind", ["layers", "products", "einsum", "checkpointed", "recurrent", "weights of a layer"]
)
@pytest.mark.parametrize("is_late", [False, True])
def test_only_the_step_that_changes_is_loud(request, kind, is_late):
    if is_late:
        request.getfixturevalue("late_host")
    run = Twins(layers() if kind == "layers" else Bare(kind))
    with comet_warnings() as warned:
        run.noises(easy, EXACT_STEPS + 2)
        for _ in range(1 + is_late):
            assert run.noises(hard, 1)[0] > 2 and run.compressor.report().noise > 0.5
        assert max(run.noises(hard, EXACT_STEPS)) < 1e-6
        assert 1e-3 < max(run.noises(hard, 4)) < 0.1
    assert run.compressor.report().to_dict()["exact_steps"] == 2 * EXACT_STEPS
    assert len(warned) == 1 and "gradient noise was" in warned[0]


@pytest.mark.filterwarnings("ignore:comet")
def test_an_alarm_in_a_step_that_is_checked_leads_to_as_many_exact_steps():
    run = Twins(layers())
    run.noises(easy, EXACT_STEPS + 1)
    run.noises(easy, run.compressor.state_dict()["phase"]["wait"])
    first, *later = run.noises(hard, 1 + EXACT_STEPS)
    assert first > 2 and max(later) < 1e-6


@pytest.mark.filterwarnings("ignore:comet")
def test_alarms_that_recur_tighten_the_bounds_for_good():
    run, noises = Twins(layers()), []
    for _ in range(3):
        run.noises(easy, 75)
        noises += run.noises(lambda model, step: easy(model, step, apart=0.15), 1)
    assert min(noises[:2]) > 0.5 > noises[2]


def test_passes_that_cancel_in_the_accumulated_gradient_are_measured_together():
    run, found = Twins(layers()), []
    for step in range(EXACT_STEPS + 8):
        x, other = torch.randn(2, 128, 64, generator=torch.Generator().manual_seed(step))
        for model in (run.model, run.twin):
            model.zero_grad()
            model(x).mean().backward()
            (-model(x + 0.05 * other)).mean().backward()
        found.append(
            (noise_between(flat_gradient(run.model), flat_gradient(run.twin)), run.compressor.report().noise)
        )
    true, told = torch.tensor(found[-6:]).mean(0)
    assert max(found)[0] < 0.1 and 0.5 < told / true < 2 and true > 0.005


@pytest.mark.filterwarnings("ignore:comet")
def test_a_change_is_seen_although_the_watched_layers_stop_running():
    run = Twins(nn.Sequential(nn.Linear(64, 64), Bare("products")))
    run.noises(easy, EXACT_STEPS + 2)
    run.model[0] = run.twin[0] = nn.Identity()
    first, *later = run.noises(hard, 12)
    assert first > 2 and max(later) < 0.1
