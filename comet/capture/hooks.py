"""The saved-tensor hooks that every region installs. They lead to the region of the calling thread.

They pass for fx GraphModules, since torch.compile treats such hooks as part of what it compiles. It guards on
their identity, and puts their graph into its cache's key. So code that runs under them never shares a
compiled graph with code that does not, be that another model, a checkpointed region, or this model after
`detach()`. There is one set for the process, so that a new compressor compiles nothing again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, GraphModule
from torch.nn import Module

from comet import internals
from comet.capture.handle import Handle
from comet.internals import call_stack


@internals.never_compiled
def pack_in_backward(tensor: Tensor) -> Handle:
    """It serves a second derivative, and stays exact."""
    with internals.without_overrides():
        handle = Handle(tensor.detach())
    handle.region = None
    return handle


class _Thread(threading.local):
    pack: Callable[[Tensor], Handle] = staticmethod(pack_in_backward)  # a GPU's backward thread has no region
    suspended: tuple[range, ...] = ()  # the sequence numbers of the region's nodes within `comet.exact()`


class Hook(GraphModule):
    """It has no code of its own. `graph` gives the one that identifies it to the compiler."""

    def __new__(cls, *arguments: object) -> "Hook":
        return object.__new__(cls)

    def __init__(self, graph: Callable[[], Graph]) -> None:
        Module.__init__(self)  # compiled autograd looks for its parameters
        vars(self)["_make_graph"] = graph

    @property  # type: ignore[misc]
    def graph(self) -> Graph:  # type: ignore[override]
        return vars(self)["_make_graph"]()  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return "comet's saved-tensor hook"


@internals.never_compiled
def _pack_cached(tensor: Tensor) -> Handle:
    with internals.sharing_versions():
        region = active_region()
        return pack_in_backward(tensor) if region is None else region.pack(tensor, call_stack.frame_at(1))  # type: ignore[no-any-return]


@internals.never_compiled
def _unpack_cached(handle: Handle) -> Tensor:
    return handle.unpack() if handle.region is None else handle.region.unpack(handle)


class PackHook(Hook, call_stack.SelectiveCache):
    thread = _Thread()
    __call__ = property(attrgetter("thread.pack"))  # type: ignore[assignment]  # which adds no Python frame

    def __init__(self, graph: Callable[[], Graph]) -> None:
        super().__init__(graph)
        self.use_for_cache(_pack_cached, _unpack_cached)


def active_pack_hook() -> Callable[..., Any] | None:
    """If comet's hooks are the innermost, the function that they lead to."""
    hook = internals.active_pack_hook()
    return PackHook.thread.pack if isinstance(hook, PackHook) else hook


def active_region() -> Any:
    """None in a backward pass."""
    return getattr(PackHook.thread.pack, "__self__", None) if internals.backward_id() == -1 else None


@contextmanager
def leading_to(pack: Callable[[Tensor], Handle], hooks: tuple[PackHook, Hook]) -> Iterator[None]:
    thread = PackHook.thread
    outer = thread.pack, thread.suspended
    thread.pack, thread.suspended = pack, ()
    try:
        with saved_tensors_hooks(*hooks):
            yield
    finally:
        thread.pack, thread.suspended = outer
