"""Tensors that own a Python object, which a compiled graph can pass from forward to backward."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.internals import dynamo


@dataclass
class CompiledCall:
    """What the token of a whole call of a compiled graph owns."""

    side_effect: str  # an op of its backward graph that a probe must not run


def token_for(owned: object, token: Tensor) -> Tensor:
    """torch keeps a storage's Python object for as long as any tensor has that storage."""
    token.untyped_storage().comet = owned  # type: ignore[attr-defined]
    return token


def held_by(token: Tensor) -> Any:
    return token.untyped_storage().comet  # type: ignore[attr-defined]


def _is_token(tensor: object) -> bool:
    storage = internals.storage_of(tensor) if type(tensor) is Tensor else None
    return hasattr(storage, "comet")


def compiled_call_of(node: Node) -> CompiledCall | None:
    """None unless the node is that of a graph which comet has rewritten."""
    if not dynamo.is_compiled(internals.function_of(node)):
        return None
    owned = map(held_by, filter(_is_token, internals.saved_in(node, "tensors")))
    return next((each for each in owned if isinstance(each, CompiledCall)), None)
