"""What Python's stack shows of a save: the running modules, and torch's checkpoint."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from comet.internals import find

_MODULE_CALL = find("nn.Module._wrapped_call_impl.__code__")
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


def innermost_module(frame: FrameType | None) -> nn.Module | None:
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def running_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules being called, from the innermost. Reading the stack needs no hooks on them."""
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
