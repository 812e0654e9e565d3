"""What takes the place of a derived tensor, and the check that its formula gives the tensor (invariant 9)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comet import internals
from comet.codec.layout import memory_order
from comet.codec.recipe import real_dtype
from comet.runtime.devices import Host
from comet.runtime.handle import Activation, Geometry, Perturbation, TensorLayout
from comet.runtime.stored import Copy, SharedCopies

# NaN and the infinities must be in the same places, so they are compared as three unlikely numbers.
_NOT_FINITE = 1013.0, 2029.0, -3037.0


class DerivedUse(NamedTuple):
    """How one save reads a derived storage."""

    view: Geometry | None  # None for the whole tensor
    is_gate: bool  # of the activation that made the tensor
    is_shared: bool  # with other saves
    keeps_origins: bool  # their decoded copies stay for their own consumers, which come next


def differs(computed: Tensor, original: Tensor, has_norm: bool) -> Tensor:
    """Whether any value is off by more than rounding. A norm's terms may cancel, so its rounding goes by the
    size of all the values.
    """
    tolerance = 4 * max(torch.finfo(original.dtype).eps, 2**-15 if has_norm else 0)
    floor: Tensor | float = torch.finfo(original.dtype).tiny
    order = memory_order(original.stride())
    pieces = 1 + min(original.nbytes >> 20, 7)  # so that the temporary tensors are small
    parts = [x.reshape(original.shape).permute(order).flatten().chunk(pieces) for x in (computed, original)]
    excesses, norms = [], []
    for ours, theirs in zip(*parts, strict=True):
        values = theirs.nan_to_num(*_NOT_FINITE)
        errors = ours.nan_to_num(*_NOT_FINITE).sub_(values).abs_()
        norms += [torch.linalg.vector_norm(values, dtype=real_dtype(values.dtype))] if has_norm else []
        excesses.append(errors.sub_(values.abs_(), alpha=tolerance).amax())
    if has_norm:
        floor = torch.linalg.vector_norm(torch.stack(norms)) * (tolerance / original.numel() ** 0.5)
    return torch.stack(excesses).amax() > floor


class Derived:
    """While a check is on its way to the host, it keeps the original, and the device chooses between the two.
    So the gradient does not depend on when the answer comes.
    """

    __slots__ = (
        "__weakref__",
        "_compute",
        "_device",
        "_gate",
        "_layout",
        "_shared",
        "copy",
        "original",
        "origins",
        "rehearsal",
        "watcher",
    )

    def __init__(
        self,
        compute: Callable[[Perturbation | None], Tensor],
        gate: Callable[[Perturbation | None], Tensor] | None,
        origins: list[Activation],
        layout: TensorLayout,
        device: Host,
        shared: SharedCopies,
    ) -> None:
        """A ReLU's gate is in the magnitudes of what `compute` gives. A leaky one's comes from `gate`."""
        self._gate, self.origins = gate, origins
        self._compute, self._layout, self._device, self._shared = compute, layout, device, shared
        self.copy: Copy | None = None
        self.original: tuple[Tensor, int, Tensor] | None = None  # with its version, and whether it differs
        self.watcher: Callable[[Tensor], None] | None = None  # sees what the user's backward pass gets
        self.rehearsal: Perturbation | None = None  # which gives the watcher the errors of origins that wait

    @property
    def is_exact(self) -> bool:
        return all(origin.is_exact for origin in self.origins)

    def load(self, reading: DerivedUse, perturbation: Perturbation | None) -> Tensor:
        (view, is_gate, is_shared, keeps_origins), shared, copy = reading, self._shared, self.copy
        if is_gate and self._gate is not None:
            self.copy = copy = None
            tensor = self._finished(self._gate(None))
            return tensor if view is None else tensor.as_strided(*view)
        if copy is not None and copy[1:] == (internals.version(copy[0]), perturbation):
            tensor = copy[0]
        else:
            if (outer := shared.keeps_origins) is None:
                shared.keeps_origins = keeps_origins
                if shared.holders:
                    shared.clear(spare_lasting=keeps_origins)
            try:
                if self.watcher and perturbation is None and self.rehearsal and self.rehearsal.multiples:
                    watcher, self.watcher = self.watcher, None
                    watcher(self._finished(self._compute(self.rehearsal)))
                tensor = self._compute(perturbation)
            finally:
                if outer is None:
                    shared.keeps_origins = None
            is_fresh = internals.viewed(tensor) is None and tensor.dtype is self._layout[2]
            if self.original or not (is_fresh and tensor.stride() == self._layout[1]):
                tensor = self._finished(tensor)
            if self.watcher is not None and perturbation is None:
                self.watcher(tensor)
            if (is_shared if outer is None else outer) and not is_gate:
                shared.keep(self, tensor, perturbation, keeps_origins)
        if is_gate:  # the ReLU made the tensor, so it is the last to read it
            self.copy = copy = None
            tensor = tensor.abs_() if internals.storage_users(tensor) == 1 else tensor.abs()
        return tensor if view is None else tensor.as_strided(*view)

    def _finished(self, tensor: Tensor) -> Tensor:
        shape, strides, dtype = self._layout
        tensor = tensor.reshape(shape) if tensor.shape != shape else tensor
        if (original := self.original) is not None:
            kept, version, is_wrong = original
            internals.check_version(kept, version)
            tensor = torch.where(self._device.hand_over(is_wrong), self._device.hand_over(kept), tensor)
        if tensor.stride() != strides or tensor.dtype is not dtype or tensor.storage_offset():
            tensor = tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
        return tensor
