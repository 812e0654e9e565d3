"""The convergence tasks, with the steps, the seeds and the methods that each gets."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from preference import dpo
from tasks import (
    Outcome,
    PolicyMaker,
    Training,
    add_white_noise,
    characters,
    cora,
    distilgpt2,
    fashion,
    llama,
)

import comet

Train = Callable[[Path, torch.Generator, int, PolicyMaker | None], Outcome]
"""From the data, the source of the batches, the number of steps, and the policy unless the run is plain."""


class Task(NamedTuple):
    title: str
    score: str  # "accuracy", in percent, or "loss"
    source: str  # the option that names its data
    steps: int
    seeds: int
    train: Train
    others: Collection[str] = ()  # the methods that it gets besides the plain and the default one


def _looped(build: Callable[..., Training], **options: object) -> Train:
    return lambda source, generator, steps, policy: build(source, generator, **options).run(steps, policy)


_GPT = _looped(characters, width=128, layers=3, batch=16)
_SMALLER_GPT = _looped(characters, width=64, layers=2, batch=8)

PLAIN, DEFAULT = "plain", "GradientNoise"
OTHER_POLICIES: dict[str, PolicyMaker] = {
    "COMET": comet.policies.COMET,
    "ACGC": lambda optimizer: comet.policies.ACGC(),
    "GACT": lambda optimizer: comet.policies.GACT(),
} | {
    f"fixed-{bound}": lambda optimizer, bound=bound: comet.policies.FixedBound(abs_error=bound)
    for bound in (0.3, 1.0, 3.0)
}
# These show whether a gap in the loss comes from the gradient's variance alone.
CONTROLS: dict[str, PolicyMaker] = {
    "level-0.01": lambda optimizer: comet.policies.GradientNoise(0.01),
    "white-0.03": partial(add_white_noise, level=0.03),
}
POLICIES = {DEFAULT: lambda optimizer: comet.policies.GradientNoise()} | OTHER_POLICIES | CONTROLS

TASKS = {
    "fashion": Task(
        "ResNet-8, Fashion-MNIST", "accuracy", "fashion", 4 * 468, 6, _looped(fashion), OTHER_POLICIES
    ),
    "characters": Task("GPT of 0.6M, Tiny Shakespeare", "loss", "text", 1000, 3, _GPT, CONTROLS),
    "short": Task("GPT of 0.1M, 1,000 steps", "loss", "text", 1000, 3, _SMALLER_GPT),
    "long": Task("GPT of 0.1M, 20,000 steps", "loss", "text", 20_000, 3, _SMALLER_GPT),
    "llama": Task("Llama of 0.3M, bfloat16 autocast", "loss", "text", 3000, 3, _looped(llama), CONTROLS),
    "finetune": Task("distilgpt2, whole", "loss", "text", 60, 3, _looped(distilgpt2, lora=False)),
    "lora": Task("distilgpt2, LoRA", "loss", "text", 60, 3, _looped(distilgpt2, lora=True)),
    "dpo": Task("distilgpt2, DPO with TRL", "loss", "text", 40, 3, dpo),
    "gcn": Task("GCN, Cora", "accuracy", "cora", 100, 10, _looped(cora, kind="GCN")),
    "gat": Task("GAT, Cora", "accuracy", "cora", 100, 10, _looped(cora, kind="GAT")),
}
