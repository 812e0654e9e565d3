"""The error of a parameter's gradient, from the gradient dy of its layer's output (docs/internals/method.md).

With independent errors of mean square v in the saved input, E‖δW‖² = v · gain · ‖dy‖², where `gain` counts
the weights that one output value's gradient reaches through a saved value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import gcd, prod

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.codec.recipe import real_dtype
from comet.internals import dtensor
from comet.planning.merge import values_each
from comet.rules.requirements import Deviation, Feed, Values

_LEAST_PART, _MOST_PARTS = 1 << 20, 8  # values, and parts of one tensor


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=real_dtype(tensor.dtype))  # type: ignore[no-any-return]


def length(tensor: Tensor, plus: Tensor | None = None) -> Tensor:
    """Of the tensor or of the sum, and of a DTensor, that of this rank's part.

    A sum is a copy, and a CPU widens 16-bit values in another. Taken in parts, neither sets the step's peak.
    """
    tensor, plus = dtensor.local(tensor).detach(), plus if plus is None else plus.detach()
    is_copied = plus is not None or (tensor.is_cpu and tensor.itemsize < 4)
    if not is_copied or (parts := min(tensor.numel() // _LEAST_PART, _MOST_PARTS)) < 2:
        return _norm(tensor if plus is None else tensor + plus)
    dim = max(range(tensor.ndim), key=lambda d: (tensor.shape[d] >= parts, tensor.stride(d)))
    chunks: Iterable[Tensor] = tensor.chunk(parts, dim)
    if plus is not None:
        chunks = map(torch.add, chunks, plus.chunk(parts, dim))
    return _norm(torch.stack(list(map(_norm, chunks))))


def _pairs(narrow: int, wide: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    """How many pairs of a place on the strided side and a tap meet a value, not padding, on the other."""
    offsets = (tap * dilation - padding for tap in range(taps))
    return sum(
        max(min(narrow - 1, (wide - 1 - at) // stride) - max(0, -(at // stride)) + 1, 0) for at in offsets
    )


def convolution_gain(
    x: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    groups: int,
) -> Callable[[torch.Size], float]:
    def gain(y: torch.Size) -> float:
        pairs = 1
        for dim, taps in enumerate(kernel):
            sizes = (x[2 + dim], y[2 + dim]) if transposed else (y[2 + dim], x[2 + dim])
            pairs *= _pairs(*sizes, taps, *(steps[dim % len(steps)] for steps in (stride, padding, dilation)))
        return float(x[1] // groups * pairs / prod(y[2:]))

    return gain


class DerivedError:
    """The error that a derived tensor has from its source, from a sample that is kept exact."""

    _SAMPLE = 384  # values at most, since they count against a budget

    def __init__(self, exact: Tensor) -> None:
        """`exact` is dense."""
        self.rms: Tensor | None = None
        self._step = -(-exact.numel() // self._SAMPLE)
        while gcd(self._step, exact.numel()) > 1:  # so that it meets every channel and every place
            self._step += 1
        self._exact = self._sample(exact).clone()
        self.nbytes = self._exact.nbytes

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((tensor.numel() // self._step,), (self._step,))

    def see(self, derived: Tensor) -> None:
        errors = self._sample(derived) - self._exact
        self.rms = length(errors.nan_to_num_(0, 0, 0)) / len(errors) ** 0.5


@dataclass
class Layer:
    """One consumer with a closed form. A hook on its node fills in what backward shows."""

    feed: Feed
    parameter: Tensor  # whose gradient the saved values enter linearly
    values_each: int = 1  # of a norm: how many values share one statistic
    sites: set[str] = field(default_factory=set)  # that store its input, or that the input is derived from
    is_opaque: bool = False  # no probe runs its node
    lengths: list[Tensor] = field(default_factory=list)  # ‖dy‖ and, of a batch norm, ‖dγ‖
    gain: float = 1.0
    derived_error: DerivedError | None = None  # if its input is derived from the site

    def weight_error(self, lengths: list[float], error: tuple[float, float]) -> float:
        """`error` is the mean square in the rule's units, which for a norm are σ, and in the tensor's own."""
        return self.gain * lengths[0] ** 2 * error[self.feed != "norm"]

    @property
    def is_complete(self) -> bool:
        """Whether the closed form covers all the error. Only a batch norm's shows how far its gradient lies
        along its output, and the more it does, the more of that gradient cancels.
        """
        return self.feed != "norm" or len(self.lengths) > 1

    def input_noise(self, lengths: list[float], error: tuple[float, float]) -> float:
        """E‖δdx‖² / ‖dx‖², which only a norm has. It goes on to every earlier layer."""
        if self.feed != "norm" or not lengths[0]:
            return 0.0
        alignment = (lengths[1] / lengths[0]) ** 2 if len(lengths) > 1 else 1.0
        return error[0] * (1 + alignment) / self.values_each


def watch(
    node: Node, slot: str, x: Tensor, required: Values, parameter: Tensor, take: Callable[[Layer], bool]
) -> Layer:
    """`take` is told when backward passes the node, and answers whether that pass counts."""
    per_channel = "BatchNorm" in type(node).__name__
    assert required.feed is not None
    layer = Layer(required.feed, parameter)
    if required.scales and isinstance(deviation := required.scales[0], Deviation):
        layer.values_each = values_each(deviation, x.shape)
    gain = None
    if layer.feed == "convolution":
        names = "stride", "padding", "dilation", "transposed", "groups"
        kernel = internals.saved_in(node, "weight")[0].unpack().shape[2:]
        gain = convolution_gain(x.shape, kernel, *[internals.saved_argument(node, name) for name in names])
    if layer.feed == "matmul":
        layer.gain = (
            x.shape[0 if slot == "mat2" else -1] * abs(internals.saved_argument(node, "alpha") or 1) ** 2
        )

    def hook(grad_inputs: tuple[Tensor | None, ...], grad_outputs: tuple[Tensor | None, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if internals.is_final(dy := dtensor.local(grad_outputs[0])) and take(layer):
            layer.lengths = [length(dy)]
            if per_channel and (scale_gradient := grad_inputs[1]) is not None:
                layer.lengths.append(length(scale_gradient))
            if gain is not None:
                layer.gain = gain(dy.shape)

    node.register_hook(hook)
    return layer
