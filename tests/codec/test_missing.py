"""Missing values, and 16-bit floats without loss."""

import copy
import math
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import comet
from tests.codec.contract import DTYPES, MODES, mode_id, round_trip, same_bits

SIDE = 200


def smooth(coarse):
    return F.interpolate(torch.randn(1, 1, coarse, coarse), size=SIDE, mode="bicubic")[0, 0]


def field():
    return smooth(20) + 0.01 * torch.randn(SIDE, SIDE)


def land():
    height = smooth(6) + 0.2 * smooth(30)
    return height > height.quantile(0.7)


MASKS = {
    "land": land,
    "scattered": lambda: torch.rand(SIDE, SIDE) < 0.3,
    "rows": lambda: (torch.rand(SIDE, 1) < 0.3).expand(SIDE, SIDE),
    "columns": lambda: (torch.rand(SIDE) < 0.3).expand(SIDE, SIDE),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("fill", [math.nan, -math.inf, 1e20, 9.96921e36, -9999])
def test_a_field_shrinks_about_as_well_with_points_missing(device, mask, fill):
    whole, missing = field().to(device), MASKS[mask]().to(device)
    x = whole.masked_fill(missing, fill)
    packed, y = round_trip(x, 0.002)
    assert (
        packed.ratio > (1 if mask in ("land", "rows") else 0.8) * comet.compress(whole, abs_error=0.002).ratio
    )
    assert same_bits(y[missing], x[missing])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fill", ["-inf", "least"])
def test_masked_logits_cost_little(device, dtype, fill):
    whole = torch.randn(SIDE, SIDE, device=device).to(dtype)
    future = torch.ones_like(whole, dtype=torch.bool).triu(1)
    x = whole.masked_fill(future, -math.inf if fill == "-inf" else torch.finfo(dtype).min)
    assert round_trip(x, 0.05)[0].nbytes < 0.72 * comet.compress(whole, abs_error=0.05).nbytes


@pytest.mark.parametrize("mode", MODES, ids=mode_id)
def test_several_fills_with_a_table_of_bounds_in_any_layout(device, mode):
    x = field().masked_fill(land(), math.nan).to(device).T
    x[:9], x[-3:], x[:, 50], x[7, 7] = 1e20, math.inf, -999, -1e30
    x.view(torch.int32)[90, :40] = torch.arange(40) + 0x7FC00001  # NaN with payloads
    bounds = torch.linspace(0.01, 0.1, SIDE, device=device)
    packed, y = round_trip(x, bounds, fill=-999, **mode)
    assert (y[x == -999] == -999).all() and packed.ratio > 3
    assert same_bits(comet.decompress(copy.deepcopy(packed), out=torch.empty(SIDE, SIDE, device=device)), y)
    assert same_bits(
        comet.decompress(comet.compress(x.cpu(), abs_error=bounds.cpu(), fill=-999, seed=1, **mode)), y
    )


@pytest.mark.parametrize("count", [1, 2, 17, 9000])
@pytest.mark.parametrize("present", [0, 1])
def test_all_or_nearly_all_are_missing(device, count, present):
    x = torch.full((count,), -999.0, device=device)
    x[:present] = 0.3
    assert same_bits(round_trip(x, 0, rel_error=0.1, fill=-999)[1], x)
    assert torch.equal(round_trip(x, 0.1, fill=-999)[1] == -999, x == -999)


@pytest.mark.parametrize(("fill", "named", "count"), [(-999, True, 1), (-999, True, 9000), (1e20, False, 20)])
def test_a_fill_stays_out_of_the_range(device, fill, named, count):
    x = 280 + field().to(device).flatten()
    span = float(x[count:].double().max() - x[count:].double().min())
    x[:count] = fill
    y = round_trip(x, 1e-3 * span, rel_error=1e-3, fill=fill if named else None)[1]
    assert same_bits(y[:count], x[:count]) and (y - x).abs().max() > 0.9e-3 * span


def test_large_values_that_repeat_are_no_fill():
    x = (1e5 + 1e4 * torch.randn(SIDE, SIDE)).bfloat16()
    assert comet.compress(x, abs_error=3000).to_bytes()[4] == 1


def test_a_value_that_would_come_back_as_the_fill_is_told():
    x = torch.tensor([0, 0.01, 1.0] * 10)
    with pytest.warns(
        UserWarning, match='10 values will come back equal to the fill, 0: give preserve="sign"'
    ):
        comet.compress(x, abs_error=0.1, fill=0)
    assert torch.equal(round_trip(x, 0.1, fill=0, preserve="sign")[1] == 0, x == 0)


def test_wrong_uses():
    with pytest.raises(TypeError, match="fill must be a number"):
        comet.compress(torch.ones(3), abs_error=1, fill="-999")
    with pytest.raises(TypeError, match=r"masked array.*x.filled\(np.nan\)"):
        comet.compress(np.ma.masked_greater(np.arange(9.0), 5), abs_error=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("scale", "zeros"), [(0.02, 0), (3, 0), (0.02, 0.1)])
def test_weights_without_loss_beat_zlib(device, dtype, scale, zeros):
    x = (scale * torch.randn(SIDE, SIDE) * (torch.rand(SIDE, SIDE) >= zeros)).add(0).to(dtype)
    packed, y = round_trip(x.to(device), 0)
    assert same_bits(x, y) and packed.nbytes < len(zlib.compress(x.view(torch.uint8).numpy().tobytes(), 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_bit_pattern_comes_back(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    packed, y = round_trip(x, 0)
    assert same_bits(x, y) and packed.ratio > 2
