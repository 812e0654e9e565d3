"""Runs a segment of the backward pass by calling its nodes directly.

Autograd's engine is not involved, so no hook fires, no `.grad` changes, and no saved tensor is freed.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.internals import dynamo
from comet.measure.graph import Edge, Segment, edges_of
from comet.runtime.forms.encoded import Probabilities
from comet.runtime.forms.kept import Kept

T = TypeVar("T")

Inputs = dict[int, Tensor]
"""A node's gradients, by the index of its forward op's output."""

_LOG_SOFTMAX = internals.node_types(["LogSoftmaxBackward0"])


def _copy(saved: Tensor) -> Tensor:
    """Compiled code counts on its strides."""
    copy = saved.new_empty(0).set_(saved.untyped_storage().clone())
    return copy.as_strided(saved.shape, saved.stride(), saved.storage_offset())


def _call_function(node: Node, inputs: Inputs) -> Sequence[Tensor | None]:
    """A custom Function gets copies, since it may overwrite them, and zeros in place of missing gradients."""
    given = [
        inputs[index].clone() if index in inputs else torch.zeros(of.shape, dtype=of.dtype, device=of.device)
        for index, of in enumerate(internals.input_metadata(node))
    ]
    if dynamo.is_compiled(internals.function_of(node)):
        results = dynamo.rerun_compiled(node, given, _copy)
    else:
        results = node.apply(*given)  # type: ignore[attr-defined]
    results = results if isinstance(results, tuple) else (results,)
    # It returns one result for each argument, and has an edge for each tensor among them.
    needed = (result for result, wanted in zip(results, node.needs_input_grad, strict=False) if wanted)  # type: ignore[attr-defined]
    return [None if parent is None else next(needed, None) for parent, _ in node.next_functions]


def _call(node: Node, inputs: Inputs) -> Sequence[Tensor | None]:
    if internals.function_of(node):
        return _call_function(node, inputs)
    if type(node) in _LOG_SOFTMAX:
        stored = getattr(internals.saved_in(node, "result")[0], "stored", None)
        if isinstance(stored, Probabilities | Kept) and stored.shortcut is not None:
            return [stored.shortcut.input_gradient(node, inputs[0])]
    results = node(*map(inputs.get, range(len(internals.input_metadata(node)))))  # type: ignore[operator]
    return results if isinstance(results, tuple) else (results,)


def _conformed(gradient: Tensor, edge: Edge) -> Tensor:
    """As the engine does, it undoes a broadcast and a promotion."""
    expected = internals.input_metadata(edge.parent)[edge.input]
    if list(gradient.shape) != expected.shape:
        gradient = gradient.sum_to_size(expected.shape)
    return gradient.to(expected.device, expected.dtype)


def _to_parameter(gradient: Tensor, edge: Edge) -> Tensor | None:
    """Runs the views and casts on the way at once, so that no weight's gradient is kept."""
    while internals.leaf_of(edge.parent) is None:
        result, (edge,) = _call(edge.parent, {edge.input: gradient})[0], edges_of(edge.parent)
        if result is None:
            return None
        gradient = _conformed(result, edge)
    return gradient


def in_whole_pass(run: Callable[[], T]) -> T:
    """A node computes only the gradients that the running pass wants. So this runs within another pass, which
    wants them all.
    """
    results: list[T] = []
    with internals.without_dispatch_modes():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: results.append(run()))  # type: ignore[no-untyped-call]
    leaf.backward(retain_graph=True)  # type: ignore[no-untyped-call]
    return results.pop()


def rerun(
    segment: Segment,
    head: Inputs,
    take: Callable[[Tensor, Tensor], None],
    before: Callable[[Node, Inputs], None],
) -> dict[Node, Inputs]:
    """Returns the exits' gradients. take(parameter, gradient) gets each term of a parameter's gradient."""
    waiting = {next(iter(segment.nodes)): head}
    del head
    for node, edges in segment.nodes.items():
        if node not in waiting:
            continue
        before(node, waiting[node])
        results = list(_call(node, waiting.pop(node)))
        for edge in edges:
            gradient, results[edge.output] = results[edge.output], None
            if gradient is None:
                continue
            gradient = _conformed(gradient, edge)
            if edge.parameter is None:
                inputs = waiting.setdefault(edge.parent, {})
                inputs[edge.input] = inputs[edge.input] + gradient if edge.input in inputs else gradient
                del inputs
            elif (gradient := _to_parameter(gradient, edge)) is not None:
                take(edge.parameter, gradient)
            del gradient
    return waiting
