"""`cometz demo`."""

import argparse
import statistics
import time
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor, nn

from comet.training.compressor import attach
from comet.training.report import Report
from comet.training.sizes import readable_bytes

HELP = "train a small CNN with and without compression, and compare"

_BATCH, _TRAINING = 64, 1344


class Outcome(NamedTuple):
    seconds: float  # of the median step
    accuracy: float
    report: Report | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=8, help="passes over the data (default: %(default)s)")


def _digits(device: torch.device) -> tuple[Tensor, Tensor]:
    """The UCI handwritten digits (data/digits.txt has the credit), enlarged to 24×24 and shuffled."""
    with (resources.files("comet.cli") / "data" / "digits.npz").open("rb") as file, np.load(file) as digits:
        counts, labels = torch.tensor(digits["images"]), torch.tensor(digits["labels"]).long()
    images = F.interpolate(counts.float()[:, None] / 8 - 1, size=24, mode="bilinear")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order].to(device), labels[order].to(device)


def _network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
        )

    features = [block(1, 16), block(16, 16), nn.MaxPool2d(2), block(16, 32), block(32, 32), nn.MaxPool2d(2)]
    return nn.Sequential(*features, block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def _train(
    images: Tensor, labels: Tensor, steps: int, compressed: bool, advance: Callable[[], None]
) -> Outcome:
    torch.manual_seed(0)
    model = _network().to(images.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps, cycle_momentum=False)
    compressor = attach(model) if compressed else None

    seconds: list[float] = []
    while len(seconds) < steps:
        for batch in torch.randperm(_TRAINING).split(_BATCH):
            start = time.perf_counter()
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            if images.is_cuda:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            advance()
    with torch.no_grad():
        right = model.eval()(images[_TRAINING:]).argmax(1) == labels[_TRAINING:]
    report = None if compressor is None else compressor.report()
    return Outcome(statistics.median(seconds), float(right.float().mean()), report)


def run(args: argparse.Namespace) -> None:
    if args.epochs < 1:
        raise ValueError(f"--epochs must be at least 1, and is {args.epochs}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = _digits(device)
    steps, errors = args.epochs * _TRAINING // _BATCH, Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:

        def train(title: str, compressed: bool) -> Outcome:
            task = progress.add_task(title, total=steps)
            return _train(images, labels, steps, compressed, lambda: progress.advance(task))

        plain, ours = train("plain", False), train("compressed", True)

    report = ours.report
    assert report is not None
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    table = Table(
        "",
        "plain",
        "comet.attach(model)",
        title=f"A CNN on handwritten digits, on {where}",
        box=box.SIMPLE_HEAD,
    )
    stored = f"{readable_bytes(report.stored_bytes)} ({report.ratio:.1f}× less)"
    table.add_row("activation memory", readable_bytes(report.raw_bytes), stored)
    table.add_row("step time", *(f"{1e3 * outcome.seconds:.1f} ms" for outcome in (plain, ours)))
    table.add_row("test accuracy", *(f"{outcome.accuracy:.1%}" for outcome in (plain, ours)))
    Console().print(table)
