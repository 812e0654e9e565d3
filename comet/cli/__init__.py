"""The `cometz` command. A subcommand is a module with `HELP`, `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import NoReturn

from comet.cli import bench, compress, decompress, demo, info
from comet.cli.options import join_values
from comet.cli.terminal import say
from comet.codec.byte_form import VERSION

_COMMANDS = {"compress": compress, "decompress": decompress, "info": info, "bench": bench, "demo": demo}
_EXAMPLES = """\
examples:
  cometz demo
  cometz compress field.npy field.cmz --abs-error 0.01
  cometz decompress field.cmz restored.npy
  cometz info field.cmz
  cometz bench field.npy --plot sizes.png

`cometz COMMAND --help` lists a command's options."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message} (see {self.prog} --help)")
        raise SystemExit(2)


def _version() -> str:
    try:
        release = metadata.version("cometz")
    except metadata.PackageNotFoundError:
        release = "from a source tree"
    return f"cometz {release} (format {VERSION})"


def _parser() -> argparse.ArgumentParser:
    verbatim = argparse.RawDescriptionHelpFormatter
    description = "Error-bounded compression of tensors and activations."
    parser = _Parser(prog="cometz", description=description, epilog=_EXAMPLES, formatter_class=verbatim)
    parser.add_argument("-V", "--version", action="version", version=_version())
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.HELP, description=module.HELP, formatter_class=verbatim)
        )
    return parser


@contextmanager
def _terminate_cleanly() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into an exception, so that an unfinished file is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A signal that is ignored, as SIGHUP is under nohup, stays so.
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _cause(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename}: already exists; --force overwrites it"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "out of memory"
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    say(f"cometz: warning: {str(message).removeprefix('comet: ')}")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 after an error, 2 after wrong usage and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if not words:
        parser.print_help(sys.stderr)
        return 2
    try:
        args = parser.parse_args(join_values(words))
    except SystemExit as request:
        return int(request.code or 0)
    try:
        with _terminate_cleanly(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _COMMANDS[args.command].run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        say("cometz: interrupted")
        return 130
    except BrokenPipeError:  # `| head` has seen enough; Python's last flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, RuntimeError, ImportError, MemoryError) as error:
        say(f"cometz: error: {_cause(error)}")
        return 1
    return 0
