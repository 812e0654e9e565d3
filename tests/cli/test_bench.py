"""`cometz bench` reports what a user would measure."""

import math
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import comet
from comet.cli.benchmark import contenders
from comet.cli.benchmark.contenders import Calls, Library
from comet.cli.benchmark.measure import Bound, Sample, measure
from comet.cli.benchmark.timing import timed

BOUNDED = ["comet huffman", "comet bitpack", "SZ3", "SZ3 1-D", "zfp"]
MISSING = [name for name in ("pysz", "zfpy", "zstandard", "matplotlib") if find_spec(name) is None]

needs_peers = pytest.mark.skipif(bool(MISSING), reason=f"not installed: {', '.join(MISSING)}")


@needs_peers
def test_the_figures_are_those_of_the_codec(cometz, field):
    rows = cometz.json("bench field.npy --seconds 0 --sigmas 0.5,0.1 --device cpu")["rows"]
    assert [row["codec"] for row in rows] == [
        *BOUNDED,
        *BOUNDED,
        "copy",
        "cast bfloat16",
        "cast float8",
        "zstd",
    ]
    assert all(row["compress_gb_s"] > 0 < row["decompress_gb_s"] for row in rows)
    assert all(0 < row["max_error_over_bound"] <= 1 for row in rows[:10])
    assert [row["max_error"] == 0 for row in rows[10:]] == [True, False, False, True]
    assert [row["ratio"] for row in rows[10:13]] == [1, 2, 4]

    bound = 0.1 * field.std(dtype=float)
    packed = comet.compress(field, abs_error=bound, coder="bitpack")
    error = comet.decompress(packed).double().numpy() - field
    expected = {
        "ratio": packed.ratio,
        "bits_per_value": 32 / packed.ratio,
        "max_error": abs(error).max(),
        "max_error_over_bound": abs(error).max() / bound,
        "psnr_db": 20 * math.log10(np.ptp(field) / np.sqrt((error**2).mean())),
    }
    assert {name: rows[6][name] for name in expected} == pytest.approx(expected)


def test_its_own_activations_need_no_optional_library(cometz, monkeypatch, device):
    for name in ("pysz", "zfpy", "zstandard", "sklearn", "matplotlib", "safetensors"):
        monkeypatch.setitem(sys.modules, name, None)
    state = torch.get_rng_state()
    text = cometz(f"bench --values 64K --seconds 0 --device {device}").out
    assert text.count("65,536 float32 values") == 3 and text.count("comet huffman") == 9
    assert "Not installed: SZ3, zfp, zstd" in text
    assert torch.equal(torch.get_rng_state(), state)


@needs_peers
def test_a_file_of_awkward_tensors(cometz):
    gaps = torch.tensor([1, math.nan, math.inf, -2, 0.3]).repeat(100)
    tensors = [gaps, torch.ones(9), torch.tensor(2.0), torch.randn(2, 3, 2, 3, 2).half(), torch.empty(0)]
    torch.save([*tensors, torch.randn(99).double() * 1e200, torch.arange(3)], "a.pt")
    rows = {row["codec"]: row for row in cometz.json("bench a.pt --seconds 0 --rel-error 0.01")["rows"]}
    assert rows["comet huffman"]["values"] == 681 and 0 < rows["comet huffman"]["max_error_over_bound"] <= 1
    assert rows["zstd"]["max_error"] == 0 and rows["cast bfloat16"]["max_error"] is None


@needs_peers
def test_the_plot(cometz, field):
    line = "bench field.npy --seconds 0 --plot a.svg"
    cometz(line)
    assert all(label in Path("a.svg").read_text() for label in [*BOUNDED, "zstd (exact)", "bits a value"])
    assert "--force" in cometz.error(line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("integers.npy", "no floating-point values"),
        ("--plot a.txt", ".png"),
        ("--device tpu", "cpu, cuda"),
        ("--device cuda:99", "cuda:99" if not torch.cuda.is_available() else "device"),
        ("integers.npy --values 5", "--values"),
        ("--shape 5", "raw FILE"),
    ],
)
def test_wrong_use(cometz, line, cause):
    np.save("integers.npy", np.arange(3))
    assert cause in cometz.error(f"bench {line}")


def test_a_peer_that_misses_its_bound_or_fails_is_shown(cometz, field, monkeypatch):
    sloppy = Library("sloppy", lambda x, bound: Calls(lambda: b"x", lambda data: x + 2 * bound))
    row = measure(Sample("a", [torch.zeros(4)]), sloppy, Bound(0.5, "absolute"), 0)
    assert row.max_error_over_bound == 2
    broken = Library("broken", lambda x, bound: {}["its reason"])
    monkeypatch.setattr(contenders, "peers", lambda device: ([broken], []))
    text = cometz("bench field.npy --seconds 0 --abs-error 1").out
    assert "broken failed: 'its reason'" in text and "comet huffman" in text


def test_timing_leaves_out_the_first_call_and_waits_for_queued_work(monkeypatch):
    """On a pretended GPU, where a call costs nothing until it is waited for."""
    clock, queue, costs = [0.0], [50.0], iter([9.0])

    def synchronize(device):
        clock[0] += sum(queue)
        queue.clear()

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    _, seconds = timed(lambda: queue.append(next(costs, 1e-4)), torch.device("cuda"), 0)
    assert seconds == pytest.approx(1e-4)
