"""The models that the training benchmarks share."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from networks import labelled_files, photographs
from samples import CNN, LANGUAGE_MODEL
from torch import Tensor, nn

from comet.optional import require

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# Models with a large one's graph, over tensors so small that the host's work is most of a step.
TINY_LLAMA = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
TINY_RESNET = {"embedding_size": 32, "hidden_sizes": [32]}


class WithLoss(nn.Module):
    """Takes tokens, or images and their labels."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return self.network(input_ids=x, labels=x, use_cache=False).loss
        output = self.network(x)
        return F.cross_entropy(getattr(output, "logits", output).float(), labels)


@dataclass(frozen=True)
class Workload:
    model: WithLoss  # which is copied for each run
    inputs: Callable[[int, int], tuple[Tensor, ...]]  # from a step's number and the batch's size
    batch: int
    dtype: torch.dtype = torch.bfloat16

    def batch_on(self, device: torch.device, step: int) -> list[Tensor]:
        inputs = self.inputs(step, self.batch)
        return [x.to(device, self.dtype if x.is_floating_point() else None) for x in inputs]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    kinds = "LlamaDecoderLayer", "Bottleneck", "ResNetBottleNeckLayer"
    return [module for module in model.modules() if type(module).__name__ in kinds]


def _random(step: int) -> torch.Generator:
    return torch.Generator().manual_seed(step)


def pretrained_llama(text: Path, batch: int = 1, length: int = 512) -> Workload:
    transformers = require("transformers", "bench")
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokens = torch.tensor(tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < length:
        raise ValueError(f"{text} has {len(tokens)} tokens, and {length} are needed")
    windows = tokens.unfold(0, length, 1)

    def inputs(step: int, size: int) -> tuple[Tensor]:
        return (windows[torch.randint(len(windows), (size,), generator=_random(step))],)

    network = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    return Workload(WithLoss(network), inputs, batch)


def pretrained_resnet(images: Path, batch: int = 16) -> Workload:
    files = labelled_files(images, batch)
    network = require("timm", "bench").create_model(CNN, pretrained=True)
    return Workload(WithLoss(network), lambda step, size: photographs(files, size, step), batch)


def random_llama(batch: int, length: int, **sizes: Any) -> Workload:
    transformers = require("transformers", "bench")
    config = transformers.LlamaConfig(**LLAMA_1B | sizes)

    def inputs(step: int, size: int) -> tuple[Tensor]:
        return (torch.randint(config.vocab_size, (size, length), generator=_random(step)),)

    return Workload(WithLoss(transformers.LlamaForCausalLM(config)), inputs, batch)


def random_resnet(batch: int, pixels: int, **sizes: Any) -> Workload:
    """Without `sizes` it is a ResNet-50."""
    transformers = require("transformers", "bench")
    config = transformers.ResNetConfig(num_labels=1000, **sizes)

    def inputs(step: int, size: int) -> tuple[Tensor, Tensor]:
        generator = _random(step)
        coarse = torch.randn(size, 3, pixels // 4, pixels // 4, generator=generator)
        images = F.interpolate(coarse, size=pixels, mode="bilinear")
        return images, torch.randint(1000, (size,), generator=generator)

    return Workload(WithLoss(transformers.ResNetForImageClassification(config)), inputs, batch)


def miniature(workload: Workload) -> Workload:
    """A tiny model with the same kind and number of blocks."""
    blocks = len(blocks_of(workload.model))
    if workload.inputs(0, 1)[0].is_floating_point():
        return replace(random_resnet(8, 32, depths=[blocks], **TINY_RESNET), dtype=torch.float32)
    sizes = TINY_LLAMA | {"num_hidden_layers": blocks, "num_key_value_heads": 2}
    return replace(random_llama(1, 64, **sizes), dtype=torch.float32)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="measure SmolLM2-135M, a Llama, on this text"
    )
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="measure ResNet-50 on these, named like 002_shark.jpg"
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="a CPU without bfloat16 instructions is much faster in float32 (default: %(default)s)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def chosen(args: argparse.Namespace) -> dict[str, Workload]:
    found = {"SmolLM2-135M": pretrained_llama(args.text)} if args.text else {}
    found |= {"ResNet-50": pretrained_resnet(args.images)} if args.images else {}
    if not found:
        raise ValueError("give --text, --images or both")
    return {name: replace(each, dtype=getattr(torch, args.dtype)) for name, each in found.items()}
