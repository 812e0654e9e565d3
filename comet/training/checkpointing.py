"""Runs a block under torch's checkpoint, so that computing it again sees what the first run saw and leaves no
trace. torch itself takes care of its own random state and of autocast.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from comet import internals
from comet.codec.statistics import is_freed
from comet.runtime.devices import Devices
from comet.training.snapshots import GENERATORS, TINY, snapshot, thin_out

_SMALL_BUFFER = 1 << 16  # bytes. The copy of a larger one is kept only if the block has changed the buffer.

_ATTENTION_BACKENDS = "flash", "mem_efficient", "math", "cudnn"

_Table = dict[str, Any]


def _put(table: _Table, entries: _Table) -> None:
    for name in set(table.keys()) - entries.keys():
        del table[name]
    for name, value in entries.items():
        table[name] = value


def _drop_if_equal(copies: _Table, name: str, is_equal: Tensor) -> None:
    if is_equal.item():
        del copies[name]


def _without_history(tensor: Tensor) -> Tensor:
    """A graph that held an earlier step's would keep all steps' graphs alive."""
    is_made = tensor.grad_fn is not None and internals.is_plain(tensor)
    return tensor.detach().requires_grad_() if is_made else tensor


def _switches() -> tuple[Any, ...]:
    """The state of the process that a block may read, and that torch's checkpoint does not keep."""
    backends = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_BACKENDS]
    return random.getstate(), np.random.get_state(), backends


def _set_switches(pythons: Any, numpys: Any, backends: list[bool]) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)
    for name, is_enabled in zip(_ATTENTION_BACKENDS, backends, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)


class _ModuleState:
    """A module's own attributes, hooks, buffers and parameters as they are before a call."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._attributes |= {name: self._attributes[name].copy() for name in internals.FORWARD_HOOKS}
        self._generators = {n: snapshot(x) for n, x in self._attributes.items() if isinstance(x, GENERATORS)}
        self._buffers: _Table = dict(internals.own_buffers(module).items())
        self._copies = {name: x.detach().clone() for name, x in self._buffers.items() if _is_plain(x)}
        # torch.func.functional_call puts others in their place for one call. FSDP sees to its own.
        self._parameters = {name: x for name, x in internals.own_parameters(module).items() if _is_plain(x)}
        self._versions: list[int] = []
        self.trained = [(x, x.requires_grad) for x in self._parameters.values() if x.is_leaf]

    def after_call(self, devices: Devices) -> None:
        """Batch norm's statistics, and whatever is written through `.data`, change without a new version."""
        self._versions = list(map(internals.version, self._parameters.values()))
        for name, value in self._attributes.items():
            if isinstance(value, Tensor) or (
                type(value) in (list, tuple, dict) and value is not vars(self._module).get(name)
            ):
                self._attributes[name] = snapshot(value, _without_history)
        for name, copy in list(self._copies.items()):
            buffer = self._buffers[name]
            if (
                copy.nbytes > _SMALL_BUFFER
                and buffer.shape == copy.shape
                and (device := devices.current(copy))
            ):
                is_equal = (buffer.detach() == copy).all()
                device.when_known(is_equal, copy.nbytes, partial(_drop_if_equal, self._copies, name))

    def tables(self) -> Iterator[tuple[_Table, _Table]]:
        """Each of the module's tables, with the entries that it had."""
        for parameter, version in zip(self._parameters.values(), self._versions, strict=True):
            internals.check_version(parameter, version)
        yield vars(self._module), self._attributes | snapshot(self._generators)
        if self._buffers:
            copies = {
                name: copy.clone().requires_grad_(self._buffers[name].requires_grad)
                for name, copy in list(self._copies.items())
            }
            yield internals.own_buffers(self._module), self._buffers | copies
        if self._parameters:
            parameters = internals.own_parameters(self._module)
            yield parameters, dict(parameters.items()) | self._parameters


def _is_plain(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return (
        tensor is not None and internals.is_plain(tensor) and not (is_freed(tensor) or tensor.is_inference())
    )


_CHANGES_ARGUMENT = (
    "recompute: a {} changes one of its arguments in place, other than the first, so it cannot be computed "
    "again. A cache of fixed size does that too. Train with use_cache=False, or leave the block out."
)


class _Input(int):
    """Stands for the checkpoint's input with this index."""


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Within plain containers."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, kind, replace) for item in value])
    if type(value) is dict:
        return {key: _replaced(item, kind, replace) for key, item in value.items()}
    return value


class _Rerun:
    """The function that torch's checkpoint calls, first in the forward pass and then in backward.

    The tensors among the arguments, in lists and dicts too, are the checkpoint's inputs, so that they are
    compressed. Those within other objects, such as a key-value cache, are kept as they are.
    """

    def __init__(self, block: nn.Module, call: Callable[..., Any], given: Any, devices: Devices) -> None:
        """`given` has the positional arguments and the keywords."""
        self.inputs: list[Tensor] = []
        self._call, self._devices, self._given, self._kind = call, devices, given, type(block).__name__
        self._held: list[tuple[ref[Tensor], int]] = []  # each with its version
        self._before = snapshot(_replaced(given, Tensor, self._take_input), self._hold)
        self._main = next((index for index, x in enumerate(self.inputs) if x.is_floating_point()), None)
        self._states, self._switches = list(map(_ModuleState, block.modules())), _switches()
        self.has_cache = False

    def _take_input(self, tensor: Tensor) -> _Input:
        self.inputs.append(tensor)
        return _Input(len(self.inputs) - 1)

    def _hold(self, tensor: Tensor) -> Tensor:
        if not _is_plain(tensor):
            return tensor
        if tensor.nbytes <= TINY:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        self._held.append((ref(held := _without_history(tensor)), internals.version(tensor)))
        return held

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The block or its caller may change the first input in place, or a counter."""
        return [
            x.clone() if index == self._main or (_is_plain(x) and x.nbytes <= TINY) else x
            for index, x in enumerate(tensors)
        ]

    def __call__(self, *tensors: Tensor) -> Any:
        if self._given is not None:
            return self._first_run([x for x in tensors if _is_plain(x)])
        for reference, version in self._held:
            if (tensor := reference()) is not None:
                internals.check_version(tensor, version)
        before = snapshot(self._before, lambda x: x.clone() if _is_plain(x) and x.nbytes <= TINY else x)
        args, kwargs = _replaced(before, _Input, self.copies(tensors).__getitem__)
        with self._as_before():
            return self._call(*args, **kwargs)

    def _first_run(self, saved: list[Tensor]) -> Any:
        (args, kwargs), self._given, self.inputs = self._given, None, []
        watched = [(x, internals.version(x)) for x in saved]
        watched += [(x, version) for reference, version in self._held if (x := reference()) is not None]
        result = self._call(*args, **kwargs)
        if any(internals.version(x) != version for x, version in watched):
            raise ValueError(_CHANGES_ARGUMENT.format(self._kind))
        pairs = zip([*self._before[0], *self._before[1].values()], [*args, *kwargs.values()], strict=True)
        objects = [
            (old, new)
            for old, new in pairs
            if type(new) not in (list, tuple, dict) and type(old) is type(new)
        ]
        self.has_cache = any([thin_out(old, new) for old, new in objects])  # noqa: C419
        for state in self._states:
            state.after_call(self._devices)
        return result

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        tables = [
            (table, old, dict(table.items())) for state in self._states for table, old in state.tables()
        ]
        toggled = [(x, was) for state in self._states for x, was in state.trained if x.requires_grad != was]
        switches = _switches()
        try:
            for table, old, _ in tables:
                _put(table, old)
            for parameter, was_trained in toggled:
                parameter.requires_grad_(was_trained)
            _set_switches(*self._switches)
            yield
        finally:
            _set_switches(*switches)
            for parameter, was_trained in toggled:
                parameter.requires_grad_(not was_trained)
            for table, _, now in tables:
                _put(table, now)


def checkpointed(
    block: nn.Module,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    devices: Devices,
) -> tuple[Any, bool]:
    """Returns the block's result, and whether it wrote to a cache among its arguments."""
    rerun = _Rerun(block, call, (args, kwargs), devices)
    return checkpoint(rerun, *rerun.copies(rerun.inputs), use_reentrant=False), rerun.has_cache
