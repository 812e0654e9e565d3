"""The host's time for a training step, over a plain one's.

    python bench/host_time.py

On a GPU the host only launches kernels. These models have a large model's graph over tensors so small that
the same is nearly true of a CPU. docs/internals/figures.md has the method.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import command
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import comet
from comet.cli.bench import choose_device
from comet.cli.options import parse_size
from comet.optional import require

TINY_LLAMA = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
TINY_RESNET = {"embedding_size": 32, "hidden_sizes": [32]}

Loss = Callable[[nn.Module, int], Tensor]
"""Of a model, on the batch of a step."""


class Figures(NamedTuple):
    plain_ms: float
    settled: float  # the median step's time, over the plain one's
    mean: float  # the same over all steps, the measured ones included
    ratio: float


def llama(layers: int, device: torch.device, ragged: bool = False) -> tuple[nn.Module, Loss]:
    transformers = require("transformers", "bench")
    config = transformers.LlamaConfig(num_hidden_layers=layers, **TINY_LLAMA)

    def loss(model: nn.Module, step: int) -> Tensor:
        length = 48 + step * 29 % 97 if ragged else 64
        tokens = torch.randint(320, (1, length), generator=torch.Generator().manual_seed(step)).to(device)
        result: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return result

    return transformers.LlamaForCausalLM(config).to(device), loss


def resnet(layers: int, device: torch.device) -> tuple[nn.Module, Loss]:
    transformers = require("transformers", "bench")
    config = transformers.ResNetConfig(depths=[layers // 2], num_labels=10, **TINY_RESNET)

    def loss(model: nn.Module, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(step)
        images = torch.randn(8, 3, 32, 32, generator=generator).to(device)
        return F.cross_entropy(model(images).logits, torch.randint(10, (8,), generator=generator).to(device))

    return transformers.ResNetForImageClassification(config).to(device), loss


MODELS: dict[str, Callable[[int, torch.device], tuple[nn.Module, Loss]]] = {
    "llama": llama,
    "llama-ragged": lambda layers, device: llama(layers, device, ragged=True),
    "resnet": resnet,
}


def measure(model: nn.Module, loss: Loss, warmup: int, steps: int) -> Figures:
    """The weights stay fixed, and each step is paired with the same step of an untouched twin."""
    twin = copy.deepcopy(model.train())
    compressor = comet.attach(model)

    def seconds(network: nn.Module, step: int) -> float:
        network.zero_grad()
        start = time.process_time()
        loss(network, step).backward()
        return time.process_time() - start

    pairs = [(seconds(twin, step), seconds(model, step)) for step in range(warmup + steps)][warmup:]
    return Figures(
        1e3 * statistics.median(plain for plain, _ in pairs),
        statistics.median(ours / plain for plain, ours in pairs),
        sum(ours for _, ours in pairs) / sum(plain for plain, _ in pairs),
        compressor.report().ratio,
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--models",
        type=command.some_of(list(MODELS)),
        default=list(MODELS),
        metavar="LIST",
        help=", ".join(MODELS),
    )
    for option, default in (("--layers", 32), ("--warmup", 40), ("--steps", 60)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    parser.add_argument("--device", help="default: a GPU if there is one")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    torch.set_num_threads(1)
    print(f"| model, on {device} | plain step | settled step | mean step | ratio |")
    print("|---|---|---|---|---|")
    for name in args.models:
        torch.manual_seed(0)
        found = measure(*MODELS[name](args.layers, device), args.warmup, args.steps)
        print(
            f"| {name} | {found.plain_ms:.0f} ms | {found.settled:.2f}× | {found.mean:.2f}× | "
            f"{found.ratio:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    command.run(main)
