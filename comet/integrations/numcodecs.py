"""The numcodecs codec `cometz`, which is a compressor for Zarr's format 2."""

from typing import Any

import numpy as np
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray, ndarray_copy

from comet.codec.rewritable import compress_rewritable
from comet.integrations.chunks import checked_options, decoded

_SWAPPED = b">"  # before the byte form of a big-endian array, since Zarr reads the result's bytes as they are


class Cometz(Codec):  # type: ignore[misc]
    """It takes the keywords of `comet.compress`, and arrays of float16, float32 or float64."""

    codec_id = "cometz"

    def __init__(self, **options: Any) -> None:
        self.__dict__.update(checked_options(options))  # numcodecs makes the configuration of the attributes

    def encode(self, buf: Any) -> bytes:
        if not isinstance(buf, np.ndarray):
            raise TypeError(
                f"the cometz codec takes an array of floats, not {type(buf).__name__}: put it first"
            )
        return _SWAPPED * (not buf.dtype.isnative) + compress_rewritable(buf, None, **vars(self)).to_bytes()

    def decode(self, buf: Any, out: Any = None) -> Any:
        data = ensure_contiguous_ndarray(buf).view(np.uint8).data
        is_swapped = data[:1] == _SWAPPED
        array = decoded(data[is_swapped:])
        return ndarray_copy(array.astype(array.dtype.newbyteorder()) if is_swapped else array, out)
