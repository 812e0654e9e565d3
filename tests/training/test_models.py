"""The starting bounds are safe on many families of models, and on many of torch's ops."""

import pytest
import torch
import torch.nn.functional as F

import comet
from tests.training import models
from tests.training.gradients import Apply, errors, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")

FAMILIES = {
    "cnn": (models.Cnn, 8),
    "transformer": (models.Transformer, 6),
    "transformer with dropout": (lambda: models.Transformer(0.1), 6),
    "encoder-decoder": (models.EncoderDecoder, 6),
    "u-net": (models.UNet, 5),
    "recurrent": (models.Recurrent, 1.2),
    "experts": (models.Experts, 4),
    "lora": (models.lora, 5),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(device, name):
    build, ratio = FAMILIES[name]
    if (
        device.type == "cuda"
    ):  # its fused kernels save less to begin with, and its recurrent ones have no rule
        ratio = max(0.75 * ratio, 1)
    result = errors(build().to(device), draws=2)
    assert result.noise < 0.1
    assert abs(result.bias) < 0.01
    assert result.report.ratio > ratio


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("build", [models.Transformer, models.lora])
def test_autocast_stores_nothing_for_weights(device, build, dtype):
    model = build().to(device)
    result = errors(model, draws=2, autocast=dtype)
    assert result.noise < 0.1
    casts = [site for site in result.report.sites if site["form"] == "cast again"]
    assert sum(site["raw_bytes"] for site in casts) >= 2 * (200 * 64 + 3 * 64 * 192)
    assert not any(site["stored_bytes"] for site in casts)
    assert not any("weight" in site["reason"] for site in result.report.sites)


@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_s_copy_of_a_weight_is_freed(device, frozen):
    model = Apply(torch.nn.Linear(512, 512).requires_grad_(not frozen), torch.randn(1, 512)).to(device)
    compressor, before = comet.attach(model), live_bytes()
    with torch.autocast(device.type, torch.bfloat16):
        loss = model().sum()
    compressor.report()  # waits for a GPU's comparison
    assert live_bytes() - before < 512 * 512
    loss.backward()


def test_a_weight_that_only_looks_like_a_frozen_parameter_is_kept(device):
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return F.linear(x, (self.weight + 1).bfloat16())

    layer = Shifted(64, 64, bias=False).requires_grad_(False)
    model = Apply(layer, torch.randn(64, 64).bfloat16()).to(device)
    assert errors(model).noise == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_a_parameter_that_changes_before_its_cast_is_redone_raises(device, frozen):
    layer = torch.nn.Linear(64, 64).requires_grad_(not frozen)
    model = Apply(layer, torch.randn(64, 64)).to(device)
    compressor = comet.attach(model)
    with torch.autocast(device.type, torch.bfloat16):
        loss = model().sum()
    compressor.report()  # waits for a GPU's comparison
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_grad_scaler(device):
    model = models.Transformer().to(device)
    exact = gradient(model, autocast=torch.float16)
    compressor = comet.attach(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-10)
    for _ in range(8):  # the first steps overflow
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**30
    assert noise_between(torch.cat([p.grad.flatten() for p in model.parameters()]), exact) < 0.1
    assert compressor.report().to_dict()["notes"] == []


UNARY = """abs acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 frac i0
lgamma log log10 log1p log2 logit neg reciprocal relu rsqrt sigmoid sin sinc sinh sqrt square tan tanh
nan_to_num"""
ACTIVATIONS = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
normalize relu6 rrelu selu silu softplus softshrink softsign tanhshrink alpha_dropout pdist"""
ALONG = """amax amin cummax cumprod cumsum log_softmax logcumsumexp logsumexp max mean median prod softmax
sort std var"""
BINARY = "atan2 cdist copysign div fmax fmod hypot inner logaddexp maximum minimum mul pow remainder xlogy"
PAIRED = """cosine_similarity pairwise_distance mse_loss l1_loss smooth_l1_loss huber_loss
binary_cross_entropy_with_logits poisson_nll_loss multilabel_soft_margin_loss linear"""


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


OPS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{f"F.{name}": lambda x, y, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    **{name: lambda x, y, name=name: first(getattr(torch, name)(x, -1)) for name in ALONG.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"F.{name}": getattr(F, name) for name in PAIRED.split()},
    "einsum": lambda x, y: torch.einsum("ij,kj,ij->ik", x, y, x),
    "fft": lambda x, y: (torch.fft.rfft(x) * torch.fft.rfft(y)).abs(),
    "lerp": lambda x, y: torch.lerp(x, y, x.sigmoid()),
    "variance by moments": lambda x, y: x.square().mean(1) - x.mean(1).square(),
    "gram": lambda x, y: (x @ x.T - 1).square().sum(),
    "distance by products": lambda x, y: (x * x).sum(1) - 2 * (x * y).sum(1) + (y * y).sum(1),
    "linear, then batch norm": lambda x, y: F.batch_norm(x @ (y - y.mean()), None, None, training=True),
    "entropy": lambda x, y: (x.softmax(-1) * x.log_softmax(-1)).sum(1),
    "softmax by hand": lambda x, y: x.exp() / x.exp().sum(1, keepdim=True),
    "norm by hand": lambda x, y: (x - x.mean(1, keepdim=True)) / x.var(1, keepdim=True).sqrt() * y,
    "masked scores": lambda x, y: (x.masked_fill(y < y.mean(), -1e9) * y[0, 0].abs()).softmax(-1),
    "unfold": lambda x, y: x.unfold(1, 8, 2) * y.unfold(1, 8, 2),
    "grid_sample": lambda x, y: F.grid_sample(x[None, None], y.view(1, 64, 32, 2).sin(), align_corners=True),
    "local response": lambda x, y: F.local_response_norm(x.view(4, 16, 8, 8), 3, alpha=1.0),
}
INPUTS = {
    "normal": lambda: torch.randn(64, 64),
    "within 0 and 1": lambda: torch.rand(64, 64) * 0.98 + 0.01,
    "far from 0": lambda: torch.randn(64, 64) + 12,
    "heavy tails": lambda: torch.randn(64, 64) ** 3,
}


@pytest.mark.parametrize("name", OPS)
def test_op(device, name):
    tried = 0
    for make in INPUTS.values():
        model = Apply(OPS[name], make(), make()).to(device)
        exact = gradient(model)
        if exact.isfinite().all() and exact.square().sum() > 1e-20:
            tried += 1
            assert errors(model, draws=1).noise < 0.15
    assert tried
