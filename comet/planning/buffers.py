"""Lays out one storage as buffers, each stored once, at the tightest bound that any consumer needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from comet.codec.layout import Layout
from comet.codec.lines import line_shape
from comet.planning.actions import Buffer, How, Measure, Restore
from comet.planning.geometry import Geometry, Piece, View, split
from comet.planning.merge import DIFFERENT_FORMS, fitted, strictest
from comet.planning.sites import Form
from comet.planning.trace import Consumer
from comet.rules.reasons import Reason
from comet.rules.requirements import (
    Deviation,
    Exact,
    Gate,
    Integers,
    Mask,
    Requirement,
    Shape,
    Statistic,
    Values,
)

SMALL = 2048
"""Fewer values than this cost more in time and headers than they save."""

BROADCAST = 16
"""An operand with this many times fewer values than a result is a scale or a statistic."""

_TOO_SMALL, _CHANGED = Exact(Reason.SMALL), Exact(Reason.CHANGED)


@lru_cache(maxsize=256)
def lay_out(consumers: tuple[Consumer, ...], geometries: tuple[Geometry, ...]) -> tuple[Buffer, ...]:
    """The two arguments describe the storage's saves."""
    views = [View(tuple(shape), strides, offset) for shape, strides, offset in geometries]
    required = [fitted(c.requirement, view.shape, c.dtype) for c, view in zip(consumers, views, strict=True)]
    unread = [member for member, requirement in enumerate(required) if isinstance(requirement, Shape)]
    # A consumer with a scale comes first, so that the buffer takes its shape and its name.
    read = sorted(set(range(len(views))) - set(unread), key=lambda member: (_order(required[member]), member))
    names = tuple(dict.fromkeys(consumer.name for consumer in consumers))
    if _CHANGED in required or len({consumers[member].dtype for member in read}) > 1:
        return (Buffer(views[0], consumers[0].dtype, 0, names, (), exact=_CHANGED),)
    shapes = tuple(Restore(member, How.SHAPE, views[member].closed_up()) for member in unread)
    if not read:
        return (Buffer(views[0], consumers[0].dtype, 0, names, shapes, form=Form.NOTHING),)

    keep_strides = any(consumers[member].strided or _may_need_strides(required[member]) for member in read)
    first, *others = (
        _buffer(
            piece,
            {read[index]: piece.members[index] for index in sorted(piece.members)},
            consumers,
            required,
            views,
        )
        for piece in split(tuple(views[member] for member in read), keep_strides)
    )
    names = tuple(dict.fromkeys([*first.consumers, *(consumers[member].name for member in unread)]))
    return replace(first, consumers=names, restores=first.restores + shapes), *others


def _order(requirement: Requirement) -> int:
    return int(not requirement.scales) if isinstance(requirement, Values) else 2


def _may_need_strides(requirement: Requirement) -> bool:
    """Only the consumers that have a rule are known to take any strides."""
    return isinstance(requirement, Integers) or (isinstance(requirement, Values) and not requirement.known)


def _buffer(
    piece: Piece,
    members: Mapping[int, View],
    consumers: Sequence[Consumer],
    required: Sequence[Requirement],
    views: Sequence[View],
) -> Buffer:
    """`members` are the saves that read the piece, each as a view of its dense copy."""
    span, lead, own = piece.span, next(iter(members)), [required[member] for member in members]
    names = tuple(dict.fromkeys(consumers[member].name for member in members))
    dense = span.closed_up()
    kept = tuple(Restore(member, How.KEEP, view, view == dense) for member, view in members.items())
    buffer = Buffer(span, consumers[lead].dtype, lead, names, kept, views[lead] == span)

    lossy = {member: values for member in members if isinstance(values := required[member], Values)}
    lossless = next((r for r in own if isinstance(r, Mask | Integers)), None)
    exact = next((r for r in own if isinstance(r, Exact)), _TOO_SMALL if span.size < SMALL else None)
    if exact:
        return replace(buffer, exact=exact)
    if lossless:
        if isinstance(lossless, Integers) and not (buffer.as_saved and span.strides == dense.strides):
            lossless = Integers()
        restores = tuple(replace(restore, how=How.DECODE) for restore in kept)
        return replace(buffer, restores=restores, form=Form.LOSSLESS, lossless=lossless)
    if not lossy:
        return replace(buffer, restores=_restores(kept, None, consumers, required), form=Form.GATE)
    return _lossy(buffer, lossy, consumers, required, views)


def _lossy(
    buffer: Buffer,
    lossy: Mapping[int, Values],
    consumers: Sequence[Consumer],
    required: Sequence[Requirement],
    views: Sequence[View],
) -> Buffer:
    span, kept, own = buffer.span, buffer.restores, [required[restore.member] for restore in buffer.restores]
    merged = strictest(list(lossy.values()), any(isinstance(r, Gate) and r.zero_or_positive for r in own))
    if isinstance(merged, Exact):
        return replace(buffer, exact=merged)
    if merged.transform and all(views[m].footprint().size < span.size for m in lossy if lossy[m].transform):
        # The transform need not be defined for the rest of the values.
        return replace(buffer, exact=DIFFERENT_FORMS)
    measures, table_shape = _measures(lossy, views, span)
    return replace(
        buffer,
        restores=_restores(kept, merged, consumers, required),
        form=Form(merged.transform.value) if merged.transform else Form.VALUES,
        values=merged,
        measures=measures,
        table_shape=table_shape,
    )


def _restores(
    kept: Sequence[Restore],
    merged: Values | None,
    consumers: Sequence[Consumer],
    required: Sequence[Requirement],
) -> tuple[Restore, ...]:
    """A custom Function, or a consumer whose values are renormalised, may write to what it gets."""

    def restore_of(restore: Restore) -> Restore:
        own = required[restore.member]
        if isinstance(own, Values):
            shared = own.known and not (own.renormalise or own.kinks or consumers[restore.member].strided)
            dim = own.dim if own.renormalise else None
            return replace(restore, how=How.DECODE, shared=shared, renormalise=dim, thresholds=own.kinks)
        assert isinstance(own, Gate)
        if own.zero_or_positive and merged is not None and merged.transform is None:
            return replace(restore, how=How.NONZERO, shared=True)
        return replace(restore, how=How.GATE, thresholds=own.thresholds)

    return tuple(map(restore_of, kept))


def _measures(
    lossy: Mapping[int, Values], views: Sequence[View], span: View
) -> tuple[tuple[Measure, ...], tuple[int, ...]]:
    """The first scale's table gives the shape, as far as that runs along one axis of the span's memory."""
    one = (1,) * len(span.shape)
    shapes = {}
    for member, values in lossy.items():
        for scale in values.scales:
            shape = one
            if views[member] == span and isinstance(scale, Deviation):
                shape = tuple(1 if dim in scale.dims else size for dim, size in enumerate(span.shape))
            elif views[member] == span and scale == Statistic("norm's slope"):
                per_sample = any(
                    isinstance(s, Deviation) and s.groups for v in lossy.values() for s in v.scales
                )
                shape = line_shape(span.shape, span.strides, per_sample) or one
            shapes[member, scale] = shape
    first = table_shape = next(iter(shapes.values()), one)
    layout = Layout.dense(span.shape, span.closed_up().strides)
    while layout.axis_of(table_shape) is None:
        dim = next(dim for dim, size in enumerate(table_shape) if size > 1)
        table_shape = (*table_shape[:dim], 1, *table_shape[dim + 1 :])
    return tuple(
        Measure(m, scale, lossy[m].dim, shape == first != one) for (m, scale), shape in shapes.items()
    ), table_shape
