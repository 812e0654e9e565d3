import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("matplotlib")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}


@pytest.mark.slow
@pytest.mark.usefixtures("without_tier")
def test_the_sweep_measures_each_budget_and_draws_it(script, tmp_path, capsys, monkeypatch):
    budgets, workloads = script("budgets"), script("workloads")
    monkeypatch.setattr(script("methods"), "keep_freed_memory", lambda: None)  # it lasts for the process
    workload = workloads.random_llama(2, 256, **SIZES, num_attention_heads=4, num_key_value_heads=4)
    found = budgets.sweep(workload, [0.5], torch.device("cpu"), warmup=2, steps=1)
    assert found["checkpointing"].memory.held < 0.3 * found["plain"].memory.held
    assert found["50%"].memory.held < 0.55 * found["plain"].memory.held
    assert found["plain"].noise == 0 < found["50%"].noise < 0.1
    assert "| 50% | " in capsys.readouterr().out
    budgets.draw({"Llama": found}, "a CPU", tmp_path / "budgets.png")
    assert (tmp_path / "budgets.png").read_bytes().startswith(b"\x89PNG")


def test_it_asks_for_data(script):
    with pytest.raises(ValueError, match="--text, --images"):
        script("budgets").main([])
