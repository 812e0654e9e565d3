"""Predicted gradient errors against measured ones, on real layers."""

import pytest
import torch
from torch import nn

import comet
from comet.measure.findings import Request
from comet.policies.base import Policy
from tests.training.gradients import Apply, gradient


class Watching(Policy):
    def request(self):
        return Request(wants_curve=lambda site: True)

    def learn(self, sites, findings):
        self.findings = findings


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x


LAYERS = {
    "convolution": (lambda: nn.Conv2d(16, 32, 3, padding=1), (8, 16, 14, 14)),
    "convolution on a small plane": (lambda: nn.Conv2d(64, 32, 3, padding=1), (16, 64, 3, 3)),
    "strided, dilated and grouped": (lambda: nn.Conv2d(16, 32, (3, 5), 2, 4, 2, groups=4), (8, 16, 15, 14)),
    "depthwise 1-d": (lambda: nn.Conv1d(64, 64, 7, padding=3, groups=64), (8, 64, 40)),
    "3-d": (lambda: nn.Conv3d(8, 8, 3, padding=1), (4, 8, 6, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1), (8, 16, 8, 8)),
    "linear": (lambda: nn.Linear(96, 64), (4, 50, 96)),
    "linear without bias": (lambda: nn.Linear(96, 64, bias=False), (200, 96)),
    "scale": (lambda: Scale(256), (64, 256)),
    "batch norm": (lambda: nn.BatchNorm2d(128), (4, 128, 6, 6)),
    "layer norm": (lambda: nn.LayerNorm(256), (64, 256)),
    "group norm": (lambda: nn.GroupNorm(8, 128), (4, 128, 6, 6)),
}


def measure(name, device, prepare):
    """The closed form, and the measured relative errors of the weight's and the input's gradient."""
    build, shape = LAYERS[name]
    layer = build()
    model = Apply(layer, prepare(torch.randn(shape))).to(device)
    tensors = layer.weight, model.values[0]
    gradient(model)
    exact = [tensor.grad.clone() for tensor in tensors]
    comet.attach(model, policy := Watching())
    errors = torch.zeros(2)
    for _ in range(8):
        gradient(model)
        errors += torch.tensor(
            [(t.grad - e).square().sum() / e.square().sum() for t, e in zip(tensors, exact, strict=True)]
        )
    (form,) = policy.findings.closed_forms.values()
    return form, form.layers[layer.weight], *(errors / 8).tolist()


@pytest.mark.parametrize(
    "prepare", [lambda x: 3 * x + 1, lambda x: (x - 0.5).relu()], ids=["dense", "sparse"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_weight_error_is_predicted_within_a_fifth(device, name, prepare):
    _, predicted, measured, _ = measure(name, device, prepare)
    assert predicted == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("name", ["batch norm", "layer norm", "group norm"])
def test_what_a_norm_passes_on_is_predicted(device, name):
    form, _, _, measured = measure(name, device, lambda x: x)
    assert form.passed_on == pytest.approx(measured, rel=0.3)


def test_the_curve_predicts_the_stored_size(device):
    model = Apply(nn.Linear(256, 8), torch.randn(512, 256)).to(device)
    comet.attach(model, policy := Watching())
    gradient(model)
    ((name, site),) = policy.findings.sites.items()
    curve = policy.findings.curves[name]
    rung = abs(comet.measure.curves.BOUND_GRID * site.cap - site.multiple).argmin()
    assert curve.bits[rung] == pytest.approx(8 * site.stored_bytes / site.values, abs=0.25)
    assert curve.error[rung] == pytest.approx(site.multiple**2 / 3, rel=0.2)
