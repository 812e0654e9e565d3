"""Finds the blocks that `recompute=` names, or with True the ones that the model repeats."""

from collections import Counter

from torch import nn
from torch.nn.parameter import is_lazy

from comet.capture.calls import is_compiled
from comet.capture.modules import Modules, matching
from comet.internals import dynamo, nn_module

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential

WITHIN_GRAPH = (
    "recompute cannot checkpoint blocks within a compiled graph. Compile the blocks one by one instead, or "
    "leave recompute out and let torch's activation_memory_budget choose what the graph computes again."
)


def _has_several_layers(module: nn.Module) -> bool:
    return sum(is_lazy(p) or len(nn_module.gathered_shape(p)) > 1 for p in module.parameters()) > 1


def _repeats_in(module: nn.Module) -> list[nn.Module]:
    """Its numbered children that are several of a kind, and more than a single layer each."""
    numbered = (child for name, child in module.named_children() if any(map(str.isdigit, name)))
    children = filter(_has_several_layers, numbered)
    kinds = {child: type(dynamo.compiled_original(child) or child) for child in children}
    counts = Counter(kinds.values())
    return [child for child, kind in kinds.items() if counts[kind] > 1]


def _size(module: nn.Module) -> int:
    return sum(nn_module.gathered_shape(p).numel() for p in module.parameters() if not is_lazy(p))


def _is_stage(module: nn.Module) -> bool:
    """Whether it is little more than a sequence of repeated blocks, as in a ResNet or a Swin transformer. The
    experts of a layer lie deeper, beside a router.
    """
    is_own = isinstance(module, _CONTAINERS) or len(_repeats_in(module)) == len(list(module.children()))
    holders = [module] * is_own + [child for child in module.children() if isinstance(child, _CONTAINERS)]
    return any(2 * sum(map(_size, _repeats_in(holder))) > _size(module) for holder in holders)


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost ones. A stage stands for its blocks."""
    repeats, found = _repeats_in(module), []
    for child in module.children():
        is_block = child in repeats and not (
            _is_stage(child) or isinstance(child, nn.ModuleList | nn.ModuleDict)
        )
        found += [child] if is_block else repeated_blocks(child)
    return found


def outermost_blocks(
    model: nn.Module, recompute: Modules | bool | None, names_from: nn.Module
) -> dict[str, nn.Module]:
    """By their names. A list or a dict of modules is never called, so it stands for those in it."""
    if recompute is True and not (recompute := repeated_blocks(model)):
        raise ValueError("recompute=True found no repeated blocks: name the model's blocks instead")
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
