"""Options and checks that several subcommands share."""

import argparse
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from comet.files import folders, formats, raw
from comet.files.atomic import check_target, file_named
from comet.files.schema import Document

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides a ValueError's message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def parse_bound(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a finite number of at least 0, such as 0.01 or 1e-3")


def parse_file(text: str) -> Path:
    try:
        return file_named(text)
    except OSError as error:
        raise ValueError(f"{text} {error.strerror}") from None


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if match is None or not (size := int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))):
        raise ValueError(f"{text!r} is not a size such as 65536, 64K, 4M or 8G")
    return size


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return checked(lambda text: [parse(part.strip()) for part in text.split(",")])


def join_values(words: Iterable[str]) -> list[str]:
    """Lets `--shape 100 500 500` be written as SZ's users do, without swallowing a file's name after it, and
    keeps argparse from taking the value of `--fill -1e30` for an option.
    """
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] == ["--shape"] and re.fullmatch("[0-9]+,?", word):
            joined[-1] += f" {word}"
        elif joined[-1:] == ["--fill"] and re.fullmatch(r"-(\.?\d\S*|inf)", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def add_memory_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=checked(parse_size),
        default=formats.physical_memory(),
        metavar="SIZE",
        help="refuse a file that decodes to more than this, such as 8G (default: this machine's memory)",
    )


def add_input_options(parser: argparse.ArgumentParser) -> None:
    add_memory_option(parser)
    group = parser.add_argument_group("raw input")
    group.add_argument(
        "--dtype",
        type=checked(raw.parse_dtype),
        help="such as float32, float64, bfloat16, or '>f4' if big-endian",
    )
    group.add_argument(
        "--shape",
        type=checked(raw.parse_shape),
        help="such as 100x500x500; the last dimension varies fastest",
    )


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="overwrite OUT if it exists")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress and no summary")


def check_output(output: Path, inputs: Iterable[Path], force: bool) -> None:
    if str(output) == "-":
        raise ValueError("the output is a file, never standard output: give its name")
    for path in inputs:
        if output.exists() and output.samefile(path):
            raise ValueError(f"{output}: is the input too, which is never overwritten")
    check_target(output, overwrite=force)


def checked_folder(args: argparse.Namespace) -> folders.Listing:
    if args.dtype or args.shape:
        raise ValueError(f"{args.input}: is a folder, and --dtype and --shape are for one file of raw values")
    if args.output == "-" or Path(args.output).suffix.lower() == ".cmz":
        raise ValueError(
            f"{args.input}: is a directory, so the output is one too: give another name than {args.output}"
        )
    folders.check_target(args.input, Path(args.output), overwrite=args.force)
    return folders.listing(args.input)


def check_memory(path: Path, document: Document, limit: int, *, ties_count: bool = False) -> int:
    """Returns the bytes of the document's tensors, once decoded."""
    size = formats.decoded_size(document, ties_count=ties_count)
    try:
        formats.check_size(size, limit)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return size
