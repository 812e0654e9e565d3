"""Prepares the native job of a buffer's stream, once for all steps and all layers that have such a buffer."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from comet import _native
from comet.codec.engine import native_job
from comet.codec.layout import WHOLE, Axis, Layout, is_dense
from comet.codec.mapping import Map, float_mapping, pooling_mapping
from comet.codec.recipe import Mode, Predictors, Recipe, Scale
from comet.codec.statistics import prepared_deviations
from comet.planning.actions import Buffer, How
from comet.rules.requirements import Attention, Deviation, Integers, Mask, Transform

_MAPS = {
    None: Map.NONE,
    Transform.LOGARITHM: Map.LOGARITHM,
    Transform.PROBABILITIES: Map.EXPONENTIAL,
    Transform.ATANH: Map.ATANH,
    Transform.LOGIT: Map.LOGIT,
}


def mapping_for(transform: Transform | None, dtype: torch.dtype, row: int = 0) -> _native.Mapping | None:
    return float_mapping(_MAPS[transform], dtype, row)


@dataclass(frozen=True, slots=True)
class Job:
    shape: tuple[int, ...]  # of the dense copy that decoding gives
    strides: tuple[int, ...]
    size: int
    dtype: torch.dtype
    has_gaps: bool  # the span must be copied before it is encoded
    is_lossy: bool
    transform: Transform | None
    deviation: Deviation | None  # a scale that the native call can measure itself
    recipe: Recipe  # without its bound and seed
    native: _native.PreparedJob
    sharers: int  # the consumers that may share one decoded copy


def _recipe(buffer: Buffer, thresholds: tuple[float, ...]) -> Recipe:
    if thresholds:
        return Recipe(Mode.GATE, thresholds=(thresholds[0], thresholds[1]), predictors=Predictors.NONE)
    if buffer.values is not None:
        return Recipe(buffer.values.mode)
    if isinstance(buffer.lossless, Mask):
        return Recipe(Mode.NEAREST, buffer.lossless.level, Scale.LATTICE, predictors=Predictors.NONE)
    return Recipe(Mode.INTEGER, predictors=Predictors.NONE | Predictors.LORENZO)


def _features(layout: Layout, attention: Attention) -> Axis:
    """Each feature of each head has a mean of its own, which in keys is often larger than their spread."""
    dims = range(1, len(layout.shape))
    heads_too = layout.axis([dim for dim in dims if dim != len(layout.shape) + attention.tokens])
    return heads_too or layout.axis(dims[-1:]) or WHOLE


def _own_deviation(buffer: Buffer, values_reach: float) -> Deviation | None:
    if len(buffer.measures) != 1 or not buffer.measures[0].elementwise or values_reach < math.inf:
        return None
    scale = buffer.measures[0].scale
    if not isinstance(scale, Deviation) or scale.signed_only:
        return None
    whole = tuple(1 if dim in scale.dims else size for dim, size in enumerate(buffer.span.shape))
    return scale if whole == buffer.table_shape else None


@lru_cache(maxsize=256)
def job_for(buffer: Buffer, thresholds: tuple[float, ...], plane: tuple[int, ...] = (), /) -> Job:
    """For the buffer's gate at these thresholds, or without any for its values. Max pooling's indices point
    into a `plane` of this size.
    """
    dtype = buffer.dtype
    span, values = buffer.span, None if thresholds else buffer.values
    layout, recipe = Layout.dense(span.shape, span.closed_up().strides), _recipe(buffer, thresholds)
    recipe.channels, recipe.lag = layout.channels(), layout.row_length(_native.MIN_LAG, _native.MAX_LAG)
    has_gaps, transform = not is_dense(span.shape, span.strides), values.transform if values else None
    deviation = native = None
    if values is not None:
        recipe.bound_axis = layout.axis_of(buffer.table_shape) or WHOLE
        if (attention := next((s for s in values.scales if isinstance(s, Attention)), None)) is not None:
            recipe.channels = _features(layout, attention)
        if not (has_gaps or transform) and (deviation := _own_deviation(buffer, values.reach)):
            sharing = span.shape[1] // deviation.groups if deviation.groups else 1
            native = prepared_deviations(
                layout, dtype, deviation.dims, deviation.known, sharing, deviation.epsilon
            )

    if plane and isinstance(buffer.lossless, Integers) and buffer.lossless.window:
        recipe.mapping = pooling_mapping(layout, buffer.lossless.window, plane)
    else:
        recipe.mapping = mapping_for(transform, dtype)
    sharers = sum(restore.shared for restore in buffer.restores)
    return Job(
        span.shape,
        layout.strides,
        span.size,
        dtype,
        has_gaps,
        values is not None,
        transform,
        deviation if native else None,
        recipe,
        _native.PreparedJob(native_job(recipe, span.size, dtype), native),
        sharers,
    )


def coded_table(job: Job, table: Tensor | None) -> Tensor | None:
    """A table of bounds, in the order in which the job's values are coded."""
    if table is None or not table.ndim:
        return table
    return Layout.dense(job.shape, job.strides).coded(table).contiguous()


@lru_cache(maxsize=256)
def direct_job(buffer: Buffer, /) -> Job | None:
    """The job of the one stream that serves all the buffer's consumers, if torch has nothing to do first."""
    streams, lossless = {restore.thresholds for restore in buffer.restores}, buffer.lossless
    if (
        len(streams) > 1
        or not buffer.as_saved
        or any(restore.how is How.SHAPE for restore in buffer.restores)
        or (buffer.values is not None and any(streams))
    ):
        return None
    job = job_for(buffer, next(iter(streams)))
    # These two need something of their saves: cross-entropy's shortcut, and the plane that indices point
    # into.
    needs_more = job.transform is Transform.PROBABILITIES or (
        isinstance(lossless, Integers) and lossless.window
    )
    if job.has_gaps or needs_more:
        return None
    if not buffer.measures or (job.deviation and buffer.measures[0].member == buffer.lead):
        return job
    is_scalar = (
        buffer.values is not None and buffer.values.reach == math.inf and set(buffer.table_shape) <= {1}
    )
    return job if is_scalar and not job.deviation else None
