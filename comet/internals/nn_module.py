"""The private tables in which torch keeps a module's call, hooks and parameters."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Size, Tensor, nn
from torch.utils.hooks import RemovableHandle


def call_override(module: nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def set_call_override(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Makes `module(...)` run `call`, as `module.compile()` does.

    Unlike a pair of hooks this can clean up after Ctrl-C, and torch leaves it out of copies and pickles.
    """
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def set_forward_hook(module: nn.Module, key: int, hook: Callable[..., Any] | None) -> None:
    """torch.compile guards on a hook's key, and `register_forward_hook` would take a new one every time."""
    if hook is None:
        module._forward_hooks.pop(key, None)
        module._forward_hooks_with_kwargs.pop(key, None)
    else:
        module._forward_hooks_with_kwargs[key] = True
        module._forward_hooks[key] = hook


_REGISTERING = threading.Lock()  # two threads could each make the table for a tensor's first hook


class _FirstHook(partial[None]):
    """It changes no gradient, so the order among such hooks does not matter."""


def register_first_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """The hook sees the gradient as autograd computed it, before any other hook has changed it."""
    with _REGISTERING:
        handle: RemovableHandle = parameter.register_hook(_FirstHook(hook))
        hooks: Any = parameter._backward_hooks
        for key, other in list(hooks.items()):  # autograd does not see `move_to_end`
            if type(other) is not _FirstHook and hooks.pop(key, None) is not None:
                hooks[key] = other
    return handle


own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")
"""Reading an attribute instead could run a parametrization."""


_FORWARD_HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
"""The attributes in which torch keeps a module's hooks, parameters, buffers, children and call."""


def users_forward_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Copies of the tables, by their attributes' names, without comet's hooks, whose keys are negative."""
    tables = {name: vars(module)[name].copy() for name in _FORWARD_HOOKS}
    for table in tables.values():
        for key in [key for key in table if key < 0]:
            del table[key]
    return tables


own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    """FSDP2's groups of parameters."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            yield from filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def sharded_parameters(model: nn.Module) -> dict[Tensor, Tensor]:
    """The optimizer's parameter for each one that FSDP2 gathers, and that autograd sees in its place."""
    shards = (shard for group in fsdp_groups(model) for shard in group.fsdp_params)
    return {s._unsharded_param: s.sharded_param for s in shards if hasattr(s, "_unsharded_param")}


def gathered_shape(parameter: Tensor) -> Size:
    """ZeRO-3 leaves a parameter no values between its uses."""
    return getattr(parameter, "ds_shape", parameter.shape)


@contextmanager
def without_accumulation_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Such a hook may step an optimizer within backward."""
    tables = [(hooks, dict(hooks)) for p in parameters if (hooks := p._post_accumulate_grad_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in tables:
            hooks.update(entries)


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """`module(...)` with its hooks, and without any override."""
    return module._call_impl
