"""Tensors that are computed again from others: activations and their inputs, and the checks."""

import copy
import itertools
import statistics

import pytest
import torch
import torch.nn.functional as F

import comet
from comet.policies.base import Policy
from comet.runtime import executor
from tests.training.gradients import Apply, AtCap, errors, forms, gradient, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")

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
    assert seen[0]["reason"] == "it is not what the ops before it returned"
    assert (seen[-1]["readers"], seen[-1]["form"]) == (["Silu.self"], "values")


@pytest.mark.parametrize("fails", [False, True])
def test_the_gradient_does_not_depend_on_when_the_check_arrives(request, fails):
    def activation(z):
        z.data[3] += 20 * fails
        return F.silu(z)

    gradients = []
    for late in (False, True):
        host = late and request.getfixturevalue("late_host")
        model = block(activation=activation)
        model.values[0].data, model.values[2].data = (
            torch.arange(9216.0).sin().view(8, 8, 12, 12),
            torch.ones(8),
        )
        exact = gradient(model)
        comet.attach(model, AtCap(), seed=0)
        gradients.append(gradient(model))
    assert (host.flights, host.waits) == (1, 0)
    assert torch.equal(*gradients)
    assert noise_between(gradients[0], exact) < 0.05


def test_a_fixed_bound_holds_for_the_activation_s_input_too():
    kept = []
    model = block(activation=lambda z: kept.append(z.detach().clone()) or F.silu(z))
    model.values[0].data /= 1000
    comet.attach(model, comet.policies.FixedBound(abs_error=1e-3))
    assert 0 < (model().grad_fn._saved_self.double() - kept[0].double()).abs().max() <= 1e-3


def test_a_consumer_that_needs_exact_values_keeps_the_tensor_stored():
    result = errors(block(activation=lambda z: F.silu(z) + z.atan()))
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


def test_a_policy_of_closed_forms_holds_a_layer_whose_input_is_derived():
    model, weight = block(), torch.nn.Parameter(torch.randn(8, 8, 3, 3))
    model.values.append(weight)
    x, scale, bias = list(model.values)[:3]
    model.forward = lambda: F.conv2d(F.relu6(NORMS["batch"](x * 1, scale, bias)), weight)
    gradient(model)
    exact, compressor = weight.grad.clone(), comet.attach(model, comet.policies.ACGC(0.02))
    noises = [gradient(model) is None or noise_between(weight.grad, exact) for _ in range(16)]
    assert forms(compressor.report())["Convolution.input"] == "computed again"
    assert 0.005 < statistics.mean(noises[10:]) < 0.025


def edited_from(step, model):
    """Makes the second of three layers flip its input through `.data`."""
    calls = itertools.count()

    def flip(module, inputs):
        if next(calls) >= step:
            inputs[0].data.neg_()

    model[4].register_forward_pre_hook(flip)
    return model


def three_layers():
    return torch.nn.Sequential(*[m for _ in range(4) for m in (torch.nn.Linear(64, 64), torch.nn.GELU())])


def test_an_edit_that_begins_in_replayed_steps_is_found_in_its_turn_and_told():
    model, x = three_layers(), torch.randn(128, 64)
    exact = gradient(edited_from(0, copy.deepcopy(model)), x)
    comet.attach(edited_from(3, model), Policy())
    with pytest.warns(UserWarning, match="a tensor that 4 saves is not what the ops before it give"):
        noises = [noise_between(gradient(model, x), exact) for _ in range(9)]
    assert max(noises[6:]) < 0.02


def test_passes_of_two_kinds_each_take_their_own_turns():
    model, x = edited_from(2, three_layers()), torch.randn(128, 64)
    model.forward = lambda x, layers: torch.nn.Sequential(*list(model)[:layers])(x).sin()
    comet.attach(model, Policy())
    with pytest.warns(UserWarning, match="is not what the ops before it give"):
        for _ in range(8):
            (model(x, 8).sum() + model(x, 3).sum()).backward()


def test_an_edit_after_a_convolution_has_read_the_tensor_is_noticed():
    model = block()
    model.layer = torch.nn.Conv2d(8, 8, 1)

    def forward():
        y = F.relu(NORMS["batch"](model.values[0] * 1, *list(model.values)[1:]))
        output = model.layer(y)
        y.data.mul_(4)
        return output

    model.forward = forward
    assert errors(model).noise < 0.05


def test_an_exact_save_of_an_earlier_pass_is_no_origin():
    class Normalised(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(super().forward(x).sin())
            return y / y.norm(dim=1, keepdim=True)

    model, x = Normalised(64, 64), torch.randn(128, 64)
    twin, _ = copy.deepcopy(model), comet.attach(model)
    for each in (model, twin):
        each(each(x))[:, 0].sum().backward()
    assert noise_between(model.weight.grad, twin.weight.grad) < 0.1


def test_an_edit_under_no_grad_is_found_at_once():
    model, x, flips = three_layers(), torch.randn(128, 64), []
    model[4].register_forward_pre_hook(torch.no_grad()(lambda _, inputs: inputs[0].neg_() if flips else None))
    twin = copy.deepcopy(model)
    comet.attach(model, Policy())
    for step in range(9):
        flips[:] = [True] * (step % 3 == 2)
        assert noise_between(gradient(model, x), gradient(twin, x)) < 0.02


def test_a_replayed_step_checks_one_derivation_and_a_traced_one_all(monkeypatch):
    checks, differs = [], executor.differs
    monkeypatch.setattr(
        executor, "differs", lambda *args: checks[-1].append(args[1].sum().item()) or differs(*args)
    )
    comet.attach(model := three_layers(), Policy())
    x = torch.randn(128, 64)
    for _ in range(5):
        checks.append([])
        gradient(model, x)
    assert [len(each) for each in checks] == [3, 3, 1, 1, 1]
    assert {each[0] for each in checks[2:]} == set(checks[0])


@pytest.mark.parametrize("when", ["in forward", "after forward"])
@pytest.mark.parametrize("changed", ["input", "weight", "bias"])
def test_a_partial_backward_pass_does_not_need_what_was_changed(changed, when):
    model = Apply(None, torch.randn(128, 64), torch.rand(64) + 1, torch.randn(64), torch.randn(64, 64))
    source, weight, bias, matrix = model.values

    def forward():
        x = source * 1
        output = F.linear(F.layer_norm(x, (64,), weight, bias), matrix)
        for _ in range(4):
            output = F.gelu(output)
        change = torch.no_grad()(lambda: {"input": x, "weight": weight, "bias": bias}[changed].add_(1))
        return output, change if when == "after forward" else change() is None or (lambda: None)

    def last_gradient(model):
        output, change = model()
        change()
        return torch.autograd.grad(output.sum(), model.values[3])[0]

    state, model.forward = copy.deepcopy(model.state_dict()), forward
    exact, compressor = last_gradient(model), comet.attach(model, Policy())
    for _ in range(2):
        model.load_state_dict(state)
        assert noise_between(last_gradient(model), exact) < 0.02
        assert forms(compressor.report())["Mm.self"] == "computed again"
