"""`cometz bench`."""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from comet.cli import options
from comet.cli.benchmark import contenders, display
from comet.cli.benchmark.activations import activations
from comet.cli.benchmark.measure import Bound, Row, Sample, measure, trials
from comet.cli.terminal import print_json, printable, progress_bar, say
from comet.codec.api import decompress
from comet.codec.backend import backends, engine_for
from comet.codec.compressed import Compressed
from comet.codec.recipe import FLOATS
from comet.files import formats
from comet.files.tree import identity, leaves

HELP = "measure size, error and speed, beside a plain copy and the installed peers"
_EXAMPLES = """\
examples:
  cometz bench
  cometz bench field.npy --abs-error 0.1,0.01 --plot sizes.png
  cometz bench model.safetensors --no-peers --json"""
_VALUES = {"cpu": 2**22, "cuda": 2**26}  # enough that the work outweighs the call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="default: activations of two small networks"
    )
    bounds, numbers = parser.add_mutually_exclusive_group(), options.list_of(options.parse_bound)
    bounds.add_argument(
        "--sigmas",
        type=numbers,
        default="0.5,0.1,0.01",
        metavar="S,...",
        help="bounds in standard deviations of each tensor (default: %(default)s)",
    )
    bounds.add_argument("--abs-error", type=numbers, metavar="E,...", help="absolute bounds")
    bounds.add_argument("--rel-error", type=numbers, metavar="R,...", help="bounds as shares of the range")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--values",
        type=options.checked(options.parse_size),
        metavar="N",
        help="size of each activation, without FILE (default: 4M, or 64M on a GPU)",
    )
    parser.add_argument(
        "--seconds",
        type=options.checked(options.parse_bound),
        default=0.1,
        help="time to spend on each speed (default: %(default)s)",
    )
    parser.add_argument("--no-peers", action="store_true", help="measure only comet and the copy")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument(
        "--plot",
        type=options.checked(options.parse_file),
        metavar="PICTURE",
        help="draw size against error: .png, .svg or .pdf",
    )
    parser.add_argument("-f", "--force", action="store_true", help="overwrite PICTURE if it exists")
    options.add_input_options(parser)


def choose_device(name: str | None) -> torch.device:
    cuda = backends()["cuda"]
    if name is None:
        name = "cuda" if cuda["available"] and torch.cuda.is_available() else "cpu"
        if name == "cpu" and torch.cuda.is_available():
            say(f"cometz: warning: measuring the CPU, not the GPU: {cuda['detail']}")
    if name == "cpu":
        return torch.device(name)
    if name.partition(":")[0] != "cuda":
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}")
    if not (cuda["available"] and torch.cuda.is_available()):
        raise ValueError(f"--device {name} cannot be used: {cuda['detail']}")
    device = torch.empty(0, device=name).device
    engine_for(device)  # a failed self-check is an error, not a row
    return device


def _read_sample(path: Path, args: argparse.Namespace, device: torch.device) -> Sample:
    document = formats.read(path, args.memory, args.dtype, args.shape)
    options.check_memory(path, document, args.memory)
    floats = {
        identity(leaf): leaf
        for _, leaf in leaves(document.tree)
        if isinstance(leaf, Tensor | Compressed) and leaf.dtype in FLOATS and leaf.shape.numel()
    }
    if not floats:
        raise ValueError(f"{path}: it has no floating-point values to measure")
    tensors = (decompress(x) if isinstance(x, Compressed) else x.detach() for x in floats.values())
    return Sample(str(path), [x.to(device) for x in tensors])


def _bounds(args: argparse.Namespace) -> list[Bound]:
    if args.abs_error:
        return [Bound(amount, "absolute") for amount in args.abs_error]
    if args.rel_error:
        return [Bound(amount, "range") for amount in args.rel_error]
    return [Bound(amount, "sigma") for amount in args.sigmas]


def run(args: argparse.Namespace) -> None:
    if args.files and args.values:
        raise ValueError("--values sizes the built-in activations, and a FILE is measured whole")
    if not args.files and (args.dtype or args.shape):
        raise ValueError("--dtype and --shape describe a raw FILE, and none was given")
    if args.plot:
        display.check_picture(args.plot)
        options.check_output(args.plot, args.files, args.force)
    device = choose_device(args.device)
    others, missing = ([], []) if args.no_peers else contenders.peers(device)
    plan = list(trials([*contenders.ours(), *others], _bounds(args)))

    rows: list[Row] = []
    with progress_bar(auto_refresh=False) as bar:  # a thread that redraws it would be in the timings
        task = bar.add_task("reading" if args.files else "training two small networks", total=None)
        bar.refresh()
        samples = [_read_sample(path, args, device) for path in args.files]
        samples = samples or activations(args.values or _VALUES[device.type], device)
        for sample in samples:
            for contender, bound in plan:
                doing = printable(f"{sample.name}: {contender.name}")
                bar.update(
                    task, description=doing, total=len(samples) * len(plan), completed=len(rows), refresh=True
                )
                rows.append(measure(sample, contender, bound, args.seconds))

    machine = display.machine(device)
    if args.json:
        print_json({"machine": machine, "not_installed": missing, "rows": [asdict(row) for row in rows]})
    else:
        print(machine["gpu"] or f"{machine['cpu']}, {machine['instruction_set']}")
        display.print_rows(rows)
        if missing:
            print(f"\nNot installed: {', '.join(missing)}.")
            print('pip install ".[peers]" in a clone of cometz adds SZ3, zfp and zstd.')
    if args.plot:
        display.plot(rows, args.plot, overwrite=args.force)
    if failed := next((row for row in rows if row.failure and row.codec.startswith("comet")), None):
        raise RuntimeError(f"{failed.codec} failed on {failed.sample}: {failed.failure}")
