"""Copies containers and plain objects, so that a checkpointed block's second run finds them as its first did,
and changes only the copies.
"""

import copy
import random
from collections import deque
from collections.abc import Callable
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet import internals
from comet.capture.arguments import ATOMS, DEPTH, Attribute, parts_of

TINY = 1024  # bytes, as of a counter
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
CONTAINERS = dict, list, tuple, deque, set


def _rebuilt(value: Any, changed: dict[Any, Any]) -> Any:
    """A shallow copy with other parts. The class's own setters may refuse them, as a frozen one's do."""
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items) if changed else value
    try:
        result = copy.copy(value)
    except TypeError:  # it owns something that is not Python's, such as a file
        return value
    container: Any = next((kind for kind in CONTAINERS if isinstance(value, kind)), None)
    for key, part in changed.items() if result is not value else ():
        if type(key) is Attribute:
            object.__setattr__(result, key.name, part)
        else:
            container.__setitem__(result, key, part)
    return result


def snapshot(value: Any, convert: Callable[[Any], Any] = lambda x: x, copies_objects: bool = True) -> Any:
    """A copy of the containers, dataclasses, namespaces and random generators, and with `copies_objects` of
    all plain objects. It shares everything else.

    `convert` sees each part before it is copied, and may return something to take its place. What occurs
    twice in the original is one object in the copy too.
    """
    return _Copier(convert, copies_objects).copy(value, DEPTH)


class _Copier:
    def __init__(self, convert: Callable[[Any], Any], copies_objects: bool) -> None:
        self._convert, self._copies_objects = convert, copies_objects
        self._copies: dict[int, Any] = {}  # by the id of the original

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # where a cycle ends
            converted = self._convert(value)
            self._copies[id(value)] = self._copy_new(value, depth) if converted is value else converted
        return self._copies[id(value)]

    def _copy_new(self, value: Any, depth: int) -> Any:
        if isinstance(value, GENERATORS):
            return copy.deepcopy(value)
        if type(value) is list and ATOMS.issuperset(map(type, value)):  # a log may be very long
            return value.copy()
        is_container = isinstance(value, CONTAINERS)
        is_record = isinstance(value, SimpleNamespace) or is_dataclass(value)
        parts = parts_of(value) if depth and (is_container or is_record or self._copies_objects) else {}
        if not (parts or (depth and is_container)):
            return value
        copies = {key: self.copy(part, depth - 1) for key, part in parts.items() if type(part) not in ATOMS}
        return _rebuilt(value, {key: part for key, part in copies.items() if part is not parts[key]})


def _shape_only(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value


def _is_same(copied: Tensor, tensor: Tensor) -> bool:
    """A snapshot may hold an alias of a tensor, or a copy of a tiny one."""
    if not internals.is_plain(tensor):
        return copied is tensor
    return copied.shape == tensor.shape and (tensor.nbytes <= TINY or copied.data_ptr() == tensor.data_ptr())


def thin_out(before: Any, now: Any, depth: int = DEPTH) -> bool:
    """Returns whether a call has changed `now` since the snapshot `before`.

    A layer that has changed its own entry in a cache's list needs only the shapes of the other layers', so
    the snapshot lets go of those tensors. Reading their values raises.
    """
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return not _is_same(before, now)
    if before is now or isinstance(before, GENERATORS):
        return False
    old, new = parts_of(before), parts_of(now)
    if type(before) is not type(now) or not depth or not (old or isinstance(before, CONTAINERS)):
        return True
    same = [key for key in old if key in new and not thin_out(old[key], new[key], depth - 1)]
    has_changed = not len(same) == len(old) == len(new)
    if has_changed and type(before) is list:
        for index in same:
            if parts_of(before[index]):
                before[index] = snapshot(before[index], _shape_only)
    return has_changed
