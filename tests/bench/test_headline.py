import pytest

pytest.importorskip("transformers")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def test_it_prints_a_row_for_each_method(script, capsys, monkeypatch):
    headline, workloads = script("headline"), script("workloads")
    workload = workloads.random_llama(4, 128, **SIZES, num_attention_heads=4, num_key_value_heads=4)
    monkeypatch.setattr(script("methods"), "keep_freed_memory", lambda: None)  # it lasts for the process
    monkeypatch.setattr(workloads, "pretrained_llama", lambda text: workload)
    monkeypatch.setattr(headline, "HOST_WARMUP", 1)
    monkeypatch.setattr(headline, "HOST_STEPS", 1)
    headline.main(
        [
            "--text",
            "a",
            "--dtype",
            "float32",
            "--device",
            "cpu",
            "--methods",
            "plain,comet",
            "--warmup",
            "7",
            "--steps",
            "1",
        ]
    )
    plain, ours = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert (plain[0], ours[0]) == ("plain", "comet")
    assert int(plain[1].removesuffix(" MiB")) > 3 * int(ours[1].removesuffix(" MiB"))
    assert float(plain[-1]) == 0 < float(ours[-1]) < 0.1


def test_a_miniature_has_its_model_s_blocks(script):
    workloads = script("workloads")
    for workload in (
        workloads.random_llama(1, 8, **SIZES),
        workloads.random_resnet(1, 32, depths=[1, 2], hidden_sizes=[16, 16]),
    ):
        kinds = [
            list(map(type, workloads.blocks_of(w.model))) for w in (workload, workloads.miniature(workload))
        ]
        assert kinds[0] == kinds[1] != []
