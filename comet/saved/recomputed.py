"""The input of a smooth activation that follows a batch or group norm. It is not stored: it is computed again
from the norm's own input, as a scale and a shift for each channel.

The graph does not show what was done under `no_grad` or through `.data`, so every value is checked.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet.codec.backend import engine_for
from comet.codec.statistics import Norm, norm_lines
from comet.saved import internals
from comet.saved.handle import Disturbance, Handle
from comet.saved.needs import Values
from comet.saved.plans import site_of
from comet.saved.queues import Queue, Window
from comet.saved.rules import pointwise
from comet.saved.sites import Site


class Origin(NamedTuple):
    x: Tensor  # the norm's input
    norm: Norm


class Recomputer:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._refused: set[tuple[str, int]] = set()  # places where the check has failed

    def origin(self, node: Node, handle: Handle) -> Origin | None:
        if handle.place in self._refused:
            return None
        before, output = node.next_functions[0]
        if before is None or output or "input" not in internals.slots_of(type(before)):
            return None
        for saved in internals.saved_in(before, "input"):
            if isinstance(saved, Handle) and isinstance(saved.need, Values) and saved.need.norm:
                return None if saved.is_stale() else Origin(saved.held, saved.need.norm)
        return None

    def replace(self, handle: Handle, origin: Origin, queue: Queue) -> tuple[Handle, Site] | None:
        """Returns a new reader of the norm's input. `handle` keeps its tensor until the check is in."""
        z = handle.held
        self._window.make_room(z.nbytes)
        if (lines := norm_lines(engine_for(z.device), origin.x, z, origin.norm)) is None:
            return None
        reader = Handle(origin.x)
        reader.place, reader.reader = handle.place, handle.reader
        reader.need = pointwise.AFTER_NORM._replace(units=lines.units)
        site, reference = site_of([handle], z, z.nbytes), weakref.ref(handle)

        def source(disturbance: Disturbance | None) -> Tensor:
            x, scales, shifts = reader.unpack(disturbance), *map(queue.hand_over, lines[:2])
            return torch.addcmul(shifts, x, scales, out=torch.empty_like(x))

        def finish(misfits: Tensor) -> None:
            alive = reference()
            if any(misfits.tolist()):
                self._refused.add((site.module, site.occurrence))
                site.reason, site.stored_bytes = "it is not what the norm before it returned", site.raw_bytes
                return
            site.form, site.stored_bytes = "computed again", lines.units.untyped_storage().nbytes()
            if alive is not None and not alive.is_stale():
                alive.replace(source)

        self._window.when_known(queue, lines.misfits, z.nbytes, finish)
        return reader, site
