"""Files as people really have them, through `compress` and `decompress`."""

import argparse
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import comet
from tests.files.compare import assert_same


def assert_close(found, expected, bound=0.01):
    found, expected = (x.double().numpy() if torch.is_tensor(x) else x for x in (found, expected))
    assert found.shape == expected.shape
    assert 0 < abs(found.astype(float) - expected).max() <= bound


@pytest.mark.parametrize(
    "change",
    [lambda a: a, np.asfortranarray, lambda a: a.astype(">f8"), lambda a: np.asfortranarray(a, ">f2")],
    ids=["plain", "fortran", "big-endian", "both"],
)
def test_npy(cometz, field, change):
    array = change(field)
    with open("mesuré le 3 mai.NPY", "wb") as file:
        np.save(file, array)
    cometz("compress 'mesuré le 3 mai.NPY' 'é.CMZ' --abs-error 0.01")
    cometz("decompress 'é.CMZ' 'à nouveau.NPY'")
    back = np.load("à nouveau.NPY")
    assert_close(back, array)
    assert (back.dtype.name, np.isfortran(back)) == (array.dtype.name, np.isfortran(array))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(cometz, field, save):
    exact = {
        "labels": np.array(["cat", "émeu"]),
        "when": np.array(["2020-01-02"], "M8[D]"),
        "ids": np.array([2**62 + 1], ">i8"),
        "counts": np.array([2**64 - 1], np.ulonglong),
        "mask": field > 0,
        "phase": np.array([1 + 1e-9j]),
        "extended": np.array([1], np.longdouble) / 3,
        "empty": np.empty((0, 3), np.float32),
        "scalar": np.array(0.123),
    }
    save("a.npz", **{"params/dense/kernel": field}, **exact)
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.write("field.npy", "file.npy")
    cometz("compress a.npz a.cmz --abs-error 0.01")
    cometz("decompress a.cmz b.npz")
    back = dict(np.load("b.npz"))
    assert_close(back.pop("params/dense/kernel"), field)
    assert_close(back.pop("file"), field)
    assert_same(back, exact)


def test_safetensors(cometz):
    weight = torch.randn(40, 50).bfloat16()
    exact = {"ids": torch.arange(5), "fp8": torch.randn(8).to(torch.float8_e4m3fn), "empty": torch.empty(0)}
    metadata = {"format": "pt", "note": "é\n[bold]", "": ""}
    safetensors.torch.save_file({"w": weight, **exact}, "a.safetensors", metadata)
    cometz("compress a.safetensors a.cmz --abs-error 0.01 --compress-small")
    assert isinstance(comet.load("a.cmz")["w"], comet.Compressed)
    cometz("decompress a.cmz b.safetensors")
    back = safetensors.torch.load_file("b.safetensors")
    assert_close(back["w"], weight)
    assert_same({name: back[name] for name in exact}, exact)
    with safetensors.safe_open("b.safetensors", "pt") as file:
        assert file.metadata() == metadata
    assert "metadata, which was left out" in cometz("decompress a.cmz b.pt -q").err


def test_overlapping_views_convert_to_safetensors(cometz):
    x = torch.arange(6.0)
    torch.save({"all": x, "tail": x[2:]}, "a.pt")
    cometz("decompress a.pt b.safetensors")
    assert_same(safetensors.torch.load_file("b.safetensors"), {"all": x, "tail": x[2:]})


@pytest.fixture
def state():
    model = torch.nn.Sequential(torch.nn.Linear(50, 50), torch.nn.Linear(50, 50), torch.nn.BatchNorm1d(50))
    model[1].weight = model[0].weight
    return model.state_dict()


@pytest.mark.parametrize(("name", "zipped"), [("a.pt", True), ("pytorch_model.bin", True), ("a.ckpt", False)])
def test_a_checkpoint(cometz, state, name, zipped):
    rest = {"epoch": 3, "optimizer": {"state": {0: {"step": torch.tensor(1234.0)}}, "betas": (0.9, None)}}
    torch.save({"model": state, **rest}, name, _use_new_zipfile_serialization=zipped)
    cometz(f"compress {name} a.cmz --abs-error 0.01 --compress-small --exact '*.bias' --exact 'model.2.*'")
    cometz("decompress a.cmz b.pth")
    back = torch.load("b.pth")
    model = back.pop("model")
    assert_same(back, rest)
    assert_close(model["0.weight"], state["0.weight"])
    assert model["0.weight"].data_ptr() == model["1.weight"].data_ptr()
    model["0.weight"] = model["1.weight"] = state["0.weight"]
    assert_same(model, state)


@pytest.mark.parametrize(
    ("name", "load"), [("b.safetensors", safetensors.torch.load_file), ("b.npz", np.load)]
)
def test_nested_and_tied_tensors_in_a_flat_format(cometz, state, name, load):
    comet.save({"model": state, "more": [torch.eye(3).T[1:]]}, "a.cmz")
    cometz(f"decompress a.cmz {name}")
    expected = {f"model.{key}": value for key, value in state.items()} | {"more.0": torch.eye(3)[1:]}
    assert_same(*({key: torch.as_tensor(d[key]) for key in sorted(d)} for d in (load(name), expected)))


@pytest.mark.parametrize(
    ("dtype", "line"),
    [
        ("<f4", "compress a.dat a.cmz --dtype float32 --shape 10x20x30"),
        ("<f8", "compress --dtype f64 --shape 10 20 30 a.dat a.cmz"),
        (">f4", "compress --shape '(10, 20, 30)' a.dat a.cmz --dtype '>f4'"),
        ("<f2", "compress a.dat a.cmz --dtype F16 --shape=10,20,30"),
    ],
)
def test_raw(cometz, field, dtype, line):
    array = field.astype(dtype)
    array.tofile("a.dat")
    cometz(f"{line} --abs-error 0.01")
    assert comet.load("a.cmz").shape == field.shape
    cometz("decompress a.cmz b.bin")
    assert_close(np.fromfile("b.bin", array.dtype.name).reshape(field.shape), array)


def test_raw_output_is_row_major(cometz, field):
    np.save("a.npy", np.asfortranarray(field))
    cometz("compress a.npy a.cmz --abs-error 0")
    cometz("decompress a.cmz b.f32")
    assert Path("b.f32").read_bytes() == field.tobytes()


def test_raw_input_needs_its_true_dtype_and_shape(cometz, field):
    field.tofile("a.f32")
    line = "compress a.f32 a.cmz --abs-error 1"
    error = cometz.error(f"{line} --dtype float32 --shape 10x20x31")
    assert "24000 bytes" in error and "24800 bytes" in error
    assert "--dtype and --shape" in cometz.error(f"{line} --dtype float32")
    assert "is a .npy file" in cometz.error("info field.npy --dtype float32 --shape 6032")


def test_the_bytes_of_one_compressed_tensor(cometz, field):
    Path("a.bin").write_bytes(comet.compress(field, abs_error=0.01).to_bytes())
    cometz("decompress a.bin b.npy")
    assert_close(np.load("b.npy"), field)


def test_a_file_without_floats_is_kept_with_a_warning(cometz):
    np.save("a.npy", np.arange(5))
    assert "no floating-point tensor" in cometz("compress a.npy a.cmz --abs-error 1 -q").err
    cometz("decompress a.cmz b.npy")
    assert Path("b.npy").read_bytes() == Path("a.npy").read_bytes()


X = torch.ones(2)


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ({"a": X, "b": X}, "b.npy", "holds one tensor, and there are 2"),
        ({}, "b.bin", "there are 0"),
        ({"a": X, "step": 7}, "b.safetensors", "'step' is of type int"),
        ({"a": {"b": X}, "a.b": X}, "b.npz", "two tensors would be named 'a.b'"),
        (X.bfloat16(), "b.npy", "bfloat16, which NumPy lacks"),
        (X.double(), "b.f32", "stands for float32"),
        (X.to(torch.complex128), "b.safetensors", "complex128"),
        ({"s": np.array(["a"])}, "b.pt", "'s' is a <U1 array"),
        ({"__metadata__": X}, "b.safetensors", "__metadata__"),
        ({"../../x": X}, "b.npz", "not safe as a path"),
        ({"/tmp/x": X}, "b.npz", "not safe as a path"),
        ({"a\0b": X}, "b.npz", "not safe as a path"),
        (X, "b.txt", "must end in"),
    ],
)
def test_an_output_that_would_lose_something_is_refused(cometz, data, name, cause):
    comet.save(data, "a.cmz")
    assert cause in cometz.error(f"decompress a.cmz {name}")
    assert os.listdir() == ["a.cmz"]


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "pt", "cmz"])
def test_damaged_input_gets_one_line(cometz, field, suffix):
    path = Path(f"a.{suffix}")
    cometz("compress field.npy a.cmz --abs-error 1" if suffix == "cmz" else f"decompress field.npy {path}")
    whole = path.read_bytes()
    for damaged in (b"", whole[:3], whole[:30], whole[: len(whole) // 2], b"<html>Not found</html>"):
        path.write_bytes(damaged)
        assert f"error: {path}: " in cometz.error(f"compress {path} b.cmz --abs-error 1")
    assert not os.path.exists("b.cmz")


def test_a_second_array_in_a_npy_file_is_not_dropped(cometz, field):
    Path("a.npy").write_bytes(Path("field.npy").read_bytes() * 2)
    assert "after its first array" in cometz.error("compress a.npy a.cmz --abs-error 1")


class MakesDirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_not_run(cometz):
    torch.save({"a": MakesDirectory()}, "a.pt")
    assert "weights_only" in cometz.error("info a.pt")
    torch.save({"parser": argparse.HelpFormatter}, "a.pt")
    assert "argparse.HelpFormatter" in cometz.error("info a.pt")
    np.savez("a.npz", a=np.array([MakesDirectory()]))
    assert "Python objects" in cometz.error("info a.npz")
    assert not os.path.exists("ran")


def test_a_checkpoint_with_what_cannot_be_stored(cometz):
    loop = []
    loop.append(loop)
    for data, cause in [
        ({"adjacency": torch.eye(2).to_sparse()}, "'adjacency' is a sparse"),
        (loop, "itself"),
    ]:
        torch.save(data, "a.pt")
        assert cause in cometz.error("compress a.pt a.cmz --abs-error 1")


def test_a_small_file_that_decodes_to_too_much(cometz):
    comet.save(comet.compress(torch.zeros(2**20), abs_error=1), "a.cmz")
    assert "4194304 bytes, past the limit of 1048576" in cometz.error("decompress a.cmz b.npy --memory 1M")
    comet.save([torch.zeros(2**10)] * 2**10, "tied.cmz")
    assert "past the limit" in cometz.error("decompress tied.cmz b.npz --memory 1M")
    np.savez_compressed("a.npz", np.zeros(2**20))
    assert "past the limit" in cometz.error("info a.npz --memory 1M")
    torch.save(torch.zeros(1).expand(2**50), "a.pt")
    assert "past the limit" in cometz.error("compress a.pt b.cmz --abs-error 1")


def test_a_missing_library_is_named_with_its_extra(cometz, field, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    error = cometz.error("decompress field.npy a.safetensors")
    assert 'safetensors is not installed: run pip install ".[files]"' in error
