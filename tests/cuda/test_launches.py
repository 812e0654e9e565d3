"""What the launchers ask of the runtime: how many launches, on which device and stream, and no waits."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import comet
from comet import _native
from comet.codec import selfcheck
from comet.codec.engine import CudaEngine
from comet.codec.recipe import Mode, Predictors, Recipe, Scale
from tests.cuda.agreement import CHUNK, agree, as_bytes, rough

RECIPE = Recipe(Mode.DITHER, 0.25, Scale.MAGNITUDE, channels=(1, 64), lag=64)

on_emulator = pytest.mark.skipif(not _native.EMULATED, reason="this looks inside the emulator")
on_gpu = pytest.mark.skipif(_native.EMULATED or not torch.cuda.is_available(), reason="this needs a CUDA GPU")


class State(NamedTuple):
    launches: int
    device: int
    stream: int
    current_device: int


def emulator_state():
    fields = (ctypes.c_uint64 * len(State._fields))()
    ctypes.CDLL(_native.__file__).emulator_state(fields)
    return State(*fields)


def device_operations(work):
    """Kernels, copies and fills."""
    if _native.EMULATED:
        before = emulator_state().launches
        work()
        return emulator_state().launches - before
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


@pytest.mark.parametrize("count", [64, 9 * CHUNK])
def test_three_launches_encode_and_one_decodes(engine, count):
    x = torch.randn(count, device=engine.device)
    stream = engine.encode(x, RECIPE)
    assert device_operations(lambda: engine.enqueue(x, RECIPE)) == 3
    assert device_operations(lambda: engine.decode(stream, x)) == 1


@pytest.mark.parametrize("huffman", [True, False])
@pytest.mark.parametrize("predictor", ["NONE", "CHANNEL", "LEFT_UP"])
def test_a_cached_table_saves_a_launch_and_gives_the_same_stream(engine, predictor, huffman):
    x, recipe = rough(2 * CHUNK + 640), replace(RECIPE, predictors=Predictors[predictor], huffman=huffman)
    for backend, first in enumerate(agree(engine, x, recipe)):
        again = replace(
            recipe, predictors=Predictors.ALL, cached_table=_native.CachedTable(first.data.data_ptr())
        )
        assert torch.equal(agree(engine, x, again)[backend].data, first.data)
    there = x.to(engine.device)
    assert device_operations(lambda: engine.enqueue(there, again)) == 2


def test_a_cached_table_that_does_not_fit_is_ignored(engine):
    first, _ = agree(engine, rough(CHUNK), replace(RECIPE, predictors=Predictors.LEFT_UP))
    recipe = replace(RECIPE, cached_table=_native.CachedTable(first.data.data_ptr()))
    assert all(stream.header.predictor != 3 for stream in agree(engine, rough(CHUNK), replace(recipe, lag=0)))
    assert all(stream.header.width == 0 for stream in agree(engine, rough(640), recipe))


def test_threads_share_the_backend(engine):
    tensors = [rough(CHUNK + 64 * k) for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: agree(engine, x, RECIPE), tensors))
    assert [stream.header.values for stream, _ in results] == [len(x) for x in tensors]


@on_emulator
def test_compress_reaches_the_emulator_and_its_buffers_start_as_poison():
    x = torch.randn(1000)
    comet.compress(x, abs_error=0.1)  # after the self-check
    assert device_operations(lambda: comet.decompress(comet.compress(x, abs_error=0.1))) == 4
    assert (torch.empty(1 << 20, dtype=torch.uint8) == 0xA5).all()


@on_emulator
def test_launches_go_to_the_target_and_leave_the_current_device(engine, monkeypatch):
    x = torch.randn(1024)
    monkeypatch.setattr(CudaEngine, "_target", lambda self: (1, 0x70))
    stream = engine.encode(x, RECIPE)
    assert emulator_state()[1:] == (1, 0x70, 0)
    monkeypatch.setattr(CudaEngine, "_target", lambda self: (1, 0x80))
    engine.decode(stream, x)
    assert emulator_state()[1:] == (1, 0x80, 0)


@on_emulator
def test_a_runtime_error_is_raised_with_its_description(engine, monkeypatch):
    monkeypatch.setattr(CudaEngine, "_target", lambda self: (9, 0))
    with pytest.raises(RuntimeError, match="select the tensor's device: invalid device ordinal"):
        engine.encode(torch.randn(1024), RECIPE)
    assert emulator_state().current_device == 0


def round_trip(engine, x):
    """Does not wait: a stream decodes from the scratch that it was written to."""
    y = torch.empty_like(x)
    engine.decode(engine.enqueue(x, RECIPE), y)
    return y


@on_gpu
def test_a_side_stream_is_followed_and_never_waited_for(engine):
    x = torch.randn(64 * CHUNK, device=engine.device)
    expected = as_bytes(round_trip(engine, x))
    late, side = torch.zeros_like(x), torch.cuda.Stream(engine.device)
    with torch.cuda.stream(side):
        round_trip(engine, x)  # leaves blocks in this stream's cache, since allocating can wait
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        late.copy_(x)
        y = round_trip(engine, late)
    assert not side.query()
    side.synchronize()
    assert torch.equal(as_bytes(y), expected)


@on_gpu
def test_streams_run_side_by_side(engine):
    tensors = [torch.randn(256 * CHUNK, device=engine.device) * 2**k for k in range(4)]
    expected = [as_bytes(round_trip(engine, x)) for x in tensors]
    results = []
    for x in tensors:
        with torch.cuda.stream(torch.cuda.Stream(engine.device)):
            results.append(round_trip(engine, x))
    torch.cuda.synchronize()
    assert all(torch.equal(as_bytes(y), want) for y, want in zip(results, expected, strict=True))


@on_gpu
def test_a_second_device(engine):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    current = torch.cuda.current_device()
    agree(
        CudaEngine(torch.device("cuda", (current + 1) % torch.cuda.device_count())), rough(CHUNK + 64), RECIPE
    )
    assert torch.cuda.current_device() == current


@on_gpu
def test_more_chunks_than_the_card_holds_blocks(engine):
    agree(engine, rough(2500 * CHUNK + 64), RECIPE)


@on_gpu
def test_indices_past_32_bits(engine):
    count = 2**32 + 3 * CHUNK + 5
    if torch.cuda.mem_get_info(engine.device)[0] < 4 * count:
        pytest.skip("this takes 16 GiB of free GPU memory")
    x = torch.empty(count, dtype=torch.uint8, device=engine.device).random_(0, 4)
    y = torch.empty_like(x)
    engine.decode(engine.enqueue(x, Recipe(Mode.INTEGER, channels=(7, 1000))), y)
    assert all(torch.equal(a, b) for a, b in zip(x.split(2**28), y.split(2**28), strict=True))


@on_emulator
def test_the_self_check_and_so_the_sanitizers_reach_every_kernel(engine, pytestconfig):
    take_kernels = ctypes.CDLL(_native.__file__).emulator_take_kernels
    take_kernels()
    selfcheck.check(engine)
    sources = pytestconfig.rootpath.glob("kernels/*.cu")
    assert (
        take_kernels() == sum(path.read_text().count("__global__") for path in sources) + 1
    )  # round_trip is two
