"""`cometz demo`."""

import argparse
import statistics
import time
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor, nn

from comet.report.report import Report
from comet.sizes import readable_bytes
from comet.training.compressor import attach

HELP = "train a small CNN plainly, with compression and with offload, and compare"

_BATCH, _TRAINING = 64, 1344
_RUNS: dict[str, dict[str, Any] | None] = {
    "plain": None,
    "comet": {},
    "offload=True": {"offload": True},
}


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
    images: Tensor, labels: Tensor, steps: int, options: dict[str, Any] | None, advance: Callable[[], None]
) -> Outcome:
    torch.manual_seed(0)
    model = _network().to(images.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps, cycle_momentum=False)
    compressor = None if options is None else attach(model, **options)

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
    report = None
    if compressor is not None:
        report = compressor.report()
        compressor.detach()
    return Outcome(statistics.median(seconds), float(right.float().mean()), report)


def _held(report: Report) -> str:
    held = max(report.stored_bytes - report.offloaded_bytes, 1)
    return f"{readable_bytes(held)} ({report.raw_bytes / held:.0f}× less)"


def run(args: argparse.Namespace) -> None:
    if args.epochs < 1:
        raise ValueError(f"--epochs must be at least 1, and is {args.epochs}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = _digits(device)
    steps, errors = args.epochs * _TRAINING // _BATCH, Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:

        def train(title: str, options: dict[str, Any] | None) -> Outcome:
            task = progress.add_task(title, total=steps)
            return _train(images, labels, steps, options, lambda: progress.advance(task))

        outcomes = [train(title, options) for title, options in _RUNS.items()]

    reports = [outcome.report for outcome in outcomes if outcome.report is not None]
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    table = Table("", *_RUNS, title=f"A CNN on handwritten digits, on {where}", box=box.SIMPLE_HEAD)
    table.add_row("activation memory", readable_bytes(reports[0].raw_bytes), *map(_held, reports))
    table.add_row("step time", *(f"{1e3 * outcome.seconds:.1f} ms" for outcome in outcomes))
    table.add_row("test accuracy", *(f"{outcome.accuracy:.1%}" for outcome in outcomes))
    Console().print(table)
