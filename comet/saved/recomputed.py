"""Tensors that are not stored, since one cheap op gives them again from another that is.

Those are the input of a smooth activation after a batch or group norm, and the output of one before a layer.
The graph does not show what was done under `no_grad` or through `.data`, so every value is checked.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from comet.codec.backend import engine_for
from comet.codec.layout import is_dense
from comet.codec.statistics import Norm, is_freed, norm_lines
from comet.saved import internals
from comet.saved.geometry import View
from comet.saved.handle import Disturbance, Handle, check_version
from comet.saved.needs import Values
from comet.saved.plans import site_of
from comet.saved.queues import Queue, Window
from comet.saved.rules import pointwise
from comet.saved.sites import Site
from comet.saved.waiting import Memory, Waiting

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "GeluBackward0": F.gelu,
    "SiluBackward0": F.silu,
    "MishBackward0": F.mish,
    "HardswishBackward0": F.hardswish,
}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Formula(NamedTuple):
    function: Callable[[Tensor], Tensor]  # of the origin, which it does not change
    need: Values  # of the origin
    misfits: Tensor  # all zero if the function gives the tensor
    nbytes: int = 0  # that the function holds


_Derivation = Callable[[Tensor, Tensor], _Formula | None]
"""From an origin and the tensor that should follow from it."""


def _after_norm(norm: Norm, queue: Queue, x: Tensor, z: Tensor) -> _Formula | None:
    if (lines := norm_lines(engine_for(z.device), x, z, norm)) is None:
        return None
    tables = lines.shifts, lines.scales

    def function(decoded: Tensor) -> Tensor:
        shifts, scales = map(queue.hand_over, tables)
        return torch.addcmul(shifts, decoded, scales, out=torch.empty_like(decoded))

    need = pointwise.AFTER_NORM._replace(units=lines.units)
    return _Formula(function, need, lines.misfits, lines.units.untyped_storage().nbytes())


def _after_activation(node: Node, z: Tensor, y: Tensor) -> _Formula | None:
    """`y` is a view of the output, which has the layout of a dense input."""
    alike = (z.dtype, z.device, z.nbytes) == (y.dtype, y.device, y.untyped_storage().nbytes())
    if not (alike and is_dense(z.shape, z.stride())) or is_freed(z):
        return None
    activation, view = _ACTIVATIONS[type(node).__name__], View.of(y)
    if approximate := internals.saved_argument(node, "approximate"):
        activation = partial(activation, approximate=approximate)

    def function(decoded: Tensor) -> Tensor:
        return view.onto(activation(decoded))

    bits = _BITS[y.element_size()]  # so that NaN equals itself
    return _Formula(function, pointwise.BEFORE_LAYER, (function(z).view(bits) != y.view(bits)).any()[None])


def _held_in(node: Node | None, slot: str) -> Handle | None:
    """The node's handle, if that still holds the values that it was given."""
    if node is None or slot not in internals.slots_of(type(node)):
        return None
    handle = next(iter(internals.saved_in(node, slot)), None)
    usable = isinstance(handle, Handle) and isinstance(handle.need, Values) and not handle.is_stale()
    return handle if usable else None


def follow(handle: Handle, base: Tensor) -> Node | None:
    """The activation that made `base`, if one did. Its input then waits until `handle`'s reader is known."""
    node = base.grad_fn
    if node is None or type(node).__name__ not in _ACTIVATIONS:
        return None
    for origin in internals.saved_in(node, "self"):
        if isinstance(origin, Handle):
            origin.follower = weakref.ref(handle)
    return node


def is_candidate(handle: Handle) -> bool:
    need = handle.need
    return need is pointwise.SMOOTH or (isinstance(need, Values) and need.terminal and need.linear)


class _Source:
    """Keeps the original until the host knows that the formula fits. Meanwhile the device chooses, so that
    the gradient does not depend on when the answer comes.
    """

    def __init__(self, handle: Handle, reader: Handle, formula: _Formula, queue: Queue) -> None:
        self.original: tuple[Tensor, int, Tensor] | None = handle.held, handle.version, formula.misfits
        self._reader, self._function, self._queue = reader, formula.function, queue

    def __call__(self, disturbance: Disturbance | None) -> Tensor:
        result = self._function(self._reader.unpack(disturbance))
        if (original := self.original) is None:
            return result
        tensor, version, misfits = original
        check_version(tensor, version)
        return torch.where(self._queue.hand_over(misfits).any(), self._queue.hand_over(tensor), result)


class Recomputer:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._refused: set[tuple[str, int]] = set()  # places where the check has failed

    def take(self, node: Node, handle: Handle, waiting: Waiting) -> Site | None:
        """If it can, makes a candidate that is its memory's sole reader a reader of its origin instead."""
        own = waiting.of(handle.held)
        if own is None or (found := self._origin(node, handle, own)) is None:
            return None
        origin, derive = found
        memory = waiting.of(origin.held)
        if handle.is_stale() or handle.place in self._refused or own.handles() != [handle]:
            return None
        if memory is None or memory.queue != own.queue:
            return None
        self._window.make_room(handle.held.nbytes)
        with own.queue.active():
            if (formula := derive(origin.held, handle.held)) is None:
                return None
            reader = Handle(origin.held)
            reader.place, reader.reader, reader.need = handle.place, handle.reader, formula.need
            memory.add(reader)
            waiting.drop(handle.held)
            return self._replace(handle, reader, formula, own.queue)

    def _origin(self, node: Node, handle: Handle, own: Memory) -> tuple[Handle, _Derivation] | None:
        if handle.need is not pointwise.SMOOTH:
            if own.activation is None or (origin := _held_in(own.activation, "self")) is None:
                return None
            return origin, partial(_after_activation, own.activation)
        before, output = node.next_functions[0]
        origin = None if output or internals.function_of(node) else _held_in(before, "input")
        if origin is None or not isinstance(origin.need, Values) or origin.need.norm is None:
            return None
        return origin, partial(_after_norm, origin.need.norm, own.queue)

    def _replace(self, handle: Handle, reader: Handle, formula: _Formula, queue: Queue) -> Site:
        site = site_of([handle], handle.held, handle.held.nbytes)
        source, nbytes = _Source(handle, reader, formula, queue), formula.nbytes
        reference = weakref.ref(source)  # backward may free it first

        def finish(misfits: Tensor) -> None:
            if any(misfits.tolist()):
                self._refused.add((site.module, site.occurrence))
                site.reason, site.stored_bytes = "it is not what the op before it returned", site.raw_bytes
                return
            site.form, site.stored_bytes = "computed again", nbytes
            if (alive := reference()) is not None:
                alive.original = None

        handle.replace(source)
        self._window.when_known(queue, formula.misfits, site.raw_bytes, finish)
        return site
