"""The private parts of torch.compile through which comet reads and rewrites AOTAutograd's graphs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

from comet.internals.call_stack import frame_at


class PartitionedGraphs(NamedTuple):
    forward: torch.fx.GraphModule
    backward: torch.fx.GraphModule
    outputs: int  # of the forward graph, before what it saves
    static: list[int]  # its inputs that are parameters or buffers
    trained: list[int]  # those that need a gradient
    parameters: list[int]  # those that are known to be parameters


NOT_DONATED = "comet_not_donated"
"""In the `meta` of a backward graph's input. torch refuses `retain_graph` once it has donated any."""


def after_partitioning(take: Callable[[PartitionedGraphs], bool]) -> None:
    """Takes over the step in which the compiler would put saved-tensor hooks into its graphs, whenever `take`
    returns True. That step follows any partitioner, on every backend that trains.
    """
    module = import_module("torch._functorch._aot_autograd.graph_compile")
    names = "maybe_inline_graph_saved_tensors_hooks", "collect_bw_donated_buffer_idxs"
    if not all(hasattr(module, name) for name in names):
        raise RuntimeError(
            f"comet cannot compress compiled code on torch {torch.__version__}: upgrade cometz"
        )
    original, all_donated = (getattr(module, name) for name in names)

    def donated(forward: Any, backward: Any, meta: Any) -> list[int]:
        inputs = backward.graph.find_nodes(op="placeholder")
        return [
            index for index in all_donated(forward, backward, meta) if NOT_DONATED not in inputs[index].meta
        ]

    def step(forward: Any, backward: Any, outputs: int, meta: Any, config: Any, static: list[int]) -> None:
        trained = [index for index, info in enumerate(meta.input_info) if info.requires_grad]
        sources = config.aot_autograd_arg_pos_to_source or ()  # such as L['self']._parameters['weight']
        is_in_step = len(sources) == len(forward.graph.find_nodes(op="placeholder"))
        parameters = [i for i, source in enumerate(sources) if is_in_step and "_parameters" in repr(source)]
        if not take(PartitionedGraphs(forward, backward, outputs, static, trained, parameters)):
            original(forward, backward, outputs, meta, config, static)

    vars(module).update(zip(names, (step, donated), strict=True))


def add_to_cache_key(node: torch.fx.Node, text: str) -> None:
    """For a node of a saved-tensor hook's graph."""
    node.meta |= {"is_wrapped": True, "user_cache_hash": text}


def compiling_backend() -> str:
    """The backend that this thread is compiling for: "inductor", "cudagraphs" or "other"."""
    callers = {frame.f_globals.get("__name__") for frame, _ in walk_stack(frame_at(0))}
    if "torch._inductor.compile_fx" in callers:
        return "cudagraphs" if torch._inductor.config.triton.cudagraphs else "inductor"
    return "cudagraphs" if "torch._dynamo.backends.cudagraphs" in callers else "other"


def prefers_channels_last(graph: torch.fx.Graph) -> bool:
    lowering = import_module("torch._inductor.graph").GraphLowering
    return bool(lowering.decide_layout_opt(graph.owning_module, is_inference=False))


@contextmanager
def faking(like: Any) -> Iterator[None]:
    """Within it, ops give fake tensors of the same mode as `like`."""
    with like.fake_mode, import_module("torch._dispatch.python").enable_python_dispatcher():
        yield


def traced_size(size: Any) -> int:
    """The value that a dynamic size had. One that depends on the data has none, and counts as large."""
    return size if isinstance(size, int) else int(size.node.hint or 4096)


is_erased: Callable[[torch.fx.Node], bool] = attrgetter("_erased")


def is_saved_unchecked(node: torch.fx.Node) -> bool:
    """Whether the compiler keeps this saved tensor apart, without a check of its version."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))


def mutates(operator: Any) -> bool:
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def is_pure(operator: Any) -> bool:
    """Whether a graph's op is known to do nothing but return its result."""
    if not hasattr(operator, "namespace"):  # arithmetic on sizes, or taking one of several results
        return getattr(operator, "__module__", "") in ("_operator", "math", "torch")
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return bool(operator.name() == "flex_attention_backward")
    return operator.namespace in ("aten", "prims") and not mutates(operator)


def argument_names(operator: Any) -> list[str]:
    """Empty for what is neither an ATen operator nor a higher-order one, such as flex attention."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return list(inspect.signature(operator.__call__).parameters)
    return [argument.name for argument in operator._schema.arguments] if hasattr(operator, "_schema") else []
