"""Other processes, threads, forks and long use. Each script runs in an interpreter of its own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import comet
from comet import _native
from tests.codec.contract import same_bits

native_only = pytest.mark.skipif(_native.EMULATED, reason="it is about the CPU backend's threads and memory")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_threads_at_once(device):
    tensors = [torch.randn(20_000 + size, device=device) for size in range(4)]
    shared = comet.compress(tensors[0], abs_error=0.1, rounding="unbiased")

    def work(x):
        packed = comet.compress(x, abs_error=0.1, rounding="unbiased", seed=1)
        return packed.to_bytes(), comet.decompress(packed), comet.decompress(shared)

    expected = [work(x) for x in tensors]
    repeats = 1 if _native.EMULATED else 50
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(work, tensors * repeats), expected * repeats, strict=True):
            assert found[0] == wanted[0] and all(map(same_bits, found[1:], wanted[1:]))


@native_only
def test_another_process_and_its_fork_decode_the_bytes_alone(tmp_path):
    packed = comet.compress(torch.randn(100_000), abs_error=0.1, rounding="unbiased")
    (tmp_path / "data").write_bytes(packed.to_bytes())
    script = """
import os, signal, sys, torch, comet
torch.set_num_threads(2)
def work():
    y = comet.decompress(comet.Compressed.from_bytes(open(sys.argv[1] + "/data", "rb").read()))
    return y.numpy().tobytes() + comet.compress(y, abs_error=1).to_bytes()
open(sys.argv[1] + "/parent", "wb").write(work())
if os.fork() == 0:
    signal.alarm(30)  # a child that waits for its parent's threads would wait for ever
    with open(sys.argv[1] + "/child", "wb") as file:
        file.write(work())
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    run_python(script, tmp_path)
    y = comet.decompress(packed)
    expected = y.numpy().tobytes() + comet.compress(y, abs_error=1).to_bytes()
    assert (tmp_path / "parent").read_bytes() == (tmp_path / "child").read_bytes() == expected


@native_only
@linux_only
@pytest.mark.slow
def test_thousands_of_round_trips_do_not_grow():
    script = """
import resource, torch, comet
x = torch.randn(12_000)
def resident_after(trips):
    for trip in range(trips):
        data = comet.compress(x[: 12_000 - trip % 9000], abs_error=0.1, rounding="unbiased").to_bytes()
        comet.decompress(comet.Compressed.from_bytes(data))
        try:
            comet.Compressed.from_bytes(data[:-1])
        except comet.CorruptDataError:
            pass
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
print(-resident_after(1000) + resident_after(8000))
"""
    assert int(run_python(script)) < 8000 * 64


@native_only
@linux_only
def test_huge_claims_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    script = """
import resource, struct, sys, time, comet
from pathlib import Path
from tests.format.corpus import framed, golden, sealed
def counted(tag, count): return struct.pack("<BQ", tag, count)
def tensor(*shape):
    rank = len(shape)
    return counted(11, 7) + b"float64" + struct.pack(f"<B{rank}Q{rank}B", rank, *shape, *range(rank))
def stream(count):
    data = bytearray(golden("left"))
    data[8:16] = data[40:48] = struct.pack("<Q", count)
    return counted(13, len(data)) + sealed(data)
claims = [stream(2**33), stream(2**40), stream(2**63), tensor(2**33), tensor(2**32, 2**32)]
claims += [tensor(*[2] * 200)]
claims += [counted(tag, count) for tag in (3, *range(5, 15)) for count in (2**22, 2**33, 2**64 - 1)]
claims += [counted(7, 1) * 100_000, counted(7, 2**21) * 60]

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2,) * 2)
path = Path(sys.argv[1])
for claim in claims:
    path.write_bytes(framed(counted(9, 0) + claim))
    try:
        comet.load(path)
    except comet.CorruptDataError:
        continue
    sys.exit(f"it was accepted: {claim[:20]}")
print(len(claims))
"""
    assert int(run_python(script, tmp_path / "huge.cmz")) == 41
