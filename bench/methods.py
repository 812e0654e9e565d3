"""Measures one way of training a workload against plain training. docs/figures.md has the method."""

import copy
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from memory import allocated, keep_freed_memory, peak_of
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from workloads import Workload, blocks_of

import comet


@dataclass(frozen=True)
class Method:
    compresses: bool = False
    share: float | None = None  # the budget, as a share of what plain training holds
    recomputes: bool = False
    checkpoints: bool = False
    compiles: bool = False
    offloads: bool = False  # with comet, or else a checkpoint's inputs with save_on_cpu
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


class Figures(NamedTuple):
    """Of a settled step. Bytes are beyond the weights and their gradients."""

    held: float  # when the forward pass has returned
    peak: float
    seconds: float
    slowdown: float  # the time over that of the twin's step on the same batch
    host_seconds: float  # until the host has launched everything, which on a CPU is the whole step
    host_slowdown: float  # that time over the twin's
    noise: float
    worst_peak: float | None = None  # of any step, the first ones included


class Step(NamedTuple):
    held: int
    seconds: float
    host_seconds: float


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"


def run_step(model: nn.Module, batch: list[Tensor]) -> Step:
    device = batch[0].device
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    model.zero_grad(set_to_none=False)
    wait()
    before, start = allocated(device), time.perf_counter()
    loss = model(*batch)
    held = allocated(device) - before
    loss.backward()
    launched = time.perf_counter()
    wait()
    return Step(held, time.perf_counter() - start, launched - start)


def _offloaded_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return checkpoint(function, *args, **kwargs)


def prepared(
    workload: Workload, method: Method, device: torch.device
) -> tuple[nn.Module, comet.ActivationCompressor | None]:
    """A copy of the model that has its gradients, and is set up for the method."""
    model: nn.Module = copy.deepcopy(workload.model).to(device, workload.dtype).train()
    run_step(model, batch := workload.batch_on(device, 0))
    budget = None if method.share is None else int(method.share * run_step(model, batch).held)
    blocks = blocks_of(model)
    wrapper = _offloaded_checkpoint if method.offloads else checkpoint
    for block in blocks * method.checkpoints:
        block.forward = partial(wrapper, block.forward, use_reentrant=False)
    if method.compiles:
        model.compile()
    if not method.compresses:
        return model, None
    policy, recompute = comet.policies.GradientNoise(method.level), blocks * method.recomputes
    return model, comet.attach(
        model, policy, budget=budget, recompute=recompute, offload=method.offloads or None
    )


def measure(
    workload: Workload, method: Method, device: torch.device, warmup: int, steps: int, worst: bool = False
) -> Figures:
    """The weights stay fixed, so an untouched twin gives the exact gradient. It is compiled alike. With
    `worst`, the peak of each warm-up step is read too, which is slow on a CPU.
    """
    keep_freed_memory()
    twin, _ = prepared(workload, Method(compiles=method.compiles), device)
    model, compressor = prepared(workload, method, device)
    first_peaks = []
    for step in range(warmup if method.compresses else 1):
        run = partial(run_step, model, workload.batch_on(device, step))
        if worst:
            first_peaks.append(peak_of(run, device))
        else:
            run()
    keep_freed_memory()
    run_step(twin, workload.batch_on(device, 0))

    ours, ratios, error, signal = [], [], 0.0, 0.0
    for step in range(warmup, warmup + steps):
        batch = workload.batch_on(device, step)
        gc.collect()
        ours.append(run_step(model, batch))
        plain = run_step(twin, batch)
        ratios.append((ours[-1].seconds / plain.seconds, ours[-1].host_seconds / plain.host_seconds))
        for lossy, exact in zip(model.parameters(), twin.parameters(), strict=True):
            error += (lossy.grad.float() - exact.grad.float()).square().sum().item()
            signal += exact.grad.float().square().sum().item()

    peak = statistics.median(peak_of(partial(run_step, model, batch), device) for _ in range(min(steps, 3)))
    if compressor is not None:
        compressor.detach()
    held, seconds, host_seconds = map(statistics.median, zip(*ours, strict=True))
    slowdown, host_slowdown = map(statistics.median, zip(*ratios, strict=True))
    worst_peak = max([peak, *first_peaks]) if worst else None
    return Figures(held, peak, seconds, slowdown, host_seconds, host_slowdown, error / signal, worst_peak)
