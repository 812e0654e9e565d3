"""Compares what a checkpointed block saves in its two runs, by a sample of each tensor.

Those tensors are all that backward reads of the second run, so the gradient is right if they are the same.
The block's result would show less: its input may dominate it, and the second run stops before it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from comet import internals
from comet.codec.recipe import FLOATS
from comet.codec.statistics import is_freed
from comet.measure.closed_forms import length

# A sample has one value for so many of the input's, within limits. No budget counts it, so it must be small.
_ONE_IN, _FEWEST, _MOST = 256, 128, 1024
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over a tensor, whatever the shape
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


def _values_of(tensor: Tensor) -> Tensor | None:
    """None if it has none to compare. Kernels keep their workspaces as bytes."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
        return None
    values = tensor.detach()
    if not internals.is_plain(values) or is_freed(values) or not values.numel():
        return None
    if values.is_complex():
        return torch.view_as_real(values)
    is_index = values.dtype in (torch.int32, torch.int64) and values.numel() > _SEEDS
    return values if is_index or values.dtype in FLOATS or values.dtype is torch.bool else None


class Samples:
    """Of one run. A row's key is the number of its save, and the inputs' keys are negative."""

    def __init__(self, inputs: Sequence[Tensor], first: "Samples | None" = None) -> None:
        """The second run samples the same saves as the `first`."""
        self.rows: dict[int, Tensor] = {}
        self.sizes: dict[int, int] = {}
        self._first, self._saves = first, 0
        self._largest = max([x.numel() for x in inputs if x.is_floating_point()], default=0)
        self._count = min(max(self._largest // _ONE_IN, _FEWEST), _MOST)
        self._places: dict[tuple[int, torch.device], Tensor] = {}
        # An input's length shows that it is not exact even if its sample, say of zeros, is.
        self._lengths: list[Tensor] = []
        for key, x in enumerate(inputs, -len(inputs)):
            if x.is_floating_point() and (values := self._take(key, x)) is not None:
                self._lengths.append(length(values))

    def add(self, saved: Tensor) -> None:
        """Parameters have their versions checked instead."""
        self._saves += 1
        if self._saves in self._first.rows if self._first else not internals.is_parameter(saved):
            self._take(self._saves, saved)

    def _take(self, key: int, tensor: Tensor) -> Tensor | None:
        with internals.without_overrides(), internals.without_dispatch_modes():
            if (values := _values_of(tensor)) is None:
                return None
            size, device = values.numel(), values.device
            if (places := self._places.get((size, device))) is None:
                places = torch.arange(self._count, device=device).mul_(int(_GOLDEN * 2**30))
                places.bitwise_and_(2**30 - 1).mul_(size).bitwise_right_shift_(30)
                self._places[size, device] = places
            self.rows[key], self.sizes[key] = values.take(places), size
        return values

    def end(self) -> None:
        self._places = {}

    def compared(self) -> tuple[Tensor, Callable[[Tensor], str]] | None:
        """Of a second run: both runs' samples, and a function that takes a host copy of those and says how
        they differ. None if there is nothing to compare.
        """
        assert self._first is not None
        first, keys = self._first, [key for key in self.rows if key in self._first.rows]
        if not keys or keys[-1] < 0:
            return None
        rows = [run.rows[key] for run in (first, self) for key in keys] + first._lengths + self._lengths
        device = next((row.device for row in rows if row.is_cuda), rows[0].device)
        with torch.autocast(device.type, enabled=False):
            joined = torch.cat([row.to(device, non_blocking=True).view(-1) for row in rows]).float()
        rounding = max([torch.finfo(row.dtype).eps for row in rows if row.is_floating_point()], default=0)
        is_reduced = [first.sizes[key] < first._largest for key in keys]
        return joined, _Judge(keys, is_reduced, self._count, _ROUNDINGS * rounding)


class _Judge(NamedTuple):
    keys: list[int]
    is_reduced: list[bool]  # the tensor is smaller than the block's input
    values: int  # in each row
    rounding: float

    def __call__(self, joined: Tensor) -> str:
        """Empty if the runs agree."""
        rows, lengths = np.split(joined.double().numpy(), [2 * len(self.keys) * self.values])
        is_exact = np.array_equal(*np.array_split(lengths, 2), equal_nan=True)
        rows = rows.reshape(2, len(self.keys), self.values)
        # An overflow is for GradScaler to see, and a compressed input may overflow elsewhere.
        rows = np.where((np.abs(rows) < np.finfo(np.float32).max).all(0), rows, 0)
        errors = np.abs(rows[0] - rows[1])
        if not errors.any():
            return ""
        sizes, means = np.sqrt(np.square(rows).mean(2)).max(0), np.sqrt(np.square(errors).mean(1))
        # A mean may cancel to nothing, while its error is still that of the values that went into it.
        scales = np.where(self.is_reduced, np.maximum.accumulate(sizes), sizes)
        inherited = latest = 0.0
        for key, error, mean, scale in zip(self.keys, errors, means, scales, strict=True):
            tolerance = _CLOSE if is_exact and not inherited else _LOOSE
            # A sine or an exponential turns the absolute error of its input into a relative one.
            allowed = scale * (max(tolerance.error, self.rounding) + _GROWTH * max(inherited, latest))
            if key > 0 and (share := np.mean(error > allowed)) > tolerance.share:
                return (
                    f"{share:.0%} of the values in saved tensor {key} differ, by {mean / scale:.1%} of its "
                    "root mean square"
                )
            inherited, latest = max(inherited, mean / (scale or 1)), mean / _GROWTH * 2
        return ""
