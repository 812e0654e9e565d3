"""Ratio and gradient noise of the networks that COMET's paper measures, on ImageNet photographs.

    python bench/networks.py --images photos/

A photograph's name starts with its class's index. docs/convergence.md has the method.
"""

import argparse
import copy
from pathlib import Path

import command
import torch
import torch.nn.functional as F
from samples import image_files
from torch import Tensor, nn

import comet
from comet.cli.options import parse_size
from comet.optional import require

NETWORKS = ("alexnet", "vgg16", "resnet18", "resnet50")
POLICIES = {"GradientNoise": lambda optimizer: comet.policies.GradientNoise(), "COMET": comet.policies.COMET}
SETTLING, MEASURED = 12, 3


def build(name: str) -> nn.Module:
    """The ResNets have timm's weights. The others are untrained."""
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


def measure(name: str, policy: str, files: list[Path], size: int) -> tuple[float, float]:
    """The weights stay fixed while SGD gathers momentum, so an untouched twin gives the exact gradient."""
    torch.manual_seed(0)
    model = build(name).train()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    compressor = comet.attach(model, POLICIES[policy](optimizer))
    error = signal = raw = stored = 0.0
    for step in range(SETTLING + MEASURED):
        pixels, labels = photographs(files, size, step)
        for network in [model] if step < SETTLING else [model, twin]:
            torch.manual_seed(step)
            network.zero_grad()
            F.cross_entropy(network(pixels), labels).backward()
        if step >= SETTLING:
            for ours, exact in zip(model.parameters(), twin.parameters(), strict=True):
                error += (ours.grad - exact.grad).square().sum().item()
                signal += exact.grad.square().sum().item()
            report = compressor.report()
            raw, stored = raw + report.raw_bytes, stored + report.stored_bytes
        optimizer.step()
    return raw / stored, error / signal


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
    args = parser.parse_args(argv)
    files = labelled_files(args.images, args.batch)
    print("| network | policy | ratio | noise |\n|---|---|---|---|")
    for name in args.networks:
        for policy in args.policies:
            ratio, noise = measure(name, policy, files, args.batch)
            print(f"| {name} | {policy} | {ratio:.1f} | {noise:.3f} |", flush=True)


if __name__ == "__main__":
    command.run(main)
