"""Which engine serves a device."""

from functools import cache

import torch

from comet import _native
from comet.codec import selfcheck
from comet.codec.engine import CpuEngine, CudaEngine, Engine

_NO_KERNELS = (
    "comet was built without its CUDA kernels. Put the CUDA toolkit's nvcc on PATH, or set CUDA_HOME, and "
    "install it again with `pip install --force-reinstall --no-deps --no-cache-dir .`"
)
_FIRST_DRIVERS = {12: "525", 13: "580"}  # for each major version of CUDA
_WRONG_CARD = ("no kernel image", "unsupported toolchain")  # in CUDA's descriptions
_OTHER_CARDS = (
    "comet was built for other cards. Set TORCH_CUDA_ARCH_LIST to this one's compute capability, such as "
    "7.5, and install it again with `pip install --force-reinstall --no-deps --no-cache-dir .`"
)


def _unavailable_reason() -> str:
    if not (reason := _native.cuda_unavailable_reason()):
        return ""
    built, driver = _native.cuda_versions()
    if not 0 < driver // 1000 < built // 1000:
        return reason
    ours, theirs = (f"{version // 1000}.{version % 1000 // 10}" for version in (built, driver))
    upgrade = f"Update the driver to {_FIRST_DRIVERS.get(built // 1000, 'one for CUDA ' + ours)} or later"
    return (
        f"they were built with CUDA {ours}, and the driver supports only CUDA {theirs}. {upgrade}, or set "
        f"CUDA_HOME to a toolkit of CUDA {driver // 1000} and install comet again with `pip install "
        "--force-reinstall --no-deps --no-cache-dir .`"
    )


@cache
def engine_for(device: torch.device) -> Engine:
    """`device` is a tensor's own, so a GPU's has its index."""
    if device.type == "cpu" and not _native.EMULATED:
        return CpuEngine()
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"comet works on CPU and CUDA tensors, and this one is on the {device.type} device")
    if not _native.HAS_CUDA:
        raise RuntimeError(_NO_KERNELS)
    if reason := _unavailable_reason():
        raise RuntimeError(f"comet's CUDA kernels cannot run: {reason}")
    if is_capturing(device):
        raise RuntimeError(
            f"comet checks its kernels on first use of {device}: use it once before the capture"
        )
    engine = CudaEngine(device)
    try:
        selfcheck.check(engine)
    except RuntimeError as error:
        if any(words in str(error) for words in _WRONG_CARD):
            raise RuntimeError(f"{error}. {_OTHER_CARDS}") from None
        raise
    return engine


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph, where no size can be read back."""
    if device.type != "cuda":
        return False
    if device.index is None:  # selecting the current device would make a context on one that may be unused
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def backends() -> dict[str, dict[str, bool | str]]:
    """For "cpu" and "cuda": whether it was `built` and is `available` here, and a `detail` in words."""
    if not _native.HAS_CUDA:
        available, detail = False, _NO_KERNELS
    elif _native.EMULATED:
        available, detail = True, "the emulator, which takes CPU tensors"
    elif reason := _unavailable_reason():
        available, detail = False, reason
    elif not torch.cuda.is_available():
        available, detail = False, "this build of torch cannot use the GPU"
    else:
        available, detail = True, torch.cuda.get_device_name()
    return {
        "cpu": {"built": True, "available": True, "detail": _native.instruction_sets()[-1]},
        "cuda": {"built": _native.HAS_CUDA, "available": available, "detail": detail},
    }
