"""Sees code select by value where autograd's graph shows nothing, as when a router dispatches with a one-hot
matrix. That takes a dispatch mode, which only a step that measures can afford.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from comet import internals
from comet.rules.ops import DECIDING


def _plain_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and internals.is_plain(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _plain_tensors(item)


class SelectionMode(internals.DispatchMode):
    """While `is_in_region()`, it follows the values that come from an activation, through `detach` and
    `no_grad` too, and calls `found` when an op decides by them.
    """

    supports_higher_order_operators = True

    def __init__(self, is_in_region: Callable[[], bool], found: Callable[[], None]) -> None:
        super().__init__()
        self._is_in_region, self._found = is_in_region, found
        self._dependent: WeakSet[UntypedStorage] = WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code would otherwise run eagerly under the mode."""
        return True

    @internals.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_in_region():
            return result
        operands = [x for x in _plain_tensors((args, list((kwargs or {}).values()))) if self._depends(x)]
        if operands:
            self._dependent.update(tensor.untyped_storage() for tensor in _plain_tensors(result))
            if func.__name__.removesuffix(".default") in DECIDING:
                self._found()
            elif func.__name__.startswith("_local_scalar_dense") and not operands[0].is_floating_point():
                self._found()  # Python branches on it, or takes it for a size
        return result

    def _depends(self, tensor: Tensor) -> bool:
        is_activation = tensor.requires_grad and not internals.is_parameter(tensor)
        return is_activation or tensor.untyped_storage() in self._dependent
