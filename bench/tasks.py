"""What bench/converge.py trains. A seed decides the first weights, the batches and the dropout masks."""

import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import comet
from comet.optional import require
from comet.policies.base import Policy

PolicyMaker = Callable[[torch.optim.Optimizer], Policy | None]
"""A control, which changes the gradients without comet, gives None."""


class Outcome(NamedTuple):
    score: float
    sizes: list[tuple[int, int]]  # the raw and the stored bytes of each compressed step
    losses: list[float]
    other_scores: dict[str, float]


@dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]  # of the next batch
    score: Callable[[], float]  # on data that training has not seen

    def run(self, steps: int, policy: PolicyMaker | None) -> Outcome:
        schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: rate_factor(step, steps))
        chosen = None if policy is None else policy(self.optimizer)
        compressor = None if chosen is None else comet.attach(self.model, chosen)
        self.model.train()
        losses, sizes = [], []
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.loss()
            loss.backward()
            self.optimizer.step()
            schedule.step()
            losses.append(loss.item())
            if compressor is not None:
                report = compressor.report()
                sizes.append((report.raw_bytes, report.stored_bytes))
        self.model.eval()
        with torch.no_grad():
            return Outcome(self.score(), sizes, losses, {})


def add_white_noise(optimizer: torch.optim.Optimizer, level: float) -> None:
    """Before each step, each gradient gets Gaussian noise with `level` times its own mean square."""
    generator = torch.Generator().manual_seed(torch.initial_seed() + 1)

    def disturb(*_: object) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            size = (level * parameter.grad.square().mean()).sqrt()
            parameter.grad += size * torch.randn(parameter.shape, generator=generator)

    optimizer.register_step_pre_hook(disturb)


def rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth, and then down along a cosine."""
    return min((step + 1) / (0.1 * steps), 1) * (1 + math.cos(math.pi * step / steps)) / 2


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.shortcut = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _fashion_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return (read("images-idx3", 16).view(-1, 1, 28, 28) - 72.9) / 90.0, read("labels-idx1", 8).long()


def fashion(folder: Path, generator: torch.Generator) -> Training:
    (images, labels), (test_images, test_labels) = (
        _fashion_split(folder, name) for name in ("train", "t10k")
    )
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)
    epoch: list[Tensor] = []

    def loss() -> Tensor:
        if not epoch:
            order = torch.randperm(len(images), generator=generator)
            epoch.extend(order[: len(order) // 128 * 128].split(128))
        picked = epoch.pop()
        return F.cross_entropy(model(images[picked]), labels[picked])

    def score() -> float:
        guesses = torch.cat([model(part).argmax(1) for part in test_images.split(250)])
        return 100 * (guesses == test_labels).double().mean().item()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    return Training(model, optimizer, loss, score)


def split_text(tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The last tenth is for validation, and must hold a window of this length."""
    cut = len(tokens) * 9 // 10
    if len(tokens) - cut < length:
        raise ValueError(f"the text has {len(tokens)} tokens, and {10 * length} are needed")
    return tokens[:cut], tokens[cut:]


def _language(
    model: nn.Module,
    tokens: Tensor,
    generator: torch.Generator,
    shape: tuple[int, int],
    rate: float,
    tests: int,
    autocast: bool = False,
) -> Training:
    """Validation reads `tests` evenly spaced windows, without autocast."""
    size, length = shape
    train, held_out = (part.unfold(0, length, 1) for part in split_text(tokens, length))

    def loss_of(batch: Tensor) -> Tensor:
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    def loss() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return loss_of(train[torch.randint(len(train), (size,), generator=generator)])

    def score() -> float:
        windows = held_out[torch.linspace(0, len(held_out) - 1, tests).long()]
        return torch.stack([loss_of(part) for part in windows.split(size)]).mean().item()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Training(model, torch.optim.AdamW(trained, lr=rate, fused=True), loss, score)


def characters(text: Path, generator: torch.Generator, width: int, layers: int, batch: int) -> Training:
    transformers = require("transformers", "bench")
    alphabet, tokens = torch.tensor(list(text.read_bytes())).unique(return_inverse=True)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=len(alphabet), n_positions=64, n_embd=width, n_layer=layers, n_head=4, **no_dropout
    )
    config.bos_token_id = config.eos_token_id = None
    return _language(transformers.GPT2LMHeadModel(config), tokens, generator, (batch, 64), 2e-3, tests=1600)


def llama(text: Path, generator: torch.Generator) -> Training:
    transformers = require("transformers", "bench")
    alphabet, tokens = torch.tensor(list(text.read_bytes())).unique(return_inverse=True)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(alphabet), num_hidden_layers=3, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return _language(model, tokens, generator, (8, 64), 2e-3, tests=1600, autocast=True)


def pretrained_gpt2(text: Path) -> tuple[nn.Module, Any, Tensor]:
    """distilgpt2, its tokenizer, and the text's tokens."""
    transformers, name = require("transformers", "bench"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids)
    return model, tokenizer, tokens


def distilgpt2(text: Path, generator: torch.Generator, lora: bool) -> Training:
    model, _, tokens = pretrained_gpt2(text)
    if lora:
        peft = require("peft", "bench")
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    return _language(model, tokens, generator, (2, 128), 2e-3 if lora else 1e-4, tests=48)


def cora(path: Path, generator: torch.Generator, kind: str) -> Training:
    models = require("torch_geometric.nn.models", "bench")
    data = {name: torch.tensor(array) for name, array in np.load(path).items()}
    features, edges, labels = data["features"].float(), data["edges"], data["labels"]
    extra = {"heads": 4} if kind == "GAT" else {}
    model = getattr(models, kind)(features.shape[1], 128, 3, int(labels.max()) + 1, dropout=0.5, **extra)

    def loss() -> Tensor:
        return F.cross_entropy(model(features, edges)[data["train"]], labels[data["train"]])

    def score() -> float:
        return 100 * (model(features, edges).argmax(1) == labels)[data["test"]].double().mean().item()

    return Training(model, torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-3), loss, score)
