"""CUDA builds other autograd graphs than the CPU, above all under autocast. Fake tensors give them here."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from comet import internals
from comet.capture.graph.nodes import nodes_behind, producer_behind
from comet.rules.derivable import DERIVABLE
from comet.rules.lookup import RULES
from comet.rules.ops import SAFE_BEFORE
from tests.training.gradients import Apply, errors, forms


def ones(*shape, dtype=torch.float32):
    return nn.Parameter(torch.ones(shape, device="cuda", dtype=dtype))


def labels(count):
    return torch.zeros(count, dtype=torch.long, device="cuda")


def hidden():
    return F.linear(ones(4, 64, 64) * 1, ones(64, 64))


def image():
    return F.conv2d(ones(4, 8, 16, 16) * 1, ones(8, 8, 3, 3), padding=1)


CASES = {
    "cross-entropy": lambda: F.cross_entropy(hidden().flatten(0, 1), labels(256)),
    "label smoothing": lambda: F.cross_entropy(hidden().flatten(0, 1), labels(256), label_smoothing=0.1),
    "softmax": lambda: hidden().softmax(-1).bmm(hidden()),
    "layer norm": lambda: F.linear(F.layer_norm(hidden(), (64,), ones(64), ones(64)), ones(64, 64)),
    "rms norm": lambda: F.linear(F.rms_norm(hidden(), (64,), ones(64)), ones(64, 64)),
    "dropout": lambda: F.linear(F.dropout(F.gelu(hidden()), 0.1), ones(64, 64)),
    "swiglu": lambda: F.linear(F.silu(hidden()) * hidden(), ones(64, 64)),
    "squared relu": lambda: F.linear(F.relu(hidden()).pow(2), ones(64, 64)),
    "batch norm": lambda: F.max_pool2d(F.batch_norm(image(), None, None, ones(8), ones(8), True).relu(), 2),
    "group norm": lambda: F.silu(F.group_norm(image(), 2, ones(8), ones(8))),
    "pooling": lambda: F.adaptive_avg_pool2d(F.interpolate(F.hardswish(image()), scale_factor=2), 2),
}


def cuda_nodes(function):
    """torch.autocast would switch itself off without a card."""
    if not torch.version.cuda:
        pytest.skip("a build of torch for the CPU alone makes no CUDA graph; `make torch-check` has others")
    with FakeTensorMode():
        torch.set_autocast_enabled("cuda", True)
        try:
            return list(nodes_behind([function().grad_fn]))
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()


@pytest.mark.parametrize("name", CASES)
def test_every_large_save_has_a_rule(name):
    saves = {
        (type(node).__name__, slot)
        for node in cuda_nodes(CASES[name])
        for slot in internals.slots_of(type(node))
        for saved in internals.saved_in(node, slot)
        if saved is not None and saved.is_floating_point() and saved.numel() >= 2048
    }
    assert saves
    assert not {(op, slot) for op, slot in saves if (op, slot) not in RULES and (op, "*") not in RULES}


@pytest.mark.parametrize("name", ["cross-entropy", "label smoothing", "softmax"])
def test_a_cast_does_not_hide_the_op_that_makes_a_softmax_safe(name):
    followers = [node for node in cuda_nodes(CASES[name]) if type(node).__name__ in SAFE_BEFORE]
    behind = {
        type(producer_behind(parent)).__name__ for node in followers for parent, _ in node.next_functions
    }
    assert behind & {"SoftmaxBackward0", "LogSoftmaxBackward0"}


@pytest.mark.parametrize("name", ["layer norm", "rms norm", "dropout", "swiglu"])
def test_the_last_layers_input_is_made_by_derivable_ops(name):
    nodes = [next(node for node in cuda_nodes(CASES[name]) if type(node).__name__ == "MmBackward0")]
    while not internals.slots_of(type(node := nodes[-1].next_functions[0][0])):
        nodes.append(node)
    assert {type(each).__name__ for each in [*nodes[1:], node]} <= {*DERIVABLE, "CloneBackward0"}


def as_cuda_autocast_computes(logits):
    targets = torch.arange(len(logits)) % logits.shape[1]
    return F.nll_loss(logits.bfloat16().log_softmax(1).float(), targets)


def test_cuda_casts_after_the_log_softmax():
    loss = as_cuda_autocast_computes(nn.Parameter(torch.ones(4, 4)))
    for nodes in (cuda_nodes(CASES["cross-entropy"]), list(nodes_behind([loss.grad_fn]))):
        assert [node.name() for node in nodes[:3]] == [
            "NllLossBackward0",
            "ToCopyBackward0",
            "LogSoftmaxBackward0",
        ]


@pytest.mark.parametrize("confidence", [0, 12])
def test_cross_entropy_with_a_cast_after_its_log_softmax(confidence):
    logits = torch.randn(256, 256) + confidence * torch.eye(256)
    found = errors(Apply(as_cuda_autocast_computes, logits), draws=8)
    assert (
        forms(found.report).items()
        >= {"LogSoftmax.result": "probabilities", "NllLoss.self": "nothing"}.items()
    )
    assert found.report.ratio > 12
    assert found.noise < 0.02
    assert abs(found.bias) < 0.002
