"""The Zarr 3 codec `cometz`, which is an array's serializer."""

import asyncio
from dataclasses import dataclass
from typing import Any

from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer

from comet.codec.rewritable import compress_rewritable
from comet.errors import CorruptDataError
from comet.integrations.chunks import checked_options, decoded


@dataclass(frozen=True)
class Cometz(ArrayBytesCodec):  # type: ignore[misc]
    """It takes the keywords of `comet.compress`, and arrays of float16, float32 or float64."""

    is_fixed_size = False
    options: tuple[tuple[str, Any], ...]

    def __init__(self, **options: Any) -> None:
        object.__setattr__(self, "options", tuple(sorted(checked_options(options).items())))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Cometz":
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"name": "cometz", "configuration": dict(self.options)}

    def validate(self, *, shape: Any, dtype: Any, chunk_grid: Any) -> None:
        if (native := dtype.to_native_dtype()).kind != "f":
            raise TypeError(f"the cometz codec takes float16, float32 and float64 arrays, not {native} ones")

    def _encoded(self, chunk: NDBuffer, spec: ArraySpec) -> bytes:
        return compress_rewritable(
            chunk.as_numpy_array(), float(spec.fill_value), **dict(self.options)
        ).to_bytes()

    async def _encode_single(self, chunk_array: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        return chunk_spec.prototype.buffer.from_bytes(
            await asyncio.to_thread(self._encoded, chunk_array, chunk_spec)
        )

    async def _decode_single(self, chunk_bytes: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        array = await asyncio.to_thread(decoded, chunk_bytes.to_bytes())
        dtype = chunk_spec.dtype.to_native_dtype()
        if array.shape != chunk_spec.shape or array.itemsize != dtype.itemsize:
            raise CorruptDataError(
                f"a chunk holds {array.shape} of {array.dtype}, not {chunk_spec.shape} of {dtype}"
            )
        return chunk_spec.prototype.nd_buffer.from_numpy_array(array.astype(dtype, copy=False))

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("a chunk's size depends on its values")
