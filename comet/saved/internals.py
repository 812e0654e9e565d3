"""Every private name of torch's that comet uses. tests/training/test_internals.py fails if one goes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from types import FrameType
from typing import Any, TypeGuard, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

F = TypeVar("F", bound=Callable[..., Any])

Gradients = tuple[Tensor | None, ...]
"""As a node's hooks get them."""

_RAW = "_raw_saved_"
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_CROSS_ENTROPY = nn.functional.cross_entropy.__code__
_FUNCTION_FILE = torch.autograd.function.__file__
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__


def version(tensor: Tensor) -> int:
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    viewed = tensor._base
    return tensor if viewed is None else viewed


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than strided memory on a device that has a backend."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def is_final(gradient: Tensor | None) -> TypeGuard[Tensor]:
    """Whether this is a plain gradient that nothing differentiates further, in reverse or in forward mode."""
    return (
        gradient is not None and not torch.is_grad_enabled() and is_plain(gradient) and not in_forward_mode()
    )


def in_forward_mode() -> bool:
    """Whether a level of dual tensors is open."""
    return torch.autograd.forward_ad._current_level >= 0


def storage_key(storage: torch.UntypedStorage) -> int:
    """Unique among living storages only."""
    return int(storage._cdata)


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()  # which counts as a user too
    return torch._C._storage_Use_Count(storage._cdata) - 1


def next_sequence_number() -> int:
    """Autograd numbers each thread's nodes as it makes them."""
    return int(torch._C._autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


@cache
def slots_of(node_type: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_RAW) for name in dir(node_type) if name.startswith(_RAW))


def saved_in(node: Node, slot: str) -> list[Any]:
    """What a slot holds, without unpacking it: what a pack hook returned, or else tensors."""
    try:
        raw = getattr(node, _RAW + slot)
        return [saved.data for saved in raw] if isinstance(raw, tuple) else [raw.data]
    except RuntimeError:  # backward has been through the node and freed it
        return []


def saved_argument(node: Node, *names: str) -> Any:
    """The first of these arguments, none a tensor, that the node has; else None."""
    for name in names:
        if hasattr(type(node), f"_saved_{name}"):
            return getattr(node, f"_saved_{name}")
    return None


def unpack_slot(node: Node, slot: str) -> Any:
    """As backward does it, through the unpack hook."""
    return getattr(node, f"_saved_{slot}")


def is_cross_entropy(code: object) -> bool:
    return code is _CROSS_ENTROPY


def function_of(node: Node) -> type | None:
    """The torch.autograd.Function that a node belongs to, if it is not built in."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


def is_module_hook(function: type) -> bool:
    """Whether this is the identity that torch inserts for a module's backward hooks."""
    return function is torch.nn.modules._functions.BackwardHookFunction


def backward_id() -> int:
    """A number for the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def running_node() -> Node:
    return torch._C._current_autograd_node()  # type: ignore[no-any-return]


def is_running_a_node() -> bool:
    """Not under compiled autograd, which calls a node's hooks without it."""
    return torch._C._current_autograd_node() is not None


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_allowed() -> bool:
    """False under torch.func's transforms."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def active_pack_hook() -> Callable[..., Any] | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def active_hooks() -> torch.autograd.graph.saved_tensors_hooks | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else None


def is_checkpoint_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == torch.utils.checkpoint.__name__


def saved_by_checkpoint(frame: FrameType | None) -> bool:
    """Whether `frame`, the caller of a pack hook, is gradient checkpointing as it saves a region's inputs."""
    if frame is not None and frame.f_code.co_filename == _FUNCTION_FILE:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == _CHECKPOINT_FILE


def compiled_inputs(frame: FrameType | None) -> Sequence[Any] | None:
    """The inputs of the compiled function, if `frame`, the caller of a pack hook, is one as it saves."""
    if frame is not None and frame.f_code.co_filename == _FUNCTION_FILE:
        frame = frame.f_back
    if frame is None or "_aot_autograd" not in frame.f_code.co_filename:
        return None
    return frame.f_locals.get("args") or ()


def caller() -> FrameType | None:
    """The frame that called the function that calls this."""
    return sys._getframe(1).f_back


def running_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules being called, from the innermost. Reading the stack needs no hooks on them."""
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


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


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """`module(...)` with its hooks, and without any override."""
    return module._call_impl


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside one that torch.compile returned."""
    return module._modules.get("_orig_mod")


def is_compiled(function: type | None) -> bool:
    """Whether torch.compile made this torch.autograd.Function."""
    return hasattr(function, "_lazy_backward_info")


def backward_graph(function: Any) -> tuple[torch.fx.Graph, int] | None:
    """A compiled Function's backward, and the place among its inputs of the first saved tensor."""
    info = function._lazy_backward_info
    module = getattr(info, "bw_module", None)
    if hasattr(info, "bw_module_fn"):  # the compiler's cache holds source code, which is traced again
        with suppress(Exception), torch._C._EnableTorchFunction():  # type: ignore[attr-defined]
            module = info.bw_module_fn()
    return (module.graph, function.num_symints_saved_for_bw) if module is not None else None


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def never_compiled(function: F) -> F:
    """Keeps torch.compile out of a hook and all that it calls, which it would meet at a graph break.

    Unlike torch.compiler.disable this adds no frame, costs nothing a call, and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def without_overrides() -> AbstractContextManager[object]:
    """Switches off `__torch_function__`, of modes and of subclasses."""
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()
