"""What a saved tensor costs a device in a settled training step: our kernels, torch's, and waits."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from comet.saved import forward
from comet.saved.queues import Queue
from torch.utils._python_dispatch import TorchDispatchMode

import comet
from tests.cuda.test_launches import device_operations, on_emulator
from tests.training.gradients import Apply

ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty"}


class Arrived:
    def query(self):
        return True

    def synchronize(self):
        raise AssertionError("the host waited")


class CopyingQueue(Queue):
    def fetch(self, tensor):
        return tensor.clone(), Arrived()


class TorchKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and name not in ALLOCATIONS:
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def costs(model):
    """For the forward and the backward pass: our launches, and torch's by name."""
    outputs = []
    for work in (lambda: outputs.append(model().sum()), lambda: outputs[0].backward()):
        with TorchKernels() as kernels:
            ours = device_operations(work)
        yield ours, kernels.counts


WEIGHT = torch.nn.Parameter(torch.randn(32, 32, 1, 1))


def norm(x):
    return F.batch_norm(x, None, None, training=True)


# Each with the tensors that it saves, and all its launches to compress and to decompress them.
CASES = {
    "convolution": (lambda x: F.conv2d(x, WEIGHT), 1, 2, 1),
    "linear": (lambda x: F.linear(x.view(-1, 32), WEIGHT.flatten(1)), 1, 2, 1),
    "product": (lambda x: x * (x + 1), 2, 4, 2),
    "gelu": (F.gelu, 1, 2, 1),
    "relu": (F.relu, 1, 2, 1),
    "layer norm": (lambda x: F.layer_norm(x.view(-1, 64), (64,)), 1, 3, 1),
    "group norm": (lambda x: F.group_norm(x, 4), 1, 3, 1),
    "batch norm": (norm, 1, 3, 1),
    "batch norm and silu": (lambda x: F.silu(norm(x)), 2, 6, 2),
    "gelu and convolution": (lambda x: F.conv2d(F.gelu(x), WEIGHT), 2, 5, 2),
    "square": (lambda x: x.view(-1, 64) ** 2, 1, 3, 1),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x + 1, x + 2), 4, 10, 4),
}

# What is stored is a function of these, or is finished after decoding, and torch's kernels do that.
MAPPED = {
    "tanh": (torch.tanh, 1, 4, 2),
    "softmax": (lambda x: x.view(2, 64, 64).softmax(2).bmm(torch.ones(2, 64, 1)), 1, 12, 5),
}


@on_emulator
@pytest.mark.parametrize("name", CASES | MAPPED)
def test_a_saved_tensor_takes_three_launches_two_copies_and_one_launch(monkeypatch, name):
    function, saved, *expected = (CASES | MAPPED)[name]
    queue = CopyingQueue()
    monkeypatch.setattr(forward, "current_queue", lambda device: queue)
    model = Apply(function, torch.randn(4, 32, 8, 8))
    list(costs(model))  # so that gradients exist
    plain = [kernels for _, kernels in costs(model)]
    policy = comet.policies.GradientNoise(probes=False)
    comet.attach(model, policy)
    while policy.request() is not None:
        model().sum().backward()
    model().sum().backward()  # which plans for the bounds as they have settled

    launches, copies = [], 0
    for (ours, kernels), usual in zip(costs(model), plain, strict=True):
        extra = kernels - usual
        copies += extra.pop("clone", 0)
        launches.append(ours + extra.total())
    assert launches == expected
    assert copies <= 2 * saved  # of the size, and to the stream's place
    assert name in MAPPED or (launches[0] <= 3 * saved and launches[1] <= saved)
