"""Finds the tensors in the arguments and results of a call, within containers and plain objects."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEPTH = 8  # levels that are looked into
ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device])
"""The types of values that cannot change."""


class Attribute(NamedTuple):
    """The key of a part that is no item."""

    name: str


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # the slot is empty
                    found[name] = slot.__get__(value)
    return found


def parts_of(value: Any) -> dict[Any, Any]:
    """Its items and attributes. Modules and functions have none, nor has an object whose copy would release
    what the original owns.
    """
    if callable(value) or isinstance(value, Tensor | Enum | ModuleType) or hasattr(type(value), "__del__"):
        return {}
    parts = dict(dict.items(value)) if isinstance(value, dict) else {}
    if isinstance(value, list | tuple | deque):
        parts = dict(enumerate(value))
    return parts | {Attribute(name): part for name, part in _attributes(value).items()}


def tensors_within(value: Any) -> Iterator[Tensor]:
    """The outermost first."""
    level, seen = [value], set[int]()
    for _ in range(DEPTH + 1):
        if not level:
            return
        fresh = {id(x): x for x in level if type(x) not in ATOMS and id(x) not in seen}
        seen.update(fresh)
        yield from (x for x in fresh.values() if isinstance(x, Tensor))
        level = [part for x in fresh.values() for part in parts_of(x).values()]
