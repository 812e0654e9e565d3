"""What custom autograd Functions need: the user's rules for their saves, and their parameters' attributes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from comet import internals
from comet.rules.table import DECLARED
from comet.runtime.handle import Handle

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


def holds_parameter(saved: object) -> bool:
    return type(saved) is Handle and isinstance(saved.tensor, nn.Parameter)


def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    unpacked = torch.autograd.function.BackwardCFunction.saved_tensors.__get__(ctx)  # type: ignore[attr-defined]
    return tuple(
        handle.tensor if holds_parameter(handle) else tensor
        for handle, tensor in zip(internals.saved_in(ctx, "tensors"), unpacked, strict=True)
    )


def return_parameters(context: type) -> None:
    """Makes `ctx.saved_tensors` give each saved parameter itself, as it does without hooks.

    Under any hooks autograd builds a new tensor, which lacks attributes such as Megatron's `main_grad`.
    """
    if "saved_tensors" not in vars(context):
        context.saved_tensors = property(_saved_tensors)  # type: ignore[attr-defined]
