"""Nested dicts, lists and tuples, and the names of their leaves."""

from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from torch import Size, Tensor

from comet.codec.compressed import Compressed
from comet.files.schema import MAX_DEPTH, MAX_ITEMS

Keys = tuple[Any, ...]
TENSORS = (Tensor, np.ndarray, Compressed)


def name_of(keys: Keys) -> str:
    return ".".join(map(str, keys))


def describe(keys: Keys) -> str:
    """An item's name, for a message."""
    if not keys:
        return "the data"
    name = name_of(keys)
    return repr(name if len(name) <= 200 else f"{name[:200]}...")


def decoded_bytes(leaf: "Tensor | np.ndarray[Any, Any] | Compressed") -> int:
    return leaf.nbytes if isinstance(leaf, np.ndarray) else leaf.shape.numel() * leaf.dtype.itemsize


def identity(leaf: object) -> Hashable:
    """Equal for tied weights, which a state dict holds as two objects. Valid while the leaf lives."""
    if isinstance(leaf, Tensor) and leaf.numel():
        flags = leaf.is_conj(), leaf.is_neg()
        return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), flags
    return id(leaf)


def namespace_of(attributes: dict[Any, Any]) -> Namespace:
    namespace = Namespace()
    vars(namespace).update(attributes)
    return namespace


def leaves(tree: Any) -> Iterator[tuple[Keys, Any]]:
    """Each leaf, with the keys that lead to it. Stops at a cycle, or at lists shared beyond all measure."""
    pending: list[Iterator[tuple[Any, Any]]] = [iter([(None, tree)])]
    keys: list[Any] = [None]
    items = 0
    while pending:
        for keys[-1], item in pending[-1]:
            items += 1
            if items > MAX_ITEMS:
                raise ValueError(f"the data has more than {MAX_ITEMS} items, which is the limit")
            item = vars(item) if isinstance(item, Namespace) else item
            if isinstance(item, dict | list | tuple):
                if len(pending) > MAX_DEPTH:
                    raise ValueError(f"the data contains itself, or is nested past the limit of {MAX_DEPTH}")
                pending.append(iter(item.items()) if isinstance(item, dict) else enumerate(item))
                keys.append(None)
                break
            yield tuple(keys[1:]), item
        else:
            pending.pop()
            keys.pop()


def map_tensors(tree: Any, convert: Callable[[Keys, Any], Any]) -> Any:
    """The tree with its tensors converted. Tied ones are converted once, and stay tied."""
    done: dict[Hashable, Any] = {}
    for keys, leaf in leaves(tree):
        if isinstance(leaf, TENSORS) and identity(leaf) not in done:
            done[identity(leaf)] = convert(keys, leaf)

    def rebuild(item: Any) -> Any:
        if isinstance(item, Namespace):
            return namespace_of(rebuild(vars(item)))
        if isinstance(item, OrderedDict):
            ordered = OrderedDict((key, rebuild(value)) for key, value in item.items())
            if hasattr(item, "_metadata"):
                ordered._metadata = item._metadata  # type: ignore[attr-defined]
            return ordered
        if isinstance(item, dict):
            plain = {key: rebuild(value) for key, value in item.items()}
            return Counter(plain) if isinstance(item, Counter) else plain
        if isinstance(item, list | tuple) and not isinstance(item, Size):
            return (list if isinstance(item, list) else tuple)(map(rebuild, item))
        return done[identity(item)] if isinstance(item, TENSORS) else item

    return rebuild(tree)


def flatten(tree: Any, suffix: str, default_name: str) -> dict[str, Any]:
    """The tensors by name, for a format that holds nothing else."""
    named: dict[str, Any] = {}
    for keys, leaf in leaves(tree):
        name = name_of(keys) if keys else default_name
        if not isinstance(leaf, TENSORS):
            raise ValueError(
                f"{describe(keys)} is of type {type(leaf).__name__}, and a {suffix} file holds only tensors: "
                "write a .pt file"
            )
        if name in named:
            raise ValueError(f"two tensors would be named {name!r} in a {suffix} file: write a .pt file")
        named[name] = leaf
    return named
