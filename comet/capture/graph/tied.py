"""Lets autograd sum a tied weight's gradients in place, which takes one tensor of its size off the peak.

Autograd adds into the first gradient only if nothing else refers to its memory, and a linear layer's arrives
as a transposed view, whose base does. With an embedding tied to a language model's head that sum is the peak.
"""

from collections import Counter

from torch import nn
from torch.autograd.graph import Node

from comet import internals
from comet.internals import Gradients


@internals.never_compiled
def _without_base(gradients: Gradients, given: Gradients) -> Gradients | None:
    (gradient,) = gradients
    return (gradient.data,) if internals.is_final(gradient) else None


def tied_weights(model: nn.Module) -> frozenset[int]:
    """Their ids. A stale one only adds an idle hook."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return frozenset(key for key, count in uses.items() if count > 1)


def sum_in_place(transpose: Node | None) -> None:
    """`transpose` is the node between a linear layer and its tied weight."""
    if transpose is not None and type(transpose).__name__ == "TBackward0":
        transpose.register_hook(_without_base)
