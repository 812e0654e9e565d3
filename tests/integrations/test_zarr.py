"""The numcodecs and Zarr codecs, through the real libraries and their entry points."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

numcodecs, zarr, xarray = map(pytest.importorskip, ["numcodecs", "zarr", "xarray"])
pytestmark = pytest.mark.filterwarnings("error:comet")

FIELD = 280 + np.random.default_rng(0).normal(size=(70, 90)).cumsum(0).cumsum(1) / 20


def error(found, expected):
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    return np.nanmax(abs(found.astype(float) - expected))


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_numcodecs(dtype, order):
    config = {"id": "cometz", "abs_error": 0.5, "rounding": "unbiased", "fill": -999}
    codec, array = numcodecs.get_codec(config), FIELD.astype(dtype, order)
    assert codec.get_config() == config and pickle.loads(pickle.dumps(codec)) == codec
    data = codec.encode(array)
    decoded, out = codec.decode(data), np.empty_like(array)
    codec.decode(bytearray(data), out)
    assert (decoded.dtype, decoded.strides) == (array.dtype, array.strides) and len(data) < array.nbytes / 3
    assert 0 < error(decoded, array) <= 0.5 and np.array_equal(out, decoded)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_zarr_s_format_2_with_edge_chunks(tmp_path, order, dtype):
    codec, data = {"id": "cometz", "abs_error": 0.05}, FIELD.astype(dtype)
    zarr.create_array(tmp_path, data=data, chunks=(64, 50), zarr_format=2, order=order, compressors=codec)
    assert 0 < error(zarr.open_array(tmp_path)[:], data) <= 0.05 and stored_bytes(tmp_path) < data.nbytes / 2


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "more", [{}, {"fill_value": -999}, {"fill_value": np.nan}, {"shards": (128, 100)}], ids=str
)
def test_zarr_s_format_3_with_edge_chunks(tmp_path, order, more):
    """The padding does not widen the range."""
    codec, data = {"name": "cometz", "configuration": {"rel_error": 1e-3}}, FIELD.astype("f4", order)
    options = {"serializer": codec, "compressors": None, "config": {"order": order}}
    zarr.create_array(tmp_path, data=data, chunks=(64, 50), **options, **more)
    array = pickle.loads(pickle.dumps(zarr.open_array(tmp_path)))
    assert 0 < error(array[:], data) <= 1e-3 * np.ptp(data.astype(float))
    assert (
        np.array_equal(array[60:, 45:55], array[:][60:, 45:55]) and stored_bytes(tmp_path) < data.nbytes / 2
    )


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("fill", [np.nan, -999.0])
def test_an_xarray_dataset_with_missing_values(tmp_path, version, fill):
    data = np.where(np.quantile(FIELD, 0.7) < FIELD, np.nan, FIELD).astype("f4")
    options = {"abs_error": 0.05, "fill": fill}
    codec = {"compressors": [numcodecs.get_codec({"id": "cometz", **options})]}
    if version == 3:
        codec = {"serializer": zarr.registry.get_codec_class("cometz")(**options), "compressors": None}
    encoding = {"sst": codec | {"chunks": (64, 50), "_FillValue": fill}}
    dataset = xarray.Dataset({"sst": (("y", "x"), data)}, {"y": np.arange(70)})
    dataset.to_zarr(tmp_path, mode="w", encoding=encoding, zarr_format=version, consolidated=False)
    assert 0 < error(xarray.open_zarr(tmp_path, consolidated=False).sst.values, data) <= 0.05
    assert stored_bytes(tmp_path / "sst") < data.nbytes / 3


def test_a_process_that_never_imports_comet_reads_an_array(tmp_path):
    codec = {"name": "cometz", "configuration": {"abs_error": 0.05}}
    array = zarr.create_array(tmp_path, data=FIELD, serializer=codec)
    program = f"import zarr; print(zarr.open_array({str(tmp_path)!r})[3, 4])"
    assert float(subprocess.check_output([sys.executable, "-c", program])) == array[3, 4]


def test_wrong_uses():
    with pytest.raises(ValueError, match="exactly one of abs_error and rel_error"):
        numcodecs.get_codec({"id": "cometz"})
    with pytest.raises(TypeError, match="tolerance"):
        numcodecs.get_codec({"id": "cometz", "tolerance": 1})
    with pytest.raises(TypeError, match="array of floats, not bytes"):
        numcodecs.get_codec({"id": "cometz", "abs_error": 1}).encode(b"1234")
    with pytest.raises(TypeError, match="not int32"):
        zarr.create_array(
            {}, shape=3, dtype="i4", serializer={"name": "cometz", "configuration": {"abs_error": 1}}
        )


@pytest.mark.parametrize("padding", [0, 5000])
def test_the_padding_does_not_widen_the_range_beside_another_fill(tmp_path, padding):
    data = np.random.default_rng(0).uniform(280, 290, (70, 60)).astype("f4")
    data[5:9] = -999
    codec = {"name": "cometz", "configuration": {"rel_error": 1e-3, "fill": -999}}
    zarr.create_array(tmp_path, data=data, chunks=(64, 50), serializer=codec, fill_value=padding)
    assert 0 < error(zarr.open_array(tmp_path)[:], data) <= 1e-3 * 10
