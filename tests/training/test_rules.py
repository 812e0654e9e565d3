"""Each rule gives a gradient with little noise at its start and little bias at its cap."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen

import comet
from comet import internals
from comet.policies.base import Policy
from comet.rules import ops
from comet.rules.derivable import DERIVABLE, KERNEL_OUTPUTS
from comet.rules.lookup import RULES, RuleContext, requirement_for
from comet.rules.requirements import Exact
from comet.rules.table import IN_PLACE, OTHER_ROWS
from tests.training.gradients import Apply, AtCap, errors, forms

IMAGES, ROWS, HEADS = (8, 8, 12, 12), (96, 128), (2, 2, 48, 32)
WEIGHT = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))


def leaf(like, *shape):
    return torch.nn.Parameter(WEIGHT.flatten()[: torch.Size(shape).numel()].view(shape).to(like, copy=True))


def uneven(x):
    """Channels or rows of very different scales."""
    dim = 1 if x.dim() == 4 else 0
    return x * torch.logspace(-2, 2, x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1))


def labels(x):
    return torch.arange(len(x), device=x.device)


def rms_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))


def eager_attention(q, k, v):
    future = torch.ones(48, 48, dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v


# The function, its arguments' shapes, and the least ratio at the starting bounds.
LOSSY = {
    "convolution": (lambda x, w: F.conv2d(x, w), [IMAGES, (4, 8, 3, 3)], 4),
    "transposed convolution": (lambda x, w: F.conv_transpose2d(x, w, stride=2), [IMAGES, (8, 4, 2, 2)], 4),
    "mm": (lambda a, b: a @ b.T, [ROWS, ROWS], 5),
    "addmm": (lambda a, b: torch.addmm(a[0, :96], a, b.T), [ROWS, ROWS], 5),
    "bmm": (lambda a, b: a @ b.mT, [HEADS, HEADS], 5),
    "baddbmm": (lambda a, b: torch.baddbmm(a[0, 0, 0, 0], a[0], b[0].mT), [HEADS, HEADS], 4),
    "mul": (torch.mul, [ROWS, ROWS], 5),
    "addcmul": (lambda a, b: torch.addcmul(a, a, b), [ROWS, ROWS], 5),
    "read twice": (lambda x, w: (x * w) * x, [ROWS, ROWS], 5),
    "batch norm": (lambda x, w: F.batch_norm(uneven(x) + 5, None, None, w, training=True), [IMAGES, (8,)], 6),
    "frozen batch norm": (
        lambda x, w: F.batch_norm(x, x.new_zeros(8), x.new_ones(8), w),
        [IMAGES, (8,)],
        6,
    ),
    "batch norm that cannot train": (
        lambda x, w: torch.ops.aten._native_batch_norm_legit_no_training(
            x, w, None, x.new_zeros(8), x.new_ones(8), 0.1, 1e-5
        )[0],
        [IMAGES, (8,)],
        6,
    ),
    "instance norm": (lambda x: F.instance_norm(uneven(x)), [IMAGES], 5),
    "group norm": (lambda x, w: F.group_norm(uneven(x), 4, w), [IMAGES, (8,)], 5),
    "layer norm": (lambda x, w: F.layer_norm(uneven(x), (128,), w), [ROWS, (128,)], 5),
    "rms norm": (lambda x: F.rms_norm(uneven(x), (128,)), [ROWS], 5),
    "hand-written rms norm": (lambda x: rms_norm(uneven(x)), [ROWS], 5),
    "cube": (lambda x: x**3, [ROWS], 5),
    "hand-written gelu": (lambda x: tanh_gelu(4 * x), [ROWS], 4),
    "relu then mm": (lambda x, w: x.relu() @ w.T, [ROWS, ROWS], 5),
    "softmax": (lambda x: x.softmax(-1), [ROWS], 6),
    "softmax over channels": (lambda x: x.softmax(1), [IMAGES], 3),
    "saturated softmax": (lambda x: (x + 16 * torch.eye(*ROWS, device=x.device)).softmax(-1), [ROWS], 3),
    "log of a softmax": (lambda x: (4 * x).softmax(-1).gather(1, labels(x)[:, None]).log(), [ROWS], 4),
    "attention with dropout": (
        lambda x, v: F.dropout(x.softmax(-1)) @ v,
        [(2, 2, 96, 96), (2, 2, 96, 8)],
        10,
    ),
    "cross entropy": (lambda x: F.cross_entropy(2 * x, labels(x)), [ROWS], 8),
    "confident cross entropy": (
        lambda x: F.cross_entropy(x + 14 * torch.eye(*ROWS, device=x.device), labels(x)),
        [ROWS],
        5,
    ),
    "distillation": (
        lambda x, d: F.kl_div(x.log_softmax(-1), (x + 0.05 * d).detach().softmax(-1), reduction="sum"),
        [ROWS, ROWS],
        1.2,
    ),
    "eager attention": (eager_attention, [HEADS] * 3, 5),
    "fused attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [HEADS] * 3, 3.5),
    "sharp fused attention": (
        lambda q, k, v: F.scaled_dot_product_attention(4 * q, k + 9, v),
        [HEADS] * 3,
        3,
    ),
    "tanh": (torch.tanh, [ROWS], 5),
    "saturated tanh": (lambda x: torch.tanh(x + 4), [ROWS], 5),
    "small tanh then mm": (lambda x, w: torch.tanh(x / 1000) @ w.T, [ROWS, ROWS], 5),
    "sigmoid": (lambda x: torch.sigmoid(5 * x), [ROWS], 4),
    "closed gate": (lambda x, y: torch.sigmoid(x - 8) * y, [ROWS, ROWS], 5),
    "gelu": (lambda x: F.gelu(30 * x), [ROWS], 3),
    "silu": (F.silu, [ROWS], 5),
    "mish": (F.mish, [ROWS], 5),
    "hardswish": (lambda x: F.hardswish(2 * x), [ROWS], 4),
    "glu": (F.glu, [ROWS], 5),
    "softplus": (lambda x: F.softplus(x, beta=10), [ROWS], 3),
    "selu": (F.selu, [ROWS], 4),
    "celu": (lambda x: F.celu(x, 0.5), [ROWS], 4),
    "celu in place": (F.celu_, [ROWS], 4),
    "sharp celu": (lambda x: F.celu(x, 0.02), [ROWS], 2),
    "sharp celu in place": (lambda x: F.celu_(x, 0.02), [ROWS], 2),
    "elu in place": (F.elu_, [ROWS], 4),
    "prelu": (F.prelu, [IMAGES, (8,)], 4),
}


def with_ties(x):
    return x + (x.mul(10).round() / 10 - x).detach()


LOSSLESS = {
    "relu": (F.relu, 20),
    "relu6": (lambda x: F.relu6(with_ties(4 * x)), 10),
    "hardtanh": (lambda x: F.hardtanh(with_ties(x), -0.3, 0.7), 8),
    "clamp": (lambda x: with_ties(x).clamp(-0.1, 0.2), 8),
    "clamp above": (lambda x: with_ties(x).clamp(max=0.3), 10),
    "clamp_min": (lambda x: with_ties(x).clamp_min(0.1), 10),
    "clamp_max": (lambda x: with_ties(x).clamp_max(0), 10),
    "abs": (lambda x: with_ties(x).abs(), 10),
    "leaky relu": (lambda x: F.leaky_relu(with_ties(x)), 10),
    "leaky relu in place": (F.leaky_relu_, 15),
    "threshold": (lambda x: F.threshold(with_ties(x), 0.1, 2), 10),
    "hardsigmoid": (lambda x: F.hardsigmoid(with_ties(3 * x)), 10),
    "dropout": (lambda x: F.dropout(x, 0.3), 4),
    "a mask on the left": (lambda x: (x.detach().roll(1) > 0).to(x.dtype) * x, 4),
    "native dropout": (lambda x: torch.native_dropout(x, 0.3, True)[0], 4),
    "where": (lambda x: torch.where(x > 0, x, 0), 4),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), 50),
    "dilated max pool": (lambda x: F.max_pool2d(x, (2, 3), 1, (0, 1), 2, ceil_mode=True), 15),
    "wide max pool": (lambda x: F.max_pool2d(x.view(64, 8, 16, 4), (2, 5), (2, 1), (1, 2)), 15),
    "channels-last max pool": (
        lambda x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
        30,
    ),
    "max pool in 1-d": (lambda x: F.max_pool1d(x.flatten(2), 2), 30),
    "max pool in 3-d": (lambda x: F.max_pool3d(x, 2), 10),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, 8), 10),
    "average pool": (lambda x: F.avg_pool2d(x, 2), 1000),
    "adaptive average pool": (lambda x: F.adaptive_avg_pool2d(x, 5), 1000),
    "padding": (lambda x: F.pad(F.pad(x, (1,) * 4, "reflect"), (1,) * 4, "replicate"), 1000),
    "gather": (lambda x: x.gather(-1, x.argsort(-1)), 10),
    "sort": (lambda x: x.sort(-1)[0], 10),
}


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_rule(device, name):
    function, shapes, ratio = LOSSY[name]
    model = Apply(function, *map(torch.randn, shapes)).to(device)
    start = errors(model, draws=8, verify=True)
    assert 0 < start.noise < 0.06
    assert abs(start.bias) < 0.005
    assert start.report.ratio > ratio
    widest = errors(model, policy=AtCap(), draws=24)
    assert abs(widest.bias) < 0.02 + 0.04 * widest.noise


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", ["batch norm", "relu then mm", "cross entropy", "fused attention", "sigmoid"]
)
def test_lossy_rules_in_other_dtypes(device, name, dtype):
    function, shapes, _ = LOSSY[name]
    if name == "batch norm":
        function = lambda x, w: F.batch_norm(x, None, None, w, training=True)  # noqa: E731
    result = errors(Apply(function, *map(torch.randn, shapes)).to(device, dtype), verify=True)
    assert 0 < result.noise < 0.075
    assert result.report.ratio > 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_rule(device, name, dtype):
    function, ratio = LOSSLESS[name]
    if dtype == torch.bfloat16 and device.type == "cuda" and ("pool" in name or name == "padding"):
        pytest.skip("the GPU's atomic sums do not repeat")
    if device.type == "cuda" and name == "a mask on the left":
        pytest.skip(
            "the host cannot look at a GPU's constant without waiting, so it is stored within a bound"
        )
    result = errors(Apply(function, torch.randn(16, 8, 16, 16)).to(device, dtype), draws=1, verify=True)
    assert result.noise <= (0 if device.type == "cpu" else 1e-12)
    assert result.report.ratio > ratio * dtype.itemsize / 4


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: 1 / x, "no bound near zero"),
        (lambda x: x.roll(1) / x, "no bound near zero"),
        (lambda x: x.abs().log(), "no bound near zero"),
        (lambda x: x.abs().sqrt(), "no bound near zero"),
        (lambda x: x.abs() ** 0.3, "no bound near zero"),
        (lambda x: x.amax(1), "compares values"),
        (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)), "small difference"),
        (
            lambda x: F.ctc_loss(x.log_softmax(-1)[:, None], labels(x)[None, 1:9], (96,), (8,)),
            "small difference",
        ),
        (lambda x: torch.linalg.inv(x[:, :96]), "ill-conditioned"),
        (lambda x: torch.linalg.lu(x)[2], "ill-conditioned"),
        (lambda x: torch.linalg.matrix_exp(x[:, :96] / 10), "ill-conditioned"),
        (lambda x: torch.cholesky_inverse(x[:, :96] + 20 * torch.eye(96).to(x)), "ill-conditioned"),
        (lambda x: F.layer_norm(x.view(-1, 4), (4,)), "few values"),
        (torch.sin, "no rule"),
    ],
)
def test_what_must_stay_exact(device, function, reason):
    """An op without a rule stays exact too, but only until a probe admits it. The reason tells them apart."""
    result = errors(Apply(function, torch.randn(ROWS)).to(device), draws=1)
    assert result.noise < 1e-10
    assert any(reason in site["reason"] and site["raw_bytes"] > 30000 for site in result.report.sites)


def only_site(function, device):
    compressor = comet.attach(model := Apply(function, torch.randn(128, 128)).to(device), Policy())
    model()
    (site,) = (site for site in compressor._steps.sites if site.form == "values")
    return site


@pytest.mark.parametrize("side", [1, -1], ids=["left", "right"])
@pytest.mark.parametrize(
    "product",
    [torch.mm, torch.mul, lambda a, b: torch.addmm(a.new_ones(()), a, b)],
    ids=["mm", "mul", "addmm"],
)
def test_an_operand_on_either_side_of_a_parameter_gets_a_layer_input_s_bound(device, product, side):
    weight = leaf(torch.empty(0, device=device), 128, 128)
    site = only_site(lambda x: product(*(x, weight)[::side]), device)
    assert (site.terminal, site.start, site.cap) == (True, 0.35, 4)


@pytest.mark.parametrize("side", [1, -1], ids=["left", "right"])
def test_a_constant_factor_starts_with_a_tight_bound(device, side):
    assert only_site(lambda x: torch.mul(*(x, torch.randn_like(x))[::side]), device).start == 0.015


def test_a_convolution_s_weight_stays_exact_although_the_pass_computed_it(device):
    model = Apply(F.conv2d, torch.randn(IMAGES), torch.randn(32, 8, 3, 3)).to(device)
    reasons = {site["readers"][0]: site["reason"] for site in errors(model, draws=1).report.sites}
    assert reasons["Convolution.weight"] == "a weight"


def test_a_norm_in_eval_mode_is_bounded_by_its_running_variance_and_not_by_the_batch_s(device):
    def norm(x, w):
        return F.batch_norm(x, x.new_zeros(8), x.new_full((8,), 1e-4), w)

    compressor = comet.attach(model := Apply(norm, torch.randn(IMAGES), torch.ones(8)).to(device), Policy())
    output = model()
    assert 0 < (output.grad_fn._saved_input - model.values[0]).abs().max() <= 0.25 * 0.0105
    assert compressor.report().ratio > 2


def test_a_relu_shares_its_stream_with_a_linear_reader_and_keeps_its_gate(device):
    weight = leaf(torch.empty(0, device=device), 64, 128)
    result = errors(Apply(lambda x: F.linear(x.relu(), weight), torch.randn(ROWS)).to(device), policy=AtCap())
    assert [site["readers"] for site in result.report.sites] == [["Mm.self", "Relu.result"]]
    assert result.noise == 0  # of the input's gradient, which reads only the gate


def test_the_strictest_reader_decides(device):
    result = errors(
        Apply(lambda x, w: x.relu_().log1p().sum() + (x @ w.T).sum(), *torch.randn(2, *ROWS)).to(device)
    )
    assert forms(result.report)["Relu.result"] == "exact"
    assert forms(result.report)["Mm.mat2"] == "values"


def test_a_constant_channel_stays_exact_and_a_tiny_one_is_safe(device):
    values = torch.randn(IMAGES)
    values[:, 0], values[:, 1] = 0.5, values[:, 1] * 1e-9
    model = Apply(lambda x, w: F.batch_norm(x, None, None, w, training=True), values, torch.ones(8)).to(
        device
    )
    assert errors(model).noise < 0.01
    assert model.values[1].grad[:2].abs().max() < 1e-3


@pytest.mark.parametrize("form", ["values", "logarithm"])
@pytest.mark.usefixtures("without_tier")
def test_unpacked_probabilities_sum_to_one_and_masked_rows_stay_zero(device, form):
    nodes = []

    def function(x):
        p = torch._safe_softmax(x, -1)
        nodes.append(p.grad_fn)
        return torch.bmm(F.dropout(p)[None], x.detach().T.sin()[None]) if form == "values" else p

    model = Apply(function, torch.randn(ROWS).index_fill(0, torch.tensor(0), -torch.inf))
    compressor = comet.attach(model.to(device))
    model()
    saved = nodes[0]._saved_result
    assert forms(compressor.report())["SafeSoftmax.result"] == form
    assert saved.min() == 0
    assert saved.sum(-1).tolist() == pytest.approx([0] + [1] * 95, abs=1e-5)


def test_all_the_linear_algebra_of_this_torch_stays_exact():
    ops = [name for name in dir(torch._C._functions) if re.match("Linalg|Cholesky|Triangular|Ormqr", name)]
    saves = [(op, slot) for op in ops for slot in internals.slots_of(getattr(torch._C._functions, op))]
    assert len(saves) > 30
    for op, slot in saves:
        assert isinstance(requirement_for(RuleContext(op, slot, torch.float32, 2)), Exact), (op, slot)


def test_every_row_names_a_real_node_and_slot():
    """GPU nodes cannot run here, but their classes and their formulas are in every build of torch."""
    formulas = (Path(torchgen.__file__).parent / "packaged/autograd/derivatives.yaml").read_text()
    declared = {
        name.replace("_", "").lower() for name in re.findall(r"^- name: +(\w+)", formulas, re.MULTILINE)
    }
    for op, slot in RULES.keys() - {rule[:2] for rule in OTHER_ROWS}:
        assert {(name := op.partition("Backward")[0].lower()), f"{name}forward"} & declared
        slots = internals.slots_of(getattr(torch._C._functions, op))
        assert slot in slots or (slot == "*" and slots), (op, slot)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("CudnnBatchNorm", "training epsilon result2 running_var"),
        ("MiopenBatchNorm", "training epsilon result2 running_var"),
        ("BatchNormWithUpdate", "eps result2"),
        ("FusedRmsNorm", "normalized_shape result1"),
        ("ScaledDotProductFlashAttention", "scale"),
        ("ScaledDotProductEfficientAttention", "scale"),
        ("ScaledDotProductCudnnAttention", "scale"),
        ("FlashAttention", "scale"),
        ("EfficientAttention", "scale"),
    ],
)
def test_gpu_nodes_have_what_their_rules_read(op, names):
    assert {f"_saved_{name}" for name in names.split()} <= set(
        dir(getattr(torch._C._functions, f"{op}Backward0"))
    )


def test_the_other_tables_name_real_nodes():
    names = {
        *DERIVABLE.keys() - KERNEL_OUTPUTS,
        *ops.MIXING,
        *ops.LOGARITHMS,
        *ops.SAFE_BEFORE,
        *(op for op, _ in IN_PLACE.values()),
    }
    assert {name for name in names if not internals.node_types([name])} == set()
