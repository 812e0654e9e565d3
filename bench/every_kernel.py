"""Launches every kernel, on every path that depends on a size, for NVIDIA's tools to watch.

With --large it only encodes and decodes one large bfloat16 tensor, as a settled training step does.
"""

import argparse

import torch
from kernel_rates import cuda_device, settled_recipe

from comet.codec import selfcheck
from comet.codec.engine import CpuEngine, CudaEngine


def round_trip(engine: CudaEngine, values: int, huffman: bool) -> None:
    x = torch.randn(values, device=engine.device).bfloat16()
    recipe, decoded = settled_recipe(x, huffman), torch.empty_like(x)
    engine.decode(engine.encode(x, recipe), decoded)
    CpuEngine().round_trip(expected := x.cpu().clone(), recipe, expected)
    if not torch.equal(decoded.cpu(), expected):
        raise SystemExit(f"{values} values did not come back as they do on the CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, metavar="VALUES")
    parser.add_argument("--values", type=int, default=10_000_000, help="of a tensor that fills the card")
    args = parser.parse_args()
    engine = CudaEngine(cuda_device())
    if args.large:
        round_trip(engine, args.large, huffman=True)
        return
    selfcheck.check(engine)
    for huffman in (True, False):
        round_trip(engine, args.values + 5, huffman)
    print("every kernel agreed with the CPU")


if __name__ == "__main__":
    main()
