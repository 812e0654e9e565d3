"""`cometz compress`."""

import argparse
import shutil
import warnings
from collections.abc import Hashable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.progress import Progress
from torch import Tensor

from comet.cli import options
from comet.cli.terminal import human_bytes, progress_bar, say
from comet.codec.api import MOST_NAMED_FILLS, compress
from comet.codec.fills import is_zero_apart, unnamed_fills
from comet.codec.header import Header
from comet.codec.recipe import FLOATS
from comet.files import folders, formats, variances
from comet.files.atomic import file_named
from comet.files.schema import Document
from comet.files.tree import TENSORS, Keys, decoded_bytes, identity, leaves, map_tensors, name_of

HELP = "compress the floating-point tensors of a file or a folder within an error bound"
_EXAMPLES = """\
examples:
  cometz compress field.npy field.cmz --abs-error 0.01 --fill -999
  cometz compress model.safetensors model.cmz --rel-error 1e-3 --exact '*norm*'
  cometz compress checkpoint-500 small-500 --rel-error 1e-3
  cometz compress wind.f32 wind.cmz --abs-error 0.01 --dtype float32 --shape 100x500x500"""
_CODEC_OPTIONS = ("abs_error", "rel_error", "rounding", "seed", "preserve", "predictor", "coder", "fill")
_MOST_BOUNDS = 8  # that the summary lists
_NOTABLE_BYTES = 1 << 20  # of a file that a folder keeps as it is


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "input", type=Path, metavar="IN", help="a .npy, .npz, .safetensors, .pt or raw file, or a folder"
    )
    parser.add_argument(
        "output", metavar="OUT", help="the .cmz file to write, or for a folder another folder"
    )
    bound, number = parser.add_mutually_exclusive_group(required=True), options.checked(options.parse_bound)
    bound.add_argument("--abs-error", type=number, metavar="E", help="the largest error; 0 is lossless")
    bound.add_argument(
        "--rel-error", type=number, metavar="R", help="the same, as a share of each tensor's range"
    )
    parser.add_argument(
        "--fill", type=float, metavar="VALUE", help="marks missing points: kept exactly, and out of the range"
    )
    parser.add_argument("--rounding", choices=["nearest", "unbiased"], help="default: nearest")
    parser.add_argument("--seed", type=int, help="for unbiased rounding (default: a fresh one)")
    parser.add_argument("--preserve", choices=["zeros", "sign"], help="keep each zero, or each sign too")
    parser.add_argument("--predictor", choices=["auto", "none", "channel", "lorenzo"], help="default: auto")
    parser.add_argument("--coder", choices=["huffman", "bitpack"], help="bitpack is faster and larger")
    parser.add_argument(
        "--exact",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep tensors whose names match as they are; may be given again",
    )
    parser.add_argument(
        "--compress-variances",
        action="store_true",
        help="compress second moments and running variances too, which then stay positive (default: exact)",
    )
    parser.add_argument(
        "--compress-small",
        action="store_true",
        help=f"compress scales and tensors of up to {variances.SMALL} values too (default: exact)",
    )
    options.add_output_options(parser)
    options.add_input_options(parser)


class _Compression:
    """One run of the command, and what its summary will say."""

    def __init__(self, args: argparse.Namespace, bar: Progress) -> None:
        self._args, self._bar, self._task = args, bar, bar.add_task("reading", total=None)
        self._chosen = {name: value for name in _CODEC_OPTIONS if (value := getattr(args, name)) is not None}
        self._unmatched = dict.fromkeys(args.exact)
        self.bounds: list[tuple[str, float]] = []  # of each tensor that was compressed
        self.protected: list[int] = []  # the bytes of each that a resumed run needs
        self.small: list[int] = []  # the bytes of each small tensor or scale that stayed exact
        self.unshrunk: list[str] = []  # the files that are stored whole
        self.copied: list[str] = []
        self.warnings: list[str] = []

    def read(self, path: Path) -> Document:
        self._bar.reset(self._task, description=f"reading {path.name}", total=None)
        return formats.read(path, self._args.memory, self._args.dtype, self._args.shape)

    def _named_exact(self, document: Document) -> set[Hashable]:
        found = set()
        for keys, leaf in leaves(document.tree):
            for pattern in self._args.exact if isinstance(leaf, TENSORS) else ():
                if fnmatchcase(name_of(keys), pattern):
                    found.add(identity(leaf))
                    self._unmatched.pop(pattern, None)
        return found

    def check_patterns(self) -> None:
        for pattern in self._unmatched:
            raise ValueError(f"--exact {pattern!r} matches no tensor; `cometz info` lists their names")

    def compressed(self, path: Path, document: Document) -> Document:
        args, before = self._args, len(self.bounds)
        total, exact = options.check_memory(path, document, args.memory), self._named_exact(document)
        positive, moments, means = variances.find(document.tree, path.name)
        # Rounding to the nearest at most doubles a first moment. Any other rounding may raise a small one to
        # the bound, and its small second moment would then make a huge step of that.
        unsafe = means | moments if args.rounding == "unbiased" or args.preserve == "sign" else means
        needed = (
            (unsafe if args.compress_variances else unsafe | positive)
            if args.abs_error or args.rel_error
            else ()
        )

        tensors = {identity(leaf) for _, leaf in leaves(document.tree) if isinstance(leaf, TENSORS)}
        keeps_small = (len(tensors) > 1 or args.input.is_dir()) and not args.compress_small

        def convert(keys: Keys, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.dtype in FLOATS and identity(leaf) not in exact:
                if identity(leaf) in needed:
                    self.protected.append(leaf.nbytes)
                elif keeps_small and variances.is_small_or_scale(name_of(keys), leaf):
                    self.small.append(leaf.nbytes)
                    leaf = compress(leaf, abs_error=0)
                else:
                    leaf = self._tensor(name_of(keys), leaf, identity(leaf) in positive)
            self._bar.advance(self._task, decoded_bytes(leaf))
            return leaf

        self._bar.update(self._task, description=f"compressing {path.name}", total=total)
        tree, notes = (
            map_tensors(document.tree, convert),
            formats.with_source(document.notes, path, args.dtype),
        )
        self._bar.update(self._task, description="writing")
        return Document(tree, notes | {"options": self._chosen} if len(self.bounds) > before else notes)

    def _tensor(self, name: str, tensor: Tensor, is_variance: bool) -> Any:
        chosen: dict[str, Any] = self._chosen | (
            {"rounding": "nearest", "preserve": "sign"} if is_variance else {}
        )
        if "seed" in chosen:  # tensors with one seed would share their errors' pattern
            chosen["seed"] += len(self.bounds)
        if chosen.get("abs_error") or chosen.get("rel_error"):
            named = [chosen["fill"]] if "fill" in chosen else []
            fills = named + unnamed_fills(tensor, named)
            chosen["fill"] = fills + [0.0] * (len(fills) < MOST_NAMED_FILLS and is_zero_apart(tensor, fills))
        with warnings.catch_warnings():  # only a fill that the user has named is worth a warning
            warnings.simplefilter("default" if "fill" in self._chosen else "ignore")
            packed = compress(tensor, **chosen)
        self.bounds.append((name, Header.read(packed._parts.stream).unit))
        return packed

    def write(self, document: Document, output: Path, source: Path, overwrite: bool) -> None:
        if formats.write_compressed(document, output, source, overwrite=overwrite):
            self.unshrunk.append(source.name)

    def into_folder(self, path: Path, target: Path) -> None:
        """A file is copied unless it has something to compress."""
        document, kind = None, formats.format_of(path)
        if kind == "cmz" and formats.stands_for_a_file(path):
            raise ValueError(f"{path}: comes from a folder that is compressed already: decompress that first")
        if kind in formats.OF_TENSORS:
            try:
                document = self.read(path)
            except ValueError as error:  # as for a Trainer's pickled arguments
                if path.stat().st_size >= _NOTABLE_BYTES or kind != "pt":
                    self.warnings.append(f"{error}; it was copied as it is")
        if document and any(isinstance(x, Tensor) and x.dtype in FLOATS for _, x in leaves(document.tree)):
            if path.with_name(name := f"{path.name}.cmz").exists():
                raise ValueError(f"{path}: its compressed file would take the name of {name}: move that out")
            tree, notes = self.compressed(path, document)
            try:
                self.write(Document(tree, notes | {"in_folder": True}), target.with_name(name), path, False)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}: {error}") from None
            shutil.copymode(path, target.with_name(name))
        else:
            folders.copy_file(path, target)
            self.copied.append(path.name)


def _compress_file(args: argparse.Namespace, work: _Compression) -> tuple[int, int]:
    output = file_named(args.output)
    options.check_output(output, [args.input], args.force)
    if formats.format_named(output) not in ("cmz", "raw", None):  # most likely, IN and OUT are swapped
        raise ValueError(f"{output}: compress writes a .cmz file, and this name is another format's")
    tree, notes = work.compressed(args.input, work.read(args.input))
    work.check_patterns()
    work.write(Document(tree, notes), output, args.input, args.force)
    return args.input.stat().st_size, output.stat().st_size


def _compress_folder(args: argparse.Namespace, work: _Compression) -> tuple[int, int]:
    layout = options.checked_folder(args)
    with folders.replacing(Path(args.output), layout.folders) as draft:
        for file in layout.files:
            work.into_folder(args.input / file, draft / file)
        work.check_patterns()
        return folders.size_of(args.input), folders.size_of(draft)


def _summarise(args: argparse.Namespace, work: _Compression, before: int, after: int) -> None:
    sizes = f"{human_bytes(before)} -> {human_bytes(after)} ({before / max(after, 1):.2f}x)"
    say(f"{args.input}: {sizes}, {args.output}")
    if args.rel_error is not None:
        ordered = sorted(work.bounds, key=lambda pair: pair[1])
        is_long = len(ordered) > _MOST_BOUNDS
        ends = zip(("least ", "largest "), (ordered[0], ordered[-1]), strict=True) if is_long else None
        for which, (name, bound) in ends or (("", pair) for pair in work.bounds):
            say(f"{which}absolute bound: {bound:.6g}" + f", for {name}" * bool(name))
    if work.protected:
        say(
            f"kept exact, so that training can resume: {len(work.protected)} tensors of second moments, "
            f"variances or other optimizer state, {human_bytes(sum(work.protected))}"
            + " (--compress-variances compresses the first two)"
            * (not args.compress_variances)
        )
    if work.small:
        say(
            f"kept exact: {len(work.small)} scales or tensors of up to {variances.SMALL} values, "
            f"{human_bytes(sum(work.small))} (--compress-small compresses them)"
        )
    if work.unshrunk:
        names = ", ".join(work.unshrunk[:_MOST_BOUNDS])
        say(f"stored whole and exact, since compressing did not shrink them: {names}")
    if work.copied:
        say(f"copied unchanged: {len(work.copied)} files, such as {', '.join(work.copied[:_MOST_BOUNDS])}")


def run(args: argparse.Namespace) -> None:
    with progress_bar(quiet=args.quiet) as bar:
        work = _Compression(args, bar)
        sizes = (_compress_folder if args.input.is_dir() else _compress_file)(args, work)
    if not (work.bounds or work.protected or work.small):
        work.warnings.append(
            f"{args.input} has no floating-point tensor to compress, and was stored as it is"
        )
    for warning in work.warnings:
        say(f"cometz: warning: {warning}")
    if not args.quiet:
        _summarise(args, work, *sizes)
