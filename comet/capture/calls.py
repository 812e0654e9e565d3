"""Steps into a model's calls, outside any code that torch.compile makes of them."""

import copy
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol
from weakref import WeakSet

from torch import nn
from torch.compiler import is_dynamo_compiling

from comet import internals
from comet.internals import call_stack, dynamo, nn_module

Results = Callable[[object], None]


class Owner(Protocol):
    def __call__(self, scope: ExitStack, inputs: object, is_compiled: bool, /) -> Results | None:
        """Enters what must surround one call, and returns the function that takes its output."""


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _Call:
    """Stands in for a module's call.

    torch.compile(model) may run this with the compiler switched on. The compiler must then pass over comet's
    own frames, and take up the model's.
    """

    def __init__(self, calls: "Calls", module: nn.Module) -> None:
        self.calls, self.module, self.inner = calls, module, nn_module.call_override(module)

    @internals.passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return (self.inner or nn_module.plain_call(self.module))(*args, **kwargs)
        scope, call, results = self._begin((args, kwargs), bool(dynamo.compiler_callback()))
        try:
            output = call(*args, **kwargs)
            if results is not None:
                results(output)
        except BaseException as error:
            _close(scope, error)
            raise
        _close(scope, None)
        return output

    @internals.never_compiled
    def _begin(
        self, inputs: object, is_compiling: bool
    ) -> tuple[ExitStack, Callable[..., Any], Results | None]:
        running = call_stack.running_modules(call_stack.frame_at(0))
        if (called := next(running, self.module)) is not self.module:  # DataParallel copies every attribute
            self.calls.warn("DataParallel's replicas stay exact: use DistributedDataParallel.")
            if getattr(vars(called).get("forward"), "func", None) is _forward:
                del vars(called)["forward"]
            return ExitStack(), nn_module.plain_call(called), None
        if is_compiling and dynamo.compiled_original(caller := next(running, called)) is called:
            self.calls.wrappers.add(caller)
        with ExitStack() as scope:
            results = self.calls.owner(scope, inputs, is_compiling or is_compiled(called))
            return scope.pop_all(), self.inner or nn_module.plain_call(called), results


@internals.never_compiled
def _close(scope: ExitStack, error: BaseException | None) -> None:
    if error is None:
        scope.close()
    else:
        scope.__exit__(type(error), error, error.__traceback__)


def is_compiled(module: nn.Module) -> bool:
    """Whether the module's own call is, in any of the ways that leave a mark on it."""
    call = nn_module.call_override(module)
    while isinstance(call, _Call):
        call = call.inner
    return dynamo.is_compiled_callable(call) or dynamo.is_compiled_callable(vars(module).get("forward"))


def owners_of(module: nn.Module) -> list[Owner]:
    call, owners = nn_module.call_override(module), []
    while isinstance(call, _Call):
        owners.append(call.calls.owner)
        call = call.inner
    return owners


class _Attributes:
    """What a module needs while its calls are stepped into, so that compiling it does not bypass that."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._own: dict[str, Any] = {"compile": self._compile, "__getstate__": self._state}
        # For a forward pass that is torch's own, torch.compile(model) would compile the model's call itself.
        if type(module).forward.__module__.startswith("torch.nn."):
            self._own["forward"] = functools.update_wrapper(
                functools.partial(_forward, module), module.forward
            )
            self._own["__prepare_scriptable__"] = functools.partial(copy.copy, module)  # a plain one
        self._own = {name: value for name, value in self._own.items() if name not in vars(module)}
        vars(module).update(self._own)

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        """`compile()` would put its own call in the place of comet's."""
        module, outermost = self._module, nn_module.call_override(self._module)
        self.remove("forward")
        type(module).compile(module, *args, **kwargs)
        if isinstance(call := outermost, _Call):
            while isinstance(call.inner, _Call):
                call = call.inner
            call.inner = nn_module.call_override(module)
            nn_module.set_call_override(module, outermost)

    def _state(self) -> Any:
        """Copies and pickles are plain."""
        state = type(self._module).__getstate__(self._module)
        if not isinstance(state, dict):
            return state
        return {
            k: v for k, v in state.items() if v is not self._own.get(k, self) and not isinstance(v, _Call)
        }

    def remove(self, *names: str) -> None:
        for name in names or self._own:
            if name in self._own and vars(self._module).get(name) is self._own[name]:
                del vars(self._module)[name]


class Calls:
    """Of one compressor. It stays in place for as long as anything holds it."""

    def __init__(self, modules: list[nn.Module], owner: Owner, warn: Callable[[str], None]) -> None:
        self.owner, self.warn = owner, warn
        self.wrappers: WeakSet[nn.Module] = WeakSet()  # that torch.compile has put around the model
        self._modules, self._users, self._lock = modules, 0, threading.Lock()
        self._placed: list[tuple[_Call, _Attributes]] = []

    def hold(self) -> None:
        with self._lock:
            self._users += 1
            for module in self._modules if self._users == 1 else ():
                self._placed.append((call := _Call(self, module), _Attributes(module)))
                nn_module.set_call_override(module, call)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._placed and not self._users:
                call, attributes = self._placed.pop()
                attributes.remove()
                if (outer := nn_module.call_override(call.module)) is call:
                    nn_module.set_call_override(call.module, call.inner)
                while isinstance(outer, _Call):  # another compressor's is on top
                    if outer.inner is call:
                        outer.inner = call.inner
                    outer = outer.inner

    def restore_wrappers(self) -> None:
        """One that was made meanwhile has chosen how to call the model by the attributes that it had."""
        for wrapper in self.wrappers:
            if type(dynamo.compiled_original(wrapper)).forward.__module__.startswith("torch.nn."):  # type: ignore[union-attr]
                dynamo.choose_call_again(wrapper)
