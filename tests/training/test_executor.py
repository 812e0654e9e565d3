"""Transforms, verification, and measurements whose results come late."""

import pytest
import torch
import torch.nn.functional as F

import comet
from comet.devices.gpu import Gpu
from comet.devices.host import Host
from comet.policies import FixedBound
from comet.policies.base import Policy
from tests.training import models
from tests.training.gradients import Apply, errors, gradient

pytestmark = pytest.mark.usefixtures("without_tier")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_transform_keeps_the_layout_and_the_bound(dtype, memory_format):
    values = torch.randn(3, 6, 40, 41).contiguous(memory_format=memory_format).to(dtype)
    model = Apply(torch.tanh, values)
    comet.attach(model, FixedBound(abs_error=0.125), verify=True)
    saved = model().grad_fn._saved_result
    assert saved.stride() == values.stride()
    assert 0.1 < (saved.double() - values.tanh().double()).abs().max() <= 0.125 + torch.finfo(dtype).eps


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_one_native_call_finds_the_same_scales_as_two(device, memory_format):
    """Verification measures the scales apart, since it must know them."""
    scales = torch.logspace(-3, 3, 6).view(6, 1, 1)
    values = (torch.randn(3, 6, 40, 41) * scales).contiguous(memory_format=memory_format).to(device)
    saved = []
    for verify in (False, True):
        model = Apply(lambda x: F.batch_norm(x, None, None, training=True), values)
        comet.attach(model, Policy(), seed=0, verify=verify)
        saved.append(model().grad_fn._saved_input)
    assert torch.equal(*saved)
    error = ((saved[0] - values).cpu() / scales).abs().amax((0, 2, 3))
    assert ((error > 0.2) & (error < 0.26)).all()


@pytest.mark.parametrize("function", [F.gelu, F.relu, F.dropout, lambda x: x.sort()[0]])
def test_verify_catches_a_wrong_value(monkeypatch, function):
    backend = Gpu if comet._native.EMULATED else Host
    decode = backend.decode

    def faulty(host, stream, values, *rest):
        decode(host, stream, values, *rest)
        values.view(-1)[100] = -50

    monkeypatch.setattr(backend, "decode", faulty)
    values = torch.randn(64, 64)
    values.view(-1)[100] = 1
    with pytest.raises(RuntimeError, match=r"1 values of .* outside"):
        errors(Apply(function, values), verify=True)


def test_measuring_policies_work_with_late_results(late_host):
    model = models.Transformer()
    compressor = comet.attach(model)
    for step in range(6):
        gradient(model, step)
    assert late_host.flights > 50
    assert compressor.report().to_dict()["notes"] == []
    assert compressor.report().ratio > 8


def test_a_frozen_weight_s_check_needs_no_wait(request):
    results = []
    for late in (False, True):
        host = late and request.getfixturevalue("late_host")
        torch.manual_seed(0)
        model = models.lora()
        compressor = comet.attach(model, Policy(), seed=0)
        results.append(gradient(model, autocast=torch.bfloat16))
    assert host.flights and not host.waits
    assert torch.equal(*results)
    assert any(site["form"] == "cast again" for site in compressor.report().sites)


def test_attentions_tensors_do_not_pay_for_each_features_mean():
    def stored(offsets):
        def attend(*qkv):
            q, k, v = (x.transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(q, k, v + offsets.transpose(0, 1))

        torch.manual_seed(0)
        report = errors(Apply(attend, *torch.randn(3, 2, 256, 4, 16)), draws=1).report
        return next(site["stored_bytes"] for site in report.sites if site["readers"][0].endswith(".value"))

    assert stored(4 * torch.randn(1, 4, 16)) < 1.15 * stored(torch.zeros(1, 4, 16))


def test_a_transform_is_not_applied_to_the_rest_of_a_storage():
    def function(x):
        whole = 3 * x
        return whole.unsafe_chunk(2)[0].tanh_().sum() + whole * whole

    found = errors(Apply(function, torch.randn(128, 64)), draws=1)
    assert [site["form"] for site in found.report.sites] == ["exact"]
