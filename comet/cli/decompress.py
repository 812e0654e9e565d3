"""`cometz decompress`."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from rich.progress import Progress

from comet.cli import options
from comet.cli.compare import Errors, compare, print_errors
from comet.cli.terminal import human_bytes, progress_bar, say
from comet.codec.api import decompress
from comet.codec.compressed import Compressed
from comet.files import folders, formats
from comet.files.atomic import file_named
from comet.files.schema import Document
from comet.files.tree import Keys, decoded_bytes, map_tensors

HELP = "restore a compressed file, in the format that the output's name asks for, or a whole folder"
_EXAMPLES = """\
examples:
  cometz decompress field.cmz restored.npy --compare field.npy
  cometz decompress model.cmz model.safetensors --force
  cometz decompress small-500 checkpoint-500
  cometz decompress wind.cmz wind.f32"""
_OUTPUTS = ".npy, .npz, .safetensors, .pt, or .raw for raw values"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "input",
        type=Path,
        metavar="IN",
        help="a .cmz file, a compressed folder, or any other file to convert",
    )
    parser.add_argument("output", metavar="OUT", help=f"a folder, or a name that ends in {_OUTPUTS}")
    parser.add_argument(
        "--compare", type=Path, metavar="ORIGINAL", help="print the largest error, the PSNR and the ratio"
    )
    options.add_output_options(parser)
    options.add_input_options(parser)


class _Restoration:
    """One run of the command."""

    def __init__(self, args: argparse.Namespace, bar: Progress) -> None:
        self._args, self._bar, self._task = args, bar, bar.add_task("reading", total=None)
        self.errors: list[Errors] = []
        self.warnings: list[str] = []

    def restore(self, path: Path, output: Path, original: Path | None, prefix: str = "") -> None:
        args = self._args
        self._bar.reset(self._task, description=f"reading {path.name}", total=None)
        document = formats.read(path, args.memory, args.dtype, args.shape)
        kind = formats.format_to_restore(output, document.notes)
        if kind is None or kind == "cmz":
            raise ValueError(f"{output}: the output's name must end in {_OUTPUTS}")
        total = options.check_memory(path, document, args.memory, ties_count=kind != "pt")

        def convert(keys: Keys, leaf: Any) -> Any:
            leaf = decompress(leaf) if isinstance(leaf, Compressed) else leaf
            self._bar.advance(self._task, decoded_bytes(leaf))
            return leaf

        self._bar.update(self._task, description=f"decompressing {path.name}", total=total)
        tree = map_tensors(document.tree, convert)
        if original is not None:
            self.errors += compare(original, document, tree, args.memory, prefix)
        self._bar.update(self._task, description="writing")
        formats.write(Document(tree, document.notes), output, kind, overwrite=args.force)
        if document.notes.get("safetensors") and kind != "safetensors":
            self.warnings.append(f"{output} has no place for the safetensors metadata, which was left out")
        if kind == "raw" and isinstance(tree, dict) and output.suffix.lower() in formats.AMBIGUOUS:
            self.warnings.append(
                f"{output} holds raw values, without the tensor's name: for torch.load, write .pt"
            )


def _restore_file(args: argparse.Namespace, work: _Restoration) -> tuple[int, int]:
    output = file_named(args.output)
    options.check_output(output, [args.input, *filter(None, [args.compare])], args.force)
    work.restore(args.input, output, args.compare)
    return args.input.stat().st_size, output.stat().st_size


def _restore_folder(args: argparse.Namespace, work: _Restoration) -> tuple[int, int]:
    """A file's name comes from the folder, never from within a file."""
    layout, restored = options.checked_folder(args), 0
    if args.compare is not None:
        if not args.compare.is_dir():
            raise ValueError(f"{args.compare}: is no folder, and the input is one")
        folders.check_target(args.compare, Path(args.output), overwrite=True)
    with folders.replacing(Path(args.output), layout.folders) as draft:
        for file in layout.files:
            if not formats.stands_for_a_file(path := args.input / file):
                folders.copy_file(path, draft / file)
                continue
            if (args.input / (name := file.with_name(file.stem))).exists():
                raise ValueError(f"{path}: it would take the name of {name.name}: move that out")
            work.restore(path, draft / name, args.compare and args.compare / name, f"{name}: ")
            shutil.copymode(path, draft / name)
            restored += 1
        if not restored:
            work.warnings.append(
                f"{args.input} has no file that `cometz compress` made of a folder, and was copied"
            )
        return folders.size_of(args.input), folders.size_of(draft)


def run(args: argparse.Namespace) -> None:
    with progress_bar(quiet=args.quiet) as bar:
        work = _Restoration(args, bar)
        before, after = (_restore_folder if args.input.is_dir() else _restore_file)(args, work)
    for warning in work.warnings:
        say(f"cometz: warning: {warning}")
    if not args.quiet:
        say(f"{args.input}: {human_bytes(before)} -> {human_bytes(after)}, {args.output}")
    if args.compare is not None:
        original = folders.size_of(args.compare) if args.compare.is_dir() else args.compare.stat().st_size
        print_errors(work.errors, original / max(before, 1))
