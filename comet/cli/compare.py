"""`cometz decompress --compare`: the errors of restored tensors against their originals."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet.cli.terminal import print_table
from comet.codec.compressed import Compressed
from comet.codec.missing import bits_of
from comet.codec.recipe import FLOATS
from comet.files import formats, raw
from comet.files.schema import Document
from comet.files.tree import decoded_bytes, leaves, name_of

_SLAB = 1 << 20  # values in float64 at a time


class Errors(NamedTuple):
    name: str
    largest: float
    psnr: float
    raw_bytes: int
    stored_bytes: int


def _floats(tree: Any) -> dict[str, Any]:
    found = leaves(tree)
    return {name_of(k): x for k, x in found if isinstance(x, Tensor | Compressed) and x.dtype in FLOATS}


def _errors(name: str, original: Tensor, restored: Tensor, stored: Tensor | Compressed) -> Errors:
    """Missing values count towards the largest error, and not towards the PSNR."""
    fills = [each.bits for each in stored._parts.missing] if isinstance(stored, Compressed) else []
    largest, squares, count, low, high = 0.0, 0.0, 0, math.inf, -math.inf
    for a, b in zip(*(x.detach().reshape(-1).split(_SLAB) for x in (original, restored)), strict=True):
        present = a.isfinite() & ~torch.isin(bits_of(b), torch.tensor(fills, dtype=bits_of(b).dtype))
        x, y = a.double(), b.double()
        error = (
            (y - x).abs_().masked_fill_((x == y) | (x.isnan() & y.isnan()), 0).nan_to_num_(math.inf, math.inf)
        )
        largest = max(largest, float(error.max())) if len(error) else largest
        if len(x := x[present]):
            squares, count = squares + float(error[present].square().sum()), count + len(x)
            low, high = min(low, float(x.min())), max(high, float(x.max()))
    ratio = (high - low) / math.sqrt(squares / count) if squares else math.inf
    psnr = 20 * math.log10(ratio) if ratio > 0 else -math.inf
    return Errors(name, largest, psnr, decoded_bytes(stored), stored.nbytes)


def compare(path: Path, stored: Document, restored: Any, limit: int, prefix: str = "") -> list[Errors]:
    """A raw original is taken to have the dtype and the shape of the one tensor that was restored."""
    ours, packed = _floats(restored), _floats(stored.tree)
    if formats.format_of(path) in ("raw", None) and len(ours) == 1:
        (only,) = ours.values()
        kind = raw.RawType(only.dtype, stored.notes.get("big_endian") is True)
        theirs = _floats(formats.read(path, limit, kind, tuple(only.shape)).tree)
    else:
        theirs = _floats(formats.read(path, limit).tree)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    for name, tensor in ours.items():
        if not isinstance(other := theirs.get(name), Tensor) or other.shape != tensor.shape:
            wanted = f"{name!r} " * bool(name) + f"of shape {tuple(tensor.shape)}"
            raise ValueError(f"{path}: is not the original: it has no uncompressed tensor {wanted}")
    return [_errors(prefix + name, theirs[name], tensor, packed[name]) for name, tensor in ours.items()]


def print_errors(found: list[Errors], ratio: float) -> None:
    if len(found) > 1:
        rows = (
            [e.name, f"{e.largest:.6g}", f"{e.psnr:.2f}", f"{e.raw_bytes / max(e.stored_bytes, 1):.2f}"]
            for e in found
        )
        print_table(["tensor", "largest error", "PSNR, dB", "ratio"], rows, text_columns=1)
    print(f"largest error: {max((e.largest for e in found), default=0):.6g}")
    print(f"{'lowest ' * (len(found) > 1)}PSNR: {min((e.psnr for e in found), default=math.inf):.2f} dB")
    print(f"ratio: {ratio:.2f}")
