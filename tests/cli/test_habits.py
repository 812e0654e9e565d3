"""How the command behaves, whatever the format."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import comet
from comet import cli


def test_version_and_help(cometz):
    assert re.fullmatch(r"cometz .+ \(format 3\)\n", cometz("--version").out)
    assert "usage: cometz" in cometz("", status=2).err


@pytest.mark.parametrize("command", ["", "compress", "decompress", "info", "bench"])
def test_the_examples_in_the_help_parse(cometz, command):
    examples = re.findall(r"^  cometz (.*)", cometz(f"{command} --help").out, re.MULTILINE)
    assert examples
    for example in examples:
        assert cli._parser().parse_args(shlex.split(example)).command.startswith(command)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("squeeze", 2, "invalid choice"),
        ("compress field.npy a.cmz", 2, "--abs-error --rel-error"),
        ("compress field.npy a.cmz --abs-error 1 --rel-error 1", 2, "not allowed"),
        ("compress field.npy a.cmz --abs-error -1", 2, "at least 0"),
        ("compress field.npy a.cmz --abs-error nan", 2, "finite"),
        ("compress field.npy a.cmz --abs-error 0,01", 2, "such as 0.01"),
        ("compress field.npy a.cmz --abs-error 1 --dtype float33", 2, "not a dtype"),
        ("compress field.npy a.cmz --abs-error 1 --shape 3x-1", 2, "not a shape"),
        ("compress field.npy a.cmz --abs-error 1 --exact nothing", 1, "matches no tensor"),
        ("compress missing.npy a.cmz --abs-error 1", 1, "missing.npy: No such file"),
        ("compress . a.cmz --abs-error 1", 1, "is a directory"),
        ("compress field.npy . --abs-error 1 -f", 1, "is a directory"),
        ("compress field.npy no/a.cmz --abs-error 1", 1, "no/a.cmz: its directory does not exist"),
        ("compress field.npy a.npz --abs-error 1", 1, "another format's"),
        ("compress field.npy - --abs-error 1", 1, "standard output"),
        ("info field.npy --memory lots", 2, "not a size"),
    ],
)
def test_wrong_use_gets_one_line_and_writes_nothing(cometz, field, line, status, cause):
    assert cause in cometz.error(line, status)
    assert os.listdir() == ["field.npy"]


@pytest.mark.parametrize(
    ("line", "name"), [("compress {} --abs-error 1", "a.cmz"), ("decompress {}", "a.pt")]
)
def test_nothing_is_overwritten_without_force_and_the_input_never(cometz, field, line, name):
    Path(name).write_text("old")
    assert "--force" in cometz.error(line.format(f"field.npy {name}"))
    assert Path(name).read_text() == "old"
    assert "field.npy: 24.1 kB -> " in cometz(line.format(f"field.npy {name} --force")).err
    assert cometz.json(f"info {name}")["raw_bytes"] == field.nbytes
    os.symlink("field.npy", f"soft-{name}")
    os.link("field.npy", f"hard-{name}")
    for alias in ("./field.npy", f"soft-{name}", f"hard-{name}"):
        assert "is the input" in cometz.error(line.format(f"field.npy {alias} --force"))
    assert np.array_equal(np.load("field.npy"), field)


def test_the_options_reach_the_codec(cometz, field):
    options = {"rel_error": 0.01, "rounding": "unbiased", "seed": 5, "preserve": "sign"}
    options |= {"predictor": "channel", "coder": "bitpack"}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    assert cometz(f"compress field.npy a.cmz {flags} --quiet") == ("", "")
    assert comet.load("a.cmz").to_bytes() == comet.compress(field, **options).to_bytes()
    assert cometz.json("info a.cmz")["options"] == options


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_the_write_leaves_the_old_file(cometz, field, monkeypatch, request, number):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))
    Path("a.cmz").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    try:
        status = cli.main(["compress", "field.npy", "a.cmz", "--abs-error", "1", "--force"])
    except SystemExit as ending:
        status = ending.code
    assert status == 128 + number
    assert sorted(os.listdir()) == ["a.cmz", "field.npy"] and Path("a.cmz").read_text() == "old"


def test_info(cometz):
    packed = comet.compress(torch.randn(100, 100), abs_error=0.1)
    comet.save(
        {"w": packed, "head": packed, "ids": [torch.arange(3)], "step": 7, "loss": float("nan")}, "a.cmz"
    )
    summary = cometz.json("info a.cmz")
    assert (summary["file_bytes"], summary["raw_bytes"]) == (os.path.getsize("a.cmz"), 40024)
    assert [tuple(tensor.values()) for tensor in summary["tensors"]] == [
        ("w", [100, 100], "float32", True, None, 40000, packed.nbytes),
        ("head", [100, 100], "float32", True, "w", 40000, 0),
        ("ids.0", [3], "int64", False, None, 24, 24),
    ]
    assert summary["values"] == [{"name": "step", "value": 7}, {"name": "loss", "value": "nan"}]
    text = cometz("info a.cmz").out
    assert re.search(rf"w +100x100 +float32 +40 kB .* {packed.ratio:.2f}x", text) and "step = 7" in text


def test_names_are_printed_as_text(cometz):
    name = "[red]a[/blue]:smile:\x1b]0;title\x07\n\x9b\u202e\ud800"
    comet.save({name: torch.ones(3), f"{name}.note": name}, "a\x1b[2J.cmz")
    outputs = [
        cometz(f"{command} 'a\x1b[2J.cmz'").out for command in ("info", "bench --no-peers --seconds 0")
    ]
    outputs.append(cometz.error("decompress 'a\x1b[2J.cmz' b.npz"))
    assert r"[red]a[/blue]:smile:\x1b]0;title\x07\n\x9b\u202e\ud800" in outputs[0]
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))
    assert cometz.json("info 'a\x1b[2J.cmz'")["tensors"][0]["name"] == name


def test_a_real_process_draws_a_bar_on_a_terminal(tmp_path, field):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "comet", "compress", tmp_path / "field.npy", tmp_path / "a.cmz"]
    environment = {**os.environ, "TERM": "xterm"}
    result = subprocess.run([*command, "--abs-error", "1"], stderr=theirs, env=environment, timeout=120)
    os.set_blocking(ours, False)
    screen = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert result.returncode == 0 and "100%" in screen
    assert comet.load(tmp_path / "a.cmz").shape == field.shape
