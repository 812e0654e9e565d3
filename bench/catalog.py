"""The convergence tasks, with the steps and the seeds that each gets."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from preference import dpo
from tasks import Outcome, PolicyMaker, Training, characters, cora, distilgpt2, fashion, llama

Train = Callable[[Path, torch.Generator, int, PolicyMaker | None], Outcome]
"""From the data, the source of the batches, the number of steps, and the policy unless the run is plain."""


class Task(NamedTuple):
    title: str
    score: str  # "accuracy", in percent, or "loss"
    source: str  # the option that names its data
    steps: int
    seeds: int
    train: Train


def _looped(build: Callable[..., Training], **options: object) -> Train:
    return lambda source, generator, steps, policy: build(source, generator, **options).run(steps, policy)


TASKS = {
    "fashion": Task("ResNet-8, Fashion-MNIST", "accuracy", "fashion", 4 * 468, 6, _looped(fashion)),
    "characters": Task("GPT of 0.6M, Tiny Shakespeare", "loss", "text", 1000, 3, _looped(characters)),
    "llama": Task("Llama of 0.3M, bfloat16 autocast", "loss", "text", 3000, 3, _looped(llama)),
    "finetune": Task("distilgpt2, whole", "loss", "text", 60, 3, _looped(distilgpt2, lora=False)),
    "lora": Task("distilgpt2, LoRA", "loss", "text", 60, 3, _looped(distilgpt2, lora=True)),
    "dpo": Task("distilgpt2, DPO with TRL", "loss", "text", 40, 3, dpo),
    "gcn": Task("GCN, Cora", "accuracy", "cora", 100, 10, _looped(cora, kind="GCN")),
    "gat": Task("GAT, Cora", "accuracy", "cora", 100, 10, _looped(cora, kind="GAT")),
}
