"""Reading a folder's layout, and writing one so that a failure leaves nothing behind."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from comet.files.atomic import sync

# What a loader may pick up from a model's folder, whatever else is there.
_LOADED = re.compile(
    r"\.(cmz|safetensors|bin|pt|pth|ckpt|npy|npz|h5|msgpack|gguf|onnx|distcp|json|model|jinja|tiktoken)$"
    r"|^(vocab|merges)\.",
    re.IGNORECASE,
)
_MOST_NAMED = 12


class Listing(NamedTuple):
    """Paths within the folder. A folder comes before what it holds."""

    folders: list[Path]
    files: list[Path]


def listing(root: Path) -> Listing:
    """A link to a file counts as that file, as in the Hugging Face cache."""
    found = Listing([Path()], [])
    for folder in found.folders:
        for path in sorted((root / folder).iterdir()):
            if path.is_file():
                found.files.append(folder / path.name)
            elif path.is_dir() and not path.is_symlink():
                found.folders.append(folder / path.name)
            else:
                raise ValueError(
                    f"{path}: is a link to a folder, a broken link or a special file: move it out"
                )
    return found


def size_of(root: Path) -> int:
    return sum((root / file).stat().st_size for file in listing(root).files)


def check_target(source: Path, target: Path, *, overwrite: bool) -> None:
    inside, outside = (Path(os.path.realpath(path)) for path in (source, target))
    if inside.is_relative_to(outside) or outside.is_relative_to(inside):
        raise ValueError(f"{target}: is the input too, or one lies within the other")
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, and the input is a folder", str(target))
    if not overwrite and target.exists() and any(target.iterdir()):
        raise FileExistsError(errno.EEXIST, "already exists", str(target))
    if not outside.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its directory does not exist", str(target))


def _check_for_mixture(target: Path, written: Listing) -> None:
    names = set(written.files)
    there = (
        path
        for folder in written.folders
        if (target / folder).is_dir()
        for path in (target / folder).iterdir()
    )
    others = (path.relative_to(target) for path in there if not path.is_dir())
    if stale := sorted(str(path) for path in others if path not in names and _LOADED.search(path.name)):
        more = f" and {len(stale) - _MOST_NAMED} more" if len(stale) > _MOST_NAMED else ""
        raise ValueError(
            f"{target}: has {', '.join(stale[:_MOST_NAMED])}{more}, which would stay beside the new files "
            "and might be loaded in their place. Nothing was changed: move those out, or use another folder"
        )


def _merge(draft: Path, target: Path) -> None:
    """Replaces files of the same names, and deletes no others. It never writes through a link."""
    folders, files = written = listing(draft)
    for path in (target / folder for folder in folders[1:]):
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            raise NotADirectoryError(errno.ENOTDIR, "is a link or a file, where a folder must go", str(path))
    for path in (target / file for file in files):
        if path.is_dir() and not path.is_symlink():
            raise IsADirectoryError(errno.EISDIR, "is a directory, where a file must go", str(path))
    _check_for_mixture(target, written)
    for folder in folders:
        (target / folder).mkdir(exist_ok=True)
    for file in files:
        os.replace(draft / file, target / file)


@contextmanager
def replacing(path: Path, folders: list[Path]) -> Iterator[Path]:
    """Yields a folder with these `folders` in it, whose contents go to `path` once all are whole."""
    target = Path(os.path.realpath(path))
    draft = (target if target.exists() else target.parent) / f".cometz-{secrets.token_hex(8)}.tmp"
    try:
        for folder in folders:
            (draft / folder).mkdir()
        yield draft
        if target.exists():
            _merge(draft, target)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def copy_file(source: Path, target: Path) -> None:
    shutil.copy(source, target)
    sync(target)
