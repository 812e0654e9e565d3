"""The ops of a rewritten graph. The compiler cannot see into them, so no bound, seed or budget recompiles it.

A stream's size depends on the data, so it stays outside the graph. The graph passes a *token* in its place: a
tensor of one byte, whose storage owns the stream. So a stream lives for exactly as long as autograd keeps its
token, whether backward runs once, twice or never.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from comet import internals
from comet.capture.graph.tokens import held_by, token_for
from comet.capture.hooks import active_region
from comet.compiler.description import described_by
from comet.compiler.graph_call import GraphCall
from comet.internals import call_stack

_library = torch.library.Library("comet", "DEF")
OPS = torch.ops.comet


def _op(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def define(function: Callable[..., Any]) -> None:
        name = _library.define(schema, tags=(torch.Tag.flexible_layout,))
        _library.impl(name, internals.never_compiled(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"comet::{name}", fake, lib=_library)

    return define


def _token(shape: Sequence[int], device: torch.device) -> Tensor:
    """It has the tensor's shape, from which backward learns a dynamic one."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=torch.uint8, device=device)


@_op(
    "begin(Tensor[] weights, str description, Device device) -> Tensor", lambda *given: _token([1], given[-1])
)
def _begin(weights: list[Tensor], description: str, device: torch.device) -> Tensor:
    call = GraphCall(described_by(description), weights, active_region(), call_stack.frame_at(0))
    return token_for(call, _token([1], device))


@_op(
    "pack(Tensor call, int number, Tensor x, Tensor[] operands) -> Tensor",
    lambda call, number, x, operands: _token(x.shape, x.device),
)
def _pack(call: Tensor, number: int, x: Tensor, operands: list[Tensor]) -> Tensor:
    return token_for(held_by(call).pack(number, x, operands), _token(x.shape, x.device))


@_op(
    "end(Tensor call, SymInt[] sizes, Tensor[] pins) -> Tensor", lambda call, *rest: _token([1], call.device)
)
def _end(call: Tensor, sizes: list[int], pins: list[Tensor]) -> Tensor:
    return token_for(held_by(call).end(sizes), _token([1], call.device))


def _empty(token: Tensor, dtype: torch.dtype, order: list[int]) -> Tensor:
    return torch.empty_permuted(token.shape, order, dtype=dtype, device=token.device)


@_op("unpack(Tensor token, ScalarType dtype, int[] order) -> Tensor", _empty)
def _unpack(token: Tensor, dtype: torch.dtype, order: list[int]) -> Tensor:
    """Compiled code may overwrite the result, and counts on its strides and its alignment."""
    tensor, is_fresh = GraphCall.unpack(held_by(token))
    if is_fresh and not tensor.storage_offset() and tensor.permute(order).is_contiguous():
        return tensor
    return _empty(token, dtype, order).copy_(tensor)


# It returns nothing, so it claims to write to its token. Otherwise the compiler would remove it.
@_op("see(Tensor(a!) call, int layer, Tensor x, Tensor dy, bool is_flipped) -> ()", lambda *given: None)
def _see(call: Tensor, layer: int, x: Tensor, dy: Tensor, is_flipped: bool) -> None:
    held_by(call).see(layer, x.mT if is_flipped else x, dy)
