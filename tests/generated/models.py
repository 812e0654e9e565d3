"""Builds the module that a program describes."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.generated import programs
from tests.generated.losses import CLASSES
from tests.generated.ops import OPS, WIDTH, Op, attention, attention_weights


class Tap(nn.Module):
    """Passes on a tensor that the loss reads too."""

    def __init__(self, by, penalty):
        super().__init__()
        self.by, self.penalty, self.kept = by, penalty, []

    def forward(self, x):
        if self.by != "hook":
            self.kept.append(x)
        return x

    def take(self):
        kept, self.kept = self.kept, []
        return [(self.penalty, tensor) for tensor in kept]


class Switch(nn.Module):
    def __init__(self, before, after, step):
        super().__init__()
        self.before, self.after, self.step, self.now = before, after, step, 0

    def forward(self, x):
        return self.before(x) if self.now < self.step else self.after(x)


def _around(function, body):
    return Op(function, lambda: sequence(body))


def sequence(body):
    return nn.Sequential(*map(module_for, body))


def module_for(layer):
    match layer:
        case programs.Residual(body):
            return _around(lambda x, inner: x + inner(x), body)
        case programs.Gated(body):
            return _around(lambda x, inner: x * inner(x).sigmoid(), body)
        case programs.Twice(body):
            return _around(lambda x, inner: inner(inner(x)), body)
        case programs.Checkpoint(body, reentrant):
            return _around(lambda x, inner: checkpoint(inner, x, use_reentrant=reentrant), body)
        case programs.Branch(before, after, step):
            return Switch(sequence(before), sequence(after), step)
        case programs.Read(by, penalty):
            return Tap(by, penalty)
        case programs.ReadAttention(by):
            return attention(
                lambda q, k, v, tap: tap(attention_weights(q, k)) @ v, lambda: Tap(by, "likelihood")
            )()
    return OPS[layer]()


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        torch.manual_seed(program.seed)
        # A model of bare matrices must be possible, so the first and last products are not nn.Linear.
        self.first = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.body = sequence(program.body)
        self.last = nn.Parameter(torch.randn(WIDTH, CLASSES) / WIDTH**0.5)

    def every(self, kind):
        return [module for module in self.modules() if isinstance(module, kind)]

    def forward(self, x):
        """The result, and the inner tensors that leave as outputs."""
        y = self.body(x @ self.first) @ self.last
        return y, [read for tap in self.every(Tap) if tap.by == "output" for read in tap.take()]
