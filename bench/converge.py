"""Trains from the same seeds with and without compression, and writes a table and a plot.

    python bench/converge.py --fashion fashion-mnist/ --text shakespeare.txt --cora cora.npz

Each finished run is a file in --out, and is not run again: repeat the command to resume. Several commands
with different --tasks may share the folder. docs/internals/figures.md has the method.
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import command
import torch
from catalog import DEFAULT, PLAIN, POLICIES, TASKS
from outcomes import Run, plot, table

from comet.cli.options import parse_size
from comet.files.atomic import replacing

OTHERS_SEEDS = 3  # for a task's other methods


def train(name: str, method: str, seed: int, steps: int, source: Path) -> Run:
    torch.manual_seed(seed)
    policy, start = None if method == PLAIN else POLICIES[method], time.process_time()
    score, sizes, losses, others = TASKS[name].train(
        source, torch.Generator().manual_seed(seed), steps, policy
    )
    ratio = sum(raw for raw, _ in sizes) / sum(stored for _, stored in sizes) if sizes else 1.0
    return Run(name, method, seed, steps, score, ratio, time.process_time() - start, losses, others)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fashion", type=Path, metavar="DIR", help="Fashion-MNIST's four .gz files")
    parser.add_argument("--text", type=Path, metavar="FILE", help="Tiny Shakespeare, or any long text")
    parser.add_argument(
        "--cora", type=Path, metavar="FILE", help="an .npz of features, labels, edges, train and test"
    )
    for name, choices in (("--tasks", list(TASKS)), ("--methods", [PLAIN, *POLICIES])):
        parser.add_argument(
            name, type=command.some_of(choices), default=choices, metavar="LIST", help=", ".join(choices)
        )
    parser.add_argument("--seeds", type=parse_size, help="how many (default: each task's own)")
    parser.add_argument("--steps", type=parse_size, help="of each run (default: each task's own)")
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[1] / "build/converge", metavar="DIR"
    )
    return parser.parse_args(argv)


def wanted(args: argparse.Namespace) -> Iterator[tuple[str, str, int]]:
    """Seed by seed, so that a run that is cut short leaves pairs."""
    for name in args.tasks:
        for seed in range(args.seeds or TASKS[name].seeds):
            others = TASKS[name].others if seed < (args.seeds or OTHERS_SEEDS) else ()
            yield from ((name, m, seed) for m in args.methods if m in (PLAIN, DEFAULT, *others))


def read(path: Path) -> Run:
    try:
        return Run(**json.loads(path.read_text()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not the record of a run: {error}") from None


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    waiting = []
    for name, method, seed in wanted(args):  # whatever is wrong shows before the long part
        steps, source = args.steps or TASKS[name].steps, getattr(args, TASKS[name].source)
        path = args.out / f"{name}-{steps}-{method}-{seed}.json"
        if not path.exists():
            if source is None or not source.exists():
                raise ValueError(f"{name} needs --{TASKS[name].source}, and {source or 'none'} was not found")
            waiting.append((path, (name, method, seed, steps, source)))
    args.out.mkdir(parents=True, exist_ok=True)
    for path, arguments in waiting:
        if not path.exists():
            run = train(*arguments)
            with replacing(path) as draft:
                draft.write_text(json.dumps(asdict(run)))
            print(f"{path.stem}: {run.score:.4f} at {run.ratio:.1f}×, {run.seconds:.0f} s", flush=True)

    runs = [read(path) for path in sorted(args.out.glob("*.json"))]
    runs = [run for run in runs if run.steps == (args.steps or TASKS[run.task].steps)]
    runs.sort(key=lambda run: (list(TASKS).index(run.task), [PLAIN, *POLICIES].index(run.method)))
    print(text := table(runs))
    (args.out / "table.md").write_text(text + "\n", encoding="utf-8")
    if any(run.method != PLAIN for run in runs):
        plot(runs, args.out / "plot.png")


if __name__ == "__main__":
    command.run(main)
