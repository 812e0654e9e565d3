"""Draws a training step's time against its memory for a sweep of budgets, beside gradient checkpointing.

python bench/budgets.py --text shakespeare.txt --images photos/
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import command
import torch
import workloads
from methods import WARMUP, Figures, Method, compare, device_name, table

from comet.cli.bench import choose_device
from comet.cli.options import list_of, parse_size
from comet.optional import require

REFERENCES = {"plain": Method(), "checkpointing": Method(checkpoints=True)}

Sweep = Mapping[str, Figures]
"""By the name of a reference, or else by the budget."""


def sweep(
    workload: workloads.Workload, shares: Sequence[float], device: torch.device, warmup: int, steps: int
) -> Sweep:
    methods = REFERENCES | {f"{share:.0%}": Method(True, share, recomputes=True) for share in shares}
    found = compare(workload, methods, device, warmup, steps)
    print(table(found), flush=True)
    return found


def draw(sweeps: Mapping[str, Sweep], setting: str, path: Path) -> None:
    figure = require("matplotlib.figure", "bench").Figure((5.5 * len(sweeps), 3.6), layout="constrained")
    panels = figure.subplots(1, len(sweeps), squeeze=False)[0]
    for axes, (title, found) in zip(panels, sweeps.items(), strict=True):
        points = {name: (figures.memory.held / 2**20, figures.slowdown) for name, figures in found.items()}
        budgets = {name: point for name, point in points.items() if name not in REFERENCES}
        axes.plot(*zip(*budgets.values(), strict=True), "o-", label="comet, by its budget")
        for name, point in budgets.items():
            axes.annotate(name, point, xytext=(4, 6), textcoords="offset points", fontsize=8)
        for name, style in zip(REFERENCES, ("ks", "r^"), strict=True):
            axes.plot(*points[name], style, label=name)
        axes.set(xscale="log", xlabel="activations held (MiB)", ylabel="step time, over plain training's")
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.set_title(f"{title} {setting}", fontsize=10)
        axes.margins(0.1)
        axes.grid(color="0.92", which="both")
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_options(parser)
    parser.add_argument(
        "--shares",
        type=list_of(float),
        default=[0.7, 0.4, 0.2, 0.1, 0.05, 0.03],
        metavar="LIST",
        help="the budgets, as shares of what plain training holds (default: %(default)s)",
    )
    for option, default in (("--warmup", WARMUP), ("--steps", 5)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    parser.add_argument("--picture", type=Path, default=Path("budgets.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    device, sweeps = choose_device(args.device), {}
    for name, workload in workloads.chosen(args).items():
        print(f"\n{name}, on {device_name(device)}\n")
        sweeps[name] = sweep(workload, args.shares, device, args.warmup, args.steps)
    draw(sweeps, f"in {args.dtype}, on {device_name(device)}", args.picture)


if __name__ == "__main__":
    command.run(main)
