"""Readers whose error is harmless only if their output goes on to a certain op.

A softmax that feeds a matmul can round its small probabilities coarsely. One that feeds a logarithm cannot,
since its gradient is then divided by them.
"""

from torch.autograd.graph import Node

from comet.saved import internals
from comet.saved.handle import Handle
from comet.saved.needs import Values
from comet.saved.reading import REARRANGING

_PATIENCE = 25  # later nodes to wait for before settling for the stricter need

_SOFTMAX = ("SoftmaxBackward0", "SafeSoftmaxBackward0")
_VOUCHES_FOR = {
    "BmmBackward0": _SOFTMAX,
    "NllLossBackward0": ("LogSoftmaxBackward0",),
    "NllLoss2DBackward0": ("LogSoftmaxBackward0",),
}
_MASKING = ("MulBackward0", "NativeDropoutBackward0", "MaskedFillBackward0")


def _origin(node: Node | None) -> Node | None:
    """Back through views, casts, dropout and masks."""
    while node is not None and (type(node).__name__ in REARRANGING or type(node).__name__ in _MASKING):
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        node = parents[0] if len(parents) == 1 else None
    return node


def patience(handle: Handle) -> int:
    """How many later nodes may yet change the need. The one after a norm may be an activation."""
    need = handle.need
    if handle.vouched or not isinstance(need, Values):
        return 0
    return _PATIENCE if need.if_vouched else int(need.norm is not None)


def vouch(node: Node) -> None:
    """Marks the result of any op that `node` makes safe."""
    if vouched := _VOUCHES_FOR.get(type(node).__name__):
        for parent, _ in node.next_functions:
            if (origin := _origin(parent)) is not None and type(origin).__name__ in vouched:
                for handle in internals.saved_in(origin, "result"):
                    if isinstance(handle, Handle):
                        handle.vouched = True
