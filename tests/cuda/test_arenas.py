"""Chunks that fill a warp's arena or overflow it, on every size of team and of card."""

import pytest
import torch

from comet import _native
from comet.codec.recipe import Mode, Predictors, Recipe
from tests.cuda.agreement import BITPACK, CHUNK, CONSTANT, HUFFMAN, RAW, agree, field, rough

INTEGERS = Recipe(Mode.INTEGER, predictors=Predictors.NONE)


@pytest.fixture(params=[4, 2, 1], ids=lambda team: f"team of {team}")
def chunks(request, engine):
    """The most that the device shares among teams of this size."""
    if _native.EMULATED:
        return 16 // request.param
    card = torch.cuda.get_device_properties(engine.device)
    blocks = card.multi_processor_count * (2 if card.shared_memory_per_block_optin > 128 << 10 else 1)
    return blocks * 8 // request.param


@pytest.mark.parametrize(("every", "run"), [(64, 8), (31, 1), (33, 1), (200, 1)])
def test_escapes_up_to_the_formats_limit(engine, chunks, every, run):
    """The arena lists 256, and they may all lie in one member's part."""
    x = torch.randint(0, 8, (chunks, CHUNK))
    escapes = torch.arange(CHUNK) % every < run
    x[-1, escapes] = 2**20
    x[-2, -CHUNK // 4 :].view(-1, 32)[:, :5] = -(2**20)
    stream, _ = agree(engine, x, INTEGERS)
    assert stream.kinds[-2:] == [HUFFMAN, HUFFMAN]
    assert stream.outliers_and_escapes(chunks - 1) == [0, escapes.sum()]


@pytest.mark.parametrize(("huffman", "bits"), [(True, 9), (True, 10), (True, 19), (False, 11), (False, 31)])
def test_low_bits_up_to_the_formats_limit(engine, chunks, huffman, bits):
    x = torch.randint(0, 2**bits, (chunks * CHUNK - 300,))
    x[::1000] = 2**40
    stream, _ = agree(engine, x, Recipe(Mode.INTEGER, predictors=Predictors.NONE, huffman=huffman))
    assert set(stream.kinds) == {HUFFMAN if huffman else BITPACK}


def test_outliers_in_any_number(engine, chunks):
    x = torch.randn(chunks, CHUNK)
    x[0, ::2], x[1, :-1], x[2] = torch.inf, torch.nan, torch.nan
    x[3, CHUNK // 4 - 1 :: CHUNK // 4] = -torch.inf
    stream, _ = agree(engine, x, Recipe(Mode.DITHER_ZEROS, 0.25, predictors=Predictors.LEFT))
    assert stream.kinds[1:3] == [RAW, CONSTANT]
    assert [stream.outliers_and_escapes(chunk)[0] for chunk in (0, 3)] == [CHUNK // 2, 4]


@pytest.mark.parametrize("lag", [17, 512, 2048])
@pytest.mark.parametrize("missing", [0, 257, 5000, CHUNK - 1])
def test_a_member_predicts_from_the_part_before_its_own(engine, chunks, lag, missing):
    count = chunks * CHUNK - missing
    x = field(16, lag).flatten().repeat(-(-count // (16 * lag)))[:count]
    x[2047::2048] = torch.nan
    agree(engine, x, Recipe(Mode.NEAREST, 0.05, predictors=Predictors.LEFT_UP, lag=lag))


@pytest.mark.skipif(not _native.EMULATED, reason="only the emulator can stand for another card")
@pytest.mark.parametrize("kib", [64, 99, 163], ids=["sm_75", "sm_86", "sm_80"])
@pytest.mark.parametrize("predictor", [Predictors.NONE, Predictors.UP], ids=lambda predictor: predictor.name)
def test_cards_with_less_shared_memory(engine, monkeypatch, kib, predictor):
    monkeypatch.setenv("COMET_EMULATOR_SHARED_KIB", str(kib))
    for count, bound in ((2 * CHUNK, 0.25), (9 * CHUNK + 70, 0.002)):
        x = rough(count) * (torch.rand(count) < 0.6)
        agree(engine, x, Recipe(Mode.DITHER_ZEROS, bound, predictors=predictor, lag=2048))
