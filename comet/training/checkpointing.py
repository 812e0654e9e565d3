"""Runs a block under torch's checkpoint, so that computing it again sees what the first run saw and leaves no
trace. torch itself takes care of its own random state and of autocast.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from comet import internals
from comet.codec.statistics import is_freed
from comet.runtime.devices import Devices
from comet.training.arguments import snapshot, thin_out

_SMALL_BUFFER = 1 << 16  # bytes. The copy of a larger one is kept only if the block has changed the buffer.

_Table = dict[str, Any]


def _put(table: _Table, entries: _Table) -> None:
    for name in set(table.keys()) - entries.keys():
        del table[name]
    for name, value in entries.items():
        table[name] = value


def _drop_if_equal(copies: _Table, name: str, is_equal: Tensor) -> None:
    if is_equal.item():
        del copies[name]


class _ModuleState:
    """A module's own attributes, buffers and parameters as they are before a call."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._buffers: _Table = dict(internals.own_buffers(module).items())
        self._copies = {name: x.detach().clone() for name, x in self._buffers.items() if _is_plain(x)}
        # torch.func.functional_call puts others in their place for one call. FSDP sees to its own.
        self._parameters = {name: x for name, x in internals.own_parameters(module).items() if _is_plain(x)}
        self._versions: list[int] = []

    def after_call(self, devices: Devices) -> None:
        """Batch norm's statistics, and whatever is written through `.data`, change without a new version."""
        self._versions = list(map(internals.version, self._parameters.values()))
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
        yield vars(self._module), self._attributes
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


class _Rerun:
    """The function that torch's checkpoint calls, first in the forward pass and then in backward."""

    def __init__(
        self, block: nn.Module, call: Callable[..., Any], given: dict[Any, Any], devices: Devices
    ) -> None:
        """`given` has the positional arguments by their index, and the others by their name."""
        self.places = [place for place, value in given.items() if isinstance(value, Tensor)]
        self.main = next((place for place in self.places if given[place].is_floating_point()), None)
        self._call, self._devices = call, devices
        self._given: dict[Any, Any] | None = given
        self._before = {
            place: None if place in self.places else snapshot(value) for place, value in given.items()
        }
        self._states = list(map(_ModuleState, block.modules()))
        self._random = random.getstate(), np.random.get_state()

    def __call__(self, *tensors: Tensor) -> Any:
        if (given := self._given) is not None:
            self._given = None
            result = self._run(given)
            for place in given.keys() - set(self.places):
                thin_out(self._before[place], given[place])
            for state in self._states:
                state.after_call(self._devices)
            return result
        given = snapshot(self._before) | dict(zip(self.places, tensors, strict=True))
        if self.main is not None:  # the block may write to it
            given[self.main] = given[self.main].clone()
        with self._as_before():
            return self._run(given)

    def _run(self, given: dict[Any, Any]) -> Any:
        args = [value for place, value in given.items() if isinstance(place, int)]
        return self._call(*args, **{place: value for place, value in given.items() if isinstance(place, str)})

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        tables = [
            (table, old, dict(table.items())) for state in self._states for table, old in state.tables()
        ]
        pythons, numpys = random.getstate(), np.random.get_state()
        try:
            for table, old, _ in tables:
                _put(table, old)
            random.setstate(self._random[0])
            np.random.set_state(self._random[1])
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)
            for table, _, now in tables:
                _put(table, now)


def checkpointed(
    block: nn.Module,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    devices: Devices,
) -> Any:
    """Tensors that are passed by keyword are the region's inputs too, so that they are compressed. What is
    saved of the first is a copy, since the block or its caller may change that in place.
    """
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    rerun = _Rerun(block, call, given, devices)
    inputs = [given[place].clone() if place == rerun.main else given[place] for place in rerun.places]
    return checkpoint(rerun, *inputs, use_reentrant=False)
