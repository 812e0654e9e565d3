"""Other libraries' fused kernels, through stand-ins, and the words of `rules=`."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet.rules.lookup import RuleContext, requirement_for
from comet.rules.requirements import Values
from tests.integrations import stand_ins
from tests.integrations.common import flat_gradient, gradient, has_probed, loss_of, noise
from tests.integrations.stand_ins import ATTENTIONS, GATES, LAYERS, NORMS, as_given, stand_in


def first(functions):
    return next(iter(functions.values()))


class Block(nn.Module):
    def __init__(self, norm=None, gate=None, attention=None, layer=None):
        super().__init__()
        self.functions = norm or first(NORMS), gate or first(GATES), attention or first(ATTENTIONS), layer
        count = 1 + ("LayerNorm" in self.functions[0].__name__)
        self.vectors = nn.ParameterList(1 + torch.randn(64) / 10 for _ in range(count))
        self.adapters = nn.ParameterList(torch.randn(64, 64) / 8 for _ in range(2 * bool(layer)))
        self.first, self.qkv, self.out = nn.Linear(64, 64), nn.Linear(64, 192, False), nn.Linear(64, 64)
        self.gate, self.up, self.down = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        norm, gate, attention, layer = self.functions
        x = self.first(x)
        q, k, v = self.qkv(norm.apply(x, *self.vectors)).unflatten(-1, (3, 4, 16)).unbind(-3)
        x = x + self.out(attention.apply(q, k, v).flatten(2))
        h = norm.apply(x, *self.vectors)
        x = x + self.down(gate.apply(self.gate(h), self.up(h)))
        return layer.apply(x, *self.adapters) if layer else x


def train(model, *policy, dtype=torch.float32, **options):
    """Returns the compressor, and the mean noise of the settled steps."""
    plain, noises = copy.deepcopy(model.to(dtype)), []
    compressor = comet.attach(model, *policy, **options)
    for _ in range(11):
        x = torch.randn(4, 64, 64, dtype=dtype)
        noises.append(noise(*(gradient(each, x).float() for each in (model, plain))))
    assert max(noises) < 0.1 and noises[0] < 1e-4
    return compressor, sum(noises[-4:]) / 4


def sites_of(compressor, key):
    return {site[key] for site in compressor.report().sites}


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param({kind: function}, id=f"{kind}: {name}")
        for kind, each in (("norm", NORMS), ("gate", GATES), ("attention", ATTENTIONS), ("layer", LAYERS))
        for name, function in each.items()
    ],
)
def test_they_are_compressed_derived_and_probed_with_no_set_up(kernels):
    compressor, settled = train(Block(**kernels))
    report = compressor.report()
    assert report.ratio > 9 and 1 / 3 < report.noise / settled < 3
    derived = {site["module"] for site in report.sites if site["form"] == "computed again"}
    assert derived == {"qkv", "gate", "down"}
    assert has_probed(compressor) and not report.to_dict()["notes"]
    assert not {"liger_kernel", "unsloth", "flash_attn", "torchao"} & sys.modules.keys()


def test_in_bfloat16():
    compressor, _ = train(Block(), dtype=torch.bfloat16)
    assert compressor.report().ratio > 5 and compressor.report().to_dict()["derived_bytes"]


@pytest.mark.parametrize("offload", [False, True])
def test_a_kernel_that_overwrites_its_tensors_spoils_nothing_that_is_derived_from_them(offload):
    model, x = Block(), torch.randn(4, 64, 64, requires_grad=True)
    plain = copy.deepcopy(model)
    comet.attach(model, comet.policies.GradientNoise(0), offload=offload)
    loss = loss_of(model(x))
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert noise(flat_gradient(model), gradient(plain, x)) < 1e-10


@pytest.mark.parametrize(
    "saves",
    [
        lambda y, x, w: (w, x, stand_ins.inverse(x)),
        lambda y, x, w: (x, w, x * 2),
        lambda y, x, w: (x, w, stand_ins.inverse(x), y),
    ],
    ids=["another order", "another shape", "one more"],
)
def test_one_that_saves_something_else_stays_exact_and_the_report_says_so(saves):
    compressor, _ = train(Block(stand_in(f"{stand_ins.LIGER}RMSNormFunction", stand_ins.rms_norm, saves)))
    own = [site for site in compressor.report().sites if "LigerRMSNormFunction.tensors" in site["readers"]]
    reasons = {site["reason"] for site in own}
    assert reasons == {"LigerRMSNormFunction saves other tensors than comet expects of it"}


def test_one_that_computes_something_else_is_not_derived():
    doubled = stand_in(f"{stand_ins.LIGER}SiLUMulFunction", lambda a, b: 2 * F.silu(a) * b, as_given)
    compressor, _ = train(Block(gate=doubled))
    assert [site["form"] for site in compressor.report().sites if site["module"] == "down"] == ["values"]


def test_a_linear_layer_that_no_probe_may_run_is_held_by_its_closed_form():
    class Float8(nn.Linear):
        def forward(self, x):
            return stand_ins.FLOAT8.apply(x, self.weight.T)

    compressor, settled = train(nn.Sequential(*(Float8(64, 64, False) for _ in range(4))))
    assert 0.01 < settled < 0.06 and 0.5 < compressor.report().noise / settled < 2


def test_the_users_words():
    norm = stand_in("mine.Norm", stand_ins.rms_norm, as_given)
    attention = stand_in("mine.Attention", stand_ins.attention, lambda y, *qkv: (*qkv, y))
    layer = stand_in("mine.Layer", stand_ins.lora, as_given)
    rules = {
        norm: ("norm", "exact"),
        attention: ("query", "key", "value", "attended"),
        layer: ("input", "exact", "exact"),
    }
    compressor, settled = train(Block(norm, None, attention, layer), rules=rules)
    assert sites_of(compressor, "reason") <= {"", "it is small"}
    assert compressor.report().ratio > 7 and settled < 0.05


def test_attention_needs_all_three_operands():
    with pytest.raises(ValueError, match="must name 'query', 'key' and 'value' once each"):
        comet.attach(nn.Linear(2, 2), rules={stand_ins.FLOAT8: ("query", "key")})


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention(compiled):
    """Torch refuses its backward on a CPU, although the op's reference implementation runs there."""
    from torch.nn.attention import flex_attention as flex

    class Flex:
        @staticmethod
        def apply(*qkv):
            return flex.flex_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    class Attending(Block):
        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).unbind(-3)
            return self.out(attend(q, k, v).flatten(2))

    attend = torch.compile(Flex.apply, backend="aot_eager") if compiled else Flex.apply
    model = Attending()
    for part in (model.first, model.gate, model.up, model.down, model.vectors):
        part.requires_grad_(False)
    with mock.patch.object(flex, "_validate_device", lambda *_: None):
        compressor, settled = train(model)
    assert compressor.report().ratio > 4 and settled > 1e-4


@pytest.mark.parametrize("slot", ["query", "key", "value", "output"])
def test_cudnns_attention_has_rules(slot):
    assert hasattr(torch._C._functions.CudnnAttentionBackward0, f"_saved_{slot}")
    required = requirement_for(
        RuleContext("CudnnAttentionBackward0", slot, torch.bfloat16, 4, arguments=(None,))
    )
    assert isinstance(required, Values) and required.known and required.scales
