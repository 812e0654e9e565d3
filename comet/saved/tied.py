"""Lets autograd sum a tied weight's gradients in place, which takes one tensor of its size off the peak.

Autograd adds into the first gradient only if nothing else refers to its memory, and a linear layer's arrives
as a transposed view, whose base does. With an embedding tied to a language model's head that sum is the peak.
"""

from collections import Counter

from torch import nn
from torch.autograd.graph import Node

from comet.saved import internals
from comet.saved.internals import Gradients
from comet.saved.reading import leaf_of


@internals.never_compiled
def _without_base(gradients: Gradients, given: Gradients) -> Gradients | None:
    (gradient,) = gradients
    return (gradient.data,) if internals.is_final(gradient) else None


class TiedWeights:
    def __init__(self, model: nn.Module) -> None:
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self._ids = {key for key, count in uses.items() if count > 1}  # a stale one only adds an idle hook

    def watch(self, node: Node) -> None:
        if (
            self._ids
            and type(node).__name__ == "TBackward0"
            and id(leaf_of(node.next_functions[0][0])) in self._ids
        ):
            node.register_hook(_without_base)
