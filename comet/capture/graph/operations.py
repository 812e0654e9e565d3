"""The functions of rules/derivable.py that torch lacks, or has under other keywords than a node's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from comet.codec.lines import SCALES, SHIFTS

mul, div = torch.mul, torch.div  # unlike Tensor's methods, these take a number first


def masked(x: Tensor, mask: Tensor, p: float) -> Tensor:
    return x.mul(mask).mul_(0 if p == 1 else 1 / (1 - p))


def scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.ops.aten.elu(x, alpha, scale, input_scale)  # type: ignore[no-any-return]


def sloped(x: Tensor, slopes: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slopes)


def gated(x: Tensor, gate: Tensor, min_val: float, max_val: float) -> Tensor:
    """`gate` is on the true input's side of each threshold. Clamping `x` itself would bias its error."""
    clamped = gate.clamp(min_val, max_val)
    return torch.where(clamped == gate, x, clamped, out=clamped)


def row_norm(
    x: Tensor, inverse: Tensor, weight: Tensor | None, mean: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """With the saved statistics, since those of decoded values would shrink the result."""
    normal = x * inverse if mean is None else (x - mean).mul_(inverse)
    if weight is not None and bias is not None:
        return torch.addcmul(bias, normal, weight, out=normal).to(x.dtype)
    if weight is not None:
        normal.mul_(weight)
    return (normal if bias is None else normal.add_(bias)).to(x.dtype)


def fused_norm(
    x: Tensor,
    inverse: Tensor,
    scale: Tensor | None,
    mean: Tensor | None = None,
    shift: Tensor | None = None,
    offset: float = 0.0,
    GEMMA: bool = False,
) -> Tensor:
    """Liger's `offset` and Unsloth's `GEMMA` are added to the scale."""
    if scale is not None and (offset or GEMMA):
        scale = scale.to(inverse.dtype) + (offset + GEMMA)
    rows = *x.shape[:-1], 1
    return row_norm(x, inverse.reshape(rows), scale, None if mean is None else mean.reshape(rows), shift)


def swiglu(gate: Tensor, up: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    product = F.silu(gate if gate_multiplier == 1 else gate * gate_multiplier).mul_(up)
    return product if down_multiplier == 1 else product.mul_(down_multiplier)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh").mul_(up)


def along_lines(x: Tensor, lines: Tensor) -> Tensor:
    return torch.addcmul(lines[SHIFTS], x, lines[SCALES], out=torch.empty_like(x))


def repeated(first: Tensor, size: tuple[int, ...]) -> Tensor:
    return first.expand(size).contiguous()
