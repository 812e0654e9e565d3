"""Lets autograd sum a tied weight's gradients in place, which takes one tensor of its size off the peak.

Autograd adds into the first gradient only if nothing else refers to its memory, and a linear layer's arrives
as a transposed view, whose base does. With an embedding tied to a language model's head that sum is the peak.
So it is with a chunked loss, whose every chunk uses the head.
"""

from collections import Counter
from collections.abc import Sequence

from torch import nn
from torch.autograd.graph import Node

from comet import internals
from comet.internals import Gradients

TRANSPOSES = internals.node_types(["TBackward0"])


@internals.never_compiled
def _without_base(gradients: Gradients, given: Gradients) -> Gradients | None:
    (gradient,) = gradients
    return (gradient.data,) if internals.is_final(gradient) else None


def tied_weights(model: nn.Module) -> frozenset[int]:
    """Their ids. A stale one only adds an idle hook."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return frozenset(key for key, count in uses.items() if count > 1)


def sum_in_place(transpose: Node | None) -> None:
    """`transpose` is the node between a linear layer and a weight that has other uses too."""
    if transpose is not None and type(transpose) in TRANSPOSES:
        transpose.register_hook(_without_base)


def _origin(transpose: Node) -> int:
    """Names the weight, or under autocast the cast of it that its uses share."""
    parent = transpose.next_functions[0][0]
    assert parent is not None
    return internals.sequence_number(parent) if (leaf := internals.leaf_of(parent)) is None else id(leaf)


class RepeatedWeights:
    """Finds the weights that one forward pass uses several times."""

    def __init__(self) -> None:
        self._uses: Counter[int] = Counter()

    def see(self, transposes: Sequence[Node]) -> None:
        """Takes those that one search has found. The sum begins at the latest use, so earlier ones can go."""
        origins = list(map(_origin, transposes))
        self._uses.update(origins)
        for transpose, origin in zip(transposes, origins, strict=True):
            if self._uses[origin] > 1:
                sum_in_place(transpose)
