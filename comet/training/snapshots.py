"""Copies a checkpointed block's arguments, so that its second call sees them as its first did."""

import copy
import random
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet import internals

_DEPTH = 6
TINY = 1024  # bytes, as of a counter
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


def _parts(value: Any) -> dict[Any, Any]:
    """Of a container or a plain object, such as a key-value cache. Modules and functions have none."""
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if type(value) is dict:
        return value
    if callable(value) or isinstance(value, Tensor | Enum | ModuleType):
        return {}
    return getattr(value, "__dict__", {})


def snapshot(value: Any, convert: Callable[[Tensor], Tensor] | None = None, depth: int = _DEPTH) -> Any:
    """A copy of the containers, objects and random generators, which shares their tensors."""
    if isinstance(value, Tensor):
        return value if convert is None else convert(value)
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    if not depth or not ((parts := _parts(value)) or type(value) in (list, dict)):
        return value
    copies = {key: snapshot(part, convert, depth - 1) for key, part in parts.items()}
    if type(value) in (list, tuple):
        return type(value)(copies.values())
    if type(value) is dict:
        return copies
    vars(result := copy.copy(value)).update(copies)
    return result


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


def _is_same(copied: Tensor, tensor: Tensor) -> bool:
    """A snapshot may hold an alias of a tensor, or a copy of a tiny one."""
    if not internals.is_plain(tensor):
        return copied is tensor
    return copied.shape == tensor.shape and (tensor.nbytes <= TINY or copied.data_ptr() == tensor.data_ptr())


def thin_out(before: Any, now: Any, depth: int = _DEPTH) -> bool:
    """Returns whether a call has changed `now` since the snapshot `before`.

    A layer that has changed its own entry in a cache's list needs only the shapes of the other layers', so
    the snapshot lets go of those tensors. Reading their values raises.
    """
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return not _is_same(before, now)
    if before is now or isinstance(before, GENERATORS):
        return False
    old, new = _parts(before), _parts(now)
    if type(before) is not type(now) or not depth or not (old or type(before) in (list, dict)):
        return True
    same = [key for key in old if key in new and not thin_out(old[key], new[key], depth - 1)]
    has_changed = not len(same) == len(old) == len(new)
    if has_changed and type(before) is list:
        for index in same:
            if _parts(before[index]):
                before[index] = snapshot(before[index], _shape_only)
    return has_changed
