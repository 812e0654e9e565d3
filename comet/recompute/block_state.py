"""What a checkpointed block may read besides its arguments, kept from its first run for its second.

torch's checkpoint takes care of its own random state and of autocast.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from comet import internals
from comet.capture.arguments import ATOMS
from comet.codec.statistics import is_freed
from comet.devices import Devices
from comet.internals import nn_module
from comet.recompute.snapshots import TINY, snapshot

_SMALL_BUFFER = 1 << 16  # bytes. The copy of a larger one is kept only if the block has changed the buffer.

_ATTENTION_BACKENDS = "flash", "mem_efficient", "math", "cudnn"

_Table = dict[str, Any]


def has_values(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Plain ones, with a version."""
    return (
        tensor is not None and internals.is_plain(tensor) and not (is_freed(tensor) or tensor.is_inference())
    )


def without_history(value: Any) -> Any:
    """A graph that held an earlier step's would keep all steps' graphs alive."""
    is_made = isinstance(value, Tensor) and value.grad_fn is not None and internals.is_plain(value)
    return value.detach().requires_grad_() if is_made else value


def _drop_if_equal(copies: _Table, name: str, is_equal: Tensor) -> None:
    if is_equal.item():
        del copies[name]


def _switches() -> tuple[Any, ...]:
    backends = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_BACKENDS]
    return random.getstate(), np.random.get_state(), backends


def _set_switches(pythons: Any, numpys: Any, backends: list[bool]) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)
    for name, is_enabled in zip(_ATTENTION_BACKENDS, backends, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)


def _attributes(module: nn.Module) -> _Table:
    """Without torch's tables, in which other threads may be placing comet's hooks and calls."""
    return {name: x for name, x in vars(module).copy().items() if name not in nn_module.MODULE_TABLES}


def _copied(tables: list[_Table], convert: Callable[[Any], Any]) -> list[_Table]:
    """An object such as a logger or a trainer may lead anywhere, so those are shared."""
    changing = [{name: x for name, x in table.items() if type(x) not in ATOMS} for table in tables]
    copies = snapshot(changing, convert, copies_objects=False)
    return [table | copy for table, copy in zip(tables, copies, strict=True)]


def _put(table: _Table, old: _Table, new: _Table) -> None:
    """Replaces the entries `old` by `new`, and leaves the table's others alone."""
    for name in old.keys() - new.keys():
        del table[name]
    for name, value in new.items():
        table[name] = value


class _ModuleState:
    """A module's own hooks, buffers and parameters as they are before a call."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._hooks = module, nn_module.users_forward_hooks(module)
        self._buffers: _Table = dict(nn_module.own_buffers(module).items())
        self._copies = {name: x.detach().clone() for name, x in self._buffers.items() if has_values(x)}
        # torch.func.functional_call puts others in their place for one call. FSDP sees to its own.
        self._parameters = {name: x for name, x in nn_module.own_parameters(module).items() if has_values(x)}
        self._versions: list[tuple[Tensor, int]] = []
        self._trained = [(x, x.requires_grad) for x in self._parameters.values() if x.is_leaf]

    def after_call(self, devices: Devices) -> None:
        """Batch norm's statistics, and whatever is written through `.data`, change without a new version."""
        self._versions = [(x, internals.version(x)) for x in self._parameters.values()]
        for name, copy in list(self._copies.items()):
            buffer = self._buffers[name]
            if (
                copy.nbytes > _SMALL_BUFFER
                and buffer.shape == copy.shape
                and (device := devices.current(copy))
            ):
                is_equal = (buffer.detach() == copy).all()
                device.when_known(is_equal, copy.nbytes, partial(_drop_if_equal, self._copies, name))

    def restore(self, attributes: _Table, undo: ExitStack) -> None:
        for parameter, version in self._versions:
            internals.check_version(parameter, version)
        module = self.module
        _swap(vars(module), partial(_attributes, module), attributes, undo)
        if self._hooks != nn_module.users_forward_hooks(module):
            undo.callback(vars(module).update, {name: vars(module)[name] for name in self._hooks})
            vars(module).update({name: hooks.copy() for name, hooks in self._hooks.items()})
        if self._buffers:
            copies = {
                name: copy.clone().requires_grad_(self._buffers[name].requires_grad)
                for name, copy in list(self._copies.items())
            }
            buffers = nn_module.own_buffers(module)
            _swap(buffers, lambda: dict(buffers.items()), self._buffers | copies, undo)
        if self._parameters:
            parameters = nn_module.own_parameters(module)
            _swap(
                parameters,
                lambda: dict(parameters.items()),
                dict(parameters.items()) | self._parameters,
                undo,
            )
        for parameter, was_trained in self._trained:
            if parameter.requires_grad != was_trained:
                undo.callback(parameter.requires_grad_(was_trained).requires_grad_, not was_trained)


def _swap(table: _Table, read: Callable[[], _Table], entries: _Table, undo: ExitStack) -> None:
    """Puts `entries` in the place of those that `read` gives, until `undo` closes."""
    now = read()
    undo.callback(lambda: _put(table, read(), now))
    _put(table, now, entries)


class BlockState:
    def __init__(self, block: nn.Module) -> None:
        self._states, self._switches = list(map(_ModuleState, block.modules())), _switches()
        self._versions: dict[int, int] = {}  # of the tensors among the attributes, by their ids
        self._attributes = _copied([_attributes(state.module) for state in self._states], self._hold)
        self._context = copy_context()

    def _hold(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.requires_grad or not has_values(value):
            return without_history(value)
        if value.nbytes <= TINY:
            return value.clone()
        self._versions[id(value)] = internals.version(value)
        return value

    def _lend(self, value: Any) -> Any:
        """The second run may write to a counter, or to whatever has been written to since the first began."""
        if not isinstance(value, Tensor) or value.requires_grad or not has_values(value):
            return value
        return value if self._versions.get(id(value)) == internals.version(value) else value.clone()

    def after_call(self, devices: Devices) -> None:
        for state in self._states:
            state.after_call(devices)

    def run(self, call: Callable[[], Any]) -> Any:
        """Calls it in the state that the first run found, and then puts the present state back."""
        with ExitStack() as undo:
            for state, attributes in zip(self._states, _copied(self._attributes, self._lend), strict=True):
                state.restore(attributes, undo)
            undo.callback(_set_switches, *_switches())
            _set_switches(*self._switches)
            return self._context.copy().run(call)
