"""Tensors that are computed again: an activation's input from a norm's, and its output from its input."""

import pytest
import torch
import torch.nn.functional as F

import comet
from tests.training.gradients import Apply, AtCap, errors, gradient

NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "channels last": lambda x, w, b: F.batch_norm(
        x.contiguous(memory_format=torch.channels_last), None, None, w, b, training=True
    ),
    "running": lambda x, w, b: F.batch_norm(x, x.new_full((8,), 2), x.new_full((8,), 9), w, b),
    "plain": lambda x, w, b: F.batch_norm(x, None, None, training=True),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
}
ACTIVATIONS = {"in place": lambda z: F.silu(z, inplace=True), "gelu": F.gelu, "mish": F.mish}


def block(norm="batch", activation=F.silu):
    model = Apply(None, torch.randn(8, 8, 12, 12) * 3 + 2, torch.linspace(-3, 3, 8), torch.randn(8))
    model.forward = lambda: activation(NORMS[norm](model.values[0] * 1, *list(model.values)[1:]))
    return model


def assert_one_stream(model, ratio, bias):
    start = errors(model, verify=True)
    assert [site["form"] for site in start.report.sites if site["shape"]] == ["computed again", "values"]
    assert 0 < start.noise < 0.01
    assert start.report.ratio > ratio
    assert abs(errors(model, policy=AtCap(), draws=12).bias) < bias


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_stream_serves_a_norm_and_its_activation(device, norm, activation):
    assert_one_stream(block(norm, ACTIVATIONS[activation]).to(device), ratio=9, bias=0.02)


def test_the_weight_s_gradient_has_little_bias_at_the_cap():
    """With a gradient of one sign, as before global pooling, it does not average out."""
    model = block(activation=lambda z: F.silu(z).sum())
    _, weight, bias = model.values
    weight.data, bias.data = torch.ones(8), torch.zeros(8)
    model().backward()
    exact = weight.grad.sum()
    model.zero_grad()
    comet.attach(model, AtCap())
    for _ in range(8):
        model().backward()
    assert weight.grad.sum() / 8 / exact == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("freed", range(3), ids=["input", "weight", "bias"])
def test_memory_that_is_freed_in_place_until_backward_is_not_read(freed):
    """As FSDP does with a block's parameters, and offloading libraries with activations."""
    model = block()

    def step():
        operands = model.values[0] * 1, *list(model.values)[1:]
        output, tensor = (
            F.silu(NORMS["group"](*operands)) if freed else NORMS["group"](*operands),
            operands[freed],
        )
        kept = tensor.detach().clone()
        tensor.untyped_storage().resize_(0)
        output = output.sin()
        tensor.untyped_storage().resize_(kept.nbytes)
        tensor.data.copy_(kept)
        return output

    model.forward = step
    assert errors(model).noise < 0.02


def test_under_autocast(device):
    model, weight = block().to(device), torch.randn(8, 8, 1, 1, device=device)
    model.forward = lambda: F.silu(NORMS["batch"](F.conv2d(model.values[0], weight), *list(model.values)[1:]))
    result = errors(model, autocast=torch.bfloat16)
    assert "computed again" in [site["form"] for site in result.report.sites]
    assert 0 < result.noise < 0.01


@pytest.mark.parametrize("late", [False, True])
def test_a_change_that_the_graph_does_not_show_is_noticed(request, late):
    def tampering(z):
        z.data[3, 7, 5, 5] = -20
        return F.silu(z, inplace=True)

    if late:
        request.getfixturevalue("late_host")
    model = block(activation=tampering)
    compressor = comet.attach(model, AtCap())
    seen = []
    for _ in range(2):
        output = model()
        seen += [site for site in compressor.report().sites if "Silu.self" in site["readers"]]
        assert output.grad_fn._saved_self[3, 7, 5, 5].item() < -19
    assert seen[0]["reason"] == "it is not what the op before it returned"
    assert (seen[-1]["readers"], seen[-1]["form"]) == (["Silu.self"], "values")


def test_the_gradient_does_not_depend_on_when_the_check_arrives(request):
    gradients = []
    for late in (False, True):
        host = late and request.getfixturevalue("late_host")
        model = block()
        model.values[0].data, model.values[2].data = (
            torch.arange(9216.0).sin().view(8, 8, 12, 12),
            torch.ones(8),
        )
        comet.attach(model, AtCap(), seed=0)
        gradients.append(gradient(model))
    assert (host.flights, host.waits) == (1, 0)
    assert torch.equal(*gradients)


def test_a_fixed_bound_holds_for_the_activation_s_input_too():
    kept = []
    model = block(activation=lambda z: kept.append(z.detach().clone()) or F.silu(z))
    model.values[0].data /= 1000
    comet.attach(model, comet.policies.FixedBound(abs_error=1e-3))
    assert 0 < (model().grad_fn._saved_self.double() - kept[0].double()).abs().max() <= 1e-3


def test_a_second_reader_keeps_the_tensor_stored():
    result = errors(block(activation=lambda z: F.silu(z) * z))
    assert "computed again" not in [site["form"] for site in result.report.sites]
    assert result.noise < 0.02


def test_the_default_policy_holds_its_level():
    layers = [
        (torch.nn.Conv2d(16, 16, 3, padding=1, bias=False), torch.nn.BatchNorm2d(16), torch.nn.SiLU(True))
        for _ in range(3)
    ]
    model, x = (
        torch.nn.Sequential(*(layer for three in layers for layer in three)),
        torch.randn(8, 16, 16, 16),
    )
    policy = comet.policies.GradientNoise()
    errors(model, x, policy=policy, draws=14)
    result = errors(model, x, policy=policy, draws=6)
    assert 0.01 < result.noise < 0.06
    assert result.noise / 1.5 < result.report.noise < result.noise * 1.5
    assert result.report.ratio > 14


LAYERS = {
    "linear": (lambda y, w: F.linear(y, w), (4, 12)),
    "transposed": (lambda y, w: F.linear(y.flatten(1).T, w), (4, 8)),
    "convolution": (lambda y, w: F.conv2d(y, w), (4, 8, 3, 3)),
}
OUTPUTS = ACTIVATIONS | {"tanh gelu": lambda z: F.gelu(z, approximate="tanh"), "mish": F.mish}


def layered(layer="linear", activation=F.gelu, dtype=torch.float32):
    function, shape = LAYERS[layer]
    model = Apply(None, torch.randn(8, 8, 12, 12) - 1, torch.randn(shape)).to(dtype)
    model.forward = lambda: function(activation(model.values[0] * 1), model.values[1])
    return model


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", OUTPUTS)
def test_one_stream_serves_an_activation_and_the_layer_after_it(device, layer, activation):
    assert_one_stream(layered(layer, OUTPUTS[activation]).to(device), ratio=10, bias=0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_nan_does_not_fail_the_check(device, dtype):
    model = layered(dtype=dtype).to(device)
    model.values[0].data[1, 2, 3, 4] = torch.nan
    assert errors(model, draws=1).report.sites[0]["form"] == "computed again"
    assert model.values[1].grad.isnan().sum(0).tolist() == [0] * 4 + [4] + [0] * 7


def test_a_layer_that_changes_its_input_s_data_gets_the_changed_values():
    def binarised(z):
        y = F.gelu(z)
        y.data.sign_()
        return y

    result = errors(layered(activation=binarised))
    assert [site["form"] for site in result.report.sites] == ["values", "values"]
    assert result.noise < 0.3


def test_a_policy_of_closed_forms_keeps_each_layer_s_own_input():
    result = errors(layered(), policy=comet.policies.ACGC())
    assert [site["form"] for site in result.report.sites] == ["values", "values"]
