"""An option that takes some of a few names."""

from collections.abc import Callable, Collection

from comet.cli.options import list_of


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return list_of(parse)
