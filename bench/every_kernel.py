"""Launches every kernel, on every path that depends on a size, for NVIDIA's tools to watch.

With --large it only encodes and decodes one large bfloat16 tensor, as a settled training step does.
"""

import argparse
from dataclasses import replace

import torch
from kernel_rates import ROW, cuda_device, kinds_of, settled
from torch import Tensor

from comet.codec import selfcheck
from comet.codec.engine import CpuEngine, CudaEngine
from comet.codec.recipe import Recipe


def round_trip(engine: CudaEngine, x: Tensor, recipe: Recipe) -> None:
    decoded, mapping = torch.empty_like(x), recipe.mapping
    engine.decode(engine.encode(x, settled(engine, x, recipe)), decoded, mapping=mapping)
    on_cpu = replace(recipe, bounds=None if recipe.bounds is None else recipe.bounds.cpu())
    CpuEngine().round_trip(expected := x.cpu().clone(), on_cpu, expected, mapping)
    if not torch.equal(decoded.cpu(), expected):
        raise SystemExit(f"{x.numel()} values did not come back as they do on the CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, metavar="VALUES")
    parser.add_argument("--values", type=int, default=20_000_000, help="of a tensor that fills the card")
    args = parser.parse_args()
    engine = CudaEngine(cuda_device())
    x = torch.randn(-(-(args.large or args.values) // ROW), ROW, device=engine.device).bfloat16()
    if args.large:
        round_trip(engine, *kinds_of(x)["normal"])
        return
    selfcheck.check(engine)
    for values, recipe in kinds_of(x).values():
        round_trip(engine, values.flatten()[:-5], recipe)
    print("every kernel agreed with the CPU")


if __name__ == "__main__":
    main()
