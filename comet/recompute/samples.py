"""Compares what a checkpointed block saves in its two runs, by a sample and the size of each tensor.

Those tensors are all that backward reads of the second run, so the gradient is right if they are the same.
The block's result would show less: its input may dominate it, and the second run stops before it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from comet import internals
from comet.codec.recipe import FLOATS
from comet.codec.statistics import is_freed
from comet.internals import call_stack
from comet.measure.closed_forms import length

# A sample has one value for so many of the input's, within limits. No budget counts it, so it must be small.
_ONE_IN, _FEWEST, _MOST = 256, 128, 1024
_GOLDEN = (5**0.5 - 1) / 2
_BITS = 24  # of a fraction, so that its product with any size fits an int64
_INDICES = torch.int32, torch.int64
_SAMPLED = frozenset([*FLOATS, *_INDICES, torch.bool, torch.uint8, torch.int8, torch.int16])
_RRELU = frozenset(["rrelu", "rrelu_"])
_SEEDS = 2  # integers. Attention kernels save so many for dropout, and leave them unwritten without it.


class _Tolerance(NamedTuple):
    error: float  # of a value, relative to its tensor's root mean square
    share: float  # of the values, which may be further off than that


# While nothing has differed, a kernel can differ only by the order of its sums, and a few gates with it.
_CLOSE = _Tolerance(2**-10, 1 / 64)
_ROUNDINGS = 4  # units in the last place of the coarsest dtype, if that is more than the close tolerance
# A compressed input is off by under 1%, which flips some gates and some rows of a sharp softmax. Dropout
# with p = 0.1 and another mask changes 18% of the values.
_LOOSE = _Tolerance(1 / 4, 1 / 8)
_GROWTH = 4  # times an earlier tensor's error, which a later one may have inherited
# Times the root mean square of a normal error, which all but 5% of its values are within.
_ABSOLUTE_GROWTH = 2
# A small error moves a median's index, but a new permutation moves nearly all.
_MOVED_INDICES = 3 / 4


def _is_compared(saved: Tensor) -> bool:
    """RReLU saves the tensor for its noise before it writes it."""
    caller: FrameType | None = call_stack.frame_at(0)
    while caller is not None and caller.f_globals.get("__package__") == __package__:  # comet's hooks
        caller = caller.f_back
    return saved.requires_grad or caller is None or _RRELU.isdisjoint(caller.f_code.co_names)


def _spread(count: int, size: int, device: torch.device) -> Tensor:
    """So many places among `size`. Multiples of the golden ratio fall evenly on rows and columns alike."""
    fractions = torch.arange(count, device=device).mul_(int(_GOLDEN * 2**_BITS)).bitwise_and_(2**_BITS - 1)
    return fractions.mul_(size).bitwise_right_shift_(_BITS)


def _values_of(tensor: Tensor) -> Tensor | None:
    """None if it has none to compare."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
        return None
    values = tensor.detach()
    if not internals.is_plain(values) or is_freed(values) or not values.numel():
        return None
    if values.is_complex():
        return torch.view_as_real(values)
    return values if values.dtype in _SAMPLED else None


class _Row(NamedTuple):
    """What is known of a sample besides its values."""

    number: int  # of the save, or below 0 for an input
    size: int
    is_index: bool
    is_statistic: bool  # such as a norm's mean, which may cancel to nothing while its error does not
    may_be_unwritten: bool  # as a kernel's seeds and its workspace of bytes are


class Samples:
    """Of one run."""

    def __init__(self, inputs: Sequence[Tensor], first: "Samples | None" = None) -> None:
        """A second run samples the same saves as the `first`."""
        self._taken: dict[int, tuple[Tensor, _Row]] = {}
        self._first, self._saves = first, 0
        self._largest = max([x.numel() for x in inputs if x.is_floating_point()], default=0)
        self._count = min(max(self._largest // _ONE_IN, _FEWEST), _MOST)
        self._places: dict[tuple[int, torch.device], Tensor] = {}  # by a tensor's size
        self._constants: dict[int, StorageWeakRef] = {}  # the small or integer saves that no node leads to
        # A length shows a large change in a few values, and an error that an input's sample misses.
        self._lengths: dict[int, Tensor] = {}
        for number, x in enumerate(inputs, -len(inputs)):
            if x.is_floating_point():
                self._take(number, x)

    def add(self, saved: Tensor) -> None:
        self._saves += 1
        if self._saves in self._first._taken if self._first else _is_compared(saved):
            self._take(self._saves, saved)

    def _take(self, number: int, tensor: Tensor) -> None:
        with internals.without_overrides(), internals.without_dispatch_modes():
            if (values := _values_of(tensor)) is None:
                return
            size, device = values.numel(), values.device
            if (places := self._places.get((size, device))) is None:
                places = self._places[size, device] = _spread(self._count, size, device)
            is_statistic = size < (self._count if tensor.requires_grad else self._largest)
            is_seed = values.dtype in _INDICES and size <= _SEEDS
            is_index = values.dtype in _INDICES and not is_seed
            row = _Row(number, size, is_index, is_statistic, is_seed or values.dtype is torch.uint8)
            self._taken[number] = values.take(places), row
            if (is_statistic or row.may_be_unwritten) and internals.base_of(tensor).grad_fn is None:
                self._constants[number] = StorageWeakRef(values.untyped_storage())
            if values.is_floating_point() and not internals.is_parameter(tensor):
                self._lengths[number] = length(values)

    def end(self) -> None:
        """Of a first run. A constant that outlives it is a setting or a parameter, and no kernel's own."""
        for number, (sample, row) in list(self._taken.items()):
            if number in self._constants and not self._constants[number].expired():
                self._taken[number] = sample, row._replace(is_statistic=False)
            elif row.may_be_unwritten:
                del self._taken[number]
        self._places, self._constants = {}, {}

    def compared(self) -> tuple[Tensor, Callable[[Tensor], str]] | None:
        """Of a second run: both runs' samples, and a function that takes a host copy of those and says how
        they differ. None if there is nothing to compare.
        """
        first = self._first
        assert first is not None
        rows = [row for number, (_, row) in first._taken.items() if number in self._taken]
        if not rows or rows[-1].number < 0:
            return None
        parts = [run._taken[row.number][0] for run in (first, self) for row in rows]
        whole = [row.number for row in rows if row.number in first._lengths and row.number in self._lengths]
        parts += [run._lengths[number].view(1) for number in whole for run in (first, self)]
        device = next((part.device for part in parts if part.is_cuda), parts[0].device)
        with torch.autocast(device.type, enabled=False):
            joined = torch.cat([part.to(device, non_blocking=True) for part in parts]).float()
        coarsest = max([torch.finfo(part.dtype).eps for part in parts if part.is_floating_point()], default=0)
        close = _CLOSE._replace(error=max(_CLOSE.error, _ROUNDINGS * coarsest))
        return joined, partial(_difference, rows, whole, self._count, close)


def _difference(rows: list[_Row], whole: list[int], count: int, close: _Tolerance, joined: Tensor) -> str:
    """Empty if the runs agree. A tensor is compared closely if nothing before it has differed at all.
    `whole` has the numbers of those whose lengths follow the samples.
    """
    flat, pairs = np.split(joined.double().numpy(), [2 * len(rows) * count])
    values, lengths = flat.reshape(2, len(rows), count), dict(zip(whole, pairs.reshape(-1, 2), strict=True))
    # An overflow is for GradScaler to see, and a compressed input may overflow elsewhere.
    values = np.where(np.isfinite(values).all(0), values, 0)
    errors = np.abs(values[0] - values[1])
    sizes, means = np.sqrt(np.square(values).mean(2)).max(0), np.sqrt(np.square(errors).mean(1))
    scales = np.where([row.is_statistic for row in rows], np.maximum.accumulate(sizes), sizes)
    is_exact = all(np.array_equal(a, b, equal_nan=True) for number, (a, b) in lengths.items() if number < 0)
    inherited = 0.0  # the relative error that earlier tensors account for
    worst = largest = 0.0
    for row, error, mean, scale in zip(rows, errors, means, scales, strict=True):
        tolerance, tensor = close if is_exact else _LOOSE, f"the tensor that it saves as number {row.number}"
        if row.number in lengths and np.isfinite(both := lengths[row.number] / row.size**0.5).all():
            largest = max(largest, *both)  # the few values that pass a ReLU may be the input's error alone
            if row.number > 0 and np.ptp(both) > largest * (max(tolerance) + inherited):
                return f"the root mean square of {tensor} is {both[1]:.3g}, and no longer {both[0]:.3g}"
        if row.is_index:
            share, most = np.mean(error > 0), close.share if is_exact else _MOVED_INDICES
        else:
            share, most = np.mean(error > scale * (tolerance.error + inherited)), tolerance.share
            worst = max(worst, mean / (scale or 1))
            # A sine or an exponential turns the absolute error of its input into a relative one.
            inherited = max(_GROWTH * worst, _ABSOLUTE_GROWTH * mean)
        if row.number > 0 and share > most:
            return f"{share:.0%} of the values differ in {tensor}"
        is_exact = is_exact and not mean
    return ""
