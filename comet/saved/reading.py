"""What a rule may ask about the op that reads a tensor."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet.codec.statistics import is_freed
from comet.saved import internals
from comet.saved.handle import Handle

REARRANGING = frozenset(
    f"{op}Backward0"
    for op in (
        *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Expand"),
        *("Slice", "Split", "SplitWithSizes", "ToCopy", "Clone"),
    )
)


def leaf_of(node: Node | None) -> Tensor | None:
    """The leaf whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[union-attr]


def plain_tensor(saved: object) -> Tensor | None:
    """What one of a node's slots holds, if that is strided memory in a handle."""
    if not isinstance(saved, Handle):
        return None
    tensor = saved.unpack() if saved.tensor is None else saved.tensor
    return tensor if internals.is_plain(tensor) and not is_freed(tensor) else None


@dataclass
class Reading:
    node: Node
    slot: str
    tensor: Tensor
    needs_grad: bool
    caller: object  # the code that called the op
    shared: dict[str, Any]  # between the rules for one node's slots

    def argument(self, *names: str) -> Any:
        """The first of these arguments that the op has, or None."""
        return internals.saved_argument(self.node, *names)

    def dimension(self) -> int:
        """The `dim` argument. torch gives a negative one as unsigned."""
        dim: int = self.argument("dim")
        return dim - 2**64 if dim >= 2**63 else dim

    def other(self, slot: str) -> Tensor | None:
        """Another tensor that the op saved."""
        return next(map(plain_tensor, internals.saved_in(self.node, slot)), None)

    def parameter(self, index: int) -> Tensor | None:
        """The trainable parameter that the op's `index`th tensor input is a view or cast of."""
        edges = self.node.next_functions
        node = edges[index][0] if index < len(edges) else None
        while node is not None and type(node).__name__ in REARRANGING:
            node = node.next_functions[0][0]
        leaf = leaf_of(node)
        return leaf if isinstance(leaf, nn.Parameter) else None
