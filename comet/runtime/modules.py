"""Tracks which module saves a tensor, and whether the user has excluded it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from types import FrameType
from weakref import WeakSet, ref

from torch import nn
from torch.fx import GraphModule

from comet import internals
from comet.planning.sites import CALLS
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
        self._trained = sum(parameter.requires_grad for parameter in model.parameters())
        self._in_graphs: dict[tuple[ref[nn.Module], ...], GraphModules] = {}
        self.excludes_any = bool(self._excluded)
        self.excluded_parameters = frozenset(id(p) for m in self._excluded for p in m.parameters(False)) - {
            id(p) for m in names_from.modules() if m not in self._excluded for p in m.parameters(False)
        }

    def own_name(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        key = ref(module)
        return self._names[key] if key in self._names else type(module).__name__

    def is_whole_model(self, trained: int) -> bool:
        """Whether a compiled graph that trains so many parameters is all, or nearly all, of the model."""
        return trained > 0.8 * self._trained

    def name(self, module: nn.Module | None, caller: nn.Module | None) -> str:
        """A module that is called from outside its parent has its caller's name in front."""
        name, outer = self.own_name(module), self.own_name(caller)
        return name if not name or name.startswith(outer) else outer + CALLS + name

    def excludes_part_of(self, module: nn.Module) -> bool:
        return not self._excluded.isdisjoint(module.modules())

    def excludes(self, frame: FrameType | None) -> bool:
        return not self._excluded.isdisjoint(internals.running_modules(frame))

    def within_graph(self, frame: FrameType) -> "GraphModules":
        """For a compiled graph that is running."""
        modules = internals.running_modules(frame)  # some backends run the graph as a module of its own
        running = tuple([ref(m) for m in modules if not isinstance(m, GraphModule) or ref(m) in self._names])
        if running not in self._in_graphs:
            self._in_graphs = {
                key: each for key, each in self._in_graphs.items() if all(m() is not None for m in key)
            }
            self._in_graphs[running] = GraphModules(self, running, self.excludes(frame))
        return self._in_graphs[running]

    def is_excluded(self, module: nn.Module) -> bool:
        return module in self._excluded


ModulePath = tuple[tuple[str, ...], str] | None
"""A module's names below one that is running, and its class. None if a compiled graph does not say."""


class GraphModules(dict[ModulePath, tuple[str, bool]]):
    """The name of each module within a compiled graph, and whether it is excluded. Several blocks may share
    one graph, so its paths start at whichever is running.
    """

    def __init__(self, tracker: ModuleTracker, running: Sequence[ref[nn.Module]], is_excluded: bool) -> None:
        self._tracker, self._running, self._is_excluded = tracker, running, is_excluded

    def __missing__(self, path: ModulePath) -> tuple[str, bool]:
        alive = [module for reference in self._running if (module := reference()) is not None]
        roots = [inner if (inner := internals.compiled_original(m)) is not None else m for m in alive]
        tracker = self._tracker
        for root in roots if path else ():
            with suppress(AttributeError):
                module = root.get_submodule(".".join(path[0]))  # type: ignore[index]
                if path[1] in ("", type(module).__name__):  # type: ignore[index]
                    self[path] = tracker.own_name(module), self._is_excluded or tracker.is_excluded(module)
                    return self[path]
        # It may be any module of the graph, so excluding one excludes it.
        name = tracker.own_name(roots[0] if roots else None)
        self[path] = (
            name,
            self._is_excluded or (tracker.excludes_part_of(roots[0]) if roots else tracker.excludes_any),
        )
        return self[path]
