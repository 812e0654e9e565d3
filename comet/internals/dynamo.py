"""The private marks that torch.compile leaves on modules and Functions. This does not import the compiler."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from comet.internals import find


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside one that torch.compile returned."""
    children = module._modules  # a scripted module's has no `get`
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def is_compiled(function: type | None) -> bool:
    """Whether torch.compile made this torch.autograd.Function."""
    return hasattr(function, "_lazy_backward_info")


def is_compiled_callable(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def choose_call_again(wrapper: Any) -> None:
    """Makes a module that torch.compile returned choose again how it calls the one inside."""
    wrapper._initialize()


compiler_callback: Callable[[], object] = find("_C._dynamo.eval_frame.get_eval_frame_callback")
"""True if the compiler takes up the frames that this thread enters."""


class _SecondRun:
    """A compiled Function's context, through which its backward pass frees and overwrites nothing."""

    def __init__(self, node: Any, saved: Sequence[Tensor]) -> None:
        self._node, self.saved_tensors = node, tuple(saved)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        pass


def rerun_compiled(node: Any, gradients: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> Any:
    """Calls a compiled Function's backward. It gets a `copy` of each saved tensor that it may overwrite."""
    function = node._forward_cls
    donated = {index - function.num_symints_saved_for_bw for index in function.metadata.bw_donated_idxs or ()}
    saved = [copy(tensor) if index in donated else tensor for index, tensor in enumerate(node.saved_tensors)]
    is_boxed = getattr(function, "boxed_grads_call", False)
    return function.backward(_SecondRun(node, saved), *([list(gradients)] if is_boxed else gradients))
