"""TRL's SFTTrainer with LoRA: its defaults, beside the callback with offload and without checkpointing.

    python bench/sft.py --text shakespeare.txt

It reads the peak of each of the first steps, which is slow on a CPU, and then times some more.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import command
import torch
from memory import keep_freed_memory, reading_peak
from methods import device_name
from samples import LANGUAGE_MODEL

import comet
from comet.cli.bench import choose_device
from comet.cli.options import parse_size
from comet.optional import require

transformers, trl, peft, datasets = (
    require(name, "bench") for name in ("transformers", "trl", "peft", "datasets")
)


class Meter(transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    def __init__(self, device: torch.device, first: int) -> None:
        self.peaks: list[float] = []
        self.seconds: list[float] = []
        self._device, self._first, self._reading, self._start = device, first, ExitStack(), 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step < self._first:
            self._reading.enter_context(reading_peak(self.peaks, self._device))
        else:
            keep_freed_memory()
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds.append(time.perf_counter() - self._start)
        self._reading.close()


def train(args: argparse.Namespace, device: torch.device, compresses: bool) -> Meter:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids
    steps = (first := args.first if compresses else 2) + 1 + args.steps
    if len(tokens) < steps * args.tokens:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, and {steps * args.tokens} are needed")
    rows = [{"input_ids": tokens[step * args.tokens :][: args.tokens]} for step in range(steps)]
    callbacks = [meter := Meter(device, first)]
    if compresses:
        callbacks.append(comet.integrations.transformers.CompressionCallback(offload=True))
    with tempfile.TemporaryDirectory() as directory:
        config = trl.SFTConfig(
            directory,
            per_device_train_batch_size=1,
            max_length=args.tokens,
            max_steps=steps,
            use_cpu=device.type == "cpu",
            report_to="none",
            save_strategy="no",
            **{"gradient_checkpointing": False} if compresses else {},
        )
        options = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        trl.SFTTrainer(
            args.model, config, **options, peft_config=peft.LoraConfig(), callbacks=callbacks
        ).train()
    meter.seconds = meter.seconds[-args.steps :]
    return meter


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, metavar="FILE", required=True)
    parser.add_argument("--model", default=LANGUAGE_MODEL, help="default: %(default)s")
    parser.add_argument("--device", help="default: a GPU if there is one")
    for option, default in (("--tokens", 2048), ("--first", 9), ("--steps", 3)):
        parser.add_argument(option, type=parse_size, default=default, help="default: %(default)s")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    meters = {"TRL's defaults": train(args, device, False), "comet, offload=True": train(args, device, True)}
    print(
        f"\nOn {device_name(device)}\n\n| method | each step's peak, in MiB | a settled step |\n|---|---|---|"
    )
    for name, meter in meters.items():
        peaks = ", ".join(f"{peak / 2**20:.0f}" for peak in meter.peaks)
        print(f"| {name} | {peaks} | {statistics.median(meter.seconds):.2f} s |")


if __name__ == "__main__":
    command.run(main)
