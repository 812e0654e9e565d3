"""Takes a third off the memory of cross-entropy's backward, which is the peak of most language models.

Log-softmax's kernel holds three tensors of the logits' size: its gradient g, the saved result, and its own
output. The decoded probabilities p are ours to overwrite, so g - p·Σg is computed in them, and stands in for
both of the kernel's inputs, which frees g. A hook cannot skip the kernel, so its output is thrown away.
"""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from comet import internals
from comet.internals import Gradients

_FEWEST_BYTES = 4 << 20  # a smaller peak is not worth the kernel's wasted time
_PIECES = 16


class Shortcut(threading.local):
    """Its state lasts from the node's first hook to its last, which one thread runs."""

    def __init__(self, dim: int, hooks: list[RemovableHandle]) -> None:
        self._dim, self._hooks = dim, hooks
        self._gradient: Tensor | None = None
        self._result: Tensor | None = None

    @internals.never_compiled
    def before(self, gradients: Gradients) -> Gradients | None:
        self._result = None
        # Anyone else's hook on the node would get the stand-in.
        alone = all(len(hook.hooks_dict_ref() or ()) == 1 for hook in self._hooks)
        if not (alone and internals.is_final(gradients[0]) and internals.is_running_a_node()):
            return None
        self._result = self.input_gradient(internals.running_node(), gradients[0])  # type: ignore[arg-type]
        return None if self._result is None else (self._result,)

    def input_gradient(self, node: Node, gradient: Tensor) -> Tensor | None:
        """What the node would compute, if its result is compressed or offloaded."""
        self._gradient, self._result = gradient, None
        try:
            internals.unpack_slot(node, "result")  # which calls `unpack` in that case
            return self._result
        finally:
            self._gradient = self._result = None

    def unpack(self, decode: Callable[[], Tensor]) -> Tensor:
        """`decode` gives a new copy of the probabilities."""
        if self._gradient is not None:
            p, total = decode(), self._gradient.sum(self._dim, keepdim=True)
            self._result = torch.addcmul(self._gradient, p, total, value=-1, out=p)
        return decode().log_() if self._result is None else self._result

    def unpack_exact(self, read: Callable[[bool], Tensor]) -> Tensor:
        """`read(True)` gives a new copy of the exact result. The node's own kernel overwrites that a few rows
        at a time, so the gradient is the plain one to the bit.
        """
        if self._gradient is not None:
            self._result = read(True)
            count = _PIECES if self._dim % self._result.ndim else 1
            for gradient, rows in zip(self._gradient.chunk(count), self._result.chunk(count), strict=True):
                rows.copy_(internals.log_softmax_backward(gradient, rows, self._dim, rows.dtype))
        return read(False) if self._result is None else self._result

    @internals.never_compiled
    def after(self, wasted: Gradients, gradients: Gradients) -> Gradients | None:
        result, self._result = self._result, None
        return None if result is None or wasted[0] is None else (result.to(wasted[0].dtype),)


def add_shortcut(node: Node, result: Tensor, dim: int) -> Shortcut | None:
    """Only for the log-softmax within F.cross_entropy, whose node nothing else reads. A 16-bit type is too
    coarse for probabilities near 1.
    """
    if result.element_size() < 4 or result.nbytes < _FEWEST_BYTES:
        return None
    hooks: list[RemovableHandle] = []
    shortcut = Shortcut(dim, hooks)
    hooks += node.register_prehook(shortcut.before), node.register_hook(shortcut.after)
    return shortcut
