"""A span of one thread's work within which saved tensors are compressed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.graph.hazards import PLAIN_GRAPH, is_plain_graph
from comet.capture.graph.nodes import nodes_behind
from comet.capture.handle import Activation, Handle
from comet.capture.hooks import Hook, leading_to, pack_in_backward
from comet.capture.transforms import allowing_transforms
from comet.compiler.description import GraphOptions
from comet.compiler.entry import PACK_HOOKS, UNPACK_GRAPH
from comet.internals import call_stack, dtensor
from comet.measure.step import MeasuredStep
from comet.measure.watch import Watch
from comet.planning.sites import Scope
from comet.runtime.forward import ForwardPass
from comet.training.graphs import Graph
from comet.training.steps import Steps


class Region:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._graph = steps, Graph()
        self._forward: ForwardPass | None = None
        self._seen_backward = -1
        # The id of a backward pass in which unpacking is all there is to do.
        self._plain_backward: int | None = None
        self._first_node = self._searched_until = internals.next_sequence_number()

    @internals.never_compiled
    def pack(self, tensor: Tensor, frame: FrameType | None = None) -> Handle:
        if internals.backward_id() != -1:
            return pack_in_backward(tensor)
        frame = frame or call_stack.frame_at(0).f_back  # None if no Python code has called the op
        if self._forward is not None and not has_torch_function_unary(tensor):
            handle = self._forward.save(tensor, frame)
        else:
            with internals.without_overrides():
                handle = self.forward_pass().save(tensor, frame)
        handle.region = self
        return handle

    def forward_pass(self) -> ForwardPass:
        """It begins with the first save."""
        if self._forward is None:
            self._forward = self._steps.begin_forward(self._first_node, self._graph)
            if self.measured is not None and self.measured.wants_probes:
                self._forward.recorder.walk.prehook = self._at_node
        return self._forward

    @property
    def watch(self) -> Watch:
        return self._steps.watch

    @property
    def measured(self) -> MeasuredStep | None:
        return self._steps.measured

    def see_backward(self) -> bool:
        """Returns whether the running pass is the user's, and not a probe."""
        if not self._knows(internals.backward_id()):
            self._on_backward()
        return self.measured is None or not self.measured.is_probing

    @staticmethod
    @internals.never_compiled
    def unpack(handle: Handle) -> Tensor:
        region: Region | None = handle.region
        if region is not None and region._plain_backward != internals.backward_id():
            tensor = region._unpack_and_observe(handle)
        elif handle.tensor is None:  # the usual case, without the call of `handle.unpack`
            tensor = handle.stored.load(handle.restore, None)
        else:
            tensor = handle.unpack()
        return tensor if handle.spec is None else dtensor.wrapped(tensor, handle.spec)

    def _knows(self, backward: int) -> bool:
        return backward == self._steps.backward == self._seen_backward and self._forward is None

    def _unpack_and_observe(self, handle: Handle) -> Tensor:
        """For a backward pass's first save, and for all of one that is measured or that builds a graph."""
        steps, backward = self._steps, internals.backward_id()
        if type(handle) is Activation and torch.is_grad_enabled() and backward not in (-1, steps.backward):
            steps.hazards.differentiated(handle)
        if not self._knows(backward):
            with internals.without_overrides():
                self._on_backward()
        if steps.offload is not None and steps.offload.unread is not None:
            steps.offload.begin_fetching()
        if (measured := steps.measured) is not None:
            return measured.unpack(handle)
        if backward == steps.backward != -1:
            self._plain_backward = backward
        return handle.unpack()

    @internals.never_compiled
    def _on_backward(self) -> None:
        if internals.backward_id() != -1:
            self.end()  # if backward was called within the region
        self._steps.in_backward(self._graph)
        if not torch.is_grad_enabled():
            self._seen_backward = self._steps.backward

    def _at_node(self, gradients: internals.Gradients) -> None:
        if not torch.compiler.is_compiling():
            self._on_backward()
            measured = self._steps.measured
            if self._graph.is_measured_in(measured) and self._steps.backward == internals.backward_id():
                assert measured is not None
                measured.at_node(gradients)

    @internals.never_compiled
    def results(self, value: object) -> None:
        """Takes what an op or the model returned. Backward may start at any of it."""
        if internals.backward_id() != -1:
            return
        with internals.without_overrides():
            nodes = [node for tensor in tensors_within(value) if (node := tensor.grad_fn) is not None]
            if self._steps.watch.searches:
                self._steps.watch.search(nodes, self._searched_until)
                self._searched_until = internals.next_sequence_number()
            if self._forward is None:
                if nodes and any(map(is_plain_graph, nodes_behind(nodes))):
                    self._steps.warn_once(PLAIN_GRAPH)
                return
            if nodes:
                self._forward.recorder.take_results(nodes)

    @internals.never_compiled
    def end(self) -> None:
        forward, self._forward = self._forward, None
        if forward is not None:
            self._first_node = forward.recorder.walk.next_node
            with internals.without_overrides():
                self._steps.end_forward(forward)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        try:
            steps, budget = self._steps, self._steps.budget
            options = GraphOptions(steps.policy.derives is Scope.ALL, steps.packs_exact)
            with (
                steps.watching(),
                leading_to(self.pack, (PACK_HOOKS[options], _UNPACK_HOOK)),
                allowing_transforms(self),
                budget.recomputing(self.pack) if budget else nullcontext(),
            ):
                yield
            self.end()
        except RuntimeError as error:
            if "saved tensor hooks" in str(error) and "torch.func" in str(error):
                raise RuntimeError(
                    "torch.func's transforms cannot start under saved-tensor hooks, such as a checkpoint's. "
                    "If `recompute` checkpoints the block that calls one, leave that block out."
                ) from error
            raise
        finally:
            self._forward = None


class _UnpackHook(Hook):
    __call__ = staticmethod(Region.unpack)  # type: ignore[assignment]


_UNPACK_HOOK = _UnpackHook(UNPACK_GRAPH)


class Results(TorchFunctionMode):
    """Shows a region the results of the ops outside the model. Nothing else leads to a loss's node."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    @internals.never_compiled
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._region.results(result)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the model it would cost time, and some modules take another path under any mode."""
        if internals.innermost_function_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
