"""What users' checkpoints hold besides large weights, and files that would not shrink."""

import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import comet
from tests.files.compare import assert_same


def round_trip(cometz, state, options="--rel-error 1e-3"):
    torch.save(state, "a.pt")
    summary = cometz(f"compress a.pt a.cmz {options} --force").err
    cometz("decompress a.cmz b.pt --force")
    return torch.load("b.pt", weights_only=False), summary


def test_small_tensors_and_scales_stay_exact(cometz):
    exact = {
        "rotary.inv_freq": 1 / 500000 ** (torch.arange(0, 128, 2) / 128),
        "alphas_cumprod": (1 - torch.linspace(1e-4, 0.02, 4096)).cumprod(0),
        **{
            f"layer.{name}": torch.randn(9000).exp()
            for name in ("weight_scale_inv", "wscales", "weight.absmax")
        },
    }
    lossy = {"upscale.weight": torch.randn(4097), "weight": torch.randn(256, 256)}
    back, summary = round_trip(cometz, exact | lossy)
    assert [name for name, x in (exact | lossy).items() if torch.equal(back[name], x)] == list(exact)
    assert "kept exact: 5 scales or tensors of up to 4096 values" in summary
    assert all(isinstance(each, comet.Compressed) for each in comet.load("a.cmz").values())
    back, _ = round_trip(cometz, exact | lossy, "--rel-error 1e-3 --compress-small")
    assert not any(torch.equal(back[name], x) for name, x in exact.items())


def test_a_lone_small_tensor_is_compressed(cometz):
    assert not torch.equal(round_trip(cometz, x := torch.randn(1000))[0], x)


def test_settings_and_numpys_values_come_back(cometz):
    args = argparse.Namespace(
        lr=0.1, out=Path("runs/1"), betas=(0.9, 0.99), inner=argparse.Namespace(w=torch.ones(2))
    )
    scalars = [np.float32(0.5), np.float64(0.1), np.int64(7), np.bool_(True)]
    state = {"weight": torch.randn(256, 256), "args": args, "best": scalars, "rng": np.random.get_state()}
    state["more"] = [torch.__version__, b"", {np.float32(0.5): 1, (np.int64(1),): np.complex64(1j)}]
    allowed, (back, _) = set(torch.serialization.get_safe_globals()), round_trip(cometz, state)
    assert_same(vars(vars(back["args"]).pop("inner")), vars(vars(args).pop("inner")))
    assert back["args"] == args and back["best"] == scalars and back["more"] == state["more"]
    assert_same(back["rng"], state["rng"])
    assert set(torch.serialization.get_safe_globals()) == allowed


def save_as_torchscript():
    """Such an archive is known by its constants."""
    torch.save({}, "a.pt")
    with zipfile.ZipFile("a.pt", "a") as archive:
        archive.writestr("a/constants.pkl", b"")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("save", "cause", "remedy"),
    [
        (
            lambda: torch.save({"w": torch.ones(2)}, "a.pt", pickle_protocol=4),
            "pickle protocol 4",
            "default protocol",
        ),
        (save_as_torchscript, "TorchScript", "torch.jit.load"),
        (lambda: torch.save(torch.nn.Linear(2, 2), "a.pt"), "linear.Linear", "state_dict()"),
        (lambda: torch.save(argparse.Namespace(x=MakesAFolder()), "a.pt"), "mkdir", "If you trust"),
        (lambda: torch.save(np.array([{}]), "a.pt"), "ObjectDType", "If you trust"),
    ],
)
def test_what_cannot_be_read_is_named_with_a_remedy(cometz, save, cause, remedy):
    save()
    message = cometz.error("compress a.pt a.cmz --rel-error 1e-3")
    assert cause in message and remedy in message and os.listdir() == ["a.pt"]


@pytest.mark.parametrize("bound", ["--abs-error 0.07", "--rel-error 1e-3"])
def test_a_fill_that_is_not_named(cometz, field, bound):
    field = field + 280
    span, field[:, :5] = np.ptp(field), -999
    np.save("field.npy", field)
    cometz(f"compress field.npy field.cmz {bound}")
    cometz("decompress field.cmz back.npy")
    back = np.load("back.npy")
    assert np.array_equal(back == -999, field == -999)
    assert abs(back.astype(float) - field).max() <= (0.07 if "abs" in bound else 1e-3 * span)


@pytest.mark.parametrize(
    "stale", ["model.safetensors", "pytorch_model.bin.index.json", "vocab.json", "merges.txt"]
)
def test_force_leaves_no_mixture(cometz, stale):
    for folder in ("new", "out"):
        os.mkdir(folder)
        torch.save({"w": torch.randn(100, 100)}, f"{folder}/part-1.pt")
    Path("out/notes.txt").touch(), Path("out", stale).touch()
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    cometz("compress new small --rel-error 1e-3")
    message = cometz.error("decompress small out --force")
    assert stale in message and "notes.txt" not in message
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    Path("out", stale).unlink()
    cometz("decompress small out --force")
    assert sorted(os.listdir("out")) == ["notes.txt", "part-1.pt"]


def sparse_archive():
    np.savez_compressed("in.npz", w=(w := np.eye(300, dtype="f4")), index=np.zeros(100_000, "i8"))
    return "in.npz", "", {"w": torch.from_numpy(w)}


def views_of_one_storage():
    w = torch.randn(5000)
    torch.save(state := {str(start): w[start:] for start in range(20)}, "in.pt")
    return "in.pt", "", state


def raw_noise():
    (x := torch.randn(1000, 1000)).numpy().astype(">f4").tofile("in.f32")
    return "in.f32", "--dtype '>f4' --shape 1000x1000", x


@pytest.mark.parametrize("make", [sparse_archive, views_of_one_storage, raw_noise])
def test_no_file_grows_by_more_than_a_header(cometz, make):
    name, options, expected = make()
    assert "stored whole" in cometz(f"compress {name} out.cmz --abs-error 1e-12 {options}").err
    assert os.path.getsize("out.cmz") <= os.path.getsize(name) + 256
    cometz(f"decompress out.cmz back.pt --compare {name}")
    assert cometz.json("info out.cmz")["tensors"]
    back, loaded = torch.load("back.pt"), comet.load("out.cmz")
    for key, x in expected.items() if isinstance(expected, dict) else [(..., expected)]:
        assert torch.equal(back[key], x) and torch.equal(
            comet.decompress(loaded if key is ... else loaded[key]), x
        )
    cometz("compress out.cmz twice.cmz --abs-error 1")
    assert os.path.getsize("twice.cmz") <= os.path.getsize("out.cmz") + 256
    assert "--memory" in cometz.error("decompress out.cmz again.pt --memory 1000")


def test_an_old_file_with_another_protocol_is_known_by_its_start(cometz):
    torch.save({"w": torch.ones(2)}, "a.bin", pickle_protocol=4, _use_new_zipfile_serialization=False)
    assert "pickle protocol 4" in cometz.error("compress a.bin a.cmz --rel-error 1e-3")
