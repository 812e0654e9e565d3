""".pt and .safetensors files."""

import pickle
import re
import warnings
from argparse import Namespace
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from comet.files.arrays import to_tensor
from comet.files.schema import Document
from comet.files.tree import describe, flatten, map_tensors
from comet.optional import require

_SAVE_AGAIN = "If you trust the file, torch.load it with weights_only=False, and torch.save"


def _harmless() -> list[Any]:
    """What training scripts save beside tensors. Making any of them runs no code of the file's choice."""
    numpy_makers: Any = np.float32().__reduce__()[0], np.empty(0).__reduce__()[0]
    named = [
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in numpy_makers
        for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efdFDUS"}
    return [
        Namespace,
        TorchVersion,
        bytes,
        PosixPath,
        (PosixPath, "pathlib._local.PosixPath"),
        np.ndarray,
        np.dtype,
        *dtypes,
        *named,
    ]


def _refusal(error: Exception, warned: str) -> str:
    if "TorchScript" in str(error):
        return "it is a TorchScript program: torch.save its torch.jit.load(path).state_dict(), and use that"
    if protocol := re.search(r"pickle protocol (\d+)", warned):
        return (
            f"it has pickle protocol {protocol[1]}, which torch cannot read without running code from it. "
            f"{_SAVE_AGAIN} it with the default protocol"
        )
    found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    cause = f"it needs {found[1] or found[2]}, and " if found else ""
    return (
        f"{cause}only files that torch.load reads with weights_only=True are opened. {_SAVE_AGAIN} only its "
        "tensors and plain values, such as a state_dict()"
    )


def read_pt(path: Path) -> Document:
    allowed = set(torch.serialization.get_safe_globals())  # leaving the context would take these away too
    with path.open("rb") as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.serialization.safe_globals([each for each in _harmless() if each not in allowed]):
                return Document(torch.load(file, map_location="cpu", weights_only=True), {})
        except (pickle.UnpicklingError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "TorchScript" not in str(error):
                raise
            raise ValueError(_refusal(error, " ".join(str(each.message) for each in caught))) from None


def _as_tensor(leaf: Any, name: str) -> Any:
    return to_tensor(leaf, name) if isinstance(leaf, np.ndarray) else leaf


def write_pt(document: Document, path: Path) -> None:
    tree = document.tree
    if document.notes.get("format") != "pt":  # whose own arrays, such as NumPy's random state, stay arrays
        tree = map_tensors(tree, lambda keys, leaf: _as_tensor(leaf, describe(keys)))
    with path.open("wb") as file:
        try:
            torch.save(tree, file)
        except RuntimeError as error:  # closing the archive hides a failed write behind an assertion
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_safetensors(path: Path) -> Document:
    with require("safetensors", "files").safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
    return Document(tensors, {} if metadata is None else {"safetensors": dict(sorted(metadata.items()))})


def write_safetensors(document: Document, path: Path) -> None:
    library = require("safetensors", "files")
    tensors, seen = {}, set()
    for name, leaf in flatten(document.tree, ".safetensors", "tensor").items():
        if name == "__metadata__":
            raise ValueError("safetensors keeps the name '__metadata__' for itself: write a .pt file")
        tensor = _as_tensor(leaf, repr(name)).resolve_conj().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in seen else tensor  # the library refuses shared memory
        seen.add(memory)
    try:
        require("safetensors.torch", "files").save_file(tensors, path, document.notes.get("safetensors"))
    except KeyError as error:
        raise ValueError(f"safetensors has no {error.args[0]}: write a .pt file") from None
    except library.SafetensorError as error:
        raise OSError(str(error)) from None
