"""Halves and doubles each of the adaptive policies' constants, and shows what changes.

    python -m bench.constants                 # all of them, in about half an hour
    python -m bench.constants ALARM RISE      # these alone

Every scenario trains a small model beside an exact twin. A line names the figures that moved most.
"""

import argparse
import copy
import math
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import comet
from comet.measure import probes
from comet.policies import GradientNoise, tuning
from tests.generated import losses, programs
from tests.generated.models import Model
from tests.training import models
from tests.training.setups import Scorer, likelihood, nearly_cancelled

_NOTABLE = 1.1  # a figure has changed if it has moved by this factor
_SHOWN = 4
# These are promised to users, and so not tuned.
_PROMISED = "ROLE_STEPS", "CHECK_STEPS", "EXACT_STEPS", "FIRST_CHECK", "USUAL_LEVEL"
# Below these, a figure counts as zero. A ratio's change is raised to a power, since 3% of it matters.
_FLOORS = {"noise": 0.005, "parameter": 0.05, "told": 0.005, "loud": 0.5, "exact": 1, "passes": 1, "ratio": 1}
_RATIO_POWER = 3


class Scenario(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[Any, int], Tensor]
    steps: int = 16
    learns: bool = False
    options: dict[str, Any] = {}  # noqa: RUF012


def _own_loss(model: nn.Module, step: int) -> Tensor:
    return model(step)


def _generated(body: list[Any], loss_at: Callable[[int], str], steps: int, **options: Any) -> Scenario:
    def loss(model: nn.Module, step: int) -> Tensor:
        batch, (term,) = losses.batch_of(8, torch.float32), losses.LOSSES[loss_at(step)]
        return term.function(batch.target, *(model(getattr(batch, name))[0] for name in term.inputs))

    return Scenario(partial(Model, programs.Program(body)), loss, steps, options=options)


def _sharpening(model: Scorer, step: int) -> Tensor:
    for block in model.blocks:
        block.sharpness = 1 if step < 10 else 60
    return likelihood(model, step)


def _unfreezing(model: models.Cnn, step: int) -> Tensor:
    model.stem.requires_grad_(step >= 9), model.blocks.requires_grad_(step >= 9)
    return model(step)


def _overflowing(model: nn.Module, step: int) -> Tensor:
    return model(step) * (math.inf if step < 10 else 1)


def _cancelled_biases() -> nn.Module:
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU()) for _ in range(3)]
    return nn.Sequential(*sum(layers, ()))


def _image_loss(model: nn.Module, step: int) -> Tensor:
    return F.mse_loss(model(torch.randn(8, 8, 12, 12)), torch.randn(8, 8, 12, 12))


_MLP = ["mlp", "layer_norm", "mlp"]
SCENARIOS = {
    "cnn": Scenario(models.Cnn, _own_loss),
    "unet": Scenario(models.UNet, _own_loss, 12),
    "learning": Scenario(models.Transformer, lambda model, step: model(step % 4, 2), 48, learns=True),
    "linear attention": _generated(["linear_attention", "sin", "linear_attention"], lambda _: "binary", 14),
    "small bias": Scenario(
        nearly_cancelled, lambda model, _: F.mse_loss(model(torch.randn(8, 24, 32)), torch.randn(8, 24, 32))
    ),
    "long run": _generated(["mlp"], lambda _: "regression", 300),
    "loss changes": _generated(_MLP, lambda step: "ranking" if 10 <= step < 24 else "regression", 90),
    "hard batches": _generated(_MLP, lambda step: "ranking" if step % 70 == 10 else "regression", 160),
    "hard, no tier": _generated(_MLP, lambda _: "ranking", 14, offload=False),
    "hard, no probes": _generated(_MLP, lambda _: "ranking", 14, policy=partial(GradientNoise, probes=False)),
    "hard, checkpoints": _generated(
        [programs.Checkpoint(["mlp", "relu_", "linear"])], lambda _: "ranking", 16
    ),
    "sharp checkpoints": Scenario(partial(Scorer, "all checkpoints", 100), likelihood, 12),
    "sharpening": Scenario(partial(Scorer, "plain"), _sharpening, 22),
    "unfreezing": Scenario(models.Cnn, _unfreezing, 22),
    "overflow": Scenario(models.Cnn, _overflowing, 21),
    "cancelled, no tier": Scenario(_cancelled_biases, _image_loss, 12, options={"offload": False}),
}


def _squares(model: nn.Module, twin: nn.Module) -> Tensor:
    """The squared error and the squared gradient of each parameter."""
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    rows = [
        torch.zeros(2)
        if q.grad is None
        else torch.stack([p.grad - q.grad, q.grad]).flatten(1).square().sum(1)
        for p, q in pairs
    ]
    return torch.stack(rows).double().nan_to_num(0, 0, 0)


def run(scenario: Scenario) -> dict[str, float]:
    """The noises are those of the last quarter of the steps."""
    torch.manual_seed(0)
    twin = copy.deepcopy(model := scenario.build())
    options = {"policy": GradientNoise} | scenario.options
    compressor = comet.attach(model, options.pop("policy")(), seed=0, **options)
    optimizer, found, told, ratios = torch.optim.Adam(model.parameters(), 3e-3), [], [], []
    with mock.patch.object(probes, "rerun", side_effect=probes.rerun) as rerun:
        for step in range(scenario.steps):
            for each in (model, twin):
                torch.manual_seed(step)
                each.zero_grad()
                scenario.loss(each, step).backward()
            found.append(_squares(model, twin))
            report = compressor.report()
            told.append(report.noise or 0.0)
            ratios += [report.ratio] if report.noise else []
            if scenario.learns:
                optimizer.step()
                twin.load_state_dict(model.state_dict())
    noises = [float(squares[:, 0].sum() / squares[:, 1].sum().clamp_min(1e-300)) for squares in found]
    late = slice(-(scenario.steps // 4), None)
    errors, sizes = torch.stack(found[late]).sum(0).T
    return {
        "ratio": statistics.harmonic_mean(ratios or [1]),
        "noise": statistics.mean(noises[late]),
        "told": statistics.mean(told[late]),
        "parameter": float((errors / sizes)[sizes > 1e-10 * sizes.sum()].max()),
        "loud": sum(noise > 0.5 for noise in noises),
        "exact": compressor.report().to_dict()["exact_steps"],
        "passes": rerun.call_count,
    }


def run_all() -> dict[tuple[str, str], float]:
    return {(name, key): value for name, each in SCENARIOS.items() for key, value in run(each).items()}


def changes(before: dict[tuple[str, str], float], after: dict[tuple[str, str], float]) -> str:
    def size(key: tuple[str, str]) -> float:
        old, new = (max(figures[key], _FLOORS[key[1]]) for figures in (before, after))
        return max(old / new, new / old) ** (_RATIO_POWER if key[1] == "ratio" else 1)

    moved = sorted((key for key in before if size(key) > _NOTABLE), key=size, reverse=True)
    shown = (f"{key[0]}: {key[1]} {before[key]:.3g} to {after[key]:.3g}" for key in moved[:_SHOWN])
    return "; ".join(shown) or "nothing changes"


def main() -> None:
    known = [name for name in vars(tuning) if name.isupper() and name not in _PROMISED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="the constants, by default all")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"comet/policies/tuning.py has no {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "comet")
    torch.set_num_threads(1)
    before = run_all()
    for name in SCENARIOS:
        print(f"{name:20}", *(f"{key} {value:<8.3g}" for (own, key), value in before.items() if own == name))
    for name in names:
        value = getattr(tuning, name)
        for factor in (0.5, 2):
            # A share that is near 1 has its distance from 1 halved and doubled.
            is_near_one = 0.5 < value < 1 and "BUDGET" not in name
            changed = type(value)(1 - (1 - value) * factor if is_near_one else value * factor)
            with mock.patch.object(tuning, name, changed):
                print(f"{name} = {changed:.3g}: {changes(before, run_all())}", flush=True)


if __name__ == "__main__":
    main()
