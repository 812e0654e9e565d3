"""What Python's stack shows of a save: the running modules, and torch's checkpoint."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from comet.internals import find

_MODULE_CALL = find("nn.Module._wrapped_call_impl.__code__")
_MODULE_FILE = nn.modules.module.__file__
_FUNCTION_FILE = torch.autograd.function.__file__
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
CHECKPOINT_FILES = _FUNCTION_FILE, _CHECKPOINT_FILE  # in which a region's input is saved
CROSS_ENTROPY: CodeType = nn.functional.cross_entropy.__code__


frame_at: Callable[[int], FrameType] = sys._getframe


def saves_checkpoint_input(frame: FrameType) -> bool:
    """`frame` has called the pack hook. `Function.apply` has a frame of its own before torch 2.14."""
    caller = frame.f_back if frame.f_code.co_filename == _FUNCTION_FILE else frame
    return caller is not None and caller.f_code.co_filename == _CHECKPOINT_FILE


def wrap_second_run(
    frame: FrameType | None, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> bool:
    """Wraps the function that runs a non-reentrant checkpoint again, if `frame` is saving an input of one."""
    while frame is not None and frame.f_code.co_filename in (_FUNCTION_FILE, _CHECKPOINT_FILE):
        for value in frame.f_locals.values():
            if type(value) is torch.utils.checkpoint._CheckpointFrame:
                value.recompute_fn = wrap(value.recompute_fn)
                return True
        frame = frame.f_back
    return False


def route_selective_cache(frame: FrameType | None) -> None:
    """If `frame` is beginning a selective checkpoint whose caller has not said whether hooks are to get what
    it caches, says that they are. An entry that may be changed in place cannot be replaced.
    """
    while frame is not None and frame.f_code.co_filename == _CHECKPOINT_FILE:
        if "forward_context" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            caching, cached = frame.f_locals["forward_context"], frame.f_locals["recompute_context"]
            if getattr(caching, "respect_saved_tensors_hooks", False) is None:
                caching.respect_saved_tensors_hooks = not cached.allow_cache_entry_mutation
            return
        frame = frame.f_back


class SelectiveCache:
    """From torch 2.14 on, a selective checkpoint takes the hooks for its cache from these attributes."""

    _checkpoint_internal = True

    def use_for_cache(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        vars(self)["_user_hooks"] = _CachePack(pack), unpack


class _CachePack(partial[Any]):
    @property
    def _checkpoint_internal(self) -> bool:
        """Torch asks this as each checkpointed region begins, a nested one too."""
        route_selective_cache(frame_at(1))
        return False


def caching_op(frame: FrameType | None) -> tuple[str, Any] | None:
    """The name and the results of the op whose result a selective checkpoint is caching in this frame."""
    if frame is None or frame.f_code.co_name != "wrap" or frame.f_code.co_filename != _CHECKPOINT_FILE:
        return None
    while frame.f_back is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return getattr(frame.f_locals["func"], "_opname", ""), frame.f_locals["out"]


def innermost_module(frame: FrameType | None) -> nn.Module | None:
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def lines_to(frame: FrameType | None) -> tuple[int, ...]:
    """The lines that are running in the innermost module and in its caller, but for those of nn.Module's
    call, which depend on its hooks.
    """
    lines, modules = [], 0
    while frame is not None and modules < 2:
        modules += frame.f_code is _MODULE_CALL
        if frame.f_code.co_filename != _MODULE_FILE:
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return tuple(lines)


def running_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules being called, from the innermost. Reading the stack needs no hooks on them."""
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
