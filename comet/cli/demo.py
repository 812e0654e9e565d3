"""`cometz demo`."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import resources
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from comet.sizes import readable_bytes
from comet.training.compressor import attach

HELP = "train a small CNN plainly, with checkpointing and with comet, and compare"

_BATCH, _TRAINING = 64, 1344
_BLOCKS, _WIDTH = 8, 16
_FIRST_STEPS = 16  # which take in the exact ones and the first routine check


class Method(NamedTuple):
    checkpoints: bool = False
    options: dict[str, Any] | None = None  # of `attach`


_METHODS = {
    "plain": Method(),
    "checkpointing": Method(checkpoints=True),
    "comet": Method(options={}),
    "comet, offload=True": Method(options={"offload": True}),
}


class Outcome(NamedTuple):
    peak: int  # of the worst step, in bytes
    held: int  # after a settled forward pass
    seconds: float  # of the median step
    accuracy: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=5, help="passes over the data (default: %(default)s)")


def _digits(device: torch.device) -> tuple[Tensor, Tensor]:
    """The UCI handwritten digits (data/digits.txt has the credit), enlarged to 16×16 and shuffled."""
    with (resources.files("comet.cli") / "data" / "digits.npz").open("rb") as file, np.load(file) as digits:
        counts, labels = torch.tensor(digits["images"]), torch.tensor(digits["labels"]).long()
    images = F.interpolate(counts.float()[:, None] / 8 - 1, size=16, mode="bilinear")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order].to(device), labels[order].to(device)


class _Block(nn.Module):
    def __init__(self, inputs: int, checkpoints: bool) -> None:
        super().__init__()
        self.checkpoints = checkpoints
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, _WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(_WIDTH), nn.ReLU()),
            *(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(_WIDTH)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(
            x + (checkpoint(self.body, x, use_reentrant=False) if self.checkpoints else self.body(x))
        )


def _network(checkpoints: bool) -> nn.Module:
    blocks = [_Block(_WIDTH if depth else 1, checkpoints) for depth in range(_BLOCKS)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * _WIDTH, 10))


def _allocated(work: Callable[[], object], device: torch.device) -> list[int]:
    """The bytes that `work` has added, after each of torch's allocations. A CPU has no other counter."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        _result = work()  # what it holds is not released within the profile
    with NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    changes = [
        e["args"] for e in sorted((e for e in events if e["name"] == "[memory]"), key=itemgetter("ts"))
    ]
    is_gpu = device.type == "cuda"
    return list(accumulate(int(each["Bytes"]) for each in changes if bool(each["Device Type"]) == is_gpu))


def _train(
    images: Tensor, labels: Tensor, epochs: int, method: Method, advance: Callable[[], None]
) -> Outcome:
    torch.manual_seed(0)
    model = _network(method.checkpoints).to(images.device)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(_TRAINING).split(_BATCH)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, len(batches), cycle_momentum=False)
    compressor = None if method.options is None else attach(model, **method.options)

    def step(batch: Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        if images.is_cuda:
            torch.cuda.synchronize()
        advance()
        return time.perf_counter() - start

    def forward(x: Tensor) -> Tensor:
        output: Tensor = model(x)
        if compressor is not None:
            compressor.report()  # which waits for a GPU's streams in flight
        return output

    def streams() -> int:
        """On a CPU they are not torch's allocations. All count towards a peak, whenever that comes."""
        if compressor is None or images.is_cuda:
            return 0
        report = compressor.report()
        return report.stored_bytes - report.offloaded_bytes

    peak = max(max(_allocated(partial(step, b), images.device)) + streams() for b in batches[:_FIRST_STEPS])
    seconds = statistics.median(map(step, batches[_FIRST_STEPS:]))
    held = _allocated(partial(forward, images[:_BATCH]), images.device)[-1] + streams()
    if compressor is not None:
        compressor.detach()
    with torch.no_grad():
        right = model.eval()(images[_TRAINING:]).argmax(1) == labels[_TRAINING:]
    return Outcome(peak, held, seconds, float(right.float().mean()))


def run(args: argparse.Namespace) -> None:
    if args.epochs < 1:
        raise ValueError(f"--epochs must be at least 1, and is {args.epochs}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = _digits(device)
    steps, errors = args.epochs * _TRAINING // _BATCH, Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        outcomes = []
        for title, method in _METHODS.items():
            advance = partial(progress.advance, progress.add_task(title, total=steps))
            outcomes.append(_train(images, labels, args.epochs, method, advance))

    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    table = Table(
        *("", "worst step's peak", "activations", "step time", "accuracy"),
        title=f"A ResNet on handwritten digits, on {where}",
        box=box.SIMPLE_HEAD,
    )
    for title, (*sizes, seconds, accuracy) in zip(_METHODS, outcomes, strict=True):
        table.add_row(title, *map(readable_bytes, sizes), f"{1e3 * seconds:.1f} ms", f"{accuracy:.1%}")
    Console().print(table)
