"""The losses of a generated model, and the penalties on its inner tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.generated.ops import TOKENS, WIDTH

CLASSES = 16


class Batch(NamedTuple):
    x: torch.Tensor
    near: torch.Tensor  # close to x, so that a pairwise loss's gradient is a small difference
    both: torch.Tensor
    target: torch.Tensor  # a function of x, so that the gradient has a mean


def batch_of(size, dtype):
    x = torch.randn(size, TOKENS, WIDTH)
    near = x + 0.05 * torch.randn_like(x) + 0.01
    target = x[..., :CLASSES] + 0.5 * torch.randn(size, TOKENS, CLASSES)
    return Batch(*(tensor.to(dtype) for tensor in (x, near, torch.cat([x, near]), target)))


class Term(NamedTuple):
    """What one backward pass starts from."""

    inputs: tuple[str, ...]  # the model is called on each of these fields of the batch
    function: Callable[..., torch.Tensor]  # of the target and the model's outputs


def cross_entropy(target, y):
    return F.cross_entropy(y.flatten(0, 1), target.argmax(-1).flatten())


def distillation(target, y):
    teacher = (y.detach() + 0.1 * target).softmax(-1)
    return F.kl_div(y.log_softmax(-1), teacher, reduction="batchmean")


def ranking(target, worse, better):
    return -F.logsigmoid(better[..., 0] - worse[..., 0]).mean()


def preference(target, worse, better):
    labels = target.argmax(-1, keepdim=True)
    low, high = (y.log_softmax(-1).gather(-1, labels).sum((1, 2)) for y in (worse, better))
    return -F.logsigmoid(0.1 * (high - low)).mean()


def contrastive(target, first, second):
    a, b = (F.normalize(y.flatten(0, 1), dim=-1) for y in (first, second))
    return F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))


ONE, PAIR = ("x",), ("x", "near")
POINTWISE_LOSSES = {
    "regression": [Term(ONE, lambda target, y: F.mse_loss(y, target))],
    "cross_entropy": [Term(ONE, cross_entropy)],
    "binary": [Term(ONE, lambda target, y: F.softplus(-y * target.sign()).mean())],
    "pooled": [Term(ONE, lambda target, y: F.cross_entropy(y.mean(1), target.mean(1).argmax(-1)))],
    "distillation": [Term(ONE, distillation)],
}
PAIRWISE_LOSSES = {
    "ranking": [Term(PAIR, ranking)],
    "ranking_in_one_call": [Term(("both",), lambda target, y: ranking(target, *y.chunk(2)))],
    "preference": [Term(PAIR, preference)],
    "contrastive": [Term(PAIR, contrastive)],
    "two_backwards": [Term(ONE, lambda _, y: y.mean()), Term(("near",), lambda _, y: -y.mean())],
}
LOSSES = POINTWISE_LOSSES | PAIRWISE_LOSSES

PENALTIES = {
    "square": lambda x: x.square().mean(),
    "pooled": lambda x: (x.mean(1) - 1).square().mean(),
    "log": lambda x: -0.1 * (x.abs() + 1e-2).log().mean(),
    "neighbours": lambda x: (x[:, 1:] - x[:, :-1]).abs().mean(),
    # This one is for probabilities, where it magnifies the error of the smallest.
    "likelihood": lambda x: -0.1 * (torch.rand(x.shape) * (x + 1e-12).log()).mean(),
}
