"""Finds the tensors in the arguments and results of a module's call."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor


def tensors_in(value: object, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth and is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)], depth)
    elif depth and isinstance(value, torch.distributions.Distribution):
        yield from tensors_in(vars(value), depth)
