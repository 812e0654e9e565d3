"""Rounding, seeds, predictors and coders do what they say."""

import math

import pytest
import torch

import comet
from comet import _native
from comet.codec.engine import CpuEngine
from comet.codec.recipe import Mode, Predictors, Recipe, Scale
from tests.codec.contract import CHUNK, DTYPES, MODES, mode_id, round_trip, same_bits


@pytest.mark.parametrize("preserve", [None, "zeros", "sign"])
def test_unbiased_rounding_has_no_bias(device, preserve):
    levels = torch.tensor([-1.3, -0.2, -0.01, 0.0, 0.003, 0.25, 0.49, 2.7], device=device)
    x = levels.repeat(4096)
    error = (round_trip(x, 0.5, rounding="unbiased", preserve=preserve)[1] - x).view(-1, len(levels))
    assert error.mean(0).abs().max() < 4 * 0.29 / 64


def test_dither_is_uniform_and_independent(device):
    x = torch.randn(4 * CHUNK, device=device)
    first, second = ((round_trip(x, 1.0, rounding="unbiased", seed=seed)[1] - x) * 3**0.5 for seed in (1, 2))
    assert first.var().item() == pytest.approx(1, rel=0.03)
    for other in (x, second, *(first.roll(lag) for lag in (1, 2, 8, 56, CHUNK))):
        assert (first * other).mean().abs() < 4 / x.numel() ** 0.5


def test_default_seeds_are_fresh_and_not_torchs(device):
    x = torch.randn(1000, device=device)
    state = torch.get_rng_state()
    a, b = (comet.decompress(comet.compress(x, abs_error=0.1, rounding="unbiased")) for _ in range(2))
    assert not torch.equal(a, b)
    assert torch.equal(state, torch.get_rng_state())


def test_bytes_do_not_depend_on_the_thread_count(device):
    x = torch.randn(12 * CHUNK + 5, device=device)
    threads, results = torch.get_num_threads(), set()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.add(round_trip(x, 0.1, rounding="unbiased", seed=3)[0].to_bytes())
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 1


@pytest.mark.parametrize("mode", MODES, ids=mode_id)
def test_predictor_and_coder_change_only_the_size(device, mode):
    x = torch.randn(2, 5, 30, 33, device=device).cumsum(-1) ** 3
    expected = round_trip(x, 0.02, **mode)[1]
    for predictor in ("none", "channel", "lorenzo"):
        for coder in ("huffman", "bitpack"):
            assert same_bits(round_trip(x, 0.02, predictor=predictor, coder=coder, **mode)[1], expected)


@pytest.mark.parametrize(
    ("best", "make"),
    [
        ("none", lambda noise: noise.relu()),
        ("channel", lambda noise: noise + 20 * torch.randn(1, 64, 1, 1).to(noise)),
        ("lorenzo", lambda noise: noise.cumsum(-1).cumsum(-2)),
    ],
)
def test_auto_finds_the_best_predictor(device, best, make):
    x = make(
        torch.randn(64, 64, 2, 2, device=device)
        if best == "channel"
        else torch.randn(2, 4, 64, 64, device=device)
    )
    sizes = {
        name: round_trip(x, 0.1, predictor=name)[0].nbytes for name in ("auto", "none", "channel", "lorenzo")
    }
    assert sizes.pop("auto") <= sizes[best] == min(sizes.values())


@pytest.mark.parametrize("bound", [2, 1, 0.25, 0.02, 0.001])
@pytest.mark.parametrize("sparse", [False, True])
def test_huffman_comes_close_to_the_entropy(device, bound, sparse):
    x = torch.randn(8 * CHUNK, device=device)
    x = x.relu() if sparse else x
    packed, y = round_trip(x, bound, predictor="none")
    shares = y.unique(return_counts=True)[1] / y.numel()
    entropy = -(shares * shares.log2()).sum().item()
    raw_low_bits = 1.5 if sparse and bound < 0.01 else 0  # zeros pay for them too
    assert 8 * packed.nbytes / x.numel() < entropy + 0.3 + raw_low_bits
    assert packed.nbytes < round_trip(x, bound, predictor="none", coder="bitpack")[0].nbytes


def test_quiet_channels_do_not_pay_for_loud_ones(device):
    x = torch.randn(64, 1024, device=device) * torch.logspace(0, 10, 64, base=2, device=device)[:, None]
    entropy = (x.std(1) * (2 * math.pi * math.e) ** 0.5).log2().mean().item()
    assert 8 * round_trip(x, 0.5, predictor="none")[0].nbytes / x.numel() < entropy + 0.3


@pytest.mark.parametrize("predictor", ["none", "channel", "lorenzo"])
@pytest.mark.parametrize("offset", [0, 1e3, -2e9])
def test_blocks_of_every_size_of_residual(device, predictor, offset):
    x = torch.randn(150, 250, dtype=torch.float64) * 2.0 ** torch.randint(-2, 31, (150, 1))
    x[:100] = x[:100].clamp(-(2**17), 2**17)
    for each in (x, x.relu()):
        round_trip((each + offset).to(device), 0.5, predictor=predictor)


def test_a_large_stream_keeps_none_of_its_scratch(device, monkeypatch):
    monkeypatch.setattr("comet.codec.engine._FRESH_BYTES", 0)
    packed, _ = round_trip(torch.randn(8 * CHUNK, device=device), 0.5)
    assert packed._parts.stream.untyped_storage().nbytes() < packed.nbytes


def test_chunks_unlike_the_sample_and_huge_residuals(device):
    x = torch.randn(12 * CHUNK, device=device)
    x[CHUNK : CHUNK + 1500] *= 300  # a part far louder than the rest
    x[3 * CHUNK + 7] = 2e6  # too large for an escape
    x[5 * CHUNK :: 997] = 90
    assert round_trip(x, 0.5)[0].ratio > 8
    round_trip(torch.randn(3000, dtype=torch.float64, device=device), 1e-9, predictor="lorenzo")


@pytest.mark.skipif(_native.EMULATED, reason="the emulated build has one instruction set")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", [mode for mode in Mode if mode != Mode.INTEGER], ids=lambda mode: mode.name)
def test_instruction_sets_agree(dtype, mode):
    x = (torch.randn(300, 100).relu() ** 2 - torch.rand(100).round()).to(dtype)
    for predictor in (Predictors.ALL, Predictors.CHANNEL, Predictors.LEFT_UP):
        for unit, huffman in ((0.5, True), (0.001, True), (0.05, False)):
            recipe = Recipe(mode, unit, Scale.MAGNITUDE, thresholds=(0, 2), channels=(1, 100), lag=100)
            recipe.predictors, recipe.huffman = predictor, huffman
            results = set()
            for engine in map(CpuEngine, range(len(_native.instruction_sets()))):
                stream, y = engine.encode(x, recipe), torch.empty_like(x)
                engine.decode(stream, y)
                results.add((len(stream), y.view(torch.uint8).numpy().tobytes()))
            assert len(results) == 1
