"""Decides what each save finally requires. No other module changes what a rule has said."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from comet.planning.trace import Consumer, Remarks, Save, consumer, is_held
from comet.rules.reasons import Reason
from comet.rules.requirements import Exact, Values


def consumer_of(save: Save, siblings: Sequence[Save], demands: Sequence[Values] = ()) -> Consumer:
    """`siblings` are all the saves of its storage. `demands` come from what is derived from it."""
    found, remarks = save.consumer or consumer("?", save.dtype, Exact(Reason.NOT_FOUND), True), save.remarks
    if save.is_changed:
        remarks = remarks._replace(reason=Reason.CHANGED)
    elif save.cuda_stream != siblings[0].cuda_stream:  # one would read what the other has yet to write
        remarks = remarks._replace(reason=Reason.TWO_STREAMS)
    elif remarks.is_safe and is_held(siblings):  # a loss may read what the model holds
        remarks = remarks._replace(is_safe=False)
    return final_consumer(found, remarks, tuple(demands))


@lru_cache(maxsize=1024)
def final_consumer(found: Consumer, remarks: Remarks, demands: tuple[Values, ...] = (), /) -> Consumer:
    required = found.requirement
    if remarks.reason is not None:
        required = Exact(remarks.reason)
    elif remarks.hazard is not None and isinstance(required, Values):
        required = Exact(remarks.hazard)
    elif isinstance(required, Values):
        required = required.if_safe if remarks.is_safe and required.if_safe else required
        for demand in demands:
            required = _tightened(required, demand)
    return consumer(found.name, found.dtype, required, found.strided)


def _tightened(own: Values, demand: Values) -> Values:
    cap = min(own.cap, demand.cap)
    return replace(
        own,
        start=min(own.start, demand.start, cap),
        cap=cap,
        scales=tuple(dict.fromkeys(own.scales + demand.scales)),
        terminal=own.terminal and demand.terminal,
        is_source=True,
    )
