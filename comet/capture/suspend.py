"""`comet.exact()`. It suspends comet's hooks, so that compiled code within it is not rewritten."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from comet import internals
from comet.capture.hooks import PackHook

in_exact_region = ContextVar("comet.exact", default=False)


@contextmanager
def exact() -> Iterator[None]:
    """Whatever autograd saves within this block, or within a function that it decorates, stays exact."""
    token = in_exact_region.set(True)
    try:
        with _hooks_suspended():
            yield
    finally:
        in_exact_region.reset(token)


class _OpByOp(TorchFunctionMode):
    """Puts the hooks back around each op that allows them, so that the report still counts what it saves."""

    def __init__(self, hooks: saved_tensors_hooks) -> None:
        super().__init__()
        self._hooks = hooks

    @internals.never_compiled
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling() or not internals.hooks_allowed() or internals.active_pack_hook():
            return func(*args, **(kwargs or {}))
        with self._hooks:
            return func(*args, **(kwargs or {}))


@contextmanager
@internals.never_compiled
def _hooks_suspended() -> Iterator[None]:
    hooks = internals.active_hooks()
    if hooks is None or not getattr(hooks.pack_hook, "__module__", "").startswith("comet."):
        yield
        return
    thread, first = PackHook.thread, internals.next_sequence_number()
    earlier = thread.suspended
    thread.suspended = (*earlier, range(first, sys.maxsize))
    hooks.__exit__()
    try:
        with _OpByOp(hooks):
            yield
    finally:
        hooks.__enter__()
        thread.suspended = (*earlier, range(first, internals.next_sequence_number()))


def was_suspended_for(node: Node) -> bool:
    return any(internals.sequence_number(node) in numbers for numbers in PackHook.thread.suspended)
