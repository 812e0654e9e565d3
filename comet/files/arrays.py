"""Tensors as NumPy arrays and as plain bytes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet.codec.byte_form import MAX_DIMENSIONS
from comet.files.schema import DTYPES

Array = np.ndarray[Any, Any]

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check_plain(tensor: Tensor, name: str) -> None:
    """Raises unless the tensor is ordinary values in memory."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{name} is a {kind} tensor, and only dense ones can be stored")
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(f"{name} is a {tensor.dtype} tensor, which cannot be stored")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, and only plain tensors can be stored")
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise ValueError(f"{name} has no values: it is a meta tensor, or its memory has been freed")
    if tensor.dim() > MAX_DIMENSIONS:
        raise ValueError(f"{name} has {tensor.dim()} dimensions, and the limit is {MAX_DIMENSIONS}")


def bytes_of(tensor: Tensor) -> Array:
    """The values row by row. Shares the memory of a contiguous CPU tensor."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()


def has_torch_dtype(array: Array) -> bool:
    return array.dtype.name in DTYPES


def to_tensor(array: Array, name: str) -> Tensor:
    if not has_torch_dtype(array):
        raise ValueError(f"{name} is a {array.dtype} array, which only NumPy's formats hold: write .npz")
    native = np.dtype(array.dtype.name)  # torch knows one spelling of each type, in the machine's byte order
    return torch.from_numpy(np.require(array, native, ["ALIGNED", "WRITEABLE"]).view(native))


def to_array(leaf: "Tensor | Array", name: str) -> Array:
    if not isinstance(leaf, Tensor):
        return leaf
    try:
        return leaf.numpy(force=True)
    except TypeError:
        raise ValueError(
            f"{name} is {DTYPE_NAMES[leaf.dtype]}, which NumPy lacks: write a .safetensors or .pt file"
        ) from None
