"""The emulator can fail: each fault planted in faults.cu is caught, and the same kernel runs without one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the emulator needs Linux on x86-64"
)


@pytest.fixture(scope="module")
def run():
    build = [sys.executable, HERE / "build.py", "faults"]
    program = subprocess.run(build, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    options = "detect_leaks=0:detect_stack_use_after_return=0"

    def run(fault, seed=1):
        environment = os.environ | {"COMET_EMULATOR_SEED": str(seed), "ASAN_OPTIONS": options}
        return subprocess.run([program, fault], env=environment, capture_output=True, text=True, timeout=60)

    return run


def values_and_order(result):
    assert result.returncode == 0, result.stderr
    rows = [map(int, line.split()) for line in result.stdout.splitlines()]
    return [list(column) for column in zip(*rows, strict=True)]


def test_a_sound_kernel_gives_its_result(run):
    values, _ = values_and_order(run("none"))
    assert values == [(index ^ 255) + 1 for index in range(1024)]


def test_blocks_and_lanes_run_in_an_order_drawn_from_the_seed(run):
    orders = [values_and_order(run("none", seed))[1] for seed in (1, 1, 2, 3, 4)]
    assert orders[0] == orders[1]
    assert sorted(orders[0]) == list(range(1024))
    assert len({tuple(index // 256 for index in order[::256]) for order in orders}) > 1
    assert len({tuple(index for index in order if index < 32) for order in orders}) == 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing-barrier", "a barrier is missing"),
        ("missing-second-barrier", "a barrier is missing"),
        ("missing-warp-barrier", "a barrier is missing"),
        ("warp-barrier-for-block", "a barrier is missing"),
        ("unwritten-shared", "read before any write at byte 1024"),
        ("shared-overrun", "overrun at byte 1028"),
        ("member-overrun", "index 256 out of bounds"),
        ("global-overrun", "heap-buffer-overflow"),
        ("misaligned-load", "requires 16 byte alignment"),
        ("skipped-barrier", "some threads never reach the barrier at faults.cu"),
        ("divergent-barriers", "divergent barriers at faults.cu"),
        ("skipped-shuffle", "some lanes never reach the collective at faults.cu"),
        ("divergent-shuffles", "divergent collectives at faults.cu"),
        ("wrong-mask", "does not name the whole warp"),
        ("wide-shift", "too large for 32-bit type"),
        ("empty-grid", "invalid configuration"),
        ("too-many-threads", "invalid configuration"),
        ("too-much-shared", "invalid configuration"),
    ],
)
def test_a_planted_fault_is_caught(run, fault, message):
    result = run(fault)
    assert result.returncode != 0
    assert message in result.stderr
