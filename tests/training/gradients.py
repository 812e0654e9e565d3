"""Compares compressed gradients with exact ones."""

import gc
import itertools
from typing import NamedTuple

import torch
from torch import nn

import comet
from comet.devices.gpu import Gpu
from comet.planning.sites import Choice
from comet.policies.base import Policy
from comet.runtime.forms.encoded import Encoded


class Apply(nn.Module):
    """function(*activations), where each is a fresh copy of a parameter that nothing else holds."""

    def __init__(self, function, *values):
        super().__init__()
        self.function = function
        self.values = nn.ParameterList(values)

    def forward(self):
        return self.function(*(value * 1 for value in self.values))


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class AtCap(Policy):
    """The widest bound that any policy may choose."""

    def choose(self, site):
        return Choice(site.cap if site.known else 0)


class Errors(NamedTuple):
    noise: float
    bias: float
    report: object


def flat_gradient(model):
    return torch.cat([p.grad.flatten().double() for p in model.parameters() if p.grad is not None])


def gradient(model, *inputs, autocast=None, seed=1):
    """Of the model's output if that is a scalar, or else of a fixed random projection of it."""
    model.zero_grad()
    torch.manual_seed(seed)
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast is not None):
        output = model(*inputs)
    output.backward(torch.randn_like(output) if output.dim() else None)
    return flat_gradient(model)


def noise_between(lossy, exact):
    return ((lossy - exact).square().sum() / exact.square().sum()).item()


def errors(model, *inputs, policy=None, draws=3, autocast=None, **options):
    """Noise and bias, both over the exact gradient's square. By default, at the starting bounds."""
    exact = gradient(model, *inputs, autocast=autocast)
    compressor = comet.attach(model, policy or Policy(), **options)
    try:
        deltas = [(gradient(model, *inputs, autocast=autocast) - exact) / exact.norm() for _ in range(draws)]
    finally:
        compressor.detach()
    products = [float(a @ b) for a, b in itertools.combinations(deltas, 2)]
    noise = sum(float(delta @ delta) for delta in deltas) / draws
    return Errors(noise, sum(products) / max(len(products), 1), compressor.report())


def forms(report):
    """By reader."""
    return {reader: site["form"] for site in report.sites for reader in site["readers"]}


def live_bytes():
    """Of all the storages and streams that Python can see, without an emulated GPU's fixed buffers."""
    gc.collect()
    tensors = (
        o for o in gc.get_referrers(torch.Tensor) if type(o) is torch.Tensor and o.layout == torch.strided
    )
    storages = [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]
    streams = sum(
        len(o.data) for o in gc.get_referrers(Encoded) if type(o) is Encoded and type(o.data) is bytes
    )
    sizes = {storage._cdata: storage.nbytes() for storage in storages}
    for gpu in (o for o in gc.get_referrers(Gpu) if type(o) is Gpu):
        for tensor in (gpu._receipts, gpu._workspace):
            sizes.pop(tensor.untyped_storage()._cdata, None)
    return streams + sum(sizes.values())
