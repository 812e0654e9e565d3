"""Trains a GPT of 100M parameters with and without comet, and fails if their validation losses differ.

It reads the bytes of Python's standard library, so it needs no network. A plain run on other batches shows
how far chance moves the loss.
"""

import argparse
import math
import sys
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from catalog import DEFAULT, POLICIES
from methods import device_name
from tasks import PolicyMaker, Training, split_text
from torch import Tensor, nn

from comet.cli.bench import choose_device

MOST_EXCESS = 0.01  # of the plain loss, beyond twice the plain runs' difference
TEST_BATCHES = 8


class Gpt(nn.Module):
    """Returns the loss of predicting each next byte, under bfloat16 autocast."""

    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.tokens(windows[:, :-1]) + self.places.weight
            for layer in self.layers:
                x = layer(x, self.mask, is_causal=True)
            return F.cross_entropy(self.head(x).float().flatten(0, 1), windows[:, 1:].flatten())


def library_text() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray().join(path.read_bytes() for path in files), dtype=torch.uint8).long()


def train(name: str, args: argparse.Namespace, text: Tensor, order: int, policy: PolicyMaker | None) -> float:
    """Prints a row, and returns the validation loss. `order` seeds the batches."""
    torch.manual_seed(0)
    with text.device:
        model = Gpt(args.width, args.layers, args.length)
    windows, held_out = (part.unfold(0, args.length + 1, 1) for part in split_text(text, args.length + 1))
    tests = held_out[torch.linspace(0, len(held_out) - 1, TEST_BATCHES * args.batch).long()]
    generator, start = torch.Generator().manual_seed(order), time.perf_counter()

    def loss() -> Tensor:
        return model(windows[torch.randint(len(windows), (args.batch,), generator=generator)])

    def score() -> float:
        model.train()  # there is no dropout, and the layers' path for inference ignores a CPU's autocast
        return torch.stack([model(part) for part in tests.split(args.batch)]).mean().item()

    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-4, betas=(0.9, 0.95), fused=True)
    outcome = Training(model, optimizer, loss, score).run(args.steps, policy)
    raw, stored = outcome.sizes[-1] if outcome.sizes else (1, 1)
    cells = f"{outcome.losses[0]:.3f} | {outcome.score:.4f} | {raw / stored:.1f}"
    print(f"| {name} | {cells} | {time.perf_counter() - start:.0f} |", flush=True)
    return outcome.score


def agrees(ours: float, plain: float, reordered: float) -> bool:
    return math.isfinite(plain + reordered) and ours <= (1 + MOST_EXCESS) * plain + 2 * abs(reordered - plain)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"--width": 768, "--layers": 14, "--length": 256, "--batch": 32, "--steps": 400}
    for option, default in sizes.items():
        parser.add_argument(option, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--device", help="default: the GPU if there is one")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    text = library_text().to(device)
    print(f"{args.steps} steps on {len(text):,} bytes, on {device_name(device)}\n")
    print("| run | first loss | validation loss | ratio | seconds |\n" + "|---" * 5 + "|")
    plain = train("plain", args, text, 0, None)
    ours = train("comet", args, text, 0, POLICIES[DEFAULT])
    reordered = train("plain, on other batches", args, text, 1, None)
    print(
        f"\ncomet moves the loss by {ours / plain - 1:+.2%}, other batches by {reordered / plain - 1:+.2%}."
    )
    if not agrees(ours, plain, reordered):
        sys.exit("That is more than chance explains.")


if __name__ == "__main__":
    main()
