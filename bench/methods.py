"""Measures ways of training a workload beside plain training. docs/internals/figures.md has the method."""

import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import torch
from memory import allocated, keep_freed_memory, peak_of
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from workloads import Workload, blocks_of

import comet
from comet.policies.tuning import FIRST_CHECK

WARMUP = FIRST_CHECK + 1
"""Steps, which take in the exact ones and the first routine check."""


@dataclass(frozen=True)
class Method:
    compresses: bool = False
    share: float | None = None  # the budget, as a share of what plain training holds
    recomputes: bool = False
    checkpoints: bool = False
    compiles: bool = False
    offloads: bool = False  # with comet, or else the checkpoints' inputs
    level: float = 0.05


METHODS = {
    "plain": Method(),
    "checkpointing": Method(checkpoints=True),
    "checkpointing-offload": Method(checkpoints=True, offloads=True),
    "comet": Method(True),
    "comet-offload": Method(True, offloads=True),
    "exact-offload": Method(True, offloads=True, level=0),
    "budget": Method(True, 0.4),
    "compiled": Method(compiles=True),
    "comet-compiled": Method(True, compiles=True),
}
COMPARED = ["plain", "checkpointing", "checkpointing-offload", "comet", "comet-offload", "exact-offload"]


class Memory(NamedTuple):
    """In bytes, beyond the weights and their gradients. All but the first are of a settled step."""

    worst_peak: float  # of any step, the first ones included
    peak: float
    held: float  # when the forward pass has returned
    offloaded: float


class Times(NamedTuple):
    seconds: float
    host_seconds: float  # until the host has launched everything, which on a CPU is the whole step


class Figures(NamedTuple):
    memory: Memory
    times: Times
    slowdown: float  # the time over that of the plain step on the same batch
    noise: float
    report: str  # comet's


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"


def _write(tensor: Tensor) -> IO[bytes]:
    file = TemporaryFile()  # noqa: SIM115
    torch.save(tensor, file)
    return file


def _read(file: IO[bytes]) -> Any:
    with file:
        file.seek(0)
        return torch.load(file)


class Run:
    """A copy of the model that has its gradients, and is set up for a method. Its weights stay fixed."""

    def __init__(self, workload: Workload, method: Method, device: torch.device) -> None:
        self.model: nn.Module = copy.deepcopy(workload.model).to(device, workload.dtype).train()
        self.compressor: comet.ActivationCompressor | None = None
        self._workload, self._method, self._device = workload, method, device
        self._offloaded_inputs = 0  # bytes
        self._peaks: list[float] = []
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        # A process's first pass also allocates what torch keeps for good.
        budget = None if method.share is None else int(method.share * min(self._held()[0] for _ in range(2)))
        blocks = blocks_of(self.model)
        if method.checkpoints:
            wrapper = self._offloaded_checkpoint if method.offloads else checkpoint
            for block in blocks:
                block.forward = partial(wrapper, block.forward, use_reentrant=False)
        if method.compiles:
            self.model.compile()
        self._policy = comet.policies.GradientNoise(method.level)
        if method.compresses:
            self.compressor = comet.attach(
                self.model,
                self._policy,
                budget=budget,
                recompute=blocks if method.recomputes else (),
                offload=method.offloads or None,
                seed=0,
            )

    def _offloaded_checkpoint(self, function: Callable[..., Any], x: Tensor, **kwargs: Any) -> Any:
        """On a CPU, save_on_cpu would move nothing. So the input goes to a file, as comet's tensors do."""
        self._offloaded_inputs += x.nbytes
        with save_on_cpu(pin_memory=True) if x.is_cuda else saved_tensors_hooks(_write, _read):
            return checkpoint(function, x, **kwargs)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def step(self, batch: list[Tensor]) -> Times:
        self.model.zero_grad(set_to_none=False)
        self._wait()
        start = time.perf_counter()
        self.model(*batch).backward()
        launched = time.perf_counter()
        self._wait()
        return Times(time.perf_counter() - start, launched - start)

    def _held(self) -> tuple[int, int]:
        """On the device and off it, after a forward pass. report() waits for the streams in flight."""
        batch = self._workload.batch_on(self._device, 0)
        gc.collect()
        before, self._offloaded_inputs = allocated(self._device), 0
        loss = self.model(*batch)
        offloaded = self.compressor.report().offloaded_bytes if self.compressor else self._offloaded_inputs
        held = allocated(self._device) - before
        del loss
        return held, offloaded

    def warm_up(self, steps: int) -> None:
        """Reads each step's peak. A method that learns nothing from its first steps takes fewer, and one
        whose last check has called for an exact step takes more, so that the next step is a settled one.
        """
        method = self._method
        if not (method.compresses and method.level):
            steps = min(steps, 3 if method.compresses or method.compiles else 1)
        for number in range(2 * steps):
            if number >= steps and not (steps >= WARMUP and self._policy.is_measuring):
                break
            batch = self._workload.batch_on(self._device, number)
            self._peaks.append(peak_of(partial(self.step, batch), self._device))

    def memory(self) -> Memory:
        return Memory(max(self._peaks), statistics.median(self._peaks[-3:]), *self._held())

    def detach(self) -> None:
        if self.compressor is not None:
            self.compressor.detach()


def _squares(ours: nn.Module, exact: nn.Module) -> tuple[float, float]:
    """Of the gradient's error, and of the exact gradient."""
    error = signal = 0.0
    for lossy, true in zip(ours.parameters(), exact.parameters(), strict=True):
        error += (lossy.grad.float() - true.grad.float()).square().sum().item()
        signal += true.grad.float().square().sum().item()
    return error, signal


def compare(
    workload: Workload, methods: Mapping[str, Method], device: torch.device, warmup: int, steps: int
) -> dict[str, Figures]:
    """The methods take turns at each batch, so that all meet the same load on the machine. Times and noise
    are against a plain twin, which is compiled if the method is.
    """
    twins = {method: Method(compiles=method.compiles) for method in methods.values()}
    runs = {method: Run(workload, method, device) for method in dict.fromkeys([*twins.values(), *twins])}
    first, batch = next(iter(runs.values())), workload.batch_on(device, 0)
    first.step(batch)  # what torch allocates once in a process belongs to no method's peak
    names = dict.fromkeys(twins.values(), "twin") | {method: name for name, method in methods.items()}
    for method, run in runs.items():
        print(f"{names[method]}: reading the first steps' peaks", file=sys.stderr)
        run.warm_up(warmup)
    keep_freed_memory()
    first.step(batch)

    times: dict[Method, list[Times]] = {method: [] for method in runs}
    squares: dict[Method, list[tuple[float, float]]] = {method: [] for method in twins}
    for number in range(warmup, warmup + steps):
        batch = workload.batch_on(device, number)
        for method, run in runs.items():
            gc.collect()
            times[method].append(run.step(batch))
            print(
                f"{names[method]}: step {number + 1} took {times[method][-1].seconds:.3g} s", file=sys.stderr
            )
        for method, twin in twins.items():
            squares[method].append(_squares(runs[method].model, runs[twin].model))

    found = {}
    for method, twin in twins.items():
        run, pairs = runs[method], zip(times[method], times[twin], strict=True)
        slowdown = statistics.median(ours.seconds / plain.seconds for ours, plain in pairs)
        error, signal = map(sum, zip(*squares[method], strict=True))
        usual = Times(*map(statistics.median, zip(*times[method], strict=True)))
        report = str(run.compressor.report()) if run.compressor else ""
        found[method] = Figures(run.memory(), usual, slowdown, error / signal, report)
        run.detach()
    return {name: found[method] for name, method in methods.items()}


def table(found: Mapping[str, Figures]) -> str:
    lines = ["| method | worst step's peak | step time | noise | settled peak | held | offloaded |"]
    lines.append("|---" * 7 + "|")
    for name, figures in found.items():
        worst, *others = (f"{size / 2**20:,.0f} MiB" for size in figures.memory)
        cells = name, worst, f"{figures.slowdown:.2f}×", f"{figures.noise:.3f}", *others
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
