"""What autograd and its kernels do only on a GPU, acted out on the CPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import comet
from comet import _native, internals
from comet.capture.graph import consumers
from comet.codec import backend, selfcheck
from comet.devices import Devices
from comet.devices.host import Host
from comet.devices.window import Window
from comet.policies.base import Policy
from comet.rules.table import CHECKPOINT_INPUT, PADDED
from tests.training.gradients import Apply, errors, forms, gradient

pytestmark = pytest.mark.usefixtures("without_tier")


def test_a_padded_mask_keeps_its_strides(monkeypatch, fresh_rules):
    for op, slot in PADDED - {CHECKPOINT_INPUT}:
        assert slot in internals.slots_of(getattr(torch._C._functions, op))
    monkeypatch.setattr(consumers, "PADDED", {("ScaledDotProductFlashAttentionForCpuBackward0", "attn_mask")})

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.randn(1, 1, 128, 128)[..., :50, :50])

    model = Apply(attend, torch.randn(1, 2, 50, 32))
    comet.attach(model, Policy())
    assert model().grad_fn._saved_attn_mask.stride(-2) == 128


def test_an_exact_view_keeps_its_strides_for_a_custom_function():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

    model = Apply(lambda x: Kernel.apply(x.repeat(1, 4)[:, :50]), torch.randn(64, 64))
    comet.attach(model, exclude=model)
    output = model()
    assert output.grad_fn.saved_tensors[0].stride() == (256, 1)


def test_what_two_streams_save_stays_exact(monkeypatch):
    streams = itertools.cycle([Host(Window()), Host(Window())])
    monkeypatch.setattr(Devices, "current", lambda devices, tensor: next(streams))
    result = errors(Apply(lambda x: F.gelu(x) + F.silu(x), torch.randn(64, 64)), draws=3)
    assert result.noise == 0
    assert [site["reason"] for site in result.report.sites] == ["it is saved on two CUDA streams"]


def on_two_streams(monkeypatch):
    """Returns a list whose last entry is the CUDA stream that is current."""
    streams, current = [Host(Window()), Host(Window())], [0]
    monkeypatch.setattr(Devices, "current", lambda devices, tensor: streams[current[-1]])
    return current


def test_a_replayed_step_notices_a_second_stream(monkeypatch):
    def function(x):
        current.append(0)
        y = F.gelu(x)
        current.append(second.pop(0))
        y = y + F.silu(x)
        del x
        for _ in range(8):
            y = y.tanh()
        return y

    current, second = on_two_streams(monkeypatch), [0, 0, 1]
    model = Apply(None, torch.randn(64, 64))
    model.forward = lambda: function(model.values[0] * 1)
    compressor = comet.attach(model, Policy())
    seen = [gradient(model) is None or forms(compressor.report())["Gelu.self"] for _ in range(3)]
    assert seen == ["values", "values", "exact"]


def test_a_tensor_is_not_derived_from_one_on_another_stream(monkeypatch):
    current, weight = on_two_streams(monkeypatch), torch.nn.Parameter(torch.randn(8, 64))

    def function(x):
        current.append(0)
        y = F.gelu(x)
        current.append(1)
        return F.linear(y, weight)

    assert set(forms(errors(Apply(function, torch.randn(64, 64))).report).values()) == {"values"}


def test_a_replayed_step_on_a_device_without_a_backend_keeps_its_tensors():
    compressor = comet.attach(model := Apply(F.gelu, torch.randn(64, 64)), Policy())
    gradient(model)
    model.to("meta")().sum().backward()
    assert compressor.report().sites == []


def test_a_stream_that_captures_gets_no_device(monkeypatch):
    monkeypatch.setattr(internals, "current_raw_stream", lambda index: 7)
    monkeypatch.setattr("comet.devices.is_capturing", lambda device: True)
    on_a_card = SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda", 0))
    assert Devices().current(on_a_card) is None


@pytest.mark.slow
def test_nodes_that_a_backward_thread_numbered_do_not_hide_later_passes():
    model = Apply(lambda x: F.gelu(x).sum(), torch.randn(64, 64))

    def made_elsewhere(first_number):
        while internals.next_sequence_number() < first_number:
            model.values[0].view(-1)
        return model.values[0] * 2

    with ThreadPoolExecutor(1) as pool:
        slope = pool.submit(made_elsewhere, internals.next_sequence_number() + 1000).result()
    with comet.ActivationCompressor(model, Policy()) as compressor:
        (model() + slope.sum()).backward()
        model().backward()
    assert forms(compressor.report()) == {"Gelu.self": "values"}


def test_asking_about_capture_selects_no_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert backend.is_capturing(torch.device("cuda"))


@pytest.mark.parametrize(("capturing", "advice"), [(True, "before the capture"), (False, "ARCH_LIST")])
def test_a_self_check_that_cannot_run_says_what_to_do(monkeypatch, capturing, advice):
    def check(engine):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(_native, "HAS_CUDA", True)
    monkeypatch.setattr(_native, "cuda_unavailable_reason", lambda: "", raising=False)
    monkeypatch.setattr(backend, "is_capturing", lambda device: capturing)
    monkeypatch.setattr(selfcheck, "check", check)
    with pytest.raises(RuntimeError, match=advice):
        backend.engine_for.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("driver", "words"),
    [(12040, r"CUDA 13\.0.*only CUDA 12\.4.*driver to 580.*toolkit of CUDA 12"), (0, "bare$")],
)
def test_a_driver_that_is_too_old_is_told_with_both_versions(monkeypatch, driver, words):
    monkeypatch.setattr(_native, "HAS_CUDA", True)
    monkeypatch.setattr(_native, "cuda_unavailable_reason", lambda: "bare", raising=False)
    monkeypatch.setattr(_native, "cuda_versions", lambda: (13000, driver), raising=False)
    with pytest.raises(RuntimeError, match=words):
        backend.engine_for.__wrapped__(torch.device("cuda", 0))
