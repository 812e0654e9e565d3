"""What a saved tensor costs a device in a settled training step: our kernels, torch's, and waits."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import comet
from comet.devices.gpu import Gpu
from comet.measure.watch import Watch
from comet.runtime.checks import SpotChecks
from tests.cuda.test_launches import device_operations, on_emulator
from tests.training.gradients import Apply

ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty"}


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


# Each with all its launches, copies and events to compress and to decompress.
CASES = {
    "convolution": (lambda x: F.conv2d(x, WEIGHT), 2, 1),
    "linear": (lambda x: F.linear(x.view(-1, 32), WEIGHT.flatten(1)), 2, 1),
    "product": (lambda x: x * (x + 1), 4, 2),
    "gelu": (F.gelu, 2, 1),
    "relu": (F.relu, 2, 1),
    "layer norm": (lambda x: F.layer_norm(x.view(-1, 64), (64,)), 3, 1),
    "group norm": (lambda x: F.group_norm(x, 4), 3, 1),
    "batch norm": (norm, 3, 1),
    "batch norm and silu": (lambda x: F.silu(norm(x)), 5, 2),
    "gelu and convolution": (lambda x: F.conv2d(F.gelu(x), WEIGHT), 2, 3),
    "square": (lambda x: x.view(-1, 64) ** 2, 3, 1),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x + 1, x + 2), 10, 4),
    "tanh": (torch.tanh, 2, 1),
    "sigmoid": (torch.sigmoid, 2, 1),
    "softmax": (lambda x: x.view(-1, 64).softmax(1), 2, 2),
    "attention's softmax": (lambda x: x.view(2, 64, 64).softmax(2).bmm(torch.ones(2, 64, 1)), 3, 2),
    "log-softmax": (lambda x: x.view(-1, 64).log_softmax(1), 3, 1),
    "cross-entropy": (lambda x: F.cross_entropy(x.view(-1, 64), torch.arange(128) % 64), 3, 1),
    "max pooling": (lambda x: F.max_pool2d(x, 3, 1, 1), 2, 1),
}


@on_emulator
@pytest.mark.parametrize("name", CASES)
def test_what_a_saved_tensor_takes_there_and_back(monkeypatch, name):
    function, *expected = CASES[name]
    model = Apply(function, torch.randn(4, 32, 8, 8))
    list(costs(model))  # so that gradients exist
    plain = [kernels for _, kernels in costs(model)]
    # A step checks one derived tensor however many there are, so that is no cost of each.
    monkeypatch.setattr(SpotChecks, "is_due", lambda *_: False)
    monkeypatch.setattr(Watch, "search", lambda *_: None)  # nor is the watch, which looks at six layers
    policy = comet.policies.GradientNoise(probes=False)
    comet.attach(model, policy, offload=False)  # a norm's sum has no exact gradient to measure
    while policy.request() is not None:
        model().sum().backward()
    model().sum().backward()  # which plans for the bounds as they have settled

    events, event = [], Gpu._event
    monkeypatch.setattr(Gpu, "_event", lambda gpu: events.append(gpu) or event(gpu))
    monkeypatch.setattr(Gpu, "_wait", lambda gpu, receipt: pytest.fail("the host waited"))
    operations = []
    for (ours, kernels), usual in zip(costs(model), plain, strict=True):
        operations.append(ours + (kernels - usual).total() + len(events))
        events.clear()
    assert operations == expected
