"""What custom autograd Functions need: rules for their saves, and tensors of their own in backward."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.handle import Activation, Handle
from comet.internals import dynamo
from comet.rules.kernels import WORDS, Kernel, Saved, check_attention, kernels_of, words_for

_MATCH = "_comet_kernel"  # an attribute of a Function's context, which is its node
_FACTORS = "softmax_scale", "sm_scale", "scale"  # the attributes in which contexts keep attention's
_REPLACED = Saved((), False)  # a parameter's cast, which has been dropped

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
            if not (isinstance(name, str) and name in WORDS):
                raise ValueError(
                    f"rules[{function.__name__}] has the name {name!r}, which is none of "
                    f"{', '.join(map(repr, WORDS))}"
                )
        if not check_attention(names):
            raise ValueError(
                f"rules[{function.__name__}] must name 'query', 'key' and 'value' once each, since "
                "attention's bounds are measured from the three together"
            )
    return {function: tuple(names) for function, names in (rules or {}).items()}


def check_count(function: type, names: Sequence[str], saved: int) -> None:
    if len(names) != saved:
        raise ValueError(
            f"rules[{function.__name__}] has {len(names)} names, but the Function saves {saved} tensors. "
            "Give one name for each argument of save_for_backward, in order."
        )


class Match(NamedTuple):
    """The row that fits what a node has saved."""

    kernel: Kernel
    words: tuple[str, ...]


def _described(saved: object) -> Saved | None:
    if isinstance(saved, Handle) and (saved := saved.tensor) is None:
        return _REPLACED
    if not isinstance(saved, Tensor):
        return None
    return Saved(tuple(saved.shape), saved.is_floating_point() and not internals.is_parameter(saved))


def match(node: Node, function: type, saved: Sequence[object]) -> Match | None:
    """Finds the node's row, while its handles still hold their tensors, and notes it on the node."""
    if not hasattr(node, _MATCH):
        described = tuple(map(_described, saved))
        rows = (row for row in kernels_of(function) if not row.when or getattr(node, row.when, False))
        fitting = (
            Match(row, words) for row in rows if (words := words_for(row.saves, described)) is not None
        )
        setattr(node, _MATCH, next(fitting, None))
    return match_of(node)


def match_of(node: Node | None) -> Match | None:
    """None unless `match` has found a row."""
    return getattr(node, _MATCH, None)


def attention_factor(node: Node) -> float | None:
    factors = (getattr(node, name, None) for name in _FACTORS)
    return next((float(factor) for factor in factors if isinstance(factor, int | float)), None)


def _is_parameter(saved: object) -> TypeGuard[Handle]:
    return type(saved) is Handle and isinstance(saved.tensor, nn.Parameter)


def _own(tensor: Tensor | None, is_written: bool) -> Tensor | None:
    """A derived tensor may be computed from this one after the kernel has run, as in a second backward."""
    is_shared = is_written and tensor is not None and internals.storage_users(tensor) > 1
    return tensor.clone() if is_shared and tensor is not None else tensor


def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    # A Function with `clear_saved_tensors_on_access` drops its handles as they are unpacked.
    handles = internals.saved_in(ctx, "tensors")
    unpacked = torch.autograd.function.BackwardCFunction.saved_tensors.__get__(ctx)  # type: ignore[attr-defined]
    writes = (found := match_of(ctx)) is not None and found.kernel.writes
    return tuple(
        handle.tensor if _is_parameter(handle) else _own(tensor, writes and type(handle) is Activation)
        for handle, tensor in zip(handles, unpacked, strict=True)
    )


_SAVED_TENSORS = property(_saved_tensors)


@lru_cache(maxsize=256)
def _overriding(context: type) -> type:
    """An attribute of the node itself could not override `saved_tensors`, which is a data descriptor."""
    return type(context.__name__, (context,), {"saved_tensors": _SAVED_TENSORS})


def override_saved_tensors(node: Node) -> bool:
    """Makes this node's `saved_tensors` give each saved parameter itself, as it does without hooks, and a
    kernel that writes into its tensors ones of its own. Returns whether the node needs either.

    Under any hooks autograd builds a new tensor, which lacks attributes such as Megatron's `main_grad`.
    """
    function = internals.function_of(node)
    if function is None or dynamo.is_compiled(function):
        return False
    writes = (found := match_of(node)) is not None and found.kernel.writes
    if not (writes or any(map(_is_parameter, internals.saved_in(node, "tensors")))):
        return False
    if vars(context := type(node)).get("saved_tensors") is not _SAVED_TENSORS:
        node.__class__ = _overriding(context)
    return True
