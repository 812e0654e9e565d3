"""The host's work in a settled step, counted in calls, which repeat where a time does not."""

import pytest
import torch

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "most"),
    [("llama", 30), ("resnet", 31), pytest.param("llama-ragged", 44, marks=pytest.mark.slow)],
)
def test_a_settled_step_makes_few_calls_for_each_save(script, name, most):
    host_time = script("host_time")
    found = host_time.measure(*host_time.MODELS[name](32, torch.device("cpu")), warmup=13, steps=1)
    assert 5 < found.calls_per_save <= most
    assert found.ratio > 6


def test_the_command_prints_a_row_for_each_model(script, capsys):
    script("host_time").main(["--models=resnet", "--layers=2", "--warmup=1", "--steps=1", "--device=cpu"])
    assert capsys.readouterr().out.splitlines()[2].startswith("| resnet | ")
