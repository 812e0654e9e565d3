"""Step time, peak and noise of one model with random weights, for each way of training it. Also
the largest batch, and how often the host waits in a settled step.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import workloads
from command import some_of
from memory import largest, peak_of
from methods import METHODS, WARMUP, Method, Run, compare, device_name, table

from comet.cli.bench import choose_device
from comet.devices.gpu import Gpu

MODELS = {
    "llama": lambda: workloads.random_llama(4, 1024),
    "deep-llama": lambda: workloads.deep_llama(8, 256),
    "resnet50": lambda: workloads.random_resnet(128, 224),
    "small-llama": lambda: workloads.deep_llama(4, 64, width=64, layers=1),
    "small-resnet": lambda: workloads.random_resnet(4, 32, depths=[1], hidden_sizes=[32], embedding_size=16),
}


def waits_among(caught: Iterable[warnings.WarningMessage]) -> list[str]:
    """torch also warns that its debug mode "does not yet detect all synchronizing operations"."""
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    return [f"at {each.filename}:{each.lineno}" for each in waits]


def host_waits(workload: workloads.Workload, device: torch.device, warmup: int) -> Counter[str]:
    """In a settled step, comet's own and those that torch reports."""
    run, batch = Run(workload, METHODS["comet"], device), workload.batch_on(device, 0)
    assert run.compressor is not None
    for _ in range(warmup):
        run.step(batch)
    while run.compressor._steps.policy.is_due():
        run.step(batch)
    with (
        mock.patch.object(Gpu, "_wait", autospec=True, side_effect=Gpu._wait) as for_receipts,
        mock.patch.object(
            torch.cuda.Event, "synchronize", autospec=True, side_effect=torch.cuda.Event.synchronize
        ) as for_events,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        report_syncs = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
        report_syncs("warn")
        run.model(*batch).backward()
        report_syncs("default")
    run.detach()
    own = {"for a receipt": for_receipts.call_count, "for an event": for_events.call_count}
    return Counter(own | Counter(waits_among(caught)))


def largest_batch(workload: workloads.Workload, method: Method, device: torch.device, cap: float) -> int:
    """Of a settled step whose peak stays under the cap."""
    run = Run(workload, method, device)
    if run.compressor is not None:
        run.compressor.calibrate(partial(run.model, *workload.batch_on(device, 0)))

    def peak(size: int) -> float:
        try:
            return peak_of(partial(run.step, replace(workload, batch=size).batch_on(device, 0)), device)
        except torch.OutOfMemoryError:
            return 4 * cap

    return largest(peak, cap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--methods", type=some_of(list(METHODS)), default=list(METHODS), metavar="LIST")
    parser.add_argument("--warmup", type=int, default=WARMUP)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--limits", action="store_true", help="also find the waits and the largest batch")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--autocast", action="store_true", help="a ResNet in float16 and channels_last")
    parser.add_argument("--device")
    args = parser.parse_args()
    device = choose_device(args.device)
    with device:  # where a large model's weights are drawn in no time
        workload = replace(MODELS[args.model](), dtype=getattr(torch, args.dtype))
    if args.autocast:
        workload = workloads.under_autocast(workload)
    print(f"{args.model}, batch {workload.batch}, on {device_name(device)}\n", flush=True)
    found = compare(workload, {name: METHODS[name] for name in args.methods}, device, args.warmup, args.steps)
    print(table(found), end="\n\n")
    for name, figures in found.items():
        step, host = (f"{1e3 * seconds:.1f} ms" for seconds in figures.times)
        print(f"{name}: a step takes {step}, and the host {host}.", figures.report, sep="\n", flush=True)
    if args.limits:
        print(
            f"\nThe host's waits in a settled step: {dict(host_waits(workload, device, args.warmup))}",
            flush=True,
        )
        cap = max(found[args.methods[0]].memory.peak, 1 << 20)
        for name in ("plain", "checkpointing", "comet"):
            size = largest_batch(workload, METHODS[name], device, cap)
            print(f"The largest batch within {cap / 2**20:.0f} MiB, {name}: {size}", flush=True)


if __name__ == "__main__":
    main()
