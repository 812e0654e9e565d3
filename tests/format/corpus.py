"""Inputs that reach every part of the format. `python -m tests.format.corpus` adds the golden files that are
missing, and never changes one: those are what users have on their disks.
"""

import hashlib
import itertools
import json
import math
import struct
import zlib
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import torch

import comet
from comet.files import writer
from comet.files.schema import DTYPES as EXACT_DTYPES
from comet.files.schema import Document, Original
from tests.codec.contract import CHUNK, DTYPES, MODES, bits, mode_id

GOLDEN = Path(__file__).parent / "golden"
DIGESTS = GOLDEN / "digests.json"


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def cases():
    """(name, tensor, options)"""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    ways = itertools.cycle(
        [
            ("none", "huffman"),
            ("channel", "bitpack"),
            ("lorenzo", "huffman"),
            ("channel", "huffman"),
            ("lorenzo", "bitpack"),
        ]
    )
    for dtype, mode in itertools.product(DTYPES, MODES):
        x = noise(67, 33) + noise(33)
        x[::5, ::3], x[3, 4], x[9, 1], x[20, 2] = 0, math.nan, -math.inf, 60
        predictor, coder = next(ways)
        options = {"abs_error": 0.3, "predictor": predictor, "coder": coder, **mode}
        yield f"{name_of(dtype)}-{mode_id(mode)}", x.to(dtype), options

    lorenzo = {"abs_error": 0.25, "predictor": "lorenzo"}
    yield "left", noise(2300).cumsum(0).float(), lorenzo
    yield "up", (noise(60, 40).cumsum(0) + 30 * noise(40)).float(), lorenzo
    yield "left-up", noise(200, 47).cumsum(0).cumsum(1).float(), lorenzo
    yield "width-1", (noise(2500) > 1).float(), {"abs_error": 0.5, "predictor": "none"}
    yield "width-2", noise(2500).float().clamp(-1, 1), {"abs_error": 0.5, "predictor": "none"}
    yield "width-8", (noise(2500) - 0.5).relu().float(), {"abs_error": 0.005}
    spiked = (noise(2100) * torch.logspace(-3, 0, 2100)).float()
    spiked[100], spiked[2000] = 300, -300
    yield "shift", spiked, {"abs_error": 1e-3}
    yield "wide-blocks", noise(300) * 3e8, {"abs_error": 0.5, "coder": "bitpack", "predictor": "none"}
    kinds = torch.cat([torch.full((CHUNK,), 2.5), noise(CHUNK), torch.tensor([math.nan, 1, -math.inf])])
    yield "three-chunks", kinds.bfloat16(), {"abs_error": 1, "rounding": "unbiased"}
    yield "lossless", noise(5, 7).half(), {"abs_error": 0}
    yield "relative", noise(500).float(), {"rel_error": 0.01}
    images = noise(3, 5, 24, 25).float().contiguous(memory_format=torch.channels_last)
    yield (
        "channel-bounds",
        images,
        {"abs_error": torch.linspace(0.2, 1, 5).view(5, 1, 1), "rounding": "unbiased"},
    )
    yield "row-bounds", noise(9, 1000), {"abs_error": torch.linspace(0.5, 2, 9).view(9, 1)}
    yield (
        "subnormal",
        (noise(400) * 1e-6).half(),
        {"abs_error": 5e-7, "rounding": "unbiased", "preserve": "sign"},
    )
    yield "transposed", noise(20, 30).float().T, {"abs_error": 0.1}
    yield "scalar", torch.tensor(-0.0), {"abs_error": 1}
    yield "empty", torch.empty(3, 0, 2), {"abs_error": 1}

    # These need version 2.
    for dtype in DTYPES:
        x = noise(20, 24).cumsum(0).cumsum(1).to(dtype)
        x[:3], x[8:, 5:7], x[19, 7:], x[5, 5] = math.nan, -math.inf, torch.finfo(dtype).max, -999
        yield f"missing-{name_of(dtype)}", x.T, {"abs_error": 0.1, "fill": -999}
    coarse = noise(2, 1000).sign() + 0.05 * noise(2, 1000)
    yield "lossless-bfloat16", coarse.bfloat16(), {"abs_error": 0}
    yield "lossless-float16", coarse[0].half(), {"abs_error": 0, "coder": "bitpack"}
    x = noise(CHUNK + 700).float()
    x[100:400] = math.nan
    yield "dithered-with-missing", x, {"abs_error": 0.5, "rounding": "unbiased", "preserve": "zeros"}


def plain_tree():
    """Every tag of a .cmz file, but for the compressed tensor."""
    tied = torch.arange(6.0).view(2, 3)
    state = OrderedDict(embedding=tied, head=tied.detach())
    state._metadata = {"": {"version": 1}}
    pattern = torch.arange(32, dtype=torch.uint8)
    return {
        "scalars": [None, False, True, 0, -129, 2**70, 0.1, -0.0, math.inf, math.nan, "é\ud800", b"\0\xff"],
        "keys": {-1: (), "-1": {}, True: []},
        "state": state,
        "dtypes": {
            name: (pattern % 2 if name == "bool" else pattern.clone()).view(dtype)
            for name, dtype in EXACT_DTYPES.items()
        },
        "permuted": torch.arange(24, dtype=torch.int16).view(2, 3, 4).permute(2, 0, 1),
        "empty": torch.empty(0, 3),
        "arrays": (
            np.array(["cat", "émeu"]),
            np.arange(6, dtype=">i4").reshape(2, 3).T,
            np.array(7, "M8[s]"),
        ),
    }


def later_tree():
    """What version 2 of a .cmz file adds."""
    return {
        "counter": Counter({30: 1, 4.5: 2}),
        "set": {1, "a", (2, None)},
        "keys": {None: 0, 0.5: 1, b"b": 2, ("layer", (3,)): 3},
        "size": torch.Size([2, 3]),
        "values": [bytearray(b"ab"), 1 - 2j, torch.bfloat16, torch.device("cuda:1")],
    }


def unsigned(tensor):
    """As the reference decoder gives values."""
    return bits(tensor.cpu()).numpy().view(f"<u{tensor.element_size()}")


def digest(values):
    return hashlib.sha256(values.tobytes()).hexdigest()


def golden(name):
    return (GOLDEN / f"{name}.cmt").read_bytes()


def sealed(data):
    """A byte form with its checksum made to match."""
    return bytes(data[:-4]) + struct.pack("<I", zlib.crc32(data[:-4]))


def framed(items, version=1):
    """A .cmz file around the bytes of its items."""
    return (
        struct.pack("<4sHHQ", b"\x89CMZ", version, 0, len(items) + 20)
        + items
        + struct.pack("<I", zlib.crc32(items))
    )


def add_golden_files():
    GOLDEN.mkdir(exist_ok=True)
    digests = json.loads(DIGESTS.read_text()) if DIGESTS.exists() else {}
    for name, x, options in cases():
        packed = comet.compress(x, seed=2**64 - len(name), **options)
        name = f"version-3-{name}" if packed.to_bytes()[4] == 3 else name
        if name not in digests:
            (GOLDEN / f"{name}.cmt").write_bytes(packed.to_bytes())
            y = comet.decompress(packed)
            digests[name] = f"{name_of(y.dtype)} {list(y.shape)} {list(y.stride())} {digest(unsigned(y))}"
    DIGESTS.write_text(json.dumps(digests, indent=1) + "\n")
    if not (GOLDEN / "every-tag.cmz").exists():
        packed = comet.Compressed.from_bytes(golden("transposed"))
        comet.save({"plain": plain_tree(), "packed": [packed, packed]}, GOLDEN / "every-tag.cmz")
    if not (GOLDEN / "version-2.cmz").exists():
        packed = comet.Compressed.from_bytes(golden("missing-float32"))
        comet.save({"later": later_tree(), "packed": packed}, GOLDEN / "version-2.cmz")
    if not (GOLDEN / "version-3.cmz").exists():
        packed = comet.Compressed.from_bytes(golden("version-3-channel-bounds"))
        comet.save({"packed": packed, "later": {0.5: {1}}}, GOLDEN / "version-3.cmz")
    if not (GOLDEN / "version-3-settings.cmz").exists():
        comet.save(Namespace(lr=0.1, out=Path("runs/1")), GOLDEN / "version-3-settings.cmz")
    if not (GOLDEN / "version-3-whole.cmz").exists():
        notes = {"format": "raw", "dtype": torch.float32, "shape": (2,)}
        with (GOLDEN / "version-3-whole.cmz").open("wb") as file:
            writer.write(Document(Original(struct.pack("<2f", 1.5, -2)), notes), file)


if __name__ == "__main__":
    add_golden_files()
