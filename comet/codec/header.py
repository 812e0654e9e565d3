"""The header at the front of a stream, as src/format.h lays it out."""

import ctypes
import struct
from typing import NamedTuple

from torch import Tensor

_LAYOUT = struct.Struct("<7Q2diI8B")
SIZE = _LAYOUT.size


class Header(NamedTuple):
    size: int
    values: int
    seed: int
    step_inner: int
    step_count: int
    centre_inner: int
    centre_count: int
    unit: float
    high: float
    origin: int
    lag: int
    dtype: int
    mode: int
    predictor: int
    width: int
    bias: int
    chunk_log2: int
    patience: int
    dither: int

    @classmethod
    def read(cls, stream: Tensor) -> "Header":
        """Waits for the device if the stream is on one."""
        front = stream if stream.is_cpu else stream[:SIZE].cpu()
        return cls._make(_LAYOUT.unpack(ctypes.string_at(front.data_ptr(), min(front.numel(), SIZE))))
