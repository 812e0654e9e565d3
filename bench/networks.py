"""Ratio, gradient noise and bias of image classifiers, on ImageNet photographs.

    python bench/networks.py --images photos/

A photograph's name starts with its class's index. docs/internals/figures.md has the method.
"""

import argparse
import copy
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import command
import torch
import torch.nn.functional as F
from samples import image_files
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import comet
from comet.cli.options import parse_size
from comet.optional import require

NETWORKS = ("alexnet", "vgg16", "resnet18", "resnet50", "vit", "mobilenet_v2", "efficientnet_b0")
POLICIES = {"GradientNoise": lambda optimizer: comet.policies.GradientNoise(), "COMET": comet.policies.COMET}
SETTLING, MEASURED = 12, 3


class Figures(NamedTuple):
    ratio: float
    noise: float
    high: float  # the 90th percentile of the parameter tensors' noise
    bias: float


def build(name: str) -> nn.Module:
    """The ResNets and the ViT are pretrained. The others are not."""
    if name == "vit":
        classifiers = require("transformers", "bench").AutoModelForImageClassification
        return classifiers.from_pretrained("google/vit-base-patch16-224")
    if name.startswith("resnet"):
        return require("timm", "bench").create_model(f"{name}.a1_in1k", pretrained=True)
    return require("torchvision.models", "bench").get_model(name)


def labelled_files(directory: Path, least: int) -> list[Path]:
    files = [path for path in image_files(directory) if path.name.partition("_")[0].isdigit()]
    if len(files) < least:
        raise ValueError(f"{directory} has {len(files)} photographs with names like 002_shark.jpg")
    return files


def photographs(files: list[Path], size: int, step: int) -> tuple[Tensor, Tensor]:
    pillow, timm = require("PIL.Image", "bench"), require("timm.data", "bench")
    transform = timm.create_transform(224, crop_pct=1.0)
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(step))
    picked = [files[index] for index in order[:size]]
    pixels = torch.stack([transform(pillow.open(path).convert("RGB")) for path in picked])
    return pixels, torch.tensor([int(path.name.partition("_")[0]) for path in picked])


def gradients(network: nn.Module, batch: tuple[Tensor, Tensor], step: int) -> list[Tensor]:
    torch.manual_seed(step)
    network.zero_grad()
    output = network(batch[0])
    F.cross_entropy(getattr(output, "logits", output), batch[1]).backward()
    return [parameter.grad for parameter in network.parameters()]


def squares(ours: list[Tensor], exact: list[Tensor]) -> Tensor:
    """Two rows, with each parameter's squared error and squared gradient."""
    pairs = zip(ours, exact, strict=True)
    return torch.tensor([[(a - b).square().sum(), b.square().sum()] for a, b in pairs]).T.double()


def bias_of(draws: Iterable[list[Tensor]], exact: list[Tensor]) -> float:
    """The mean inner product of two draws' errors, over the squared gradient. Noise alone makes it zero."""
    flat = parameters_to_vector(exact)
    earlier, products, pairs = torch.zeros_like(flat), 0.0, 0
    for count, draw in enumerate(draws):
        error = parameters_to_vector(draw) - flat
        products, pairs, earlier = products + float(error @ earlier), pairs + count, earlier + error
    return products / pairs / float(flat @ flat)


def measure(name: str, policy: str, files: list[Path], size: int, repeats: int) -> Figures:
    """The weights stay fixed while SGD gathers momentum, so an untouched twin gives the exact gradient."""
    torch.manual_seed(0)
    model = build(name).train()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    compressor = comet.attach(model, POLICIES[policy](optimizer))
    compared, reports = [], []
    for step in range(SETTLING + MEASURED):
        ours = gradients(model, batch := photographs(files, size, step), step)
        if step >= SETTLING:
            compared.append(squares(ours, exact := gradients(twin, batch, step)))
            reports.append(compressor.report())
        optimizer.step()
    error, signal = torch.stack(compared).sum(0)
    has_gradient = signal > 1e-12 * signal.sum()  # a bias in front of a norm has none
    return Figures(
        sum(report.raw_bytes for report in reports) / sum(report.stored_bytes for report in reports),
        float(error.sum() / signal.sum()),
        float((error / signal)[has_gradient].quantile(0.9)),
        bias_of((gradients(model, batch, step) for _ in range(repeats)), exact),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=Path, required=True, metavar="DIR")
    for option, choices in (("--networks", NETWORKS), ("--policies", list(POLICIES))):
        parser.add_argument(
            option, type=command.some_of(choices), default=choices, metavar="LIST", help=", ".join(choices)
        )
    parser.add_argument("--batch", type=parse_size, default=8, help="default: %(default)s")
    parser.add_argument(
        "--repeats", type=parse_size, default=4, help="of the last batch, for the bias (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    if args.repeats < 2:
        parser.error("--repeats must be at least 2, since the bias is taken from pairs of them")
    files = labelled_files(args.images, args.batch)
    print("| network | policy | ratio | noise | p90 | bias |\n" + "|---" * 6 + "|")
    for name in args.networks:
        for policy in args.policies:
            found = measure(name, policy, files, args.batch, args.repeats)
            print(
                f"| {name} | {policy} |",
                "{:.1f} | {:.3f} | {:.2f} | {:.4f} |".format(*found),
                flush=True,
            )


if __name__ == "__main__":
    command.run(main)
