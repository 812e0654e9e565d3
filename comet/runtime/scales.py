"""Measures the scales that bounds are multiples of, from each step's own values and without a wait."""

from math import inf, sqrt

import torch
from torch import Tensor

from comet.capture.handle import Activation
from comet.capture.storage import SavedStorage
from comet.codec import bounds
from comet.codec.lines import UNITS
from comet.codec.recipe import Scale, real_dtype
from comet.codec.statistics import (
    LEAST_UNIT,
    Reading,
    attention_units,
    deviations,
    is_freed,
    softmax_unit,
    usable,
)
from comet.devices.host import Bound
from comet.planning.actions import Buffer, Measure
from comet.planning.sites import Choice
from comet.rules.requirements import Attention, Deviation, Statistic, Values

_READINGS = {
    "attention weights": Reading.ATTENTION_WEIGHTS,
    "class labels": Reading.CLASS_LABELS,
    "soft targets": Reading.SOFT_TARGETS,
}


def norm_statistics(handle: Activation, storage: SavedStorage) -> Tensor | None:
    """What the norm saved of its input's variance, if that is at hand."""
    x, operands = handle.tensor, storage.extras_of(handle).operands
    statistics = operands.tensors[0] if operands else None
    if x is None or statistics is None or not statistics.untyped_storage().nbytes():
        return None
    real = real_dtype(x.dtype)
    return (statistics if statistics.dtype is real else statistics.to(real)).contiguous()


def _deviations(handle: Activation, storage: SavedStorage, deviation: Deviation) -> Tensor:
    x, statistics = handle.held, norm_statistics(handle, storage) if deviation.operands else None
    spread = None if statistics is None else (deviation.known, statistics, deviation.epsilon)
    table = deviations(handle.device.engine, x, deviation.dims, spread)
    return usable(table.mul_(x.amin() < 0)) if deviation.signed_only else table


def attention_scale(handle: Activation, storage: SavedStorage, attention: Attention) -> Tensor:
    """The first of the op's saves to be encoded measures for all. Without q, k or v, values stay exact."""
    shared = storage.extras_of(handle).operands
    assert shared is not None
    if not shared.tables:
        x = handle.held
        qkv = [
            t for t in shared.tensors if t is not None and t.nbytes and t.dtype is x.dtype and not is_freed(t)
        ]
        if len(qkv) == 3 and all(t.ndim == x.ndim > 1 for t in qkv):
            factor = attention.factor or 1 / sqrt(qkv[0].shape[-1])
            shared.tables = attention_units(handle.device.engine, qkv, attention.tokens, factor)
            if attention.is_either:
                others = attention_units(handle.device.engine, qkv, attention.tokens - 1, factor)
                shared.tables = tuple(map(torch.minimum, shared.tables, others))
        else:
            shared.tables = (x.new_full((), LEAST_UNIT, dtype=real_dtype(x.dtype)),) * 3
        shared.tensors = []
    return shared.tables[attention.which]


def _measured(handle: Activation, storage: SavedStorage, measure: Measure) -> Tensor:
    scale = measure.scale
    if type(scale) is Attention:
        return attention_scale(handle, storage, scale)
    if type(scale) is Deviation:
        return _deviations(handle, storage, scale)
    assert type(scale) is Statistic
    if scale.name == "norm's slope":
        lines = storage.extras_of(handle).lines
        assert lines is not None
        return lines[UNITS]
    x, device = handle.held, handle.device
    return softmax_unit(device.engine, x, measure.dim, _READINGS[scale.name], device.tally)


def table_of(buffer: Buffer, storage: SavedStorage) -> Tensor | None:
    """A table that is nowhere above any consumer's scale. It has the buffer's `table_shape`, or one entry."""
    table = None
    for measure in buffer.measures:
        own = _measured(storage.handles[measure.member], storage, measure)
        own = own if measure.elementwise or not own.ndim else own.amin()
        table = own if table is None else torch.minimum(table, own)
    if table is not None and table.ndim and table.shape != buffer.table_shape:
        table = table.amin([dim for dim, size in enumerate(buffer.table_shape) if size == 1], keepdim=True)
    return table


def bound_for(buffer: Buffer, values: Values, choice: Choice) -> tuple[Bound, str]:
    """What the codec is told, and the report's name for the unit that the bound is in.

    A user's limit is the bound itself, but for the cap of a formula that is not linear.
    """
    multiple = min(choice.multiple, values.cap)
    ceiling = multiple * values.reach
    if choice.rel_error is not None:
        return (Scale.ABSOLUTE, 1.0, inf), "rel_error"
    if choice.abs_error is None:
        return (
            ((Scale.ABSOLUTE, multiple, inf), "σ")
            if buffer.measures
            else ((Scale.MAGNITUDE, multiple, ceiling), "")
        )
    limit = bounds.narrowed_number(choice.abs_error, real_dtype(buffer.dtype))
    if buffer.measures or values.linear:
        return (Scale.ABSOLUTE, limit, inf), ""
    return (Scale.MAGNITUDE, multiple, min(ceiling, limit)), ""


def limited(table: Tensor | None, values: Values, choice: Choice, bound: Bound, x: Tensor) -> Tensor | None:
    """The factors on the unit of `bound_for`."""
    if table is not None and values.reach < inf:
        table = table.clamp_max(values.reach)
    if choice.rel_error is None and (table is None or choice.abs_error is None):
        return table
    multiple = min(choice.multiple, values.cap)
    if choice.rel_error is None:
        assert table is not None
        return (table * multiple / bound[1]).clamp_max(1)
    limit = bounds.share_of_range(x, choice.rel_error)
    if table is not None:
        return torch.minimum(table * multiple, limit)
    return limit if values.linear else limit.clamp_max(multiple * x.abs().nanmean().clamp_max(values.reach))
