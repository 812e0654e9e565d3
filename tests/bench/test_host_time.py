"""The benchmark of the CPU's overhead."""

import pytest

pytest.importorskip("transformers")


def test_the_command_prints_a_row_for_each_model(script, capsys):
    script("host_time").main(["--models=resnet", "--layers=2", "--warmup=1", "--steps=1", "--device=cpu"])
    assert capsys.readouterr().out.splitlines()[2].startswith("| resnet | ")
