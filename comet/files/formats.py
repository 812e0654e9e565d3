"""Which format a file is in, and reading and writing any of them."""

import errno
import os
import re
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from comet.codec import byte_form
from comet.codec.api import compress
from comet.codec.compressed import Compressed
from comet.codec.recipe import FLOATS
from comet.errors import CorruptDataError
from comet.files import numpy_files, raw, reader, schema, torch_files, writer
from comet.files.arrays import check_plain
from comet.files.atomic import replacing
from comet.files.schema import Document
from comet.files.tree import TENSORS, Keys, decoded_bytes, describe, identity, leaves, map_tensors

_SUFFIXES = {f".{name}": name for name in ("cmz", "npy", "npz", "safetensors", "pt")}
_SUFFIXES |= {".pth": "pt", ".ckpt": "pt"} | dict.fromkeys(raw.SUFFIXES, "raw")
OF_TENSORS = ("npy", "npz", "safetensors", "pt")
AMBIGUOUS = (".bin", ".dat", ".out")
_HEADER_BYTES = 256  # that a compressed file may be larger than its input
_LEGACY_PT = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46", re.DOTALL)  # in any protocol


def _read_cmz(path: Path) -> Document:
    with path.open("rb") as file:
        if file.peek(4)[:4] == byte_form.MAGIC:  # what `Compressed.to_bytes` gave, written as it is
            return Document(Compressed.from_bytes(file.read()), {})
        return reader.read(file)


def _write_cmz(document: Document, path: Path) -> None:
    with path.open("wb") as file:
        writer.write(document, file)


_READERS = {
    "cmz": _read_cmz,
    "npy": numpy_files.read_npy,
    "npz": numpy_files.read_npz,
    "safetensors": torch_files.read_safetensors,
    "pt": torch_files.read_pt,
}
_WRITERS: dict[str, Callable[[Document, Path], None]] = {
    "cmz": _write_cmz,
    "npy": numpy_files.write_npy,
    "npz": numpy_files.write_npz,
    "safetensors": torch_files.write_safetensors,
    "pt": torch_files.write_pt,
}


def format_named(path: Path) -> str | None:
    return _SUFFIXES.get(path.suffix.lower())


def format_of(path: Path) -> str | None:
    """By the file's first bytes, or else its name: a .bin or .ckpt file may be anything."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "is a directory" if path.is_dir() else "is not a regular file", str(path))
    with path.open("rb") as file:
        front = file.read(20)
    if front.startswith((schema.MAGIC, byte_form.MAGIC)):
        return "cmz"
    if front.startswith(b"\x93NUMPY"):
        return "npy"
    if _LEGACY_PT.match(front):
        return "pt"
    if members := _members(path):
        return "pt" if any(member.filename.endswith("/data.pkl") for member in members) else "npz"
    if front[8:10] == b'{"' and int.from_bytes(front[:8], "little") < path.stat().st_size:
        return "safetensors"
    return format_named(path)


def with_source(notes: dict[str, Any], path: Path, dtype: raw.RawType | None) -> dict[str, Any]:
    """The notes for a file's compressed form, which say what kind of file it was."""
    if (kind := format_of(path) or "raw") == "cmz":
        return {name: note for name, note in notes.items() if name != "in_folder"}
    source = {"format": kind, "suffix": path.suffix.lower()}
    return notes | source | ({"big_endian": True} if dtype and dtype.big_endian else {})


def format_to_restore(path: Path, notes: dict[str, Any]) -> str | None:
    """The format that a file had, if its name ends as it did or could mean several. A .npy file has nothing
    but its values, so an ambiguous name asks for those.
    """
    had, suffix = notes.get("format"), path.suffix.lower()
    if had in (*OF_TENSORS, "raw") and (
        suffix == notes.get("suffix") or (suffix in AMBIGUOUS and had != "npy")
    ):
        return str(had)
    return format_named(path)


def stands_for_a_file(path: Path) -> bool:
    """Whether a file in a folder is the compressed form of the one whose name it extends by `.cmz`."""
    if path.suffix != ".cmz" or path.stem in (".", ".."):
        return False
    with path.open("rb") as file:
        if file.read(len(byte_form.MAGIC)) == byte_form.MAGIC:
            return False
        try:
            return reader.read_notes(file).get("in_folder") is True
        except CorruptDataError as error:
            raise CorruptDataError(f"{path}: {error}") from None


def _members(path: Path) -> list[zipfile.ZipInfo]:
    """Of a sound zip archive. The format's own reader will say what is wrong with any other."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).infolist() if file.read(4) == b"PK\3\4" else []
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
            return []


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it decodes to {size} bytes, past the limit of {limit} that --memory sets")


def decoded_size(document: Document, *, ties_count: bool) -> int:
    sizes = [
        (identity(leaf), decoded_bytes(leaf))
        for _, leaf in leaves(document.tree)
        if isinstance(leaf, TENSORS)
    ]
    return sum(size for _, size in (sizes if ties_count else set(sizes)))


def read(
    path: Path, limit: int, dtype: raw.RawType | None = None, shape: tuple[int, ...] | None = None
) -> Document:
    """Any file, whose archive unpacks to at most `limit` bytes. A raw one needs `dtype` and `shape`."""
    kind = format_of(path)
    try:
        if dtype is not None and shape is not None:
            if kind not in ("raw", None):
                raise ValueError(f"it is a .{kind} file, and --dtype and --shape are for raw values")
            return raw.read_raw(path, dtype, shape)
        if kind is None or kind == "raw":
            raise ValueError(
                "it is not a .npy, .npz, .safetensors, .pt or .cmz file; raw values need --dtype and --shape"
            )
        if dtype is not None or shape is not None:
            raise ValueError(f"it is a .{kind} file, and --dtype and --shape are for raw values")
        check_size(sum(member.file_size for member in _members(path)), limit)
        document = _parse(path, kind)
        if isinstance(document.tree, schema.Original):
            document = opened(document, limit)
        for keys, leaf in leaves(document.tree):
            if isinstance(leaf, Tensor):
                check_plain(leaf, describe(keys))
        return document
    except (ValueError, TypeError) as error:
        raise (CorruptDataError if isinstance(error, CorruptDataError) else ValueError)(
            f"{path}: {error}"
        ) from None


def opened(document: Document, limit: int) -> Document:
    """Reads the input file that a document holds whole. Its floating-point tensors become `Compressed`, as
    they would have been, but without loss.
    """
    notes = document.notes
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "original").write_bytes(document.tree)
        try:
            if notes.get("format") == "raw":
                kind = raw.RawType(notes["dtype"], notes.get("big_endian") is True)
                inner = raw.read_raw(path, kind, notes["shape"])
            elif notes.get("format") in OF_TENSORS:
                check_size(sum(member.file_size for member in _members(path)), limit)
                inner = _parse(path, notes["format"])
            else:
                raise CorruptDataError("the format of the file within it is unknown")
            check_size(decoded_size(inner, ties_count=False), limit)
            return Document(map_tensors(inner.tree, _without_loss), notes | inner.notes)
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise CorruptDataError(f"the file within it cannot be read: {error!r}") from None


def _without_loss(keys: Keys, leaf: Any) -> Any:
    return compress(leaf, abs_error=0) if isinstance(leaf, Tensor) and leaf.dtype in FLOATS else leaf


def _parse(path: Path, kind: str) -> Document:
    try:
        return _READERS[kind](path)
    except (ImportError, CorruptDataError):
        raise
    except Exception as error:  # other libraries' parsers answer damage with errors of any type
        cause = str(error) or type(error).__name__
        raise ValueError(f"cannot be read as a .{kind} file: {cause}") from None


def write_compressed(document: Document, path: Path, source: Path, *, overwrite: bool) -> bool:
    """Writes what was made of the `source` file, or that file itself if it is smaller. Returns whether it
    was.
    """
    notes = document.notes
    with replacing(path, overwrite=overwrite) as draft:
        _write_cmz(document, draft)
        if draft.stat().st_size <= source.stat().st_size + _HEADER_BYTES:
            return False
        if format_of(source) == "cmz":
            shutil.copyfile(source, draft)
            return True
        kept: dict[str, Any] = {
            name: notes[name] for name in ("format", "suffix", "big_endian", "in_folder") if name in notes
        }
        if notes["format"] == "raw":
            kept |= {"dtype": document.tree.dtype, "shape": tuple(document.tree.shape)}
        _write_cmz(Document(schema.Original(source.read_bytes()), kept), draft)
    return True


def write(document: Document, path: Path, kind: str, *, overwrite: bool) -> None:
    fill = partial(raw.write_raw, suffix=path.suffix.lower()) if kind == "raw" else _WRITERS[kind]
    with replacing(path, overwrite=overwrite) as draft:
        fill(document, draft)
