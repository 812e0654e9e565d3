"""Finds the blocks that `recompute=` names, or with True the ones that the model repeats."""

from collections import Counter

from torch import nn

from comet.capture.calls import is_compiled
from comet.capture.modules import Modules, matching
from comet.internals import dynamo

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential

WITHIN_GRAPH = (
    "recompute cannot checkpoint blocks within a compiled graph. Compile the blocks one by one instead, or "
    "leave recompute out and let torch's activation_memory_budget choose what the graph computes again."
)


def _is_composite(module: nn.Module) -> bool:
    return next(module.children(), None) is not None and next(module.parameters(), None) is not None


def _repeats_in(module: nn.Module) -> list[nn.Module]:
    """The children of a container that are several of a kind, and more than a single layer each."""
    children = filter(_is_composite, module.children()) if isinstance(module, _CONTAINERS) else ()
    kinds = {child: type(dynamo.compiled_original(child) or child) for child in children}
    counts = Counter(kinds.values())
    return [child for child, kind in kinds.items() if counts[kind] > 1]


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost ones. A stage that only holds repeated blocks, as a ResNet's does, stands for them."""
    repeats, found = _repeats_in(module), []
    for child in module.children():
        inner = child if len(parts := list(child.children())) != 1 else parts[0]
        is_stage = 2 * len(_repeats_in(inner)) > len(list(inner.children()))
        found += [child] if child in repeats and not is_stage else repeated_blocks(child)
    return found


def outermost_blocks(
    model: nn.Module, recompute: Modules | bool | None, names_from: nn.Module
) -> dict[str, nn.Module]:
    """By their names. A list or a dict of modules is never called, so it stands for those in it."""
    if recompute is True and not (recompute := repeated_blocks(model)):
        raise ValueError(
            "recompute=True found no list or Sequential of repeated blocks: name the model's blocks instead"
        )
    if recompute is None or isinstance(recompute, bool):
        return {}
    matches = set(matching("recompute", recompute, model, names_from))
    if strangers := matches - set(names_from.modules()):
        raise ValueError(f"recompute: a {type(strangers.pop()).__name__} is not part of the model")
    blocks: dict[nn.Module, str] = {}
    wrappers = [module for module in names_from.modules() if model in module.modules()] if matches else []

    def search(module: nn.Module, path: str, is_named: bool, in_graph: bool) -> None:
        in_graph |= is_compiled(module)
        for name, child in module.named_children():
            if (is_named or child in matches) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                if in_graph:
                    raise ValueError(WITHIN_GRAPH)
                blocks.setdefault(child, path + name)
            else:
                search(child, f"{path}{name}.", is_named or child in matches, in_graph)

    # Checkpointing the whole model would save nothing at the peak, so it too stands for its children.
    search(model, "", model in matches, any(map(is_compiled, wrappers)))
    if matches and not blocks:
        raise ValueError("recompute names no block within the model: name its layers")
    return {name: module for module, name in blocks.items()}
