from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import comet
from tests.integrations.common import (
    Block,
    comet_warnings,
    conv_block,
    gradient,
    noise,
    run_example,
    stack,
    twins,
)

pytestmark = pytest.mark.usefixtures("without_tier")

PRODUCTS = [torch.ops.aten.addmm.default, torch.ops.aten.convolution.default]
KINDS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, PRODUCTS),
    },
}


class Checkpointed(nn.Module):
    """Its last block is an ordinary one, which gives the policy something to probe."""

    def __init__(self, block, options):
        super().__init__()
        self.scale, self.options = nn.Parameter(torch.ones(())), options
        self.blocks, self.last = stack(block), block()

    def forward(self, x):
        x = x * self.scale
        for block in self.blocks:
            x = checkpoint(block, x, **self.options)
        return self.last(x)


def region_inputs(compressor):
    """Without what a selective one caches, which its layers save."""
    sites = compressor.report().sites
    return [site for site in sites if "checkpoint.input" in site["readers"] and not site["module"]]


class Sliced(nn.Module):
    """A linear layer runs `addmm` on a contiguous input and `mm` on any other, whose saves differ."""

    def __init__(self, view, options):
        super().__init__()
        self.first, self.block, self.view, self.options = nn.Linear(64, 128), nn.Linear(64, 64), view, options
        self.strides = set()

    def region(self, x):
        self.strides.add(x.stride())
        return self.block(x).tanh()

    def forward(self, x):
        return checkpoint(self.region, self.view(self.first(x)), **self.options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("view", [lambda x: x[..., ::2], lambda x: x[:, 1:, 64:]], ids=["steps", "corner"])
def test_a_region_s_input_comes_back_with_its_strides(kind, view):
    model, plain = twins(Sliced(view, KINDS[kind]))
    comet.attach(model)
    for _ in range(3):
        x = torch.randn(4, 32, 64)
        assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.1
    assert len(model.strides) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("block", "shape"), [(Block, (4, 32, 64)), (conv_block, (4, 8, 16, 16))])
def test_the_regions_inputs_are_compressed(kind, block, shape):
    model, plain = twins(Checkpointed(block, KINDS[kind]))
    compressor = comet.attach(model, verify=True)
    with comet_warnings() as messages:
        for _ in range(4):
            x = torch.randn(shape)
            assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.1
    inputs = region_inputs(compressor)
    assert len(inputs) == 3
    assert all(site["raw_bytes"] > 3 * site["stored_bytes"] for site in inputs)
    assert compressor.report().to_dict()["steps"] == 4
    assert "checkpoint" in compressor.report().to_dict()["notes"][0].lower()
    assert not messages
    for (name, found), expected in zip(model.named_buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-3, msg=name)  # counts of batches too


@pytest.mark.parametrize("kind", KINDS)
def test_the_inputs_alone_add_little_noise(kind):
    model, plain = twins(Checkpointed(Block, KINDS[kind]))
    comet.attach(model, exclude="last")
    x = torch.randn(4, 32, 64)
    assert 0 < noise(gradient(model, x), gradient(plain, x)) < 1e-3


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_mask_that_a_region_takes_stays_exact(reentrant):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            mask = torch.full((64, 64), -1e9).triu(1)
            return checkpoint(
                lambda h, m: (self.second(h) + m).softmax(-1), self.first(x), mask, use_reentrant=reentrant
            )

    (model, plain), x = twins(Masked()), torch.randn(64, 64)
    compressor = comet.attach(model)
    assert 0 < noise(gradient(model, x), gradient(plain, x)) < 1e-3
    found = sorted((site["form"], site["reason"]) for site in region_inputs(compressor))
    assert found == [("exact", "a checkpointed region's constant input"), ("values", "")]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_sequential_within_a_block(reentrant):
    (model, plain), x = twins(stack(Block, 4)), torch.randn(4, 32, 64, requires_grad=True)
    compressor = comet.ActivationCompressor(model)

    def call(x):
        with compressor:
            return checkpoint_sequential(model, 4, x, use_reentrant=reentrant)

    assert 0 < noise(gradient(model, x, call), gradient(plain, x)) < 0.05
    assert [site["form"] for site in region_inputs(compressor)] == ["values"] * 2


def test_the_example():
    assert run_example("checkpointing.py")["compressor"].report().ratio > 3


def test_a_probe_does_not_unpack_what_an_op_in_place_on_a_view_hides_in_a_region():
    def block():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True))

    model, plain = twins(Checkpointed(block, KINDS["non-reentrant"]))
    comet.attach(model)
    for _ in range(4):
        x = torch.randn(4, 32, 64)
        assert 0 < noise(gradient(model, x), gradient(plain, x)) < 0.1
