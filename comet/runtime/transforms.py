"""The maps that some tensors go through before they are encoded, and their inverses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comet.codec.recipe import real_dtype
from comet.rules.requirements import Transform


def _finite(t: Tensor, low: float, high: float) -> Tensor:
    """An output that has saturated gets an argument that saturates again within any bound."""
    return t.nan_to_num_(torch.nan, high, low)


def _underflowing(y: Tensor) -> float:
    return -800 if y.dtype == torch.float64 else -112


_FORWARD: dict[Transform, Callable[[Tensor], Tensor]] = {
    Transform.LOGARITHM: lambda p: _finite(p.log(), _underflowing(p), 0),
    Transform.PROBABILITIES: torch.exp,
    Transform.ATANH: lambda y: _finite(y.atanh(), -24, 24),
    Transform.LOGIT: lambda y: _finite(y.logit(), _underflowing(y), 48 if y.dtype == torch.float64 else 24),
}
INVERSE_IN_PLACE: dict[Transform, Callable[[Tensor], Tensor]] = {
    Transform.LOGARITHM: Tensor.exp_,
    Transform.PROBABILITIES: Tensor.log_,
    Transform.ATANH: Tensor.tanh_,
    Transform.LOGIT: Tensor.sigmoid_,
}


def transformed(transform: Transform, x: Tensor) -> Tensor:
    """A new tensor, of the type of the codec's arithmetic."""
    return _FORWARD[transform](x.to(real_dtype(x.dtype)))


class PoolingWindows(NamedTuple):
    """Turns max pooling's indices into a plane into places within each window, which take far fewer bits."""

    width: int  # of the plane
    span: int  # of a window
    stride: tuple[int, int]
    padding: tuple[int, int]

    @classmethod
    def of(cls, window: tuple[tuple[int, ...], ...], width: int) -> "PoolingWindows":
        kernel, stride, padding, dilation = (
            (sizes[0], sizes[-1]) for sizes in (s or window[0] for s in window)
        )
        return cls(width, min((kernel[1] - 1) * dilation[1] + 1, width), stride, padding)

    def _corners(self, like: Tensor) -> Tensor:
        tops, lefts = (
            torch.arange(size, dtype=torch.int32, device=like.device) * stride - padding
            for size, stride, padding in zip(like.shape[-2:], self.stride, self.padding, strict=True)
        )
        return tops[:, None] * self.width + lefts.clamp_min(0).clamp_max(self.width - self.span)

    def places(self, indices: Tensor) -> Tensor:
        offsets = indices.int().sub_(self._corners(indices))
        return offsets.sub_(offsets.div(self.width, rounding_mode="floor"), alpha=self.width - self.span)

    def indices(self, places: Tensor) -> Tensor:
        places.add_(places.div(self.span, rounding_mode="floor"), alpha=self.width - self.span)
        return places.add_(self._corners(places)).long()
