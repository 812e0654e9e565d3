"""Makes the README's table, which sets comet beside plain training and gradient checkpointing.

    python bench/headline.py --text shakespeare.txt --images photos/

It runs on a GPU if there is one. docs/internals/figures.md has the method.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import command
import torch
import workloads
from methods import COMPARED, METHODS, WARMUP, compare, device_name, table

from comet.cli.bench import choose_device
from comet.cli.options import parse_size

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M"


def wide_llama(device: torch.device) -> tuple[str, workloads.Workload]:
    """A 1B Llama's layers, with the share of its vocabulary that they would have."""
    layers, batch = (8, 4) if device.type == "cuda" else (2, 1)
    vocabulary = workloads.LLAMA_1B["vocab_size"] * layers // workloads.LLAMA_1B["num_hidden_layers"]
    workload = workloads.random_llama(batch, 1024, num_hidden_layers=layers, vocab_size=vocabulary)
    return f"{layers} layers of a 1B Llama, {batch} × 1,024 tokens", workload


def chosen(args: argparse.Namespace, device: torch.device) -> Iterator[tuple[str, workloads.Workload]]:
    yield from workloads.chosen(args).items()
    if args.text:
        title, workload = wide_llama(device)
        yield title, replace(workload, dtype=getattr(torch, args.dtype))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_options(parser, LANGUAGE_MODEL, tokens=2048)
    parser.add_argument(
        "--methods",
        type=command.some_of(list(METHODS)),
        default=COMPARED,
        metavar="LIST",
        help=", ".join(METHODS),
    )
    for option, default in (("--warmup", WARMUP), ("--steps", 5)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    for title, workload in chosen(args, device):
        found = compare(
            workload, {name: METHODS[name] for name in args.methods}, device, args.warmup, args.steps
        )
        name, first = next(iter(found.items()))
        print(f"\n{title}, in {args.dtype}, on {device_name(device)}.")
        print(f"A {name} step takes {first.times.seconds:.3g} s.\n\n{table(found)}", flush=True)


if __name__ == "__main__":
    command.run(main)
