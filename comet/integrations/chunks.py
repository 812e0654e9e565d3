"""What the numcodecs and the Zarr codec share: a chunk of an array to bytes, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from comet.codec.api import compress, decompress
from comet.codec.compressed import Compressed

Array = np.ndarray[Any, Any]


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`compress`'s keywords, as plain values that JSON can hold. Raises what `compress` would."""
    plain = {
        name: v.item() if isinstance(v, np.generic) else v for name, v in options.items() if v is not None
    }
    if not isinstance(plain.get("abs_error", 0), int | float):
        raise TypeError(
            f"the cometz codec takes a number as abs_error, not {type(plain['abs_error']).__name__}"
        )
    compress(np.zeros(0, np.float32), **plain)
    if not np.isfinite(plain.get("fill", 0)).any():  # it need not be named, and JSON has no word for it
        del plain["fill"]
    return plain


def decoded(data: bytes | memoryview) -> Array:
    return decompress(Compressed.from_bytes(data)).numpy()
