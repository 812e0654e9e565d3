"""Finds a checkpoint's tensors that training divides by or takes a root of, and those that scale others."""

import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from comet.codec.recipe import FLOATS
from comet.files.tree import Keys, identity, leaves, name_of

_VARIANCE = re.compile(
    r"(running|moving|row|col)_var|variance|avg_sq|square_avg|second_moment", re.IGNORECASE
)
_OPTIMIZER = re.compile(r"(^|[._/-])opt(im\w*|_state\w*)?($|[._/-])", re.IGNORECASE)
_SCALE = re.compile(r"(scal(e|ing)|absmax|zero_point)[^./]*$|(^|[._/])(amax|scb|q?zeros|zp)$", re.IGNORECASE)
SMALL = 4096  # values, as rotary frequencies and noise schedules have at most


def is_small_or_scale(name: str, tensor: Tensor) -> bool:
    """Their values span many orders of size, and compressing them would save next to nothing."""
    return tensor.numel() <= SMALL or _SCALE.search(name) is not None


def _optimizers(tree: Any, keys: Keys = ()) -> Iterator[Keys]:
    """Where the state dicts of torch's optimizers lie. `leaves` has checked that the tree is finite."""
    if isinstance(tree, dict) and "param_groups" in tree:
        yield keys
    elif isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _optimizers(item, (*keys, key))


class Delicate(NamedTuple):
    """Tensors by their identity."""

    variances: set[Hashable]
    moments: set[Hashable]  # an optimizer's other state
    # Centred RMSprop takes the root of its second moment less the square of one of these.
    means: set[Hashable]


def find(tree: Any, file_name: str) -> Delicate:
    """An optimizer's state has no fixed names, so any tensor there without negative values is a variance."""
    tensors = [
        (keys, leaf) for keys, leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.dtype in FLOATS
    ]
    optimizers, found = set(_optimizers(tree)), Delicate(set(), set(), set())
    for keys, tensor in tensors:
        name = name_of(keys)
        is_state = any(keys[:depth] in optimizers for depth in range(len(keys)))
        is_state = is_state or bool(_OPTIMIZER.search(f"{file_name}/{name}"))
        if is_state and keys[-1:] == ("grad_avg",):
            found.means.add(identity(tensor))
        elif (is_state or _VARIANCE.search(name)) and tensor.numel() > 1 and not (tensor < 0).any():
            found.variances.add(identity(tensor))
        elif is_state:
            found.moments.add(identity(tensor))
    return found
