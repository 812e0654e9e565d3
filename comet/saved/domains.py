"""Maps from a saved tensor to the values in which its backward formula is linear, or nearly so."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from comet.codec.recipe import real_dtype


@dataclass(frozen=True)
class Domain:
    name: str
    forward: Callable[[Tensor], Tensor]  # makes a new tensor
    inverse: Callable[[Tensor], Tensor]  # in place
    serves_linear: bool  # whether the values that come back suit a linear reader of the same tensor

    def enter(self, x: Tensor) -> Tensor:
        return self.forward(x.to(real_dtype(x.dtype)))


def _finite(t: Tensor, low: float, high: float) -> Tensor:
    return t.nan_to_num_(torch.nan, high, low)


def _underflowing(y: Tensor) -> float:
    return -800 if y.dtype == torch.float64 else -112


def _logit(y: Tensor) -> Tensor:
    return _finite(y.logit(), _underflowing(y), 48 if y.dtype == torch.float64 else 24)


LOGARITHM = Domain(
    "logarithm", lambda p: _finite(p.log(), _underflowing(p), 0), Tensor.exp_, serves_linear=True
)
PROBABILITIES = Domain("probabilities", torch.exp, Tensor.log_, serves_linear=False)
PROBABILITIES_KEPT = replace(PROBABILITIES, inverse=lambda p: p)  # for an `unpack` to finish

# An error in the function's argument is a relative error in its derivative, which therefore stays small
# where it is small. An output that has saturated gets an argument that saturates again within any bound.
ATANH = Domain("atanh", lambda y: _finite(y.atanh(), -24, 24), Tensor.tanh_, serves_linear=True)
LOGIT = Domain("logit", _logit, Tensor.sigmoid_, serves_linear=True)
