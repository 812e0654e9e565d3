"""Tensor, pipeline and sharded parallelism on gloo ranks, beside untouched twins (parallel_ranks.py)."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from comet.rules.reasons import Reason

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch.distributed is not built")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


def run(directory, size, cases):
    """Yields each case with each rank's findings."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
    with (directory / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.integrations.parallel_ranks", directory, *cases],
                cwd=Path(__file__).parents[2],
                env=shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
                stdout=log,
                stderr=log,
            )
            for rank in range(size)
        ]
        assert [rank.wait() for rank in ranks] == [0] * size, (directory / "log").read_text()[-6000:]
    for rank in range(size):
        yield from json.loads((directory / f"{rank}.json").read_text()).items()


def assert_held(case, found):
    """The first step is exact, none is loud, and the report is true of the last ones."""
    noises, options = found["noises"], case.split("-")
    settled = sum(noises[-3:]) / 3
    assert max(noises) < 0.08 and settled > 0, case
    assert noises[0] < 1e-10 or {"none", "fixed"} & set(options), case
    if not {"budget", "fixed"} & set(options):
        assert 1 / 3 < found["noise"] / settled < 3, case
        assert found["ratio"] > 7, case
        large = sum(site["stored_bytes"] for site in found["sites"] if site["reason"] != Reason.SMALL)
        assert (found["offloaded_bytes"] > 0.8 * large) == ("offload" in options), case
    assert not found["warnings"] or "full" in options, case


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("size", "kinds"),
    [
        (2, "plain-full plain-budget sequence-offload hand-alarm"),
        slow(
            2, "plain wrapped sequence hand plain-offload plain-none plain-fixed plain-alarm plain-autocast"
        ),
        slow(4, "fsdp fsdp-offload fsdp-full ddp"),
    ],
)
def test_replicas_get_the_same_gradient_whatever_one_rank_meets(tmp_path, size, kinds):
    cases = [f"tensor_parallel-{kind}" for kind in kinds.split()]
    for case, found in run(tmp_path, size, cases):
        assert_held(case, found)
        assert found["agree"], case
        if case.endswith("budget"):  # only one rank needs the checkpoints
            assert found["recomputed_bytes"] > 0
        elif not case.endswith("fixed"):
            assert found["derived_bytes"] > 0.3 * found["raw_bytes"], case
        if case.endswith("alarm"):
            assert found["exact_steps"] == 14


def test_uneven_work_a_sharded_loss_and_a_change_in_place(tmp_path):
    cases = ["uneven-tiny", "uneven-skipped", "sharded_loss", "changed_in_place"]
    assert [case for case, holds in run(tmp_path, 2, cases) if holds is not True] == []


@pytest.mark.parametrize(
    "schedules",
    [
        "1F1B-budget InterleavedZeroBubble",
        slow("1F1B 1F1B-offload GPipe Interleaved1F1B InterleavedZeroBubble-offload"),
        slow("ZBVZeroBubble"),
    ],
)
def test_pipelines_are_measured_and_settle(tmp_path, schedules):
    if schedules == "ZBVZeroBubble" and torch.__version__ < "2.14":
        pytest.skip("this torch has a rank send to itself, which gloo refuses with or without comet")
    for case, found in run(tmp_path, 2, [f"pipeline-{schedule}" for schedule in schedules.split()]):
        assert_held(case, found)
        assert found["probed"] and found["phase"] == "settled", case
        assert 48 <= found["steps"] <= 49, "one for each micro-batch, and one that infers the shapes"
        assert max(found["held"], default=0) <= 400_000


@pytest.mark.slow
def test_the_first_fsdp(tmp_path):
    for case, found in run(tmp_path, 2, ["first_fsdp", "first_fsdp-offload"]):
        assert_held(case, found)
        assert "the first FSDP" in found["notes"][0]


@needs_deepspeed
@pytest.mark.parametrize(
    "cases",
    [
        "zero-3 zero-3-budget",
        slow("zero-2 zero-2-offload zero-3-offload"),
        slow("trainer-2 trainer-2-offload trainer-3 trainer-3-offload"),
    ],
)
def test_deepspeed(tmp_path, cases):
    for case, found in run(tmp_path, 2, cases.split()):
        assert_held(case, found)
        assert found["recomputed_bytes"] > 0 if case.endswith("budget") else found["probed"], case
