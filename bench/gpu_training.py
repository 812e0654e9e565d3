"""Step time, peak and noise of one model with random weights, for each way of training it. Also
the largest batch, and how often the host waits in a settled step.
"""

import argparse
import gc
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import workloads
from command import some_of
from memory import largest, peak_of
from methods import METHODS, Method, device_name, measure, prepared, run_step

from comet.cli.bench import choose_device
from comet.devices.gpu import Gpu

SMALL_LLAMA = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
# An 8B model's depth and proportions, with logits as light as those of a chunked loss.
DEEP_LLAMA = SMALL_LLAMA | {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 32}
DEEP_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "llama": lambda: workloads.random_llama(4, 1024),
    "deep-llama": lambda: workloads.random_llama(8, 256, **DEEP_LLAMA),
    "resnet50": lambda: workloads.random_resnet(128, 224),
    "small-llama": lambda: workloads.random_llama(
        4, 64, **SMALL_LLAMA, num_attention_heads=2, num_key_value_heads=1
    ),
    "small-resnet": lambda: workloads.random_resnet(4, 32, depths=[1], hidden_sizes=[32], embedding_size=16),
}


def host_waits(workload: workloads.Workload, device: torch.device, warmup: int) -> Counter[str]:
    """In a settled step. torch reports its own, of which the loop's two are left out."""
    model, compressor = prepared(workload, METHODS["comet"], device)
    assert compressor is not None
    batch, waits = workload.batch_on(device, 0), Counter[str]()
    for _ in range(warmup):
        run_step(model, batch)
    while compressor._steps.policy.is_due():
        run_step(model, batch)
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
        model(*batch).backward()
        report_syncs("default")
    waits.update({"for a receipt": for_receipts.call_count, "for an event": for_events.call_count})
    waits.update(f"at {each.filename}:{each.lineno}" for each in caught if "synchroniz" in str(each.message))
    compressor.detach()
    return waits


def largest_batch(workload: workloads.Workload, method: Method, device: torch.device, cap: float) -> int:
    """Of a settled step whose peak stays under the cap."""
    model, compressor = prepared(workload, method, device)
    if compressor is not None:
        compressor.calibrate(partial(model, *workload.batch_on(device, 0)))

    def peak(size: int) -> float:
        try:
            return peak_of(
                partial(run_step, model, replace(workload, batch=size).batch_on(device, 0)), device
            )
        except torch.OutOfMemoryError:
            return 4 * cap

    return largest(peak, cap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--methods", type=some_of(list(METHODS)), default=list(METHODS), metavar="LIST")
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--limits", action="store_true", help="also find the waits and the largest batch")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device")
    args = parser.parse_args()
    device = choose_device(args.device)
    with device:  # where a large model's weights are drawn in no time
        workload = replace(MODELS[args.model](), dtype=getattr(torch, args.dtype))
    print(f"{args.model}, batch {workload.batch}, on {device_name(device)}\n")
    print(
        "| method | step, ms | over its twin's | host, ms | held, MiB | peak, MiB | worst step's | noise |\n"
        + "|---" * 8
        + "|"
    )
    peaks = []
    for name in args.methods:
        found = measure(workload, METHODS[name], device, args.warmup, args.steps, worst=True)
        times = f"{1e3 * found.seconds:.1f} | {found.slowdown:.2f} | {1e3 * found.host_seconds:.1f}"
        sizes = " | ".join(
            f"{(size or 0) / 2**20:.1f}" for size in (found.held, found.peak, found.worst_peak)
        )
        print(f"| {name} | {times} | {sizes} | {found.noise:.3f} |", flush=True)
        peaks.append(found.peak)
        gc.collect()
    if args.limits:
        print(
            f"\nThe host's waits in a settled step: {dict(host_waits(workload, device, args.warmup))}",
            flush=True,
        )
        cap = max(peaks[0], 1 << 20)
        for name in ("plain", "checkpointing", "comet"):
            size = largest_batch(workload, METHODS[name], device, cap)
            print(f"The largest batch within {cap / 2**20:.0f} MiB, {name}: {size}", flush=True)


if __name__ == "__main__":
    main()
