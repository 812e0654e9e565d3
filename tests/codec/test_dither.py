"""Eight values share a hash, and their errors must still act as independent and uniform ones do."""

import itertools
import math

import pytest
import torch

import comet
from tests.codec.contract import DTYPES, round_trip

GROUPS = 1 << 15
SIGMAS = 5  # that a statistic may lie from its mean


def errors_of(x, seed):
    """In steps."""
    packed = comet.compress(
        x, abs_error=0.5, rounding="unbiased", seed=seed, predictor="none", coder="bitpack"
    )
    return (comet.decompress(packed).double() - x).cpu()


@pytest.fixture(scope="module", params=["equal", "random"])
def errors(request, device):
    """Rows are groups. Equal values are the worst case, since only the dither sets their errors apart."""
    x = torch.rand(GROUPS, 8, generator=torch.Generator().manual_seed(0))
    x = x if request.param == "random" else 0.3 + x / 2**20
    return errors_of(x.to(device), seed=7)


def test_each_place_in_a_group_is_uniform(errors):
    bins = 64
    for place in errors.T:
        counts = place.histc(bins, -0.5, 0.5)
        chi_square = ((counts - GROUPS / bins) ** 2 / (GROUPS / bins)).sum()
        assert chi_square < bins + SIGMAS * math.sqrt(2 * bins)


def test_no_product_of_a_groups_errors_has_a_mean(errors):
    """A dither that is independent only in pairs fails this for three and four values."""
    scaled = errors * math.sqrt(12)
    for size in range(1, 9):
        for places in itertools.combinations(range(8), size):
            assert abs(scaled[:, places].prod(1).mean()) < SIGMAS / math.sqrt(GROUPS), places


def test_a_curved_function_of_a_sum_has_the_mean_of_independent_errors(errors):
    """As attention's weights are exponentials of sums over adjacent values."""
    for signs in itertools.product([1.0, -1.0], repeat=7):
        terms = (errors @ torch.tensor([1.0, *signs], dtype=torch.float64)).exp()
        assert abs(terms.mean() - (2 * math.sinh(0.5)) ** 8) < SIGMAS * terms.std() / math.sqrt(GROUPS)


def test_groups_are_not_correlated_at_any_distance(errors):
    spectrum = torch.fft.rfft(errors.flatten() * math.sqrt(12)).abs() ** 2
    assert torch.fft.irfft(spectrum)[1:].abs().max() < (SIGMAS + 1) * math.sqrt(errors.numel())


@pytest.mark.parametrize("distance", [1, 2**20, 2**32, 2**63])
def test_nearby_seeds_are_not_correlated(device, distance):
    x = torch.rand(GROUPS, device=device)
    assert abs(12 * (errors_of(x, 5) * errors_of(x, 5 + distance)).mean()) < SIGMAS / math.sqrt(GROUPS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_zeros_decode_to_zero_however_small_the_step(device, dtype):
    """Around the least bound at which no dithered value can round to zero."""
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    x = (torch.randint(-2, 3, (4096,), dtype=torch.float64) * least).to(device, dtype)
    for octaves in (1, 8, 30, 32, 33, 36):
        _, y = round_trip(x, least * 2.0**octaves, rounding="unbiased", preserve="zeros")
        assert torch.equal(y == 0, x == 0)
