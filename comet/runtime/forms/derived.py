"""What takes the place of a derived tensor, and the check that its formula gives the tensor (invariant 9)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comet import internals
from comet.capture.handle import Activation, Perturbation
from comet.capture.storage import Expression, Term
from comet.codec.layout import memory_order
from comet.codec.recipe import real_dtype
from comet.devices.host import Host
from comet.planning.actions import DerivedUse
from comet.planning.trace import Formula
from comet.runtime.forms.copies import Copy, SharedCopies

# NaN and the infinities must be in the same places, so they are compared as three unlikely numbers.
_NOT_FINITE = 1013.0, 2029.0, -3037.0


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
        if has_norm:
            norms.append(torch.linalg.vector_norm(values, dtype=real_dtype(values.dtype)))
        excesses.append(errors.sub_(values.abs_(), alpha=tolerance).amax())
    if has_norm:
        floor = torch.linalg.vector_norm(torch.stack(norms)) * (tolerance / original.numel() ** 0.5)
    return torch.stack(excesses).amax() > floor


class MisshapenError(Exception):
    """A formula's operands do not fit together, as the shards of DTensors may not."""


class Original(NamedTuple):
    tensor: Tensor
    version: int
    is_wrong: Tensor  # the formula's result differs from it


class Derived:
    """While a check is on its way to the host, it keeps the original, and the device chooses between the two.
    So the gradient does not depend on when the answer comes.
    """

    __slots__ = (
        "__weakref__",
        "_device",
        "_expression",
        "_formula",
        "_shared",
        "copy",
        "original",
        "rehearsal",
        "watcher",
    )

    def __init__(self, formula: Formula, expression: Expression, device: Host, shared: SharedCopies) -> None:
        self._formula, self._expression, self._device, self._shared = formula, expression, device, shared
        self.copy: Copy | None = None
        self.original: Original | None = None
        self.watcher: Callable[[Tensor], None] | None = None  # sees what the user's backward pass gets
        self.rehearsal: Perturbation | None = None  # which gives the watcher the errors of sources that wait

    @property
    def sources(self) -> list[Activation]:
        return self._expression.sources

    def is_exact(self, use: DerivedUse) -> bool:
        return all(source.is_exact for source in self.sources)

    def load(self, use: DerivedUse, perturbation: Perturbation | None) -> Tensor:
        shared, copy = self._shared, self.copy
        if copy is not None and copy[1:] == (internals.version(copy[0]), perturbation):
            tensor = copy[0]
        elif shared.keeps_sources is not None:  # it is the source of another tensor, which is being derived
            tensor = self._compute(perturbation)
            if shared.keeps_sources:
                shared.keep(self, tensor, perturbation, use.keeps_sources)
        else:
            if shared.holders:
                shared.clear(keep_sources=use.keeps_sources)
            shared.keeps_sources = use.keeps_sources
            try:
                tensor = self._compute(perturbation)
            finally:
                shared.keeps_sources = None
            if use.is_shared:
                shared.keep(self, tensor, perturbation, use.keeps_sources)
        return tensor if use.view is None else tensor.as_strided(*use.view)

    def evaluate(self, perturbation: Perturbation | None, term: Term | None = None) -> Tensor:
        """From the sources as they are now, which is exact until they have been encoded."""
        function, operands, arguments = term or self._expression.term
        values = []
        for operand in operands:
            if type(operand) is Activation:
                operand = operand.unpack(perturbation)
            elif type(operand) is tuple:
                operand = self.evaluate(perturbation, operand)
            elif self._device.is_gpu and type(operand) is Tensor:
                operand = self._device.hand_over(operand)
            values.append(operand)
        return function(*values, **arguments)

    def try_out(self) -> Tensor:
        try:
            return self.evaluate(None).reshape(self._formula.shape)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise MisshapenError from error

    def _compute(self, perturbation: Perturbation | None) -> Tensor:
        watcher = None if perturbation else self.watcher
        if watcher is not None and self.rehearsal is not None and self.rehearsal.multiples:
            watcher(self._as_saved(self.evaluate(self.rehearsal)))
            watcher = self.watcher = None
        tensor = self._as_saved(self.evaluate(perturbation))
        if watcher is not None:
            watcher(tensor)
        return tensor

    def _as_saved(self, tensor: Tensor) -> Tensor:
        """With the layout and the dtype that the saves are views of."""
        shape, strides, dtype = self._formula.shape, self._formula.strides, self._formula.dtype
        tensor = tensor if tensor.shape == shape else tensor.reshape(shape)
        if (original := self.original) is not None:
            internals.check_version(original.tensor, original.version)
            is_wrong, kept = map(self._device.hand_over, (original.is_wrong, original.tensor))
            tensor = torch.where(is_wrong, kept, tensor)
        if tensor.stride() != strides or tensor.dtype is not dtype or tensor.storage_offset():
            tensor = tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
        return tensor
