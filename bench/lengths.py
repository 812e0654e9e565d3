"""Draws the worst step's peak, and the bytes that are offloaded, against the sequence's length.

    python bench/lengths.py --picture docs/internals/lengths.png

The model is an untrained Llama with an 8B model's depth and proportions, and a chunked loss.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import command
import torch
import workloads
from methods import COMPARED, METHODS, WARMUP, Memory, Run, device_name

from comet.cli.bench import choose_device
from comet.cli.options import list_of, parse_size
from comet.optional import require

STYLES = dict(zip(COMPARED, ("k.-", "C3^-", "C3^--", "C0o-", "C0o--", "C2s--"), strict=True))

Sweep = Mapping[str, Mapping[int, Memory]]
"""By the method, and then by the length."""


def sweep(lengths: list[int], width: int, layers: int, device: torch.device, warmup: int) -> Sweep:
    found: dict[str, dict[int, Memory]] = {name: {} for name in COMPARED}
    print("| tokens | method | worst step's peak, MiB | offloaded, MiB |\n|---|---|---|---|")
    for length in lengths:
        workload = workloads.deep_llama(1, length, width, layers)
        # What torch allocates once for these shapes belongs to no method's peak.
        Run(workload, METHODS["plain"], device).step(workload.batch_on(device, 0))
        for name in COMPARED:
            run = Run(workload, METHODS[name], device)
            run.warm_up(warmup)
            memory = found[name][length] = run.memory()
            run.detach()
            print(
                f"| {length} | {name} | {memory.worst_peak / 2**20:.1f} | {memory.offloaded / 2**20:.1f} |",
                flush=True,
            )
    return found


def draw(found: Sweep, setting: str, path: Path) -> None:
    figure = require("matplotlib.figure", "bench").Figure((10, 3.9), layout="constrained")
    peaks, tier = figure.subplots(1, 2)
    for name, sizes in found.items():
        peaks.plot(
            list(sizes), [each.worst_peak / 2**20 for each in sizes.values()], STYLES[name], label=name
        )
        if METHODS[name].offloads:
            tier.plot(list(sizes), [each.offloaded / 2**20 for each in sizes.values()], STYLES[name])
    for axes, title in ((peaks, "The worst step's peak"), (tier, "What a settled step offloads")):
        axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="MiB", title=title)
        axes.set_xticks(lengths := list(found["plain"]), map(str, lengths))
        axes.set_xticks([], minor=True)
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(color="0.92")
    figure.legend(frameon=False, loc="outside right center", fontsize=9)
    figure.suptitle(setting, fontsize=10)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--lengths",
        type=list_of(parse_size),
        default=[512, 1024, 2048, 4096],
        metavar="LIST",
        help="default: %(default)s",
    )
    for option, default in (("--width", 128), ("--layers", 32), ("--warmup", WARMUP)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--picture", type=Path, default=Path("lengths.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    found = sweep(args.lengths, args.width, args.layers, device, args.warmup)
    setting = f"A Llama of {args.layers} layers of width {args.width}, in bfloat16, on {device_name(device)}"
    draw(found, setting, args.picture)


if __name__ == "__main__":
    command.run(main)
