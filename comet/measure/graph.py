"""What lies behind a node: the parameters, and anything that makes it unsafe to run backward twice."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.runtime.handle import Handle

_BUILT_IN = (
    "torch::autograd::AccumulateGrad",
    "torch::autograd::CopySlices",
    "torch::autograd::CopyBackwards",
)


class Survey(NamedTuple):
    parameters: list[Tensor]
    obstacle: str  # to probes; empty if there is none


def _obstacle(node: Node, repeatable: Collection[type]) -> str:
    function = internals.function_of(node)
    if function is not None and function not in repeatable and not internals.is_module_hook(function):
        if function.__module__.startswith("torch."):
            return f"backward passes through torch's {function.__name__}"
        return f"the backward of {function.__name__} may have side effects (if not, list it in `repeatable`)"
    if "::" in node.name() and node.name() not in _BUILT_IN:
        return f"the backward of {node.name()} may have side effects"
    for slot in internals.slots_of(type(node)):
        for saved in internals.saved_in(node, slot):
            if not isinstance(saved, Handle | Tensor | None):
                return "other saved-tensor hooks are at work, such as gradient checkpointing's"
    return ""


def survey(root: Node, repeatable: Collection[type] | None) -> Survey:
    """With `repeatable` None, obstacles are not looked for."""
    parameters: list[Tensor] = []
    obstacle = ""
    stack, seen = [root], {root}
    while stack:
        node = stack.pop()
        if isinstance(leaf := internals.leaf_of(node), nn.Parameter):
            parameters.append(leaf)
            if not internals.is_plain(leaf):
                obstacle = obstacle or f"a parameter is a {type(leaf).__name__}"
        elif repeatable is not None:
            obstacle = obstacle or _obstacle(node, repeatable)
        parents = {
            parent: None for parent, _ in node.next_functions if parent is not None and parent not in seen
        }
        seen.update(parents)
        stack.extend(parents)
    return Survey(parameters, obstacle)
