"""The sweep runs in a process of its own, since importing PyTorch's databases changes global settings."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("expecttest")


@pytest.mark.slow
def test_a_part_of_the_sweep_passes():
    sweep = Path(__file__).parents[2] / "bench" / "gradient_sweep.py"
    result = subprocess.run([sys.executable, sweep, "--match=silu"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(result.stdout.split()[0]) >= 2, "no sample was compressed"


def test_it_fails_a_wrong_gradient(script, monkeypatch):
    sweep = script("gradient_sweep")
    monkeypatch.setattr("comet.runtime.forms.encoded.Encoded.load", lambda *_: torch.zeros(64, 64))
    outcome, cause = sweep.judge(sweep.Sample(torch.square, [torch.randn(64, 64, requires_grad=True)], {}))
    assert outcome == "failed" and "1 once settled" in cause
