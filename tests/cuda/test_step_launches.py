"""What a saved tensor costs a device in a settled training step: our kernels, torch's, and waits."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import comet
from comet.saved import forward
from comet.saved.queues import Queue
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

# Each with its saved tensors, and the kernels of torch's that find their units, forward and backward.
CASES = {
    "convolution": (lambda x: F.conv2d(x, WEIGHT), 1, 0, 0),
    "linear": (lambda x: F.linear(x.view(-1, 32), WEIGHT.flatten(1)), 1, 0, 0),
    "product": (lambda x: x * (x + 1), 2, 0, 0),
    "gelu": (F.gelu, 1, 0, 0),
    "relu": (F.relu, 1, 0, 0),
    "layer norm": (lambda x: F.layer_norm(x.view(-1, 64), (64,)), 1, 3, 0),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), 1, 13, 0),
    "square": (lambda x: x.view(-1, 64) ** 2, 1, 9, 0),
    "tanh": (torch.tanh, 1, 2, 1),
    "softmax": (lambda x: x.view(2, 64, 64).softmax(2).bmm(torch.ones(2, 64, 1)), 1, 12, 4),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x + 1, x + 2), 4, 43, 0),
}


@on_emulator
@pytest.mark.parametrize("name", CASES)
def test_a_saved_tensor_takes_three_launches_two_copies_and_one_launch(monkeypatch, name):
    function, saved, statistics, finishing = CASES[name]
    monkeypatch.setattr(forward, "current_queue", lambda device: CopyingQueue())
    model = Apply(function, torch.randn(4, 32, 8, 8))
    list(costs(model))  # so that gradients exist
    (_, plain_forward), (_, plain_backward) = costs(model)
    compressor = comet.attach(model, comet.policies.ACGC())
    while compressor._steps.policy.request() is not None:
        model().sum().backward()

    (encoding, in_forward), (decoding, in_backward) = costs(model)
    assert (encoding, decoding) == (3 * saved, saved)
    extra = (in_forward - plain_forward).total(), (in_backward - plain_backward).total()
    # The size is copied as it is made, and the stream moves when the next tensor or backward comes.
    assert (sum(extra), extra[1]) == (2 * saved + statistics + finishing, 1 + finishing)
