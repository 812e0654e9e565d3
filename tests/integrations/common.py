"""Small models, and ways to compare a compressed step with a plain one."""

import copy
import runpy
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "examples"


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.gate = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.gelu(self.up(h)) * F.silu(self.gate(h)))


class Chain(nn.Sequential):
    """Before torch 2.14, `compile()` leaves a module whose `forward` is torch's own as it is."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def conv_block(width=8):
    return Chain(
        *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
    )


def mlp_block(width=64):
    return Chain(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def stack(block, count=3):
    return nn.Sequential(*(block() for _ in range(count)))


def loss_of(output):
    target = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return (output.float() - target.to(output.device)).square().mean()


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def gradient(model, x, call=None):
    model.zero_grad()
    loss_of((model if call is None else call)(x)).backward()
    return flat_gradient(model)


def noise(found, exact):
    return float((found - exact).square().sum() / exact.square().sum())


def twins(model):
    return model, copy.deepcopy(model)


def has_probed(compressor):
    """Whether a probe has run and its result was taken."""
    state = compressor.state_dict()
    return (
        bool(state["parameters"]["profiles"] or state["checks"]["gain"][1])
        and not state["probes"]["obstacle"]
    )


@contextmanager
def comet_warnings():
    """Yields a list that holds, after the block, every warning of comet's, repeats included."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if str(warning.message).startswith("comet")]


def run_example(name, *arguments):
    """Returns the example's globals."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")
