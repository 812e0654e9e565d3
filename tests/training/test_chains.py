"""Each value is stored once: which tensors of common blocks have a stream, and what the others cost."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.planning.sites import Choice
from comet.policies.base import Policy
from comet.runtime.forms.encoded import Encoded
from tests.training.gradients import AtCap, errors, forms, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")

WIDTH = 64


def written_out(x, weight):
    """Hugging Face's RMSNorm."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norms_on_heads(m, x):
    q, k = (written_out(f(x).unflatten(-1, (2, -1)), m.weight[:32]).transpose(1, 2) for f in (m.a, m.b))
    return F.scaled_dot_product_attention(q + 0, k + 0, q + k)


def adapted(m, x):
    """Low-rank adapters with dropout beside frozen layers, which save nothing."""
    x = written_out(x, m.weight.detach())

    def layer(own):
        low = F.linear(F.dropout(x, 0.1), own.weight[:8])
        return x @ own.weight.detach() + low @ own.weight[8:16]

    return layer(m.a) + layer(m.b) + layer(m.last)


def grouped_attention(m, x):
    k, v = (f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (m.a, m.b))
    k, v = (t[:, :, None].expand(-1, -1, 3, -1, -1).reshape(len(x), 6, -1, 32) for t in (k, v))
    return F.scaled_dot_product_attention(k.detach().flip(2) * 0.5, k, v)


# Each with the number of its lossy streams and of its derived tensors.
CHAINS = {
    "SwiGLU": (lambda m, x: m.last(F.silu(m.a(x)) * m.b(x)), 3, 2),
    "GeGLU": (lambda m, x: m.last(F.gelu(m.a(x), approximate="tanh") * m.b(x)), 3, 2),
    "norm and SwiGLU": (lambda m, x: m.last(F.silu(m.a(y := written_out(x, m.weight))) * m.b(y)), 3, 4),
    "written-out GELU": (lambda m, x: m.last(0.5 * x * (1 + (0.8 * (x + 0.04 * x**3)).tanh())), 2, 2),
    "squared ReLU": (lambda m, x: m.last(F.relu(x) ** 2), 1, 1),
    "written-out norm": (lambda m, x: m.a(y := written_out(x, m.weight)) + m.b(y), 1, 2),
    "Gemma's norm": (lambda m, x: m.a(written_out(x, 1 + m.weight)), 1, 2),
    "layer norm": (lambda m, x: m.a(F.layer_norm(x, (WIDTH,), m.weight, m.a.bias)), 1, 1),
    "bare layer norm": (lambda m, x: m.a(F.layer_norm(x, (WIDTH,))), 1, 1),
    "cast": (lambda m, x: F.linear(F.gelu(x).double(), m.a.weight.double()), 1, 1),
    "view and copy": (lambda m, x: m.a(F.mish(x).transpose(0, -2).contiguous()), 1, 1),
    "reshape and product": (lambda m, x: m.a(F.gelu(x.view(8, 32, WIDTH)).view_as(x) * 0.5), 1, 1),
    "permutation": (lambda m, x: m.a(F.gelu(x).permute(0, 2, 1) * 0.5), 1, 1),
    "transposed matrix": (lambda m, x: m.a(F.gelu(x.view(WIDTH, -1)).t() * 0.5), 1, 1),
    "expansion": (lambda m, x: m.a(F.gelu(x).expand(2, -1, -1, -1) * 0.5), 1, 1),
    "negation": (lambda m, x: m.a(-F.gelu(x)), 1, 1),
    "quotient": (lambda m, x: m.a(F.gelu(x) / 3), 1, 1),
    "GLU": (lambda m, x: m.a(F.glu(x, 1)), 1, 1),
    "scalar and bias": (lambda m, x: m.a(F.softplus(x) * 0.5 + m.weight), 1, 1),
    "dropout": (lambda m, x: m.a(F.dropout(F.gelu(x), 0.25)), 1, 1),
    "CELU": (lambda m, x: m.a(F.celu(x, 0.5)), 1, 1),
    "PReLU": (lambda m, x: m.a(F.prelu(x, m.weight * 0.2)), 1, 1),
    "a GPU's dropout": (lambda m, x: m.a(torch.native_dropout(F.elu(x), 0.25, True)[0]), 1, 1),
    "attention's dropout": (lambda m, x: F.dropout(x.softmax(-1), 0.1) @ (x + 1), 2, 1),
    "norms on heads": (norms_on_heads, 7, 2),
    "adapters": (adapted, 4, 3),
    "repeated keys": (grouped_attention, 5, 0),
}


class Chain(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.x = function, nn.Parameter(torch.randn(4, 64, WIDTH))
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.a, self.b, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self):
        return self.function(self, self.x * 1)


def counts(report):
    found = [site["form"] for site in report.sites]
    return found.count("values"), found.count("computed again")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_stored_once_from_the_first_step_and_has_no_bias(device, name, dtype):
    function, *expected = CHAINS[name]
    model = Chain(function).to(device, dtype)
    for draws in (1, 3):
        result = errors(model, draws=draws, verify=True)
        assert list(counts(result.report)) == expected
        assert 0 < result.noise < 0.05
    widest = errors(model, policy=AtCap(), draws=24)  # with 8, one seed in seven breaks the limit by chance
    assert abs(widest.bias) < 0.01 + 0.01 * widest.noise


def frozen_bias(m, x):
    return m.a(F.batch_norm(x, None, None, m.weight, m.a.bias.detach(), True))


def negated_often(x):
    for _ in range(8):
        x = -x
    return x


def edited_origin(m, x):
    """GELU's backward never runs, so plain torch allows the edit."""
    y = F.gelu(x)
    x.detach().add_(1)
    return m.a(y).sum() + x.sum()


def edited_repeats(m, x):
    repeated = x[:, None].expand(-1, 2, -1, -1).contiguous()
    repeated.detach()[:, 1] = 1
    return m.a(repeated)


NOT_DERIVED = {
    "a norm with a frozen bias": frozen_bias,
    "a long chain": lambda m, x: m.a(negated_often(F.gelu(x))),
    "a product with a large parameter": lambda m, x: m.a(x * m.x),
    "a tensor that is mostly unread": lambda m, x: m.a(F.gelu(x)[:1]),
    "edited repeats": edited_repeats,
    "repeats that a norm reads": lambda m, x: F.layer_norm(x.expand(2, -1, -1, -1).contiguous(), (WIDTH,)),
    "an expansion in a sum": lambda m, x: m.a(x[:1].expand(4, -1, -1) + x),
}


@pytest.mark.parametrize("name", NOT_DERIVED)
def test_what_cannot_be_derived_is_stored_without_waiting_for_a_check_to_fail(name):
    result = errors(Chain(NOT_DERIVED[name]), draws=1)
    assert {(site["form"], bool(site["derived_from"])) for site in result.report.sites if site["shape"]} == {
        ("values", False)
    }
    assert result.noise < 0.05


@pytest.mark.parametrize("freed", ["scale", "bias"])
def test_a_parameter_that_is_freed_before_the_next_save_is_not_read_meanwhile(freed):
    """As FSDP frees a block's parameters once the block has run."""

    def function(m, x):
        y = (
            F.gelu(x) * m.weight
            if freed == "scale"
            else F.batch_norm(x, None, None, m.weight, m.b.bias, True)
        )
        parameter = m.weight if freed == "scale" else m.b.bias
        kept = parameter.detach().clone()
        parameter.untyped_storage().resize_(0)
        y = m.a(y)
        for _ in range(8):
            y = m.last(y)
        parameter.untyped_storage().resize_(kept.nbytes)
        parameter.data.copy_(kept)
        return y

    result = errors(Chain(function))
    (site,) = (site for site in result.report.sites if site["module"] == "a")
    assert site["form"] == ("computed again" if freed == "scale" else "values") and result.noise < 0.1


def test_an_edit_before_a_convolution_runs_is_not_approved_away():
    def function(m, x):
        y = F.batch_norm(x, None, None, m.weight, m.b.bias, True).relu()
        y.detach().add_(1)
        return m.layer(y)

    model = Chain(function)
    model.layer = nn.Conv1d(WIDTH, WIDTH, 1)
    (exact,) = torch.autograd.grad(model().square().sum(), model.layer.weight)
    comet.attach(model, Policy())
    for _ in range(2):
        assert noise_between(torch.autograd.grad(model().square().sum(), model.layer.weight)[0], exact) < 0.05


def test_a_norm_of_a_parameter_is_not_derived():
    result = errors(Chain(lambda m, x: m.a(F.batch_norm(m.x, None, None, m.weight, m.b.bias, True).relu())))
    assert counts(result.report) == (1, 0) and result.noise < 0.05


@pytest.mark.parametrize(
    "view", [lambda x: x.repeat(1, 1, 2)[..., ::2], lambda x: x.mT], ids=["with gaps", "transposed"]
)
def test_a_gate_is_exact_if_the_norm_s_input_is_laid_out_unlike_its_output(view):
    model = Chain(lambda m, x: m.a(F.batch_norm(view(x), None, None, m.weight, m.b.bias, True).relu()))
    gradient(model)
    exact, _ = model.b.bias.grad.clone(), comet.attach(model, AtCap())
    gradient(model)
    torch.testing.assert_close(model.b.bias.grad, exact, rtol=0, atol=1e-4)  # the kernel sums by layout


def test_a_convolution_s_input_that_turns_out_to_be_needed_exactly_is_stored():
    def function(m, x):
        y = F.softplus(x)
        return m.layer(y) + y.log()

    model = Chain(function)
    model.layer = nn.Conv1d(WIDTH, WIDTH, 1)
    compressor = comet.attach(model, Policy())
    model()
    assert forms(compressor.report())["Log.self"] == "exact"


def test_an_origin_that_has_changed_is_not_derived_from():
    compressor = comet.attach(model := Chain(edited_origin), Policy())
    torch.autograd.grad(model(), model.a.weight)
    assert forms(compressor.report())["Addmm.mat1"] == "values"


def test_an_input_that_the_caller_may_change_is_no_origin():
    model, x = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH)), torch.randn(256, WIDTH, requires_grad=True)
    (exact,) = torch.autograd.grad(model(x).square().sum(), model[1].weight)
    compressor = comet.attach(model, Policy())
    output = model(x)
    x.data.zero_()
    assert forms(compressor.report())["Addmm.mat1"] == "values"
    assert noise_between(torch.autograd.grad(output.square().sum(), model[1].weight)[0], exact) < 0.02


def test_t5_s_norm_stores_its_input_once_although_it_saves_two_dtypes(device):
    def norm(m, x):
        return m.a(m.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True))).to(x.dtype))

    result = errors(Chain(norm).to(device, torch.bfloat16))
    assert counts(result.report) == (1, 3) and result.noise < 0.02


def test_the_report_names_the_origins_and_counts_each_storage_once():
    model = Chain(CHAINS["SwiGLU"][0])
    report, stored = (
        errors(model, policy=p).report for p in (None, comet.policies.FixedBound(abs_error=0.1))
    )
    sites = {site["name"]: site for site in report.sites}
    (product,) = (site for site in report.sites if site["module"] == "last")
    assert sorted(sites[name]["readers"] for name in product["derived_from"]) == [["Mul.other"], ["Mul.self"]]
    assert f"computed again, from {product['derived_from'][0]}" in report.table()
    assert report.raw_bytes == stored.raw_bytes and counts(stored) == (5, 0)


def test_a_tensor_that_is_saved_again_long_after_is_counted_once():
    def twice(m, x):
        hidden = m.a(F.layer_norm(x, (WIDTH,)))
        for _ in range(6):
            hidden = m.last(hidden)
        return hidden + m.b(F.layer_norm(x, (WIDTH,)))

    model, policies = Chain(twice), (Policy(), comet.policies.FixedBound(abs_error=0.1))
    assert len({errors(model, policy=p, draws=n).report.raw_bytes for p in policies for n in (1, 2)}) == 1


def test_repeats_take_the_bytes_of_one_under_any_policy():
    report = errors(Chain(grouped_attention), policy=comet.policies.FixedBound(abs_error=0.01)).report
    repeats = [site for site in report.sites if site["derived_from"] == ["its first repeat"]]
    assert [(site["shape"], site["raw_bytes"]) for site in repeats] == [
        ([4, 2, 1, 64, 32], 4 * 6 * 64 * 32 * 4)
    ] * 2


@pytest.mark.parametrize(("name", "streams"), [("norm and SwiGLU", 3), ("written-out norm", 1)])
def test_each_stream_is_decoded_once_and_no_copy_is_left(monkeypatch, name, streams):
    decoded, decode = [], Encoded.decode
    monkeypatch.setattr(Encoded, "decode", lambda *args: decoded.append(1) or decode(*args))
    comet.attach(model := Chain(CHAINS[name][0]), Policy())
    loss = model().sum()
    before = live_bytes()
    torch.autograd.grad(loss, [*model.parameters()], retain_graph=True, allow_unused=True)
    assert len(decoded) == streams and live_bytes() <= before


def unit(inputs, outputs, activation, groups=1):
    norm = nn.BatchNorm2d(outputs)
    norm.weight.data, norm.bias.data = torch.linspace(-3, 3, outputs), torch.randn(outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1, groups=groups, bias=False), norm, activation)


class Excite(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(32, 32, 1)

    def forward(self, x):
        return x * self.mix(x.mean((2, 3), keepdim=True)).sigmoid()


ACTIVATIONS = [nn.ReLU6, nn.SiLU]


def inverted_residual(activation, in_place, excite=False):
    return nn.Sequential(
        unit(8, 32, activation(inplace=in_place)),
        unit(32, 32, activation(inplace=in_place), groups=32),
        Excite() if excite else nn.Identity(),
        unit(32, 8, nn.Identity()),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("excite", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_inverted_residual_stores_only_the_norms_inputs_and_gates(
    device, activation, excite, in_place, layout
):
    model = inverted_residual(activation, in_place, excite).to(device, memory_format=layout)
    x = torch.randn(4, 8, 12, 12, device=device).contiguous(memory_format=layout)
    result = errors(model, x, verify=True)
    streams = [
        site["readers"] for site in result.report.sites if site["form"] not in ("exact", "computed again")
    ]
    assert sum("BatchNorm" in readers[0] for readers in streams) == 3
    assert all(readers == ["Hardtanh.self"] or "BatchNorm" in readers[0] for readers in streams)
    assert 0 < result.noise < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.LeakyReLU(0.2, True)], ids=str
)
def test_the_gate_is_exact_at_the_widest_bound(device, activation, dtype):
    """The gradient of the norm's bias reads the gate, and nothing else."""
    model, x = unit(8, 32, activation).to(device, dtype), torch.randn(4, 8, 12, 12).to(device, dtype)
    gradient(model, x)
    exact, _ = model[1].bias.grad.clone(), comet.attach(model, AtCap())
    for _ in range(2):
        gradient(model, x)
        assert torch.equal(model[1].bias.grad, exact)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.SiLU()], ids=str)
def test_instance_norm_and_its_activation_store_one_stream(device, activation, affine):
    norm = nn.InstanceNorm2d(32, affine=affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(nn.Conv2d(8, 32, 3, bias=False), norm, activation, nn.Conv2d(32, 8, 1)).to(device)
    x = torch.randn(4, 8, 18, 18, device=device)
    result = errors(model, x, draws=2, verify=True)
    assert counts(result.report)[0] == 1 and 0 < result.noise < 0.05
    widest = errors(model, x, policy=AtCap(), draws=8)
    assert abs(widest.bias) < 0.01 + 0.01 * widest.noise


@pytest.mark.parametrize("function", [F.relu, F.leaky_relu, F.elu, F.silu, F.mish, F.hardswish])
def test_an_activation_in_place_on_a_view_is_compressed_although_its_node_is_hidden(device, function):
    """A linear layer returns a view for an input of three dimensions."""
    model = Chain(lambda m, x: m.last(function(m.a(x), inplace=True))).to(device)
    result = errors(model, draws=3, verify=True)
    assert result.report.ratio > 5 and 0 < result.noise < 0.05
    widest = errors(model, policy=AtCap(), draws=8)
    assert abs(widest.bias) < 0.01 + 0.01 * widest.noise


class ExactNorms(Policy):
    def choose(self, site):
        return Choice(0.0)


def test_a_clamp_s_output_is_right_if_the_norm_s_input_stays_exact():
    model = Chain(lambda m, x: m.last(F.relu6(4 * F.batch_norm(x, None, None, m.weight, m.a.bias, True))))
    result = errors(model, policy=ExactNorms(), draws=2)
    assert counts(result.report) == (0, 1) and result.noise < 1e-10


@pytest.mark.parametrize("name", ["SwiGLU", "written-out norm", "layer norm", "norms on heads"])
def test_the_noise_of_derived_tensors_counts_towards_the_level(name):
    model = Chain(CHAINS[name][0])
    exact, compressor = gradient(model), comet.attach(model, comet.policies.GradientNoise(0.005))
    noise = sum([noise_between(gradient(model), exact) for _ in range(16)][10:]) / 6
    assert 0.001 < noise < 0.006
    assert noise / 2 < compressor.report().noise < noise * 2


@pytest.mark.parametrize("widening", [3, 8])
def test_both_projections_of_a_wide_gated_mlp_derive_their_input(widening):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)
            self.gate, self.up = nn.Linear(64, 64 * widening), nn.Linear(64, 64 * widening)

        def forward(self, x):
            h = self.norm(self.first(x))
            return F.silu(self.gate(h)) * self.up(h)

    report = errors(Gated(), torch.randn(128, 64)).report
    assert [site["form"] for site in report.sites if site["readers"] == ["Addmm.mat1"]] == ["computed again"]
