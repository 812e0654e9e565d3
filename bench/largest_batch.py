"""The largest batch whose training step fits a memory cap, and its throughput.

    python bench/largest_batch.py --cap 256M

The cap is on what a step adds to the weights, gradients and inputs: allocated bytes on a GPU, and resident
bytes on the CPU, which needs Linux and glibc. docs/internals/figures.md has the method.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import command
import torch
import torch.nn.functional as F
from memory import keep_freed_memory, largest, peak_of

import comet
from comet.cli.bench import choose_device
from comet.cli.options import parse_size
from comet.optional import require

METHODS = ("plain", "checkpointing", "comet", "both")


class Trainer:
    def __init__(self, args: argparse.Namespace, method: str, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = require("timm", "bench").create_model(args.model, pretrained=not args.untrained)
        self.model.to(device).train().set_grad_checkpointing(method in ("checkpointing", "both"))
        self.compressed, self.pixels, self.device = method in ("comet", "both"), args.pixels, device
        self.step(2)()  # the gradients and the libraries' own buffers come to stay

    def step(self, batch: int) -> Callable[[], None]:
        x = torch.randn(batch, 3, self.pixels, self.pixels, device=self.device)
        labels = torch.randint(self.model.num_classes, (batch,), device=self.device)

        def run() -> None:
            self.model.zero_grad(set_to_none=False)
            loss = F.cross_entropy(self.model(x), labels)
            loss.backward()
            loss.item()

        return run

    def first_peak(self, batch: int) -> float:
        """Without a tier, a first step has the tightest bounds, so it is what limits the batch."""
        compressor = comet.attach(self.model, offload=False) if self.compressed else None
        peak = peak_of(self.step(batch), self.device)
        if compressor is not None:
            compressor.detach()
        return peak

    def images_a_second(self, batch: int) -> float:
        """At the starting bounds, with nothing being measured."""
        if self.compressed:
            comet.attach(self.model, comet.policies.base.Policy())
        step, seconds = self.step(batch), []
        for _ in range(4):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        return batch / statistics.median(seconds[1:])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cap", type=parse_size, default="256M", help="default: %(default)s")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="one of timm's (default: %(default)s)")
    parser.add_argument("--untrained", action="store_true", help="download no weights")
    parser.add_argument("--pixels", type=parse_size, default=128, help="to a side (default: %(default)s)")
    parser.add_argument("--methods", type=command.some_of(METHODS), default=METHODS, help=", ".join(METHODS))
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    batches = {method: largest(Trainer(args, method, device).first_peak, args.cap) for method in args.methods}
    keep_freed_memory()
    print("| method | largest batch | images a second |\n|---|---|---|")
    for method, batch in batches.items():
        rate = f"{Trainer(args, method, device).images_a_second(batch):.1f}" if batch else ""
        print(f"| {method} | {batch or 'none'} | {rate} |", flush=True)


if __name__ == "__main__":
    command.run(main)
