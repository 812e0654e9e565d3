"""Holds a GPU to the CPU's results before it is trusted: the kernels meet cards that they never ran on."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from comet import _native
from comet.codec import lines, statistics
from comet.codec.engine import CpuEngine, CudaEngine, Engine
from comet.codec.layout import Layout
from comet.codec.mapping import Map, float_mapping, pooling_mapping
from comet.codec.recipe import Mode, Predictors, Recipe, Scale

_ROW = 96
_ROWS = _native.CHUNK // _ROW + 9  # a whole chunk, and part of one


def _cases() -> Iterator[tuple[Tensor, Recipe]]:
    """Every dtype, mode, predictor, coder, map and kind of chunk, with outliers, escapes and shifts."""
    index = torch.arange(_ROWS * _ROW, dtype=torch.float32, device="cpu")
    x = (index * index * 1e-3).sin() + (index % _ROW) / 32
    x[::1001], x[5::2003], x[7::13] = 300, torch.nan, 0
    base = Recipe(Mode.NEAREST, 0.25, seed=1, channels=(1, _ROW), lag=_ROW)
    bounds = 1 + index[:_ROWS] % 3
    yield x, base
    yield (
        x,
        replace(
            base, mode=Mode.DITHER, bounds=bounds, bound_axis=(_ROW, _ROWS), predictors=Predictors.CHANNEL
        ),
    )
    yield (
        x.bfloat16(),
        replace(base, mode=Mode.DITHER_ZEROS, scale=Scale.MAGNITUDE, predictors=Predictors.LEFT_UP),
    )
    yield x, replace(base, mode=Mode.DITHER_ZEROS, unit=2**-7, bounds=bounds, bound_axis=(49, _ROWS))
    yield x.half(), replace(base, mode=Mode.STOCHASTIC_SIGN, huffman=False)
    yield x.double(), replace(base, mode=Mode.NEAREST_SIGN, unit=2**-12, predictors=Predictors.LEFT)
    yield x, replace(base, mode=Mode.GATE, thresholds=(0.0, 2.0), predictors=Predictors.NONE)
    yield (index % 5).long(), replace(base, mode=Mode.INTEGER)
    yield x.masked_fill(index < _native.CHUNK, 3), replace(base, unit=0.0)
    for function, y in ((Map.LOGARITHM, x.sigmoid().bfloat16()), (Map.ATANH, x.tanh().double())):
        yield (
            y,
            replace(
                base, mode=Mode.DITHER, mapping=float_mapping(function, y.dtype, _ROW * (y.itemsize == 2))
            ),
        )
    pooling = pooling_mapping(Layout.dense((_ROWS, _ROW), (_ROW, 1)), ((3,), (1,), (1,), (1,)), (_ROWS, _ROW))
    yield (index + index % 3 - 1).long(), replace(base, mode=Mode.INTEGER, mapping=pooling)


def _agrees(engine: CudaEngine, x: Tensor, recipe: Recipe, planned: bool) -> bool:
    cpu, device, mapping = CpuEngine(), engine.device, recipe.mapping
    reference = cpu.encode(x, recipe)
    expected = torch.empty_like(x)
    cpu.decode(reference, expected, mapping=mapping)

    bounds = None if recipe.bounds is None else recipe.bounds.to(device)
    cached_table = _native.CachedTable(reference.data_ptr()) if planned else None
    there = x.to(device, copy=True)
    stream = engine.encode(there, replace(recipe, bounds=bounds, cached_table=cached_table)).cpu()
    ordered = torch.empty_like(stream)
    if not _native.sort_chunks(stream.data_ptr(), len(stream), ordered.data_ptr()):
        return False
    if _native.find_fault(ordered.data_ptr(), len(ordered)):
        return False
    encoded_there, decoded_there = torch.empty_like(x), torch.empty_like(x, device=device)
    cpu.decode(ordered, encoded_there, mapping=mapping)
    engine.decode(reference.to(device), decoded_there, mapping=mapping)
    engine.round_trip(there, replace(recipe, bounds=bounds), there, mapping)
    results = encoded_there, decoded_there.cpu(), there.cpu()
    return all(torch.equal(result.view(torch.uint8), expected.view(torch.uint8)) for result in results)


def _measurements(engine: Engine, device: torch.device) -> Tensor:
    index = torch.arange(2 * 3 * 40 * 40, dtype=torch.float32, device="cpu").view(2, 3, 40, 40)
    x = ((index * index * 1e-3).sin() + 0.5).to(device)
    ones = torch.ones(3, dtype=x.dtype, device=device)
    table = lines.norm_lines(engine, x, False, (statistics.Known.INVERSE, ones, 0.0), ones, None, None)
    assert table is not None
    tally = statistics.new_tally(device)
    found = (
        statistics.deviations(engine, x, [3]),
        *statistics.attention_units(engine, [x.bfloat16()] * 3, -2, 0.125),
        statistics.softmax_unit(engine, x - 2, 3, statistics.Reading.SOFT_TARGETS, tally),
        table,
    )
    return torch.cat([result.cpu().flatten() for result in found])


def _failure(engine: CudaEngine) -> str | None:
    for number, (x, recipe) in enumerate(_cases()):
        for planned in (False, True) if number < 2 else (False,):
            if not _agrees(engine, x, recipe, planned):
                return f"{x.dtype}, {recipe.mode.name.lower()}"
    ours, expected = _measurements(engine, engine.device), _measurements(CpuEngine(), torch.device("cpu"))
    return None if torch.allclose(ours, expected, rtol=1e-3, atol=1e-6) else "statistics"


def check(engine: CudaEngine) -> None:
    if failure := _failure(engine):
        raise RuntimeError(
            f"comet's kernels gave a wrong result on {engine.device} in their self-check ({failure}), so "
            "they will not be used. Please report this, with the output of `make gpu-check`."
        )
