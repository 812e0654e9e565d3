"""A checkpoint that goes through the command resumes training."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import comet
from tests.files.compare import assert_same
from tests.format.corpus import later_tree


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_every_container_comes_back_as_its_type(cometz):
    data = later_tree() | {"weights": [torch.randn(9)]}
    torch.save(data, "a.pt")
    cometz("compress a.pt a.cmz --abs-error 0")
    cometz("decompress a.cmz b.pt")
    assert_same(torch.load("b.pt"), torch.load("a.pt"))


OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "RMSprop": {"centered": True},
    "Adagrad": {},
    "Adadelta": {},
    "Adamax": {},
    "Adafactor": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("flags", ["", "--rounding unbiased", "--preserve sign", "--compress-variances"])
def test_an_optimizer_takes_no_larger_step(cometz, name, flags):
    def step_after(state):
        weight = nn.Parameter(torch.ones(64, 64))
        optimizer = getattr(torch.optim, name)([weight], **OPTIMIZERS[name])
        if state:
            optimizer.load_state_dict(state)
        for _ in range(1 if state else 10):
            weight.grad = torch.randn(64, 64) * torch.logspace(-4, 0, 64) * (1e-3 if state else 1)
            optimizer.step()
        return (weight.detach() - 1).abs().max(), optimizer.state_dict()

    torch.save({"run": [step_after(None)[1]]}, "a.pt")
    said = cometz(f"compress a.pt a.cmz --rel-error 1e-2 {flags}").err
    cometz("decompress a.cmz b.pt")
    before, after = (
        torch.manual_seed(1) and step_after(torch.load(f)["run"][0])[0] for f in ("a.pt", "b.pt")
    )
    assert after <= 2 * before
    assert flags == "--compress-variances" or "kept exact, so that training can resume" in said


@pytest.mark.parametrize("flags", ["", "--compress-variances"])
def test_running_variances_stay_positive_and_a_field_is_compressed(cometz, flags):
    positive = torch.logspace(-8, 0, 64)
    safetensors.torch.save_file({"bn.running_var": positive, "density": positive.clone()}, "a.safetensors")
    cometz(f"compress a.safetensors a.cmz --abs-error 0.01 {flags}")
    stored = comet.load("a.cmz")
    assert isinstance(stored["density"], comet.Compressed)
    if flags:
        assert (comet.decompress(stored["bn.running_var"]) > 0).all()
    else:
        assert torch.equal(stored["bn.running_var"], positive)


@pytest.mark.parametrize(
    ("source", "save", "output", "kind"),
    [
        ("a.bin", torch.save, "b.bin", "pt"),
        ("a.pt", torch.save, "b.BIN", "pt"),
        ("a.tar", torch.save, "b.tar", "pt"),
        ("a.bin", safetensors.torch.save_file, "b.bin", "safetensors"),
        ("a.ckpt", safetensors.torch.save_file, "b.ckpt", "safetensors"),
        ("a.bin", torch.save, "b.npz", "npz"),
    ],
)
def test_an_ambiguous_name_gets_the_format_that_the_file_had(cometz, source, save, output, kind):
    save({"weight": torch.randn(8, 8)}, source)
    cometz(f"compress {source} a.cmz --abs-error 0.01")
    cometz(f"decompress a.cmz {output}")
    assert cometz.json(f"info {output}")["format"] == kind


def test_raw_values_in_place_of_a_dict_are_told(cometz):
    comet.save({"weight": torch.ones(4)}, "a.cmz")
    assert "holds raw values" in cometz("decompress a.cmz b.bin -q").err


@pytest.mark.parametrize("line", ["compress field.npy {} --abs-error 1", "decompress field.npy {}"])
@pytest.mark.parametrize("name", ["missing/", "missing.npy/."])
def test_a_folder_s_name_never_becomes_a_file(cometz, field, line, name):
    assert "a directory's name" in cometz.error(line.format(name))
    with pytest.raises(IsADirectoryError):
        comet.save(1, name)
    assert os.listdir() == ["field.npy"]


@pytest.fixture
def folder(cometz, field):
    os.makedirs("in/deep/empty")
    torch.save({"w": torch.randn(40, 40)}, "in/deep/pytorch_model.bin")
    torch.save(argparse.Namespace(), "in/training_args.bin")
    torch.save({"step": 3}, "in/scheduler.pt")
    Path("in/config.json").write_text("{}")
    comet.save([1], "in/own.cmz")
    os.symlink("../field.npy", "in/linked.npy")


def test_a_folder_comes_back_whole(cometz, folder, field):
    assert "copied unchanged: 4 files" in cometz("compress in small/ --abs-error 0.01").err
    tensors = ["deep/pytorch_model.bin", "linked.npy"]
    assert names("small") == [name + ".cmz" * (name in tensors) for name in names("in")]
    printed = cometz("decompress small out --compare in").out
    assert names("out") == names("in") and "deep/pytorch_model.bin: w" in printed
    for name in ("training_args.bin", "scheduler.pt", "config.json", "own.cmz"):
        assert Path("out", name).read_bytes() == Path("in", name).read_bytes()
    assert 0 < abs(np.load("out/linked.npy") - field).max() <= 0.01
    assert (torch.load(f"out/{tensors[0]}")["w"] - torch.load(f"in/{tensors[0]}")["w"]).abs().max() <= 0.01


@pytest.mark.parametrize(
    ("change", "line", "cause"),
    [
        (None, "in in/deep/out", "lies within"),
        (None, "in/deep in -f", "lies within"),
        (None, "in field.npy -f", "is a file"),
        (None, "in out --exact nothing", "matches no tensor"),
        (lambda: os.symlink("..", "in/up"), "in out", "link to a folder"),
        (lambda: Path("in/linked.npy.cmz").write_text("?"), "in out", "take the name"),
        (
            lambda: torch.save([torch.ones(3), torch.qint8], "in/z.pt"),
            "in out",
            "in/z.pt: '1' is of type dtype",
        ),
    ],
)
def test_a_folder_that_cannot_be_served_leaves_nothing(cometz, folder, change, line, cause):
    if change:
        change()
    before = names(".")
    assert cause in cometz.error(f"compress {line} --abs-error 1")
    assert names(".") == before


def test_a_damaged_file_in_a_folder_is_told(cometz, folder):
    Path("in/cut.safetensors").write_bytes(b"abc")
    assert "cut.safetensors: cannot be read" in cometz("compress in small --abs-error 1 -q").err
    assert "compressed already" in cometz.error("compress small smaller --abs-error 1")
    Path("small/linked.npy.cmz").write_bytes(b"")
    assert "cut short" in cometz.error("decompress small out") and not os.path.exists("out")


def test_no_name_leads_outside_the_output(cometz, folder):
    cometz("compress in small --abs-error 1")
    shutil.copy("small/linked.npy.cmz", "small/...cmz")
    os.makedirs("out"), os.makedirs("elsewhere")
    Path("out/mine").write_text("kept")
    os.symlink("../elsewhere", "out/deep")
    os.symlink("../elsewhere/config.json", "out/config.json")
    assert "--force" in cometz.error("decompress small out")
    assert "is a link" in cometz.error("decompress small out --force")
    os.unlink("out/deep")
    cometz("decompress small out --force")
    assert names("elsewhere") == [] and names("out") == sorted([*names("in"), "mine", "...cmz"])


def test_a_trainer_resumes_from_a_folder(cometz):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    data = [{"input_ids": row, "labels": row} for row in (torch.arange(16) + torch.arange(32)[:, None]) % 64]

    def train(output, resume=None):
        options = {"max_steps": 8, "save_steps": 4, "learning_rate": 1e-2, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(output, logging_steps=1, disable_tqdm=True, **options)
        trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=data)
        trainer.train(resume)
        return trainer.model, trainer.state.log_history[-2]["loss"]

    model, loss = train("run")
    model.save_pretrained("sharded", max_shard_size="10KB")
    for source, name in (("run/checkpoint-4", "checkpoint-4"), ("sharded", "restored")):
        cometz(f"compress {source} {name}.small --rel-error 1e-3 --compress-small")
        cometz(f"decompress {name}.small {name}")
    assert {"model.safetensors.cmz", "optimizer.pt.cmz", "rng_state.pth"} <= set(names("checkpoint-4.small"))
    assert train("resumed", "checkpoint-4")[1] == pytest.approx(loss, rel=0.01)
    restored = transformers.LlamaForCausalLM.from_pretrained("restored")
    assert 0 < (restored.lm_head.weight - model.lm_head.weight).abs().max() < 1e-3
