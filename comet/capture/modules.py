"""What the Python stack shows of a save: its module, whether that is excluded, and a few consumers."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from inspect import unwrap
from types import FrameType
from weakref import WeakSet, ref

from torch import nn
from torch.fx import GraphModule

from comet import internals
from comet.internals import call_stack, dynamo
from comet.planning.sites import CALLS
from comet.rules.table import CHECKPOINT_INPUT, IN_PLACE

Modules = nn.Module | str | Iterable[nn.Module | str]

# Autograd hides the node of an op that changes a view in place, so the calling function tells the consumer.
_IN_PLACE = {unwrap(getattr(nn.functional, name)).__code__: consumer for name, consumer in IN_PLACE.items()}

TELLING_FILES = frozenset([nn.functional.__file__, *call_stack.CHECKPOINT_FILES])
"""Only an op that is called from one of these can have a `consumer_on_stack`."""


def consumer_on_stack(frame: FrameType) -> tuple[str, str] | None:
    """The op and the slot of a save whose node will not show them. `frame` has called the op."""
    if frame.f_code.co_name in IN_PLACE and frame.f_code in _IN_PLACE:
        arguments = frame.f_locals
        is_hidden = arguments.get("inplace") and internals.viewed(arguments["input"]) is not None
        return _IN_PLACE[frame.f_code] if is_hidden else None
    return CHECKPOINT_INPUT if call_stack.saves_checkpoint_input(frame) else None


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
        self._plain_names: dict[int, str | None] = {}  # by the module's id
        self._in_graphs: dict[tuple[ref[nn.Module], ...], GraphModules] = {}
        self.excludes_any = bool(self._excluded)
        self.excluded_parameters = frozenset(id(p) for m in self._excluded for p in m.parameters(False)) - {
            id(p) for m in names_from.modules() if m not in self._excluded for p in m.parameters(False)
        }

    def own_name(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        name = self._names.get(ref(module))
        return type(module).__name__ if name is None else name

    def is_whole_model(self, trained: int) -> bool:
        """Whether a compiled graph that trains so many parameters is all, or nearly all, of the model."""
        return trained > 0.8 * self._trained

    def name_at(self, frame: FrameType | None, is_thorough: bool) -> str:
        """Of the running module. One that is called from outside its parent has its caller's name in front.
        Unless `is_thorough`, a module that has only ever been called by its parent is taken to be again.
        """
        module = call_stack.innermost_module(frame)
        if not is_thorough and (name := self._plain_names.get(id(module))) is not None:
            return name
        running = list(call_stack.running_modules(frame))
        while running and ref(running[0]) not in self._names and any(ref(m) in self._names for m in running):
            del running[0]  # it is no part of the model, as one that wraps a function is not
        name, outer = (self.own_name(each) for each in (*running, None, None)[:2])
        is_plain = not name or name.startswith(outer)
        if is_plain and module is not None and ref(module) in self._names:
            self._plain_names.setdefault(id(module), name)
        else:
            self._plain_names[id(module)] = None
        return name if is_plain else outer + CALLS + name

    def excludes_part_of(self, module: nn.Module) -> bool:
        return not self._excluded.isdisjoint(module.modules())

    def excludes(self, frame: FrameType | None) -> bool:
        return not self._excluded.isdisjoint(call_stack.running_modules(frame))

    def within_graph(self, frame: FrameType) -> "GraphModules":
        """For a compiled graph that is running."""
        modules = call_stack.running_modules(frame)  # some backends run the graph as a module of its own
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
        roots = [inner if (inner := dynamo.compiled_original(m)) is not None else m for m in alive]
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
