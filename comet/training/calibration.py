"""Runs the steps that settle a policy ahead of training, and undoes all else that they do."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from comet import internals
from comet.capture.graph.nodes import nodes_behind
from comet.internals import nn_module
from comet.training.steps import Steps


@contextmanager
def _random_state_kept(model: nn.Module) -> Iterator[None]:
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """A module may change a buffer in place, or put another in its place."""
    tables = [(table := nn_module.own_buffers(module), dict(table)) for module in model.modules()]
    kept = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)
        # Through `.data` no version changes, so a graph that has saved a buffer can still run backward.
        for buffer, values in kept:
            if buffer.layout is not torch.strided or buffer.shape != values.shape:
                buffer.data = values
            elif not torch.equal(buffer, values):  # an expanded one cannot be written to
                buffer.data.copy_(values)


class _Gradients:
    """Sets aside the `.grad` of each leaf that it is shown."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, tuple[Tensor | None, Tensor | None]] = {}

    def clear(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._kept:  # DistributedDataParallel writes to the buckets that these may view
                is_view = leaf.grad is not None and internals.viewed(leaf.grad) is not None
                self._kept[leaf] = leaf.grad, leaf.grad.clone() if is_view else None  # type: ignore[union-attr]
            leaf.grad = None

    def restore(self) -> None:
        for leaf, (gradient, values) in self._kept.items():
            leaf.grad = gradient if gradient is None or values is None else gradient.copy_(values)


def _loss_of(closure: Callable[[], Tensor], region: AbstractContextManager[object]) -> Tensor:
    with region:
        loss = closure()
    if not isinstance(loss, Tensor):
        raise TypeError(f"calibrate's closure must return the loss as a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"calibrate's closure must return a scalar loss, not one of shape {list(loss.shape)}"
        )
    if loss.grad_fn is None:
        raise ValueError("the loss that calibrate's closure returned has no gradient: was it detached?")
    return loss


def calibrate(
    steps: Steps, model: nn.Module, closure: Callable[[], Tensor], region: AbstractContextManager[object]
) -> None:
    """The number of runs depends on the policy's kind alone, so that all ranks make the same collectives."""
    if not callable(closure):
        raise TypeError(f"calibrate takes a function that returns the loss, not {type(closure).__name__}")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("the model has lazy modules that are not initialized: call it once before calibrate")
    gradients, count, parameters = _Gradients(), steps.count, list(model.parameters())
    steps.stop_measuring()
    steps.is_calibrating = True
    try:
        with _random_state_kept(model), _buffers_kept(model), torch.enable_grad():
            for run in steps.policy.calibration():
                gradients.clear(parameters)
                loss = _loss_of(closure, region)
                leaves = [x for x in map(internals.leaf_of, nodes_behind([loss.grad_fn])) if x is not None]
                gradients.clear(leaves)
                with nn_module.without_accumulation_hooks({*parameters, *leaves}):
                    loss.backward()
                if steps.count == count + run:
                    raise ValueError("calibrate's closure did not call the model that comet compresses")
    finally:
        gradients.restore()
        steps.count, steps.is_calibrating = count, False
