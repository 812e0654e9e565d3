"""Each CUDA kernel's rate in values a second, by size and dtype, beside a copy.

The times are the device's own, from torch's profiler. Under the emulator it runs the same work, and gives no
rate.
"""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from comet import _native
from comet.cli.options import list_of, parse_size
from comet.codec import lines
from comet.codec import statistics as scales
from comet.codec.engine import CpuEngine, CudaEngine
from comet.codec.recipe import Mode, Predictors, Recipe, Scale

ROW = 1024


def cuda_device() -> torch.device:
    if _native.EMULATED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA GPU, or tests/emulator/run")
    return torch.device("cuda", torch.cuda.current_device())


def settled_recipe(x: Tensor, huffman: bool) -> Recipe:
    """Of a layer's input in a settled step: dither with zeros kept, and a cached table."""
    recipe = Recipe(Mode.DITHER_ZEROS, 0.3, Scale.MAGNITUDE, predictors=Predictors.NONE, huffman=huffman)
    earlier = CpuEngine().encode(x.flatten()[: 1 << 18].cpu(), recipe)
    return replace(recipe, cached_table=_native.CachedTable(earlier.data_ptr()))


def work_on(x: Tensor, engine: CudaEngine) -> dict[str, Callable[[], object]]:
    """`x` has the shape of a batch of images, and of attention's operands."""
    out, channels = torch.empty_like(x), torch.ones(x.shape[1], device=x.device)
    spread = scales.Known.INVERSE, channels, 0.0
    table = lines.norm_lines(engine, x, False, spread, channels, None, None)
    assert table is not None
    layout = lines.gap_layout(x.shape, x.stride(), x.dtype, table.shape, (0.0, torch.inf))
    assert layout is not None
    gaps = lines.Gaps(layout, table, channels, 0.25)
    huffman, bitpack = settled_recipe(x, True), settled_recipe(x, False)

    def there_and_back(recipe: Recipe) -> None:
        engine.decode(engine.enqueue(x, recipe), out)

    return {
        "copy": lambda: out.copy_(x),
        "Huffman": lambda: there_and_back(huffman),
        "bitpack": lambda: there_and_back(bitpack),
        "first step": lambda: engine.enqueue(x, replace(huffman, cached_table=None)),
        "in flight": lambda: engine.round_trip(x, huffman, out),
        "scales": lambda: (
            scales.deviations(engine, x, [3]),
            scales.attention_units(engine, [x] * 3, -2, 0.1),
        ),
        "gate": lambda: (
            lines.norm_lines(engine, x, False, spread, channels, None, None),
            gaps.apply(engine, lines.GapMap.OPEN, x, x, out),
        ),
    }


def microseconds_by_kernel(events: list[tuple[str, float]]) -> dict[str, float]:
    """From each launch's name and time."""
    times = defaultdict(list)
    for name, microseconds in events:
        ours = re.search(r"comet.*?(\w+)_kernel", name)
        times[ours[1] if ours else "torch"].append(microseconds)
    return {name: statistics.median(each) for name, each in times.items()}


def profiled(work: Callable[[], object], repeats: int) -> dict[str, float]:
    work()
    on_gpu = not _native.EMULATED
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(repeats):
            work()
        if on_gpu:
            torch.cuda.synchronize()
    launches = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return microseconds_by_kernel([(event.name, event.device_time) for event in launches])


def rows(case: str, values: int, times: dict[str, float]) -> list[str]:
    cells = [f"{name} | {each:.1f} | {values / max(each, 0.1) / 1e3:.0f}" for name, each in times.items()]
    return [f"| {case} | {cell} |" for cell in cells or ["not timed | |"]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sizes", type=list_of(parse_size), default=[1 << 20, 1 << 24, 1 << 27], metavar="LIST"
    )
    parser.add_argument("--repeats", type=parse_size, default=10)
    args = parser.parse_args()
    engine = CudaEngine(cuda_device())
    print("the emulator" if _native.EMULATED else torch.cuda.get_device_name())
    print("\n| dtype | values | work | kernel | µs | G values/s |\n|---|---|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for size in args.sizes:
            x = torch.randn(max(size // (16 * ROW), 1), 16, ROW // 64, 64, device=engine.device).to(dtype)
            for name, work in work_on(x, engine).items():
                case = f"{str(dtype).removeprefix('torch.')} | {x.numel():,} | {name}"
                print(*rows(case, x.numel(), profiled(work, args.repeats)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
