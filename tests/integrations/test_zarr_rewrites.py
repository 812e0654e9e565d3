"""Chunks that are written in parts, and fills that the codecs are not told of."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

numcodecs, zarr, xarray = map(pytest.importorskip, ["numcodecs", "zarr", "xarray"])
pytestmark = pytest.mark.filterwarnings("error:comet")

WARMING = np.linspace(0, 20, 24)[:, None, None]
FIELD = (280 + np.random.default_rng(0).normal(size=(24, 20, 30)).cumsum(0) + WARMING).astype("f4")
RANGE = np.ptp(FIELD.astype(float))
OPTIONS = [
    bound | {"rounding": rounding}
    for bound in ({"abs_error": 0.07}, {"rel_error": 1e-3})
    for rounding in ("nearest", "unbiased")
]


def codec_for(version, options):
    if version == 2:
        return {"compressors": [numcodecs.get_codec({"id": "cometz", **options})]}
    return {"serializer": zarr.registry.get_codec_class("cometz")(**options), "compressors": None}


def assert_within(found, expected, options, span=RANGE):
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert np.nanmax(abs(found.astype(float) - expected)) <= options.get("abs_error", 1e-3 * span)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("version", "more"), [(2, {}), (3, {}), (3, {"shards": (32, 32, 32)}), (3, {"fill_value": -5})]
)
def test_appends(version, more, options):
    layout = {"shape": (0, 20, 30), "chunks": (32, 16, 16), "dtype": "f4", "zarr_format": version}
    array = zarr.create_array({}, **layout, **codec_for(version, options), **more)
    for step in FIELD[:12]:
        array.append(step[None])
    assert_within(array[:], FIELD[:12], options, np.ptp(FIELD[:12].astype(float)))


@pytest.mark.parametrize("options", OPTIONS[1:3], ids=str)
@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_appends_and_regions_with_a_fill_value_that_the_codec_is_not_told(version, options):
    data, store = FIELD[:10].copy(), zarr.storage.MemoryStore()
    data[:, :5], data[3, 18, 20] = np.nan, np.nan  # one chunk has a single missing point
    dataset, shared = xarray.Dataset({"t": (("time", "y", "x"), data)}), {"consolidated": False}
    encoding = {"t": codec_for(version, options) | {"chunks": (16, 16, 16), "_FillValue": -999.0}}
    dataset.isel(time=[0]).to_zarr(store, encoding=encoding, zarr_format=version, **shared)
    for time in range(1, 10):
        dataset.isel(time=[time]).to_zarr(store, append_dim="time", **shared)
    for time in range(0, 10, 3):
        dataset.isel(time=[time]).to_zarr(store, region={"time": slice(time, time + 1)}, **shared)
    assert_within(xarray.open_zarr(store, chunks=None, **shared).t.values, data, options, np.ptp(FIELD[:10]))


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    kind=st.sampled_from(["abs_error", "rel_error"]),
    error=st.floats(-7, -0.5).map(lambda power: 10**power),
    rounding=st.sampled_from(["nearest", "unbiased"]),
    preserve=st.sampled_from([None, "zeros", "sign"]),
    offset=st.sampled_from([0, 1, 280, -3000]),
    seed=st.integers(0, 2**32),
)
def test_any_history_of_writes(dtype, kind, error, rounding, preserve, offset, seed):
    """The range widens and narrows by turns, and a few values stay from the first write to the last."""
    generator = np.random.default_rng(seed)
    codec = numcodecs.get_codec({"id": "cometz", kind: error, "rounding": rounding, "preserve": preserve})
    written = (offset + generator.normal(size=300) / 100).astype(dtype)
    chunk, widest = written.copy(), 0.0
    for _ in range(12):
        widest = max(widest, np.ptp(written.astype(float)))
        chunk = codec.decode(codec.encode(chunk))
        assert abs(chunk.astype(float) - written).max() <= (error if kind == "abs_error" else error * widest)
        assert preserve != "sign" or np.array_equal(np.sign(chunk), np.sign(written))
        chunk[50:] = written[50:] = offset + generator.normal(size=250) * 10 ** generator.uniform(-3, 2)


@pytest.mark.parametrize("preserve", [None, "sign"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_grids_cost_under_two_bits_a_value(dtype, options, preserve):
    import comet

    options, data = options | {"preserve": preserve}, (FIELD - 290).astype(dtype)
    stored = len(numcodecs.get_codec({"id": "cometz", **options}).encode(data))
    assert 8 * (stored - comet.compress(data, **options).nbytes) < 2 * data.size


@pytest.mark.parametrize("options", OPTIONS[1::2], ids=str)
def test_random_rounding_is_unbiased(options):
    codec = numcodecs.get_codec({"id": "cometz", **options})
    errors = np.array([codec.decode(codec.encode(FIELD[0])) - FIELD[0].astype(float) for _ in range(200)])
    assert errors.mean(0).std() < 1.3 * errors.std() / 200**0.5


@pytest.mark.parametrize("fills", [[-999], [-999, -998], [-9999, 0, 1e20], [250], [-1e-3]], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fills_that_lie_apart_are_exact_and_out_of_the_range(options, fills):
    data, codec = FIELD.copy(), numcodecs.get_codec({"id": "cometz", **options})
    for number, fill in enumerate(fills):
        data[number, :3] = fill
    found, is_fill = codec.decode(codec.encode(data)), np.isin(data, np.float32(fills))
    assert np.array_equal(found[is_fill], data[is_fill])
    assert_within(found, data, options)


@pytest.mark.parametrize("values", [[-999.0], [-999.0, 0.0], [-999.0, np.nan, 280.3]], ids=str)
def test_a_chunk_of_little_but_fills(values):
    codec, data = numcodecs.get_codec({"id": "cometz", "abs_error": 0.07}), np.float32(values * 100)
    assert np.array_equal(codec.decode(codec.encode(data)), data, equal_nan=True)


@pytest.mark.parametrize(
    ("centre", "spread", "options", "fills"),
    [
        (101325, 300, {"rel_error": 1e-2}, {-999: 1, 0: 500}),
        (101325, 300, {"rel_error": 1e-2}, {-999: 50, 0: 500}),
        (50, 50, {"abs_error": 0.4}, {-1: 20}),
        (290, 10, {"rel_error": 1e-3}, {-999: 10, -998: 10}),
        (290, 10, {"rel_error": 1e-3}, {-999: 1, 9999: 1, -9999: 1}),
    ],
)
def test_fills_hide_behind_neither_the_padding_nor_one_another_nor_the_rounding(
    centre, spread, options, fills
):
    places = np.repeat(np.float32(list(fills)), list(fills.values()))
    chunk = data = np.concatenate(
        [places, np.random.default_rng(0).uniform(-1, 1, 900) * spread + centre], dtype="f4"
    )
    codec = numcodecs.get_codec({"id": "cometz", **options})
    for _ in range(3):
        chunk = codec.decode(codec.encode(chunk))
        assert np.array_equal(chunk[: len(places)], places)
        assert abs(chunk.astype(float) - data).max() <= options.get(
            "abs_error", options.get("rel_error", 0) * 2 * spread
        )


@pytest.mark.parametrize(("centre", "spread", "share"), [(1e5, 400, 1e-4), (0, 1e-28, 1e-2)])
def test_a_fine_grid_still_compresses(centre, spread, share):
    data = (centre + np.random.default_rng(0).uniform(-spread, spread, 10_000)).astype("f4")
    assert len(numcodecs.get_codec({"id": "cometz", "rel_error": share}).encode(data)) < data.nbytes / 2
