import warnings

import pytest
import torch

pytest.importorskip("transformers")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.mark.slow
def test_it_prints_a_row_for_each_method(script, capsys, monkeypatch):
    headline, workloads = script("headline"), script("workloads")
    workload = workloads.deep_llama(4, 128, layers=3)
    monkeypatch.setattr(script("methods"), "keep_freed_memory", lambda: None)  # it lasts for the process
    monkeypatch.setattr(workloads, "pretrained_resnet", lambda images: workload)
    headline.main(["--images", "a", "--dtype", "float32", "--device", "cpu", "--warmup", "8", "--steps", "1"])
    lines = capsys.readouterr().out.replace(" MiB", "").replace("×", "").splitlines()[-6:]
    cells = [line.strip("| ").split(" | ") for line in lines]
    worst, _, noise, _, held, offloaded = ({row[0]: float(row[n]) for row in cells} for n in range(1, 7))
    assert list(worst) == script("methods").COMPARED
    assert held["plain"] > 3 * held["comet"] and worst["plain"] > worst["checkpointing"] > 0
    assert [name for name in noise if noise[name]] == ["comet", "comet-offload"] and noise["comet"] < 0.1
    assert [name for name in offloaded if offloaded[name]] == [n for n in worst if n.endswith("offload")]


def test_the_chunked_loss_is_the_model_s_own(script):
    workload = script("workloads").random_llama(3, 100, **SIZES)
    (tokens,) = workload.inputs(0, 3)
    expected = workload.model.network(input_ids=tokens, labels=tokens).loss
    torch.testing.assert_close(workload.model(tokens), expected)


def test_offloaded_checkpoints_let_go_of_their_inputs(script):
    methods, workload = script("methods"), script("workloads").deep_llama(1, 512, layers=8)
    runs = (
        methods.Run(workload, methods.METHODS[name], torch.device("cpu")) for name in methods.COMPARED[1:3]
    )
    (kept, none), (left, moved) = (run._held() for run in runs)
    assert (none, moved) == (0, 8 * 512 * 128 * 2)
    assert kept - left > moved / 2


@pytest.mark.slow
def test_the_picture_has_each_method_at_each_length(script, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    words = f"--lengths 64,128 --layers 1 --warmup 1 --device cpu --picture {tmp_path}/lengths.png"
    script("lengths").main(words.split())
    assert len(capsys.readouterr().out.splitlines()) == 2 + 2 * 6
    assert (tmp_path / "lengths.png").read_bytes().startswith(b"\x89PNG")


def test_torch_s_notice_of_its_debug_mode_is_no_wait(script):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn("Synchronization debug mode does not detect all synchronizing operations", stacklevel=1)
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert script("gpu_training").waits_among(caught) == [f"at {__file__}:{caught[1].lineno}"]


@pytest.mark.parametrize(
    ("ours", "reordered", "expected"),
    [
        (2.01, 2.0, True),
        (2.03, 2.0, False),
        (2.03, 1.99, True),
        (torch.nan, 2.0, False),
        (2.0, torch.inf, False),
    ],
)
def test_the_losses_must_agree_within_chance(script, ours, reordered, expected):
    assert script("gpu_losses").agrees(ours, 2.0, reordered) == expected
