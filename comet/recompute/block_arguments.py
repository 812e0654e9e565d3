"""Takes a checkpointed block's arguments apart into tensors and the rest, and puts them together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard
from weakref import ref

from torch import Tensor

from comet import internals
from comet.planning.geometry import with_strides
from comet.recompute.block_state import has_values, without_history
from comet.recompute.snapshots import CONTAINERS, TINY, snapshot, thin_out


class _Input(NamedTuple):
    """Stands for the checkpoint's input with this index."""

    number: int


def _is_cache(value: object) -> bool:
    """Such as the key-value caches of transformers."""
    return not isinstance(value, CONTAINERS) and any(
        k.__name__.endswith("Cache") for k in type(value).__mro__
    )


def _is_tiny(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and has_values(value) and value.nbytes <= TINY


class Arguments:
    """A checkpointed block's, as they are before its first run.

    Their tensors are the checkpoint's inputs, wherever they lie, so that they are compressed and counted.
    Only those of a cache are held as they are, since every layer would otherwise restore every other's.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs: list[Tensor] = []
        self._held: list[tuple[ref[Tensor], int]] = []  # each with its version
        self._caches: list[tuple[Any, Any]] = []  # each one's snapshot, and itself
        self._before = snapshot((args, kwargs), self._take)
        self._strides = [x.stride() if has_values(x) else None for x in self._inputs]
        direct = {id(value) for value in (*args, *kwargs.values())}
        floats = [index for index, x in enumerate(self._inputs) if x.is_floating_point()]
        self._main = min(floats, key=lambda index: id(self._inputs[index]) not in direct, default=None)

    def _take(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_inference():
            self._inputs.append(value)
            return _Input(len(self._inputs) - 1)
        if _is_cache(value):
            self._caches.append((snapshot(value, self._hold), value))
            return self._caches[-1][0]
        return value

    def _hold(self, value: Any) -> Any:
        if _is_tiny(value):
            return value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, Tensor) and has_values(value):
            value = without_history(value)
            self._held.append((ref(value), internals.version(value)))
        return value

    def _copies(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The block or its caller may change the first input in place, or a counter."""
        return [x.clone() if index == self._main or _is_tiny(x) else x for index, x in enumerate(inputs)]

    def pop_inputs(self) -> list[Tensor]:
        """For the checkpoint to save. Nothing else may hold them, or they could not be compressed."""
        inputs, self._inputs = self._inputs, []
        return self._copies(inputs)

    def held(self) -> list[tuple[Tensor, int]]:
        return [(x, version) for reference, version in self._held if (x := reference()) is not None]

    def thin_out_caches(self) -> bool:
        """After the first run. Returns whether that has written to one."""
        caches, self._caches = self._caches, []
        return any([thin_out(before, now) for before, now in caches])  # noqa: C419

    def around(self, inputs: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments for a second run, with what the checkpoint has restored."""
        for tensor, version in self.held():
            internals.check_version(tensor, version)
        copies = list(map(with_strides, self._copies(inputs), self._strides))

        def fill(value: Any) -> Any:
            if type(value) is _Input:
                return copies[value.number]
            return value.clone() if _is_tiny(value) else value

        return snapshot(self._before, fill)  # type: ignore[no-any-return]
