"""The rate at which each offload tier takes bytes from the device and gives them back."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from methods import device_name

from comet.cli.bench import choose_device
from comet.cli.options import parse_size
from comet.offload.link import Link
from comet.offload.room import default_folder
from comet.offload.tiers import FileTier, PinnedTier, Tier, Transfer

PARCELS = 16


def rates(tier: Tier, nbytes: int, device: torch.device) -> tuple[float, float]:
    """Out and in, in GB/s, once the tier has grown. Raises if the bytes do not come back."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    sources = torch.randint(256, (PARCELS, nbytes), dtype=torch.uint8, device=device)
    targets, offsets = torch.zeros_like(sources), [tier.reserve(nbytes, 0) for _ in sources]

    def rate(move: Callable[..., Transfer], rows: torch.Tensor) -> float:
        start = time.perf_counter()
        for transfer in [move(offset, row, stream) for offset, row in zip(offsets, rows, strict=True)]:
            transfer.join()
        if stream is not None:
            stream.synchronize()
        return rows.nbytes / (time.perf_counter() - start) / 1e9

    rate(tier.put, sources)
    found = rate(tier.put, sources), rate(tier.get, targets)
    if not torch.equal(sources, targets):
        raise RuntimeError(f"the {type(tier).__name__} gave back other bytes than it took")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default=32 << 20, help="the bytes of one transfer")
    parser.add_argument("--folder", type=Path, help="for the file (default: comet's own choice)")
    parser.add_argument("--device")
    args = parser.parse_args()
    device, capacity = choose_device(args.device), 4 * PARCELS * args.size
    link, folder = (
        Link(device, warnings.warn) if device.type == "cuda" else None,
        args.folder or default_folder(),
    )
    tiers: dict[str, Tier] = {} if link is None else {"pinned memory": PinnedTier(capacity, link)}
    tiers[f"a file in {folder}"] = FileTier(capacity, folder, link)
    print(f"On {device_name(device)}\n\n| tier | out, GB/s | in, GB/s |\n|---|---|---|")
    for name, tier in tiers.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *rates(tier, args.size, device)), flush=True)


if __name__ == "__main__":
    main()
