"""Callbacks and codecs for other libraries. Each module imports its library, and so is imported on use."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("lightning", "transformers", "numcodecs", "zarr"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
