"""A compressed tensor."""

from collections.abc import Callable
from math import prod
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from comet.codec import byte_form


class Compressed:
    """A tensor as `comet.compress` returns it. It never changes, and lives on the tensor's device."""

    __module__ = "comet"
    __slots__ = ("_parts",)

    def __init__(self, parts: byte_form.Parts) -> None:
        """Not for users: call `comet.compress` or `Compressed.from_bytes`."""
        self._parts = parts

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._parts.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._parts.dtype

    @property
    def device(self) -> torch.device:
        return self._parts.stream.device

    @property
    def nbytes(self) -> int:
        """The length of `to_bytes()`."""
        return byte_form.size_of(self._parts)

    @property
    def ratio(self) -> float:
        """The tensor's bytes over `nbytes`."""
        return prod(self._parts.layout.shape) * self._parts.dtype.itemsize / self.nbytes

    def to(self, device: torch.device | str | int) -> "Compressed":
        """The same data on another device, where `decompress` will then put the tensor."""
        target = torch.device(device)
        if target.type not in ("cpu", "cuda"):
            raise ValueError(f"compressed data can be on the CPU or a CUDA device, not on {target.type}")
        streams = [stream.to(target) for stream in self._parts.streams]
        return self if streams[0] is self._parts.stream else Compressed(self._parts.with_streams(streams))

    def to_bytes(self) -> bytes:
        """A self-describing, versioned and checksummed form, which any backend reads."""
        return byte_form.write(self._parts)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Compressed":
        """Reads `to_bytes()` onto the CPU. Raises `CorruptDataError` unless all of it is sound."""
        try:
            view = memoryview(data).cast("B")
        except TypeError:
            raise TypeError(f"from_bytes takes contiguous bytes, not {type(data).__name__}") from None
        return cls(byte_form.read(view))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[[Any], "Compressed"], tuple[Any]]:
        """Pickles as the byte form, so it is checked, and comes back on the CPU."""
        data = self.to_bytes()
        if int(protocol) > 2:
            return _unpickle, (data,)
        # torch.save uses protocol 2, which spells bytes as text, half as large again.
        return _unpickle, (torch.frombuffer(bytearray(data), dtype=torch.uint8),)

    def __copy__(self) -> "Compressed":
        return self

    def __deepcopy__(self, memo: object) -> "Compressed":
        return Compressed(self._parts.with_streams([stream.clone() for stream in self._parts.streams]))

    def __repr__(self) -> str:
        return (
            f"Compressed(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"nbytes={self.nbytes}, ratio={self.ratio:.3g})"
        )


def _unpickle(data: bytes | Tensor) -> Compressed:
    """Pickles name this function, so it keeps its name and its module for good."""
    return Compressed.from_bytes(
        data.contiguous().numpy(force=True).data if isinstance(data, Tensor) else data
    )


torch.serialization.add_safe_globals([_unpickle])  # it checks all that it is given
