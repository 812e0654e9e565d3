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
from torch.utils.checkpoint import checkpoint

from comet.cli.options import parse_size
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

LOSS_CHUNK = 256  # tokens, as in TRL
LOSS_SCALE = 1024.0


class WithChunkedLoss(nn.Module):
    """A language model whose logits exist for only one chunk of the tokens at a time."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def _summed_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network.lm_head(hidden).float(), labels, reduction="sum")

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.network.model(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)
        labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        chunks = zip(hidden.split(LOSS_CHUNK), labels.split(LOSS_CHUNK), strict=True)
        losses = [checkpoint(self._summed_loss, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() / tokens[:, 1:].numel()


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        output = self.network(images)
        return F.cross_entropy(getattr(output, "logits", output).float(), labels)


class UnderAutocast(Classifier):
    """In float16 and channels_last, where a GPU runs cuDNN's batch norm. In bfloat16 it runs torch's own."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network.to(memory_format=torch.channels_last))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.float16):
            return LOSS_SCALE * super().forward(images.contiguous(memory_format=torch.channels_last), labels)


@dataclass(frozen=True)
class Workload:
    model: nn.Module  # which returns its loss, and is copied for each run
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


def pretrained_llama(name: str, text: Path, length: int) -> Workload:
    transformers = require("transformers", "bench")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < length:
        raise ValueError(f"{text} has {len(tokens)} tokens, and {length} are needed")
    windows = tokens.unfold(0, length, 1)

    def inputs(step: int, size: int) -> tuple[Tensor]:
        return (windows[torch.randint(len(windows), (size,), generator=_random(step))],)

    network = transformers.AutoModelForCausalLM.from_pretrained(name)
    return Workload(WithChunkedLoss(network), inputs, batch=1)


def pretrained_resnet(images: Path, batch: int = 16) -> Workload:
    files = labelled_files(images, batch)
    network = require("timm", "bench").create_model(CNN, pretrained=True)
    return Workload(Classifier(network), lambda step, size: photographs(files, size, step), batch)


def random_llama(batch: int, length: int, **sizes: Any) -> Workload:
    transformers = require("transformers", "bench")
    config = transformers.LlamaConfig(**LLAMA_1B | sizes)

    def inputs(step: int, size: int) -> tuple[Tensor]:
        return (torch.randint(config.vocab_size, (size, length), generator=_random(step)),)

    return Workload(WithChunkedLoss(transformers.LlamaForCausalLM(config)), inputs, batch)


def deep_llama(batch: int, length: int, width: int = 128, layers: int = 32) -> Workload:
    """It has an 8B model's proportions."""
    heads = max(width // 64, 1)
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 32 * width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": max(heads // 4, 1)}
    return random_llama(batch, length, num_hidden_layers=layers, **sizes)


def random_resnet(batch: int, pixels: int, **sizes: Any) -> Workload:
    """Without `sizes` it is a ResNet-50."""
    transformers = require("transformers", "bench")
    config = transformers.ResNetConfig(num_labels=1000, **sizes)

    def inputs(step: int, size: int) -> tuple[Tensor, Tensor]:
        generator = _random(step)
        coarse = torch.randn(size, 3, pixels // 4, pixels // 4, generator=generator)
        images = F.interpolate(coarse, size=pixels, mode="bilinear")
        return images, torch.randint(1000, (size,), generator=generator)

    return Workload(Classifier(transformers.ResNetForImageClassification(config)), inputs, batch)


def under_autocast(workload: Workload) -> Workload:
    return replace(workload, model=UnderAutocast(workload.model.network), dtype=torch.float32)


def add_options(parser: argparse.ArgumentParser, model: str = LANGUAGE_MODEL, tokens: int = 512) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="measure a language model on this text")
    parser.add_argument("--model", default=model, help="a Llama (default: %(default)s)")
    parser.add_argument("--tokens", type=parse_size, default=tokens, help="default: %(default)s")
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
    found = {}
    if args.text:
        title = f"{args.model.rpartition('/')[2]}, {args.tokens:,} tokens"
        found[title] = pretrained_llama(args.model, args.text, args.tokens)
    if args.images:
        found["ResNet-50"] = pretrained_resnet(args.images)
    if not found:
        raise ValueError("give --text, --images or both")
    return {name: replace(each, dtype=getattr(torch, args.dtype)) for name, each in found.items()}
