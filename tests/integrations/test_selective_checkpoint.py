"""What a selective checkpoint caches."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import comet
from tests.integrations.common import gradient, noise, twins

pytestmark = [
    pytest.mark.usefixtures("without_tier"),
    pytest.mark.filterwarnings("error::FutureWarning"),
    pytest.mark.skipif(
        "respect_saved_tensors_hooks" not in inspect.signature(checkpoint).parameters,
        reason="this torch shows the cache to no hooks",
    ),
]
aten = torch.ops.aten


class Selective(nn.Sequential):
    def __init__(self, *middle, ops=(aten.addmm.default,), mutable=False, by_keyword=False, **options):
        super().__init__(*(nn.Sequential(nn.Linear(64, 256), *middle, nn.Linear(256, 64)) for _ in range(2)))
        self.options = options | {
            "context_fn": partial(create_selective_checkpoint_contexts, list(ops), mutable)
        }
        self.by_keyword = by_keyword

    def forward(self, x):
        for block in self:
            run = partial(checkpoint, block, use_reentrant=False, **self.options)
            x = x + (run(input=x) if self.by_keyword else run(x))
        return x


def wide_forms(model, **options):
    """Of the cached tensors of width 256, in the third step."""
    model, plain = twins(model)
    compressor = comet.attach(model, **options)
    for _ in range(3):
        x = torch.randn(128, 64)
        assert noise(gradient(model, x), gradient(plain, x)) < 1e-3
    return [site["form"] for site in compressor.report().sites if site["shape"] == [128, 256]]


def test_the_results_of_products_are_compressed():
    assert wide_forms(Selective(nn.GELU())) == ["values"] * 2


def test_those_of_other_ops_stay_exact():
    assert wide_forms(Selective(nn.Sigmoid(), ops=[aten.sigmoid.default])) == ["exact"] * 2


def test_a_region_that_selects_by_value_keeps_them_exact():
    class Sorting(nn.Module):
        def forward(self, x):
            return x.sort()[0]

    assert wide_forms(Selective(Sorting())) == ["exact"] * 2


def test_the_callers_own_choice_holds():
    assert wide_forms(Selective(nn.GELU(), respect_saved_tensors_hooks=False)) == []
    assert wide_forms(Selective(nn.GELU(), respect_saved_tensors_hooks=True)) == ["values"] * 2
    assert wide_forms(Selective(nn.ReLU(inplace=True), mutable=True)) == []


def test_a_region_without_a_positional_tensor():
    assert len(wide_forms(Selective(nn.GELU(), by_keyword=True))) == 2


def test_a_change_in_place_raises_as_it_does_in_plain_torch():
    comet.attach(model := Selective(nn.LeakyReLU(inplace=True)))
    with pytest.raises(RuntimeError, match="inplace"):
        gradient(model, torch.randn(128, 64))


@pytest.mark.filterwarnings("ignore:comet. the budget")
def test_within_a_recomputed_block():
    wide_forms(nn.Sequential(Selective(nn.GELU())), budget=1, recompute="0")
