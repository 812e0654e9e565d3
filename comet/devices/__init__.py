"""Writes and reads streams, on the CPU or on a CUDA stream of a GPU."""

from torch import Tensor

from comet import _native, internals
from comet.codec.backend import is_capturing
from comet.devices.gpu import Gpu
from comet.devices.host import Host
from comet.devices.window import Window


class Devices:
    """One compressor's devices, which share a window."""

    def __init__(self) -> None:
        self.window = Window()
        self._host = None if _native.EMULATED else Host(self.window)
        self._gpus: dict[tuple[int, int], Gpu] = {}

    def current(self, tensor: Tensor) -> Host | None:
        """None without a backend, and while a CUDA graph is captured, since no size can be read back."""
        if tensor.is_cpu and self._host:
            return self._host
        if not (tensor.is_cuda or tensor.is_cpu):
            return None
        device = tensor.device
        key = (0, 0) if tensor.is_cpu else (device.index, internals.current_raw_stream(device.index))
        if key[1] and is_capturing(device):  # the default stream cannot capture
            return None
        if key not in self._gpus:
            self._gpus[key] = Gpu(self.window, device)
        return self._gpus[key]
