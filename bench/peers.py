"""Measures comet and its peers in one run, on the same real activations and a smooth field.

    python bench/peers.py --images photos/ --text book.txt --sizes 64K,4M --json rows.json

docs/internals/figures.md says how each figure is taken.
"""

import argparse
import itertools
import json
import os
import statistics
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import command
import samples
import torch
from program import Program

from comet.cli.bench import choose_device
from comet.cli.benchmark import contenders, display
from comet.cli.benchmark.measure import Bound, Sample, measure, trials
from comet.cli.options import list_of, parse_bound, parse_size
from comet.cli.terminal import print_table
from comet.files.atomic import check_target


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="photographs, for the CNN")
    parser.add_argument("--text", type=Path, metavar="FILE", help="text, for the language model")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for name, parse, default in [
        ("--samples", command.some_of(samples.NAMES), ",".join(samples.NAMES)),
        ("--dtypes", command.some_of(["float32", "bfloat16"]), "float32,bfloat16"),
        ("--sizes", list_of(parse_size), "64K,4M,64M"),
        ("--sigmas", list_of(parse_bound), "0.5,0.1,0.01"),
        ("--threads", list_of(parse_size), f"1,{cores}"),
    ]:
        parser.add_argument(name, type=parse, default=default, metavar="LIST", help="default: %(default)s")
    parser.add_argument(
        "--codecs", type=list_of(str), metavar="LIST", help="how their names start (default: all)"
    )
    parser.add_argument(
        "--program",
        nargs=4,
        action="append",
        default=[],
        metavar=("NAME", "COMPRESS", "DECOMPRESS", "SECONDS"),
        help="an outside program for raw float32 files: two commands, in which {in}, {out}, {bound}, "
        "{count} and {threads} are filled in, and a regular expression whose group is the seconds that it "
        "prints for its own work, or 'wall' to time the whole process",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--seconds", type=float, default=0.1, help="on each speed (default: %(default)s)")
    parser.add_argument(
        "--cache", type=Path, default=Path(__file__).parents[1] / "build/activations", metavar="DIR"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every row there")
    parser.add_argument(
        "--plot", type=Path, metavar="PICTURE", help="size against error, at the largest size"
    )
    return parser.parse_args(argv)


def chosen_contenders(args, device):
    others, missing = contenders.peers(device)
    if missing:
        print(f"not installed: {', '.join(missing)}")
    found = [*contenders.ours(), *others, *(Program(*words) for words in args.program)]
    for start in args.codecs or []:
        if not any(contender.name.startswith(start) for contender in found):
            raise ValueError(f"no codec's name starts with {start!r}: {', '.join(c.name for c in found)}")
    return [contender for contender in found if contender.name.startswith(tuple(args.codecs or [""]))]


def print_summary(runs):
    """Each of our coders over the others, on the activations: the geometric mean, and our worst case."""
    groups = defaultdict(list)
    for size, rows in runs:
        rows = [row for row in rows if row.failure is None and row.sample != "field"]
        for ours, peer in itertools.product(rows, rows):
            rivals = (
                ours.codec == "comet huffman"
                and peer.bound == ours.bound
                and not peer.codec.startswith("comet")
            )
            if rivals or (ours.codec.startswith("comet") and peer.codec == "copy"):
                groups[f"{ours.codec} / {peer.codec}", ours.dtype, ours.threads, size].append((ours, peer))

    def spread(pairs, field, worst):
        ratios = [getattr(ours, field) / getattr(peer, field) for ours, peer in pairs]
        return f"{statistics.geometric_mean(ratios):.2f} ({worst(ratios):.2f})"

    fields = [("compress_gb_s", min), ("decompress_gb_s", min), ("stored_bytes", max)]
    lines = [[*map(str, key), *(spread(groups[key], *field) for field in fields)] for key in sorted(groups)]
    if lines:
        print("\nOver the activations and bounds: geometric mean (worst case)")
        headings = ["ratio of", "dtype", "threads", "size", "compress speed", "decompress speed", "bytes"]
        print_table(headings, lines, text_columns=2)


def main(argv=None):
    args = parse_arguments(argv)
    for name in set(args.samples) - {"field"}:  # whatever is missing shows before the long part
        samples.source_for(name, args.images, args.text)
    for path in filter(None, (args.json, args.plot)):
        check_target(path, overwrite=True)
    if args.plot:
        display.check_picture(args.plot)
    device = choose_device(args.device)
    plan = list(trials(chosen_contenders(args, device), [Bound(amount, "sigma") for amount in args.sigmas]))
    print(*filter(None, display.machine(device).values()), sep=", ")

    runs = []
    for name, size in itertools.product(args.samples, args.sizes):
        tensor = samples.sample(
            name, size, max(args.sizes), images=args.images, text=args.text, cache=args.cache
        )
        for dtype in args.dtypes:
            sample = Sample(name, [tensor.to(device, getattr(torch, dtype))])
            for threads in dict.fromkeys(args.threads):
                torch.set_num_threads(threads)
                runs.append((size, [measure(sample, *trial, args.seconds) for trial in plan]))
                display.print_rows(runs[-1][1])
    print_summary(runs)

    rows = [row for _, group in runs for row in group]
    if args.json:
        args.json.write_text(
            json.dumps({"machine": display.machine(device), "rows": list(map(asdict, rows))}, indent=1)
        )
    if args.plot:
        largest = [row for size, group in runs if size == max(args.sizes) for row in group]
        display.plot(largest, args.plot, overwrite=True)
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    command.run(main)
