"""Each CUDA kernel's rate in values a second, by size and dtype, beside a copy.

The times are the device's own, from torch's profiler. Under the emulator it runs the same work, and gives no
rate.
"""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from comet import _native
from comet.cli.options import list_of, parse_size
from comet.codec import statistics as scales
from comet.codec.engine import CudaEngine
from comet.codec.mapping import Map, float_mapping
from comet.codec.recipe import Mode, Predictors, Recipe

ROW = 1024


def cuda_device() -> torch.device:
    if _native.EMULATED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA GPU, or tests/emulator/run")
    return torch.device("cuda", torch.cuda.current_device())


def settled(engine: CudaEngine, x: Tensor, recipe: Recipe) -> Recipe:
    """With the table of an earlier stream, as in a settled step."""
    earlier = engine.encode(x, recipe).cpu()
    return replace(recipe, cached_table=_native.CachedTable(earlier.data_ptr()))


def kinds_of(x: Tensor) -> dict[str, tuple[Tensor, Recipe]]:
    """What training encodes, by bench/streams.py, each made from the normal values `x`."""
    plain = Recipe(Mode.DITHER_ZEROS, 0.25, predictors=Predictors.NONE)
    channels = 0.5 + torch.rand(ROW, device=x.device)
    by_channel = replace(plain, mode=Mode.DITHER, bounds=channels, bound_axis=(1, ROW), channels=(1, ROW))
    rows = x.view(-1, ROW).float()
    # As for cross-entropy, whose log-probabilities are stored as probabilities.
    logits = Recipe(Mode.STOCHASTIC_SIGN, 0.1, predictors=Predictors.NONE)
    logits.mapping = float_mapping(Map.EXPONENTIAL, x.dtype, 0)
    kinds = {
        "normal": (x, plain),
        "heavy tails": (x * torch.randn_like(x).exp(), plain),
        "tight bound": (x, replace(plain, unit=0.07)),
        "ReLU": (x.relu(), plain),
        "bitpack": (x, replace(plain, huffman=False)),
        "channels_last": ((rows + 4) * channels, replace(by_channel, predictors=Predictors.CHANNEL)),
        "14×14 planes": (x, replace(by_channel, bound_axis=(196, min(ROW, x.numel() // 196)))),
        "left": (rows.cumsum(1) / 4, replace(plain, predictors=Predictors.LEFT)),
        "left and up": (rows.cumsum(1) / 4, replace(plain, predictors=Predictors.LEFT_UP, lag=64)),
        "log-probabilities": ((2 * rows).log_softmax(1), logits),
    }
    return {name: (values.to(x.dtype), recipe) for name, (values, recipe) in kinds.items()}


def work_on(x: Tensor, engine: CudaEngine) -> Iterator[tuple[str, Callable[[], object]]]:
    """`x` has the shape of a batch of images, and of attention's operands."""
    out = torch.empty_like(x)
    yield "copy", lambda: out.copy_(x)

    def there_and_back(values: Tensor, recipe: Recipe) -> None:
        engine.decode(engine.enqueue(values, recipe), out, mapping=recipe.mapping)

    kinds = kinds_of(x)
    for name, (values, recipe) in kinds.items():
        yield name, partial(there_and_back, values, settled(engine, values, recipe))
    yield "first step", lambda: engine.enqueue(x, replace(kinds["normal"][1], predictors=Predictors.ALL))
    yield "in flight", lambda: engine.round_trip(*kinds["normal"], out)
    yield "a norm's input", lambda: scales.deviations(engine, x.view(-1, ROW), [1])
    heads = x.view(1, -1, 16, 64).transpose(1, 2)
    yield "q, k and v, each", lambda: scales.attention_units(engine, [heads] * 3, -2, 0.1)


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


def row(case: str, values: int, times: dict[str, float]) -> str:
    cells = [f"{name} {each:.1f} ({values / max(each, 0.1) / 1e3:.0f})" for name, each in times.items()]
    return f"| {case} | {', '.join(cells) or 'not timed'} |"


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
    print("\n| dtype | values | work | each kernel's µs (G values/s) |\n|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float32):
        for size in args.sizes:
            x = torch.randn(max(size // (16 * ROW), 1), 16, ROW // 64, 64, device=engine.device).to(dtype)
            for name, work in work_on(x, engine):
                case = f"{str(dtype).removeprefix('torch.')} | {x.numel():,} | {name}"
                print(row(case, x.numel(), profiled(work, args.repeats)), flush=True)


if __name__ == "__main__":
    main()
