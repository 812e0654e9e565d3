"""Writing a file so that a full disk, a kill or Ctrl-C leaves the old one whole."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def file_named(name: str | os.PathLike[str]) -> Path:
    """A Path forgets the slash that says that a name is a folder's."""
    if os.path.basename(name) in ("", "."):
        raise IsADirectoryError(
            errno.EISDIR, "is a directory's name, and a file's is needed", os.fspath(name)
        )
    return Path(name)


def check_target(path: Path, *, overwrite: bool) -> None:
    """Raises what writing to `path` is sure to raise, so that a caller can ask before long work."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a directory, and a file's name is needed", str(path))
    if path.exists() and not path.is_file():  # renaming would replace the device or pipe itself
        raise OSError(errno.EINVAL, "is not a regular file", str(path))
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "already exists", str(path))
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its directory does not exist", str(path))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(draft: Path, target: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            return os.link(draft, target)  # unlike a rename, fails if the name was taken meanwhile
        except OSError:  # that, or a file system without links
            check_target(target, overwrite=False)
    return os.replace(draft, target)


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields an empty file to fill, which takes the place of `path` once it is whole and on the disk."""
    check_target(path, overwrite=overwrite)
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    draft = target.with_name(f".cometz-{secrets.token_hex(8)}.tmp")
    try:
        replaces = target.exists()
        draft.touch(0o600 if replaces else 0o666, exist_ok=False)
        mode = stat.S_IMODE((target if replaces else draft).stat().st_mode)
        yield draft
        sync(draft)
        if stat.S_IMODE(draft.stat().st_mode) != mode:
            draft.chmod(mode)
        _publish(draft, target, overwrite)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"{path}: could not be written: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error  # the caller knows of no draft
    finally:
        draft.unlink(missing_ok=True)
    try:
        sync(target.parent)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # not every directory allows it
            raise
