"""What a compiled backward graph requires of a saved tensor, on graphs that are written by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from comet.compiler.backward_graph import BackwardGraph
from comet.compiler.requirements import Traits, compiled_requirement
from comet.rules.requirements import Exact, Gate, Values

aten = torch.ops.aten
ACTIVATION = Traits(torch.float32, 4, True, False, False, False, frozenset())


def traced(backward):
    """`backward` takes the saved tensor x, another one y, and the gradient."""
    trace = make_fx(lambda x, y, tangents: [backward(x, y, tangents)], tracing_mode="fake")
    return BackwardGraph(trace(*(torch.empty(2, 2, 32, 32) for _ in range(3))).graph)


def required_by(backward, traits=ACTIVATION):
    graph = traced(backward)
    return compiled_requirement(graph, graph.uses(graph.nodes[0]), traits)


def attention_backward(x, y, g):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(g, x, y, y, y, y[..., 0], 0.0, False)[0]


def convolution_backward(g, image, weight):
    return aten.convolution_backward(
        g, image, weight, None, [1], [0], [1], False, [0], 1, [True, True, False]
    )[0]


def gated(g, x, *thresholds):
    for threshold in thresholds:
        g = aten.threshold_backward(g, x, threshold)
    return g


# Each with a graph that differs only in being harmless, and words of the reason.
PAIRS = {
    "a scale of many values": (lambda x, y, g: g * x[:1], lambda x, y, g: g * x[:], "mul"),
    "an expansion": (
        lambda x, y, g: g * x[:1].expand_as(g),
        lambda x, y, g: g * x[:1].expand_as(g).clone(),
        "expand",
    ),
    "a difference": (lambda x, y, g: g * (x - y), lambda x, y, g: g * (x + y), "sub"),
    "a steep function": (lambda x, y, g: g * (x.exp() * y), lambda x, y, g: g * (x.tanh() * y), "mul"),
    "a steep operand of a matmul": (lambda x, y, g: g @ x.exp(), lambda x, y, g: g @ x.tanh(), "bmm"),
    "a divisor": (lambda x, y, g: g * (y / x), lambda x, y, g: g * (y * x), "div"),
    "a divisor of the gradient": (lambda x, y, g: g / (x + y), lambda x, y, g: g * (x + y), "div"),
    "two slices": (
        lambda x, y, g: g[:1] * (x[:1] - x[1:]).tanh(),
        lambda x, y, g: g[:1] * (x[:1] * x[1:].tanh()),
        "sub",
    ),
    "a cast to integers": (lambda x, y, g: g * x.int(), lambda x, y, g: g * x.half(), "_to_copy"),
    "three thresholds": (
        lambda x, y, g: gated(g, x, 0, 1, 2),
        lambda x, y, g: gated(g, x, 0, 1),
        "both compares it and computes",
    ),
    "a threshold and a product": (
        lambda x, y, g: gated(g, x, 1) + g * x,
        lambda x, y, g: gated(g, x, 0) + g * x,
        "both compares it and computes",
    ),
    "two attentions": (
        lambda x, y, g: attention_backward(x, y, g) + attention_backward(x, -y, g),
        attention_backward,
        "several attention ops",
    ),
    "a convolution's weight": (
        lambda x, y, g: convolution_backward(g[..., :1, :1], y, x),
        lambda x, y, g: convolution_backward(g[..., :1, :1], x, y),
        "a weight",
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_what_keeps_a_tensor_exact(name):
    harmful, harmless, words = PAIRS[name]
    assert type(required_by(harmless)) in (Values, Gate)
    assert type(required := required_by(harmful)) is Exact
    assert words in required.reason.value.format(required.detail)


def test_a_weight_stays_exact_whatever_reads_it():
    required = required_by(lambda x, y, g: g * F.gelu(x), ACTIVATION._replace(is_weight=True))
    assert required == Exact("a weight or a constant")


def test_attention_needs_a_constant_scale():
    graph = traced(attention_backward)
    graph.nodes[-1].all_input_nodes[0].all_input_nodes[0].update_kwarg("scale", graph.nodes[1])
    required = compiled_requirement(graph, graph.uses(graph.nodes[0]), ACTIVATION)
    assert required == Exact("attention's scale is not a constant")
