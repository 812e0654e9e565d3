"""Repeats the backward pass from within the user's, and leaves no mark on it.

A probe quantizes some sites once more as they are unpacked. The gradient then moves by the noise that this
quantizer makes there, so nothing has to be stored more finely for it.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from comet import internals

Sketches = dict[Tensor, Tensor]
"""By parameter."""


def is_measurable(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.is_floating_point() and internals.is_plain(gradient)


@contextmanager
def gradient_hooks(
    parameters: Sequence[Tensor], hook: Callable[[Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """hook(parameter, gradient) sees each gradient of one backward pass, before it is added to `.grad`."""
    handles = [parameter.register_hook(partial(hook, parameter)) for parameter in parameters]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def harmless(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Undoes what a repeated backward pass does to `retain_grad` tensors and, by hooks, to generators.

    torch keeps no list of those tensors, but each is alive and so known to the garbage collector.
    """
    tensors = (o for o in gc.get_referrers(Tensor, *Tensor.__subclasses__()) if issubclass(type(o), Tensor))
    with internals.without_overrides():
        retained = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    gpus = {parameter.device.index for parameter in parameters if parameter.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for tensor, gradient in retained:
            tensor.grad = gradient


def repeat_backward(
    node: Node,
    gradients: Sequence[Tensor | None],
    parameters: Sequence[Tensor],
    sketch: Callable[[Tensor], Tensor],
) -> Sketches:
    """Each parameter's gradient is sketched as it appears and then dropped."""
    sketches: Sketches = {}

    def fold(parameter: Tensor, gradient: Tensor) -> Tensor | None:
        if not is_measurable(gradient):
            return None
        sketches[parameter] = sketch(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    given = [(index, gradient) for index, gradient in enumerate(gradients) if gradient is not None]
    edges = [GradientEdge(node, index) for index, _ in given]
    with gradient_hooks(parameters, fold):
        copies = [gradient.clone() for _, gradient in given]
        torch.autograd.grad(edges, parameters, copies, retain_graph=True, allow_unused=True)
    return sketches
