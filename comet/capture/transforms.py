"""Lets torch.func's reverse-mode transforms start within a region. What they save stays exact.

They raise if any saved-tensor hooks are installed, and offer no hook of their own. So while a region is open,
comet stands in for the two functions that they call first and last, and lifts its hooks in between.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd.graph import saved_tensors_hooks

from comet import internals
from comet.capture.hooks import PackHook

_disable_hooks, _enable_hooks = internals.HOOK_SWITCHES


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lifted: list[saved_tensors_hooks] = []


_thread, _lock = _Thread(), threading.Lock()
_regions: set[object] = set()  # that are open, in any thread


@internals.never_compiled
def _disable(*args: Any, **kwargs: Any) -> None:
    while (hooks := internals.active_hooks()) is not None and isinstance(hooks.pack_hook, PackHook):
        hooks.__exit__()
        _thread.lifted.append(hooks)
    _disable_hooks(*args, **kwargs)


@internals.never_compiled
def _enable() -> None:
    _enable_hooks()
    while _thread.lifted:
        _thread.lifted.pop().__enter__()


@contextmanager
def allowing_transforms(region: object) -> Iterator[None]:
    try:
        with _lock:
            _regions.add(region)
            internals.set_hook_switches((_disable, _enable))
        yield
    finally:
        with _lock:
            _regions.discard(region)
            if not _regions:
                internals.set_hook_switches(internals.HOOK_SWITCHES)
