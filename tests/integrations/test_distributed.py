"""Two gloo ranks, started once for all the cases: ranks.py is what they run."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch.distributed is not built")

DDP = [
    *(
        f"{kind}-{where}"
        for kind in ("ddp", "static_graph")
        for where in ("wrapper", "inner", "before", "alone")
    ),
    *("no_sync-wrapper", "no_sync-alone", "ddp-block", "static_graph-block", "ddp-offload"),
]
CASES = [*DDP, "fsdp-wrapper", "fsdp-before", "fsdp-block", "fsdp-offload"]


def write_images(folder):
    generator = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 3)):
        for label in range(2):
            (folder / split / str(label)).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(
                    128 * label, 128 * label + 128, (70 + index, 90, 3), dtype=np.uint8
                )
                image = Image.fromarray(pixels).convert("L" if index == 1 else "RGB")
                image.save(folder / split / str(label) / f"{index}.JPEG")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    write_images(directory / "images")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*torchrun, *address, "-m", "tests.integrations.ranks", directory, *CASES],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return directory, result.stdout


@pytest.fixture(scope="module")
def ranks(run):
    return [json.loads((run[0] / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_right_and_memory_is_saved(ranks, case):
    for findings in ranks:
        assert findings[case]["agree"]
        noises, offloads = findings[case]["noises"], case.endswith("offload")
        assert noises[0] < 1e-10 < noises[-1] and max(noises) < 0.08
        assert (findings[case]["offloaded_bytes"] > 0.8 * findings[case]["stored_bytes"]) == offloads
        assert findings[case]["ratio"] > (4 if case.endswith("block") else 5)


@pytest.mark.parametrize("case", DDP)
def test_probes_run_under_ddp(ranks, case):
    assert [findings[case]["probed"] for findings in ranks] == [True, not case.endswith("alone")]


@pytest.mark.parametrize("case", sorted(set(CASES) - set(DDP)))
def test_probes_cover_stretches_under_fsdp(ranks, case):
    assert ranks[0][case]["probed"]
    assert "FSDP" in ranks[0][case]["notes"][0]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_ranking_loss_is_held_after_calibration(ranks, kind):
    for findings in (each["calibrated"][kind] for each in ranks):
        assert all(0.003 < noise < 0.1 for noise in findings["noises"])
        assert 1 / 3 < findings["noise"] / np.mean(findings["noises"]) < 3
        assert findings["ratio"] > 2


def test_comet_finds_its_momentum_under_fsdp(ranks):
    plain, sharded = ranks[0]["comet"]
    assert sharded["notes"] == plain["notes"]
    assert "optimizer" not in str(sharded["notes"])
    assert sharded["ratio"] == pytest.approx(plain["ratio"], rel=0.1)
    assert sharded["ratio"] != pytest.approx(sharded["first"], rel=0.05)


def test_ranks_draw_different_dither(ranks):
    assert ranks[0]["dither"] > 1e-4


def test_nothing_is_warned_of(ranks):
    assert [findings["warnings"] for findings in ranks] == [[], []]


def test_the_imagenet_example_trains_and_resumes(run):
    directory, output = run
    lines = [line.split() for line in output.splitlines() if line.startswith("epoch")]
    assert [words[1] for words in lines] == ["1:", "2:"]
    assert all(float(words[5]) > 4 for words in lines)
    assert torch.load(directory / "run.pt")["comet"]["steps"] == 4
