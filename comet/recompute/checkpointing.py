"""Runs a block under torch's checkpoint, and checks that its second run repeats the first.

The second run gets the first one's arguments and state, as far as they can be seen. No snapshot can catch all
that a block reads, so whatever is left shows in the check, and is an error that names the block.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError, checkpoint

from comet import internals
from comet.devices import Devices
from comet.recompute.block_arguments import Arguments
from comet.recompute.block_state import BlockState, has_values
from comet.recompute.samples import Samples
from comet.recompute.turns import Turns

_CHANGES_ARGUMENT = (
    "comet: block {!r} cannot be computed again, since a {} changes one of its arguments in place, other "
    "than the first. A cache of fixed size does that too. Train with use_cache=False, or leave the block out "
    "of `recompute`."
)
_DOES_NOT_REPEAT = (
    "comet: block {!r} did not repeat its forward pass when backward ran it again, so this step's gradient "
    "must not be used. Leave the block out of `recompute`, or pass it what it reads as an argument: a "
    "global, a closure or an object's setting may have changed in between, or it draws random numbers from a "
    "generator that it does not own or that another thread uses. If it only amplifies the error of its "
    "compressed input, list it in `exclude` too, which keeps that exact. In the second run, {}"
)
_LEFT_A_TENSOR = (
    "comet: block {!r} stores a tensor, such as an auxiliary loss, outside itself, and a loss has now used "
    "the one that it stored when backward ran it again. Return the tensor, keep it in a list or a dict of "
    "the block's own, or leave the block out of `recompute`."
)


class Checkpointer(NamedTuple):
    """What one compressor's blocks share."""

    devices: Devices
    turns: Turns

    def run(
        self, name: str, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, bool]:
        """Returns the block's result, and whether it wrote to a cache among its arguments."""
        runs = _Runs(self, name, block, call, (args, kwargs))
        return checkpoint(runs, *runs.arguments.pop_inputs(), use_reentrant=False), runs.has_cache


class _DoesNotRepeat(CheckpointError):
    """It names its block already."""


def _sampling(samples: Samples, unpack: Callable[[Callable[[Any], Tensor], Any], Tensor]) -> Any:
    """Hooks that lead to the checkpoint's own, and pass for them."""
    hooks = internals.active_hooks()
    assert hooks is not None

    @wraps(hooks.pack_hook)
    @internals.never_compiled
    def pack(tensor: Tensor) -> Any:
        samples.add(tensor)
        return hooks.pack_hook(tensor)

    return saved_tensors_hooks(pack, partial(unpack, hooks.unpack_hook))


class _Runs:
    """The function that torch's checkpoint calls, first in the forward pass and then in backward."""

    def __init__(
        self, shared: Checkpointer, name: str, block: nn.Module, call: Callable[..., Any], given: Any
    ) -> None:
        """`given` has the positional arguments and the keywords."""
        self.arguments, self._state = Arguments(*given), BlockState(block)
        self.has_cache = False
        self._devices, self._turns, self._thread = *shared, threading.get_ident()
        self._name, self._kind, self._call, self._given = name, type(block).__name__, call, given
        self._first: Samples | None = None
        self._second: Samples | None = None  # until it has been compared

    def __call__(self, *inputs: Tensor) -> Any:
        return self._first_run(inputs) if self._first is None else self._second_run(inputs)

    def _first_run(self, inputs: Sequence[Tensor]) -> Any:
        (args, kwargs), self._given = self._given, None
        watched = [(x, internals.version(x)) for x in inputs if has_values(x)] + self.arguments.held()
        self._first = Samples(inputs)
        with _sampling(self._first, self._unpack):
            result = self._call(*args, **kwargs)
        self._first.end()
        if any(internals.version(x) != version for x, version in watched):
            raise ValueError(_CHANGES_ARGUMENT.format(self._name, self._kind))
        self.has_cache = self.arguments.thin_out_caches()
        self._state.after_call(self._devices)
        return result

    def _second_run(self, inputs: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments.around(inputs)
        samples, leftovers = Samples(inputs, self._first), _Leftovers(self._name)
        try:
            with _sampling(samples, leftovers.unpack):
                return self._state.run(partial(self._call, *args, **kwargs))
        finally:  # torch ends the run with an exception once it has the last save
            self._second, leftovers.is_over = samples, True

    @internals.never_compiled
    def _unpack(self, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
        """Torch's hook runs the block again for the first save that backward reads."""
        with self._turns.taken_for(self._thread):
            try:
                tensor = unpack(packed)
            except (_DoesNotRepeat, torch.OutOfMemoryError):
                raise
            except Exception as error:
                cause = f"there was a {type(error).__name__}: {error}"
                raise _DoesNotRepeat(_DOES_NOT_REPEAT.format(self._name, cause)) from error
            finally:
                second, self._second = self._second, None
        if second is not None and (compared := second.compared()) is not None:
            _Verdict(self._name, self._devices, *compared).await_later()
        return tensor


class _Leftovers:
    """Backward takes only values from a second run. If it enters that run's graph, the block has left one of
    its tensors where a later loss has found it.
    """

    def __init__(self, name: str) -> None:
        self._name, self.is_over = name, False

    def unpack(self, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
        if self.is_over:
            raise _DoesNotRepeat(_LEFT_A_TENSOR.format(self._name))
        return unpack(packed)


class _Verdict:
    """A GPU's samples reach the host later, so the error may come only as the backward pass ends."""

    def __init__(self, name: str, devices: Devices, samples: Tensor, judge: Callable[[Tensor], str]) -> None:
        self._name, self._window, self._judge = name, devices.window, judge
        self._difference: str | None = None
        if (device := devices.current(samples)) is not None:
            device.when_known(samples, 0, self._take)
        else:
            self._take(samples.cpu())

    def _take(self, samples: Tensor) -> None:
        self._difference = self._judge(samples)

    def await_later(self) -> None:
        if self._difference is None and internals.backward_id() != -1:
            internals.after_backward(self._await)
        else:
            self._await()

    def _await(self) -> None:
        self._window.advance(until=lambda: self._difference is not None)
        if self._difference:
            raise _DoesNotRepeat(_DOES_NOT_REPEAT.format(self._name, f"{self._difference}."))
