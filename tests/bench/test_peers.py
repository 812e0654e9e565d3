"""bench/peers.py, on what needs no download."""

import json
import shlex
import sys

import pytest


@pytest.fixture
def peers(script):
    return script("peers")


def test_an_outside_program_is_timed_by_its_own_clock(peers, tmp_path):
    script = "import shutil, sys; shutil.copy(*sys.argv[1:]); print('took 9 s, took 0.002 s, took 0.001 s')"
    copier = shlex.join([sys.executable, "-S", "-c", script, "{in}", "{out}"])
    words = shlex.split("--samples field --sizes 8000 --sigmas 0.1 --threads 1 --dtypes float32 --seconds 0")
    words += [
        "--program",
        "copier",
        copier,
        copier,
        r"took (\S+) s",
        "--program",
        "mute",
        copier,
        copier,
        "x(.)",
    ]
    assert peers.main([*words, "--codecs", "comet h,copier,mute", "--json", str(tmp_path / "a.json")]) == 1
    ours, copied, mute = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert ours["ratio"] > 5 and ours["max_error_over_bound"] <= 1
    assert (copied["ratio"], copied["max_error"]) == (1, 0)
    assert copied["compress_gb_s"] == copied["decompress_gb_s"] == pytest.approx(32000 / 0.002 / 1e9)
    assert "printed no time" in mute["failure"]


def test_activations_need_real_inputs(peers):
    with pytest.raises(ValueError, match="--images"):
        peers.main(["--samples", "cnn-conv"])
