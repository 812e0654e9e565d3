"""Counts what the CUDA kernels do, without a GPU: instruction slots, memory traffic and parallelism.

These are counts and not timings. It takes several minutes, and docs/cuda.md gives the method.
"""

import argparse
import ctypes
import itertools
import os
import sys
from dataclasses import dataclass

import kernel_slots as slots
import torch

SHAPE = (16, 64, 32, 32)
SMALL, LARGE = 2**20, 2**26
MULTIPROCESSORS, RESIDENT_BLOCKS, WARPS = 132, 4, 8  # an H100; and the kernels' own constants
KERNELS = ("survey", "plan", "encode", "decode")
CODERS = ("huffman", "bitpack")
BOUND_AXES = {
    "the tensor": (1, 1),
    "each row of 1024": (1024, 1024),
    "each 14×14 plane": (196, 64),
    "each column": (1, 64),
}
ROUNDINGS = {"nearest": "NEAREST", "unbiased": "DITHER", "unbiased, zeros kept": "DITHER_ZEROS"}
PREDICTORS = ("NONE", "CHANNEL", "LEFT", "LEFT_UP")

# With two multiprocessors, a decoder's block takes as many chunks as it would of LARGE on an H100.
EMULATOR = {"COMET_EMULATOR_KERNELS": str(slots.MARKED / "kernels"), "COMET_EMULATOR_MULTIPROCESSORS": "2"}


@dataclass
class Count:
    slots: float
    serial: float  # instructions from a block's start to its end, summed over the blocks
    blocks: int
    traffic: int


@dataclass
class Run:
    kernels: dict[str, Count]
    moved: int  # the input's bytes and the stream's

    def slots_each_way(self) -> str:
        return f"{self.compress('slots', LARGE) / SMALL:.1f} / {self.kernels['decode'].slots / SMALL:.1f}"

    def compress(self, field: str, values: int) -> float:
        """For each of SMALL values. The survey and the plan cost the same at any size."""
        survey, plan, encode = (getattr(self.kernels[name], field) for name in KERNELS[:3])
        return float(encode + (survey + plan) * SMALL / values)


class Counter:
    def __init__(self, scopes: list[slots.Scope], bound: float) -> None:
        self.scopes, self.bound = scopes, bound
        self.code: dict[tuple[str, str, str], list[slots.BasicBlock]] = {}
        self.take_counts = ctypes.CDLL(os.environ["COMET_EMULATOR_MODULE"]).take_counts
        self.take_counts.restype = ctypes.c_char_p

    def run(
        self,
        dtype: str,
        rounding: str,
        coder: str,
        predictor: str,
        axis: tuple[int, int] = (1, 1),
        planned: bool = False,
    ) -> Run:
        from comet import _native
        from comet.codec.engine import CudaEngine
        from comet.codec.recipe import Mode, Predictors, Recipe

        x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
        recipe = Recipe(
            Mode[ROUNDINGS[rounding]],
            self.bound,
            bounds=torch.ones(axis[1]) if axis[1] > 1 else None,
            bound_axis=axis,
            predictors=Predictors[predictor],
            channels=(SHAPE[2] * SHAPE[3], SHAPE[1]),
            lag=SHAPE[3],
            huffman=coder == "huffman",
        )
        engine = CudaEngine(x.device)
        stream = engine.encode(x, recipe)
        if planned:
            self.take_counts()
            recipe.cached_table = _native.CachedTable(stream.data_ptr())
            stream = engine.encode(x, recipe)
        engine.decode(stream, torch.empty_like(x))

        rows = [[int(word) for word in line.split()] for line in self.take_counts().splitlines()]
        counts = {}
        for _, blocks, _, sectors, kernel in (row for row in rows if len(row) == 5):
            name = self.scopes[kernel].file.removesuffix(".cu")
            entries = [{tuple(row[4:]): row[k] for row in rows if row[4] == kernel} for k in range(3)]
            build = name, dtype.title(), recipe.mode.name.title().replace("_", "")
            if build not in self.code:
                self.code[build] = slots.basic_blocks(slots.disassemble(*build), self.scopes)
            code = self.code[build]
            by_warps, by_blocks, by_last = (slots.issued(code, self.scopes, each) for each in entries)
            # The survey's last block has another job than its first ones, so a mean could hide the longer.
            longest = max(by_last, (by_blocks - by_last) / max(blocks - 1, 1)) * blocks
            counts[name] = Count(
                32 * by_warps, longest if name == "survey" else by_blocks, blocks, 32 * sectors
            )
        return Run(counts, x.nbytes + len(stream))


def print_table(title: str, head: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [head, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def report_cases(counter: Counter) -> None:
    slot_rows, traffic_rows = [], []
    for case in itertools.product(("float32", "bfloat16"), ROUNDINGS, CODERS):
        slot_rows.append([*case, *(counter.run(*case, each).slots_each_way() for each in PREDICTORS)])
        run = counter.run(*case, "ALL")
        sizes = run.compress("traffic", SMALL), run.compress("traffic", LARGE), run.kernels["decode"].traffic
        traffic_rows.append([*case, *(f"{size / run.moved:.2f}" for size in sizes)])
    head = ["dtype", "rounding", "coder"]
    title = "Instruction slots a value on 64M values, to compress / to decompress, by predictor"
    print_table(title, [*head, *map(str.lower, PREDICTORS)], slot_rows)
    title = "Global memory traffic, over input plus output"
    print_table(title, [*head, "compress 1M", "compress 64M", "decompress"], traffic_rows)


def report_tables_of_bounds(counter: Counter) -> None:
    rows = [
        [
            name,
            *(counter.run("float32", "unbiased", coder, "NONE", axis).slots_each_way() for coder in CODERS),
        ]
        for name, axis in BOUND_AXES.items()
    ]
    title = "Instruction slots a value by kind of bound: float32, unbiased rounding, no predictor"
    print_table(title, ["one bound for", *CODERS], rows)


def report_tight_bound(counter: Counter) -> None:
    row = [counter.run("float32", "unbiased", "huffman", each).slots_each_way() for each in PREDICTORS]
    title = f"Instruction slots a value at {counter.bound:g} σ, with low bits: float32, unbiased, Huffman"
    print_table(title, list(map(str.lower, PREDICTORS)), [row])


def report_kernels(counter: Counter) -> None:
    run = counter.run("float32", "unbiased", "huffman", "ALL")
    chunks, room = run.kernels["encode"].blocks, MULTIPROCESSORS * RESIDENT_BLOCKS
    planned = counter.run("float32", "unbiased", "huffman", "ALL", planned=True)
    counts = {name: run.kernels[name] for name in KERNELS} | {
        "survey, with a cached table": planned.kernels["survey"]
    }
    rows = []
    for name, count in counts.items():
        scales = name in ("encode", "decode")
        blocks = [chunks * values // SMALL if scales else count.blocks for values in (SMALL, LARGE)]
        warps = [f"{min(each, room) * WARPS:,}" for each in blocks]
        rows.append([name, *warps, f"{count.serial / blocks[0]:,.0f}", f"{count.slots / SMALL:.1f}"])
    title = "Each kernel on an H100's 132 multiprocessors: float32, unbiased rounding, Huffman, any predictor"
    head = ["kernel", "warps on 1M", "warps on 64M", "serial instructions", "slots a value on 1M"]
    print_table(title, head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bound", type=float, default=0.25, help="in units of the values' σ (default: 0.25)")
    arguments = parser.parse_args()
    scopes = slots.copy_sources()
    if os.environ.get("COMET_EMULATOR_KERNELS") != EMULATOR["COMET_EMULATOR_KERNELS"]:
        run = slots.ROOT / "tests/emulator/run"
        os.execve(run, [run, *sys.argv], os.environ | EMULATOR | {"PYTHON": sys.executable})
    counter = Counter(scopes, arguments.bound)
    report_kernels(counter)
    report_tables_of_bounds(counter)
    report_tight_bound(Counter(scopes, arguments.bound / 25))
    report_cases(counter)


if __name__ == "__main__":
    main()
