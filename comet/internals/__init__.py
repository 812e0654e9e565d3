"""The private names of torch's that comet uses as a model runs. `check()` says so if this torch lacks one.

Those that run for every saved tensor are bound to torch's own functions, with no Python frame around them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, TypeGuard, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

F = TypeVar("F", bound=Callable[..., Any])

Gradients = tuple[Tensor | None, ...]
"""As a node's hooks get them."""

_NAMES = (
    "Tensor._backward_hooks Tensor._post_accumulate_grad_hooks "
    "Tensor._base Tensor._is_zerotensor Tensor._version UntypedStorage._cdata _C.DisableTorchFunction "
    "_C._autograd.SavedTensor.data _C._autograd._get_sequence_nr "
    "_C._autograd._saved_tensors_hooks_is_enabled "
    "_C._autograd._top_saved_tensors_default_hooks _C._current_autograd_node _C._current_graph_task_id "
    "_C._dynamo.eval_frame._FrameAction.SKIP _C._dynamo.eval_frame._FrameExecStrategy "
    "_C._dynamo.eval_frame.set_code_exec_strategy _C._functions.AccumulateGrad.variable "
    "_C._functions.MulBackward0._raw_saved_self _C._functions.MulBackward0._sequence_nr _C._has_storage "
    "_C._storage_Use_Count autograd.Variable._execution_engine.queue_callback "
    "autograd.forward_ad._current_level nn.Module._call_impl nn.Module._compiled_call_impl "
    "nn.Module._wrapped_call_impl "
    "overrides._get_current_function_mode ops.aten.mm.default._schema "
    "nn.modules._functions.BackwardHookFunction._backward_cls._forward_cls "
    "_C._functorch.get_interpreter_stack _C._functorch.TransformType.Jvp _C._DisableTorchDispatch "
    "_C._functions.MulBackward0._input_metadata _C._dynamo.eval_frame.get_eval_frame_callback "
    "_C._autograd._get_current_graph_task_keep_graph _C._will_engine_execute_node "
    "_C._autograd._saved_tensors_hooks_disable _C._autograd._saved_tensors_hooks_enable "
    "_C._SetExcludeDispatchKeyGuard _C.DispatchKey.ADInplaceOrView "
    "_log_softmax_backward_data utils.checkpoint._CheckpointFrame"
)
_CUDA_NAMES = "_C._cuda_getCurrentRawStream"
_MISSING: Any = object()


def find(name: str) -> Any:
    """A name that is missing must not fail the import, since the codec does without all of them."""
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return _MISSING


_RAW = "_raw_saved_"
ACCUMULATE_GRAD: type = find("_C._functions.AccumulateGrad")

version: Callable[[Tensor], int] = attrgetter("_version")

viewed: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that this one is a view of."""

storage_key: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
"""Unique among living storages only."""

use_count: Callable[[int], int] = find("_C._storage_Use_Count")
"""Of the storage with this key: one for each tensor, and one if a Python object for the storage is alive."""

sequence_number: Callable[[Node], int] = methodcaller("_sequence_nr")
"""Autograd numbers each thread's nodes as it makes them."""

next_sequence_number: Callable[[], int] = find("_C._autograd._get_sequence_nr")

backward_id: Callable[[], int] = find("_C._current_graph_task_id")
"""A number for the backward pass that this thread is in, or -1."""

without_overrides: Callable[[], AbstractContextManager[object]] = find("_C.DisableTorchFunction")
"""Switches off `__torch_function__`, of modes and of subclasses."""

without_dispatch_modes: Callable[[], AbstractContextManager[object]] = find("_C._DisableTorchDispatch")

input_metadata: Callable[[Node], Sequence[Any]] = attrgetter("_input_metadata")
"""The shape, dtype and device of each gradient that a node takes."""

current_raw_stream: Callable[[int], int] = find(_CUDA_NAMES)
"""The cudaStream_t that is current on the device with this index."""

log_softmax_backward: Callable[[Tensor, Tensor, int, torch.dtype], Tensor] = find(
    "_log_softmax_backward_data"
)
"""Autograd's own kernel, which takes the gradient, the result, its dimension and the input's dtype."""


def check(arguments: Iterable[tuple[str, str]]) -> None:
    """Raises if a private name is missing or has changed its meaning, which could make a gradient wrong.

    `arguments` are the names of nodes, each with one that the rules read of it.
    """
    names = [*_NAMES.split(), *(_CUDA_NAMES.split() if torch.version.cuda else ())]
    faults = [f"torch.{name} is missing" for name in names if find(name) is _MISSING]
    for op, name in arguments:
        kind = find(f"_C._functions.{op}")
        if kind is not _MISSING and argument_reader(kind, name) is None:
            faults.append(f"{op} has no _saved_{name}")
    if faults := faults or _changed_meanings():
        raise RuntimeError(
            f"comet relies on private parts of torch, and in torch {torch.__version__}, {'; '.join(faults)}. "
            "Upgrade cometz, or use an earlier torch (2.11 at least). compress() and decompress() still work."
        )


def _changed_meanings() -> list[str]:
    with torch.inference_mode(False), torch.enable_grad(), without_overrides():
        tensor = torch.ones(2, dtype=torch.float32, device="cpu")
        if type(tensor) is not Tensor or not hooks_allowed():  # a fake tensor, or a transform of torch.func
            return []
        alias = tensor.detach()
        tensor.add_(1)
        users = storage_users(alias)
        del tensor
        number, packed = next_sequence_number(), object()
        with torch.autograd.graph.saved_tensors_hooks(lambda _: packed, lambda _: alias):
            node = torch.ones_like(alias, requires_grad=True).exp().grad_fn
    assert node is not None
    meanings = {
        "a storage's use count is not that of its tensors": (users, storage_users(alias)) == (2, 1),
        "a detached tensor does not share its version": version(alias) == 1,
        "a node does not take the next sequence number": sequence_number(node) == number,
        "a node does not show what a hook packed": saved_in(node, "result") == [packed],
    }
    return [fault for fault, holds in meanings.items() if not holds]


def check_version(tensor: Tensor, expected: int, shape: Sequence[int] | None = None) -> None:
    """Autograd's own check, which it leaves to the hooks once there are any. A tensor that has given up its
    memory comes with the `shape` that it had.
    """
    if (now := version(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(shape or tensor.shape)} is at version {now}; expected "
            f"version {expected} instead."
        )


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None unless the tensor is strided memory on a device that has a backend."""
    if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # it wraps another tensor, as those of torch.func do
        return None


is_zero_tensor: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are just what lies in its memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch._C._has_storage(tensor)
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
    )


def kind_of(tensor: Tensor) -> str:
    """What sets apart a tensor that is not plain."""
    if tensor.is_nested:
        return "a nested tensor"
    return f"a {type(tensor).__name__}" if tensor.layout is torch.strided else f"the layout {tensor.layout}"


def bytes_of(tensor: Tensor) -> int:
    """About what any kind of tensor holds."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(bytes_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return tensor.numel() * tensor.itemsize
    return tensor._nnz() * (tensor.itemsize + 8 * (tensor.ndim if tensor.is_sparse else 1))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(base_of(tensor), nn.Parameter)


def is_final(gradient: Tensor | None) -> TypeGuard[Tensor]:
    """Whether this is a plain gradient that nothing differentiates further, in reverse or in forward mode."""
    return (
        gradient is not None and not torch.is_grad_enabled() and is_plain(gradient) and not in_forward_mode()
    )


def in_forward_mode() -> bool:
    """Whether a level of dual tensors is open."""
    return torch.autograd.forward_ad._current_level >= 0


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()  # which counts as a user too
    return use_count(storage_key(storage)) - 1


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


@cache
def slot_reader(slot: str) -> Callable[[Node], Any]:
    """Gives a node's saved tensor, or a tuple of them. The `data` of each is what `saved_in` lists."""
    return attrgetter(_RAW + slot)


def argument_reader(node_type: type, names: str) -> Callable[[Node], Any] | None:
    """Gives a node's argument that is no tensor. `names` may list several that it goes by, as a|b."""
    found = (f"_saved_{name}" for name in names.split("|") if hasattr(node_type, f"_saved_{name}"))
    return next(map(attrgetter, found), None)


def saved_argument(node: Node, name: str) -> Any:
    """None if the node has no such argument."""
    return getattr(node, f"_saved_{name}", None)


def node_types(names: Iterable[str]) -> frozenset[type]:
    """Testing a node's type is quicker than testing its name."""
    return frozenset(find(f"_C._functions.{name}") for name in names) - {_MISSING}


def leaf_of(node: Node | None) -> Tensor | None:
    """The leaf whose gradient this node accumulates, if it is such a node."""
    return node.variable if type(node) is ACCUMULATE_GRAD else None  # type: ignore[union-attr]


def unpack_slot(node: Node, slot: str) -> Any:
    """As backward does it, through the unpack hook."""
    return getattr(node, f"_saved_{slot}")


def function_of(node: Node) -> type | None:
    """The torch.autograd.Function that a node belongs to, if it is not built in."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


def is_module_hook(function: type) -> bool:
    """Whether this is the identity that torch inserts for a module's backward hooks."""
    return function is torch.nn.modules._functions.BackwardHookFunction


def is_reentrant_checkpoint(node: Node) -> bool:
    return function_of(node) is torch.utils.checkpoint.CheckpointFunction


def running_node() -> Node:
    return torch._C._current_autograd_node()  # type: ignore[no-any-return]


def is_running_a_node() -> bool:
    """Not under compiled autograd, which calls a node's hooks without it."""
    return torch._C._current_autograd_node() is not None


keeps_graph: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph")
"""Whether the running backward pass has `retain_graph`."""


def is_wanted(accumulator: Node) -> bool:
    """Whether the running backward pass computes the gradient of this node's leaf."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator))  # type: ignore[attr-defined]
    except RuntimeError:  # `autograd.grad` returns that gradient
        return True


def sharing_versions() -> AbstractContextManager[object]:
    """Within a dispatch mode, `detach` would otherwise give a tensor a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)  # type: ignore[no-any-return]


Switches = tuple[Callable[..., None], Callable[[], None]]
"""The functions with which torch.func disables saved-tensor hooks, and enables them again."""

HOOK_SWITCHES: Switches = (
    find("_C._autograd._saved_tensors_hooks_disable"),
    find("_C._autograd._saved_tensors_hooks_enable"),
)


def set_hook_switches(switches: Switches) -> None:
    home: Any = torch._C._autograd
    home._saved_tensors_hooks_disable, home._saved_tensors_hooks_enable = switches


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_allowed() -> bool:
    """False under torch.func's transforms."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def in_func_jvp() -> bool:
    """torch.func.jvp allows hooks, but wraps every tensor that they make."""
    functorch = torch._C._functorch
    return any(
        level.key() == functorch.TransformType.Jvp for level in functorch.get_interpreter_stack() or ()
    )


def active_pack_hook(while_tracing: bool = False) -> Callable[..., Any] | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(while_tracing)
    return hooks[0] if hooks else None


def active_hooks() -> torch.autograd.graph.saved_tensors_hooks | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else None


def is_checkpoint_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == torch.utils.checkpoint.__name__


def _skipping(function: F, is_recursive: bool) -> F:
    with suppress(AttributeError):  # `check` reports it
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        strategy = frames._FrameExecStrategy(skip, skip if is_recursive else frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: F) -> F:
    """Keeps torch.compile out of a hook and all that it calls, which it would meet at a graph break.

    Unlike torch.compiler.disable this adds no frame, costs nothing a call, and does not import the compiler.
    """
    return _skipping(function, is_recursive=True)


def passed_over(function: F) -> F:
    """Keeps torch.compile out of a function, but not out of those that it calls."""
    return _skipping(function, is_recursive=False)


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()
