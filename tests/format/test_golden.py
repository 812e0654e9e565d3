"""Earlier releases' files keep their values, and docs/internals/format.md is enough to read them."""

import itertools
import json

import numpy as np
import pytest
import torch

import comet
from tests.codec.contract import MODES, mode_id
from tests.files.compare import assert_same
from tests.format import corpus, reference
from tests.format.corpus import digest, golden, name_of, unsigned

DIGESTS = json.loads(corpus.DIGESTS.read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_a_golden_stream_keeps_its_values(device, name):
    packed = comet.Compressed.from_bytes(golden(name)).to(device)
    y = comet.decompress(packed)
    assert f"{name_of(y.dtype)} {list(y.shape)} {list(y.stride())} {digest(unsigned(y))}" == DIGESTS[name]
    assert digest(reference.decode(golden(name))) == DIGESTS[name].split()[-1]
    assert packed.to_bytes() == golden(name)


def test_the_golden_streams_cover_the_format():
    streams = [reference.Stream(reference.split_byte_form(golden(name))[3]) for name in DIGESTS]
    headers = [stream.header for stream in streams]
    assert {(h.dtype, h.mode) for h in headers} == {*itertools.product(range(4), range(5)), (5, 6)}
    dithered = {(h.dtype, h.mode, h.dither) for h in headers if h.mode in (2, 3)}
    assert dithered == set(itertools.product(range(4), (2, 3), (0, 1)))
    assert {h.predictor for h in headers} == set(range(5))
    assert {h.width for h in headers} == {0, 1, 2, 4, 8}
    assert any(h.bias for h in headers) and any(h.step_count > 1 < h.step_inner for h in headers)
    chunks = [(kind, s.data[offset : offset + 8]) for s in streams for offset, _, kind in s.chunks]
    assert {kind for kind, _ in chunks} == set(reference.KINDS)
    assert any(kind == "huffman" and front[0] and front[2] for kind, front in chunks)  # outliers and escapes
    assert any(kind == "huffman" and front[2] and front[7] for kind, front in chunks)  # escapes and shifts
    assert any(kind == "bitpack" and front[0] for kind, front in chunks)


@pytest.mark.parametrize(("x", "options"), [pytest.param(*case, id=name) for name, *case in corpus.cases()])
def test_the_plain_decoder_reads_what_the_backend_writes_today(device, x, options):
    packed = comet.compress(x.to(device), seed=12345, **options)
    assert np.array_equal(reference.decode(packed.to_bytes()), unsigned(comet.decompress(packed)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_golden_file_keeps_its_contents(tmp_path):
    path = corpus.GOLDEN / "every-tag.cmz"
    packed = comet.Compressed.from_bytes(golden("transposed"))
    loaded = comet.load(path)
    assert_same(loaded, {"plain": corpus.plain_tree(), "packed": [packed, packed]})
    comet.save(loaded, tmp_path / "again.cmz")
    assert (tmp_path / "again.cmz").read_bytes() == path.read_bytes()


def test_the_plain_reader_reads_the_golden_file():
    notes, tree = reference.read_cmz((corpus.GOLDEN / "every-tag.cmz").read_bytes())
    found, expected = tree["plain"], corpus.plain_tree()
    assert notes == {}
    assert digest(tree["packed"][1]) == DIGESTS["transposed"].split()[-1]
    assert_same([found["scalars"], found["keys"]], [expected["scalars"], expected["keys"]])
    assert_same([array.values for array in found["arrays"]], list(expected["arrays"]))
    assert found["state"]["head"] is found["state"]["embedding"]
    assert found["state"]._metadata == expected["state"]._metadata
    assert np.array_equal(found["permuted"].values.view("<i2"), expected["permuted"])
    assert list(found["dtypes"]) == list(expected["dtypes"])
    for name, (dtype, values) in found["dtypes"].items():
        assert (dtype, values.tobytes()) == (name, bytes(expected["dtypes"][name].view(torch.uint8).tolist()))


def test_the_golden_file_of_version_2_keeps_its_contents(tmp_path):
    path, later = corpus.GOLDEN / "version-2.cmz", corpus.later_tree()
    loaded = comet.load(path)
    assert_same(loaded, {"later": later, "packed": comet.Compressed.from_bytes(golden("missing-float32"))})
    comet.save(loaded, tmp_path / "again.cmz")
    assert (tmp_path / "again.cmz").read_bytes() == path.read_bytes()
    tree = reference.read_cmz(path.read_bytes())[1]
    assert tree["later"] == later | {"values": [*later["values"][:2], "bfloat16", "cuda:1"]}
    assert digest(tree["packed"]) == DIGESTS["missing-float32"].split()[-1]


def test_version_2_is_written_only_where_it_is_needed(tmp_path):
    later = {name for name in DIGESTS if golden(name)[4] == 2}
    assert later == {name for name in DIGESTS if name.startswith(("missing-", "lossless-"))}
    for item in [
        *corpus.later_tree().values(),
        comet.Compressed.from_bytes(golden("lossless-float16")),
        {1: 2},
    ]:
        comet.save(item, tmp_path / "a.cmz")
        assert (tmp_path / "a.cmz").read_bytes()[4] == (1 if item == {1: 2} else 2)


def test_the_golden_file_of_version_3_keeps_its_contents(tmp_path):
    """Items of version 2 follow the one that needs version 3, and must not lower the file's."""
    path, name = corpus.GOLDEN / "version-3.cmz", "version-3-channel-bounds"
    loaded = comet.load(path)
    assert_same(loaded, {"packed": comet.Compressed.from_bytes(golden(name)), "later": {0.5: {1}}})
    comet.save(loaded, tmp_path / "again.cmz")
    assert (tmp_path / "again.cmz").read_bytes() == path.read_bytes() and path.read_bytes()[4] == 3
    assert digest(reference.read_cmz(path.read_bytes())[1]["packed"]) == DIGESTS[name].split()[-1]


def test_the_golden_files_with_the_tags_of_version_3():
    settings, whole = (corpus.GOLDEN / f"version-3-{name}.cmz" for name in ("settings", "whole"))
    expected = {"lr": 0.1, "out": corpus.Path("runs/1")}
    assert vars(comet.load(settings)) == vars(reference.read_cmz(settings.read_bytes())[1]) == expected
    assert comet.decompress(comet.load(whole)).tolist() == [1.5, -2]
    assert reference.read_cmz(whole.read_bytes())[1] == b"\0\0\xc0\x3f\0\0\0\xc0"


@pytest.mark.parametrize("mode", MODES, ids=mode_id)
def test_version_3_is_written_only_where_a_dither_is_subtracted(mode):
    data = comet.compress(torch.randn(100), abs_error=0.1, **mode).to_bytes()
    assert data[4] == (3 if mode["rounding"] == "unbiased" and mode["preserve"] != "sign" else 1)


def test_a_later_version_says_to_upgrade(tmp_path):
    data = bytearray(golden("scalar"))
    data[4] = 4
    with pytest.raises(comet.CorruptDataError, match=r"version 4.*upgrade"):
        comet.Compressed.from_bytes(corpus.sealed(data))
    data = bytearray((corpus.GOLDEN / "every-tag.cmz").read_bytes())
    data[4] = 4
    (tmp_path / "later.cmz").write_bytes(data)
    with pytest.raises(comet.CorruptDataError, match=r"version 4.*upgrade"):
        comet.load(tmp_path / "later.cmz")
