"""Error-bounded lossy compression of tensors, and of the activations that autograd saves."""

import torch  # noqa: F401  (first, so that the extension shares the OpenMP runtime that torch ships)

from comet import integrations, policies
from comet.capture.suspend import exact
from comet.codec.api import compress, decompress
from comet.codec.backend import backends
from comet.codec.compressed import Compressed
from comet.errors import CorruptDataError
from comet.files.api import load, save
from comet.training.compressor import ActivationCompressor, attach

__all__ = [
    "ActivationCompressor",
    "Compressed",
    "CorruptDataError",
    "attach",
    "backends",
    "compress",
    "decompress",
    "exact",
    "integrations",
    "load",
    "policies",
    "save",
]
