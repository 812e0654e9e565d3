"""Sees code select by value where autograd's graph shows nothing, as when a router dispatches with a one-hot
matrix. That takes a look at every call, which only a step that measures can afford.

It is no dispatch mode, since under those some ops save other tensors, which a checkpoint does not allow.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from comet import internals
from comet.capture.arguments import tensors_within

_MASKING = "__getitem__", "masked_select"  # their result's size follows from a mask's values
_PICKING = "amax", "amin", "aminmax", "gumbel_softmax"  # they choose among values, and return no index


def _plain_tensors(value: object) -> Iterator[Tensor]:
    return filter(internals.is_plain, tensors_within(value))


def _operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Without those that give only a shape, a dtype or a device."""
    if name.startswith("new_") or name.endswith("_like"):
        return iter(())
    return _plain_tensors(args[:1] if name == "to" or name.endswith("_as") else [*args, *kwargs.values()])


def _is_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


class SelectionMode(TorchFunctionMode):
    """Follows the values that come from an activation, through `detach` and `no_grad` too, and calls `found`
    when an index or a size is made of them.
    """

    def __init__(self, found: Callable[[], None]) -> None:
        super().__init__()
        self._found = found
        self._dependent: WeakSet[UntypedStorage] = WeakSet()

    @internals.never_compiled
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and (results := list(_plain_tensors(result))):
            name = getattr(func, "__name__", "")
            if operands := list(filter(self._depends, _operands(name, args, kwargs or {}))):
                self._dependent.update(tensor.untyped_storage() for tensor in results)
                is_masked = name in _MASKING and any(tensor.dtype is torch.bool for tensor in operands)
                if is_masked or name in _PICKING or any(map(_is_index, results)):
                    self._found()
        return result

    def _depends(self, tensor: Tensor) -> bool:
        is_activation = tensor.requires_grad and not internals.is_parameter(tensor)
        return is_activation or tensor.untyped_storage() in self._dependent
