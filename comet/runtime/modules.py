"""Tracks which module saves a tensor, and whether the user has excluded it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from types import FrameType
from weakref import WeakSet, ref

from torch import nn

from comet import internals
from comet.runtime.suspend import hooks_suspended

Modules = nn.Module | str | Iterable[nn.Module | str]

EXCLUDED = "it is excluded"

in_exact_region = ContextVar("comet.exact", default=False)


@contextmanager
def exact() -> Iterator[None]:
    """Whatever autograd saves within this block, or within a function that it decorates, stays exact.

    torch.func's transforms can run within it.
    """
    token = in_exact_region.set(True)
    try:
        with hooks_suspended():
            yield
    finally:
        in_exact_region.reset(token)


def matching(keyword: str, wanted: Modules, model: nn.Module, names_from: nn.Module) -> list[nn.Module]:
    """Patterns may match the names within `model` or within `names_from`, which wraps it or is it."""
    if not isinstance(wanted, nn.Module | Iterable):
        raise TypeError(f"{keyword} takes modules or patterns of their names, not {type(wanted).__name__}")
    named = [*model.named_modules(remove_duplicate=False), *names_from.named_modules(remove_duplicate=False)]
    matches: list[nn.Module] = []
    for item in [wanted] if isinstance(wanted, nn.Module | str) else wanted:
        if isinstance(item, nn.Module):
            matches.append(item)
        elif not isinstance(item, str):
            raise TypeError(f"{keyword} takes modules or patterns of their names, not {item!r}")
        elif found := [module for name, module in named if fnmatchcase(name, item)]:
            matches += found
        else:
            raise ValueError(f"{keyword}: no module of the model has a name that matches {item!r}")
    return matches


class ModuleTracker:
    def __init__(self, model: nn.Module, exclude: Modules, names_from: nn.Module) -> None:
        self._names = {ref(module): name for name, module in model.named_modules()}
        self._excluded = WeakSet(
            inner for module in matching("exclude", exclude, model, names_from) for inner in module.modules()
        )
        self._parameters = sum(1 for _ in model.parameters())
        self.excludes_any = bool(self._excluded)
        self.excluded_parameters = frozenset(id(p) for m in self._excluded for p in m.parameters(False)) - {
            id(p) for m in names_from.modules() if m not in self._excluded for p in m.parameters(False)
        }

    def own_name(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        key = ref(module)
        return self._names[key] if key in self._names else type(module).__name__

    def is_whole_model(self, inputs: Iterable[object]) -> bool:
        """Whether a compiled function with these inputs is all, or nearly all, of the model."""
        return sum(isinstance(value, nn.Parameter) for value in inputs) > 0.8 * self._parameters

    def name(self, module: nn.Module | None, caller: nn.Module | None) -> str:
        """A module that is called from outside its parent has its caller's name in front."""
        name, outer = self.own_name(module), self.own_name(caller)
        return name if not name or name.startswith(outer) else f"{outer}.>{name}"

    def excludes_part_of(self, module: nn.Module) -> bool:
        return not self._excluded.isdisjoint(module.modules())

    def excludes(self, frame: FrameType | None, compiled: bool) -> bool:
        """Compiled code does not show which of its modules saves, so excluding one excludes them all."""
        modules = list(internals.running_modules(frame))
        return not self._excluded.isdisjoint(
            [*modules, *modules[0].modules()] if compiled and modules else modules
        )
