"""What the benchmarks' command lines share."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path

from comet.cli.options import list_of


def run(main: Callable[[], int | None]) -> None:
    """Bad input, a missing file or a missing package ends the program with one line."""
    try:
        sys.exit(main())
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return list_of(parse)
