"""`verify=True`: decodes each stream at once and checks it against its source, in float64."""

import torch
from torch import Tensor

from comet.codec.mapping import mapped
from comet.codec.recipe import Mode, Recipe, Scale
from comet.devices.host import Host, Stream


def _holds(x: Tensor, y: Tensor, recipe: Recipe, unit: float) -> Tensor:
    if recipe.mode == Mode.INTEGER:
        return x == y
    x, y = x.double(), y.double()
    same = (x == y) | (x.isnan() & y.isnan())
    if recipe.scale == Scale.LATTICE:
        return same
    if recipe.mode == Mode.GATE:
        low, high = recipe.thresholds
        return same | (((x - low).sign() == (y - low).sign()) & ((x - high).sign() == (y - high).sign()))
    bounds: Tensor | float = unit
    if recipe.bounds is not None:
        entries = torch.arange(len(x), device=x.device) // recipe.bound_axis[0] % recipe.bound_axis[1]
        bounds = recipe.bounds.view(-1).double()[entries] * unit
    within = (y - x).abs() <= bounds
    if recipe.mode != Mode.DITHER:
        within &= (x == 0) == (y == 0)
    return same | within


def verify(values: Tensor, stream: Stream, recipe: Recipe, device: Host, name: str) -> None:
    """`values` are dense."""
    values = mapped(device.engine, values.as_strided((values.numel(),), (1,)), recipe.mapping)
    decoded = torch.empty_like(values)
    device.window.drain()
    device.decode(stream, decoded, len(decoded), False, None)
    if faults := int((~_holds(values, decoded, recipe, stream.unit)).sum()):
        raise RuntimeError(f"comet's verification failed: {faults} values of {name} are outside their bound")
