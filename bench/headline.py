"""Makes the README's table, which sets comet beside plain training and gradient checkpointing.

    python bench/headline.py --text shakespeare.txt --images photos/

It runs on a GPU if there is one. docs/figures.md has the method.
"""

import argparse
import gc

import command
import torch
import workloads
from methods import METHODS, Figures, Method, device_name, measure

from comet.cli.bench import choose_device
from comet.cli.options import parse_size

COMPARED = ["plain", "checkpointing", "comet", "budget", "comet-compiled"]
HOST_WARMUP, HOST_STEPS = 40, 30


def host_slowdown(workload: workloads.Workload, method: Method) -> float:
    """A CPU is its own host. So the host's share is measured on the same graph with tiny tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return measure(
            workloads.miniature(workload), method, torch.device("cpu"), HOST_WARMUP, HOST_STEPS
        ).slowdown
    finally:
        torch.set_num_threads(threads)


def row(name: str, found: Figures) -> str:
    sizes = f"{found.held / 2**20:.0f} MiB | {found.peak / 2**20:.0f} MiB"
    return f"| {name} | {sizes} | {found.slowdown:.2f}× | {found.host_slowdown:.2f}× | {found.noise:.3f} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_options(parser)
    parser.add_argument(
        "--methods",
        type=command.some_of(list(METHODS)),
        default=COMPARED,
        metavar="LIST",
        help=", ".join(METHODS),
    )
    for option, default in (("--warmup", 16), ("--steps", 5)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    for title, workload in workloads.chosen(args).items():
        print(f"\n{title} in {args.dtype}, on {device_name(device)}\n")
        print("| method | held | peak | step time | host time | noise |\n" + "|---" * 6 + "|")
        for name in args.methods:
            found = measure(workload, METHODS[name], device, args.warmup, args.steps)
            if device.type == "cpu":
                found = found._replace(host_slowdown=host_slowdown(workload, METHODS[name]))
            print(row(name, found), flush=True)
            gc.collect()


if __name__ == "__main__":
    command.run(main)
