"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from comet.errors import CorruptDataError
from comet.files import formats, reader, writer
from comet.files.atomic import file_named, replacing
from comet.files.schema import Document, Original


def _path(path: object, usage: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}: call {usage}")
    return file_named(path)


def save(data: Any, path: str | os.PathLike[str]) -> None:
    """Write `data` to a .cmz file, without pickle. A file at `path` stays whole until the new one is.

    Args:
        data: Nested dicts, lists, tuples and sets. Leaves are `Compressed`, tensors and NumPy arrays (kept
            exactly), numbers, strings, bytes and None. Keys are those plain values, or tuples of them.
        path: Where to write.
    """
    with replacing(_path(path, "save(data, path)")) as draft, draft.open("wb") as file:
        writer.write(Document(data, {}), file)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` was given, on the CPU. Raises `CorruptDataError` unless all of the file is sound.

    It runs nothing from the file and decompresses nothing, so its memory follows the file's size. The
    exception is an input that `cometz compress` could not shrink, which is opened as the command opens it.
    """
    with _path(path, "load(path)").open("rb") as file:
        try:
            document = reader.read(file)
            is_whole = isinstance(document.tree, Original)
            return (formats.opened(document, formats.physical_memory()) if is_whole else document).tree
        except ValueError as error:
            raise CorruptDataError(f"{os.fspath(path)}: {error}") from None
