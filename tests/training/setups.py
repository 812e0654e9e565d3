"""The set-ups and losses in which the noise must be held, each beside an untouched twin."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from tests.training.gradients import flat_gradient, noise_between

WIDTH, TOKENS, CLASSES = 64, 32, 50


class Gate(torch.autograd.Function):
    """As fused kernels do, it overwrites what it saved."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, dy):
        gate, up = (tensor.data for tensor in ctx.saved_tensors)
        of_gate = torch.ops.aten.silu_backward(dy * up, gate)
        return of_gate, up.copy_(dy * F.silu(gate))


class FusedLogProbabilities(torch.autograd.Function):
    """A head and its log-softmax in one, which keeps no logits."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        return log_probabilities(hidden @ weight.T, labels)

    @staticmethod
    def backward(ctx, dy):
        hidden, weight, labels = ctx.saved_tensors
        of_logits = (F.one_hot(labels, CLASSES) - (hidden @ weight.T).softmax(-1)) * dy[..., None]
        return of_logits @ weight, of_logits.flatten(0, 1).T @ hidden.flatten(0, 1), None


def log_probabilities(logits, labels):
    return -F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


class Block(nn.Module):
    def __init__(self, fused, sharpness):
        super().__init__()
        self.fused, self.sharpness = fused, sharpness
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.sharpness / 32**0.5)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        gate, up = self.gate(h), self.up(h)
        return x + self.down(Gate.apply(gate, up) if self.fused else F.silu(gate) * up)


class Scorer(nn.Module):
    """Gives each token's log-probability."""

    def __init__(self, setup, sharpness=1):
        super().__init__()
        self.setup = setup
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Block(setup == "custom Function", sharpness) for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, x, labels):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            if "checkpoint" in self.setup and (index % 2 or "all" in self.setup):
                block = partial(checkpoint, block, use_reentrant="reentrant" in self.setup)
            x = block(x)
        if self.setup == "fused loss":
            return FusedLogProbabilities.apply(self.norm(x), self.head.weight, labels)
        return log_probabilities(self.head(self.norm(x)), labels)


SETUPS = ("plain", "custom Function", "fused loss", "checkpoints", "all checkpoints", "reentrant checkpoints")


def batch(step, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    x, other = torch.randn(2, 4, TOKENS, WIDTH, generator=generator).to(device)
    return x, other, torch.randint(CLASSES, (4, TOKENS), generator=generator).to(device)


def likelihood(model, step):
    x, _, labels = batch(step, model.head.weight.device)
    return -model(x, labels).mean()


def ranking(model, step, apart=0.01, calls=2):
    x, other, labels = batch(step, next(model.parameters()).device)
    pair = x, x + apart * other
    scores = (
        [model(each, labels) for each in pair]
        if calls == 2
        else model(torch.cat(pair), labels.repeat(2, 1)).chunk(2)
    )
    return -F.logsigmoid((scores[0] - scores[1]).mean(1)).mean()


class LeakyNorm(nn.LayerNorm):
    """It normalises over the tokens, and so cancels all but a little of the bias before it."""

    def forward(self, x):
        return super().forward(x.mT).mT + 0.03 * x


def nearly_cancelled():
    """For inputs of 24 tokens of width 32. The first bias is one small gradient among many ordinary ones."""
    rest = (module for _ in range(8) for module in (nn.Linear(32, 32), nn.LayerNorm(32)))
    return nn.Sequential(nn.Linear(32, 32), LeakyNorm(24), *rest)


class Twins:
    def __init__(self, model, *policy, **options):
        self.model, self.twin = model, copy.deepcopy(model)
        self.compressor = comet.attach(model, *policy, seed=0, **options)
        self.step = 0

    def noises(self, loss, steps):
        found = []
        for _ in range(steps):
            self.step += 1
            for model in (self.model, self.twin):
                model.zero_grad()
                loss(model, self.step).backward()
            found.append(noise_between(flat_gradient(self.model), flat_gradient(self.twin)))
        return found
