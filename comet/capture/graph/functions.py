"""What custom autograd Functions need: the user's rules for their saves, and their parameters' attributes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.handle import Handle
from comet.internals import dynamo
from comet.rules.table import DECLARED

FunctionRules = Mapping[type, Sequence[str]]


def checked_rules(rules: FunctionRules | None) -> dict[type, tuple[str, ...]]:
    if not isinstance(rules, Mapping | None):
        raise TypeError(f"rules must map custom Functions to tuples of names, not be {type(rules).__name__}")
    for function, names in (rules or {}).items():
        if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
            raise TypeError(f"the keys of rules are subclasses of torch.autograd.Function, not {function!r}")
        if not isinstance(names, tuple | list):
            raise TypeError(
                f"rules[{function.__name__}] must be a tuple with a name for each saved tensor, such as "
                f"('linear',), not {names!r}"
            )
        for name in names:
            if not (isinstance(name, str) and name in DECLARED):
                raise ValueError(
                    f"rules[{function.__name__}] has the name {name!r}, which is none of "
                    f"{', '.join(map(repr, DECLARED))}"
                )
    return {function: tuple(names) for function, names in (rules or {}).items()}


def check_count(function: type, names: Sequence[str], saved: int) -> None:
    if len(names) != saved:
        raise ValueError(
            f"rules[{function.__name__}] has {len(names)} names, but the Function saves {saved} tensors. "
            "Give one name for each argument of save_for_backward, in order."
        )


def _is_parameter(saved: object) -> TypeGuard[Handle]:
    return type(saved) is Handle and isinstance(saved.tensor, nn.Parameter)


def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    # A Function with `clear_saved_tensors_on_access` drops its handles as they are unpacked.
    handles = internals.saved_in(ctx, "tensors")
    unpacked = torch.autograd.function.BackwardCFunction.saved_tensors.__get__(ctx)  # type: ignore[attr-defined]
    return tuple(
        handle.tensor if _is_parameter(handle) else tensor
        for handle, tensor in zip(handles, unpacked, strict=True)
    )


_SAVED_TENSORS = property(_saved_tensors)


@lru_cache(maxsize=256)
def _returning_parameters(context: type) -> type:
    """An attribute of the node itself could not override `saved_tensors`, which is a data descriptor."""
    return type(context.__name__, (context,), {"saved_tensors": _SAVED_TENSORS})


def return_parameters(node: Node) -> bool:
    """Makes this node's `saved_tensors` give each saved parameter itself, as it does without hooks. Returns
    whether it is the node of a user's Function that has saved one.

    Under any hooks autograd builds a new tensor, which lacks attributes such as Megatron's `main_grad`.
    """
    function = internals.function_of(node)
    if function is None or dynamo.is_compiled(function):
        return False
    if not any(map(_is_parameter, internals.saved_in(node, "tensors"))):
        return False
    if vars(context := type(node)).get("saved_tensors") is not _SAVED_TENSORS:
        node.__class__ = _returning_parameters(context)
    return True
