"""`recompute=`: steps into the calls of the blocks that may be checkpointed, while a region is open."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, UntypedStorage, nn

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.graph.nodes import all_saved, nodes_behind
from comet.capture.hooks import active_pack_hook
from comet.capture.suspend import in_exact_region
from comet.internals import call_stack, nn_module
from comet.planning.sites import Form, Site
from comet.recompute.blocks import Block, BlockChooser
from comet.recompute.checkpointing import Checkpointer
from comet.recompute.turns import Turns
from comet.runtime.forward import Runtime


def _counting(call: Callable[..., Any], block: Block, size: int, *args: Any, **kwargs: Any) -> Any:
    """Adds up what the block would have saved, on the way to the checkpoint's own hooks."""
    hooks, total, opaque = internals.active_hooks(), 0, 0
    first_node = internals.next_sequence_number()
    floats: dict[int, int] = {}  # the bytes of a storage, by the id of what the checkpoint packed it as
    if hooks is None or internals.backward_id() != -1:
        return call(*args, **kwargs)
    seen: WeakSet[UntypedStorage] = WeakSet(filter(None, map(_storage_of, tensors_within((args, kwargs)))))

    @wraps(hooks.pack_hook)  # so that it passes for the checkpoint's own, to torch and to `comet.exact()`
    @internals.never_compiled
    def pack(tensor: Tensor) -> Any:
        nonlocal total, opaque
        packed = hooks.pack_hook(tensor)
        if (storage := _storage_of(tensor)) is not None and storage not in seen:
            seen.add(storage)
            total += storage.nbytes()
            if tensor.is_floating_point():
                floats[id(packed)] = storage.nbytes()
            else:
                opaque += storage.nbytes()
        return packed

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks.unpack_hook):
        result = call(*args, **kwargs)
    for node in nodes_behind((output.grad_fn for output in tensors_within(result)), first_node):
        if internals.function_of(node):
            opaque += sum(floats.get(id(packed), 0) for packed in all_saved(node))
    block.resize(size)
    block.raw, block.opaque = total, opaque / max(total, 1)
    return result


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    is_plain = type(tensor) is Tensor and not isinstance(internals.viewed(tensor), nn.Parameter)
    return internals.storage_of(tensor) if is_plain else None


class _BlockCall:
    """Stands in for a block's call."""

    def __init__(self, recomputer: "Recomputer", index: int, module: nn.Module) -> None:
        self.index, self.module = index, ref(module)
        self.inner: Callable[..., Any] | None = None
        self._recomputer = ref(recomputer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, recomputer = self.module(), self._recomputer()
        assert module is not None and recomputer is not None
        call = self.inner or nn_module.plain_call(module)
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        called = next(call_stack.running_modules(call_stack.frame_at(0).f_back), module)
        if called is not module:  # a replica that DataParallel made
            return nn_module.plain_call(called)(*args, **kwargs)
        return recomputer.run(recomputer.chooser.blocks[self.index], module, call, args, kwargs)


class Recomputer:
    def __init__(self, blocks: dict[str, nn.Module], runtime: Runtime, steps: threading.RLock) -> None:
        """`steps` is held while a step begins or ends."""
        self.chooser, self._steps = BlockChooser(list(blocks)), steps
        self.sites: list[Site] = []  # one for each call that this step has checkpointed
        self.has_cache = False  # the latest of them wrote to one
        self._calls = [_BlockCall(self, *each) for each in enumerate(blocks.values())]
        self._modules, self._checkpointer = runtime.modules, Checkpointer(runtime.devices, Turns())
        self._regions: dict[object, Callable[[], float | None]] = {}  # by their pack hooks
        self._lock = threading.Lock()

    @contextmanager
    def within(self, pack: object, least: Callable[[], float | None]) -> Iterator[None]:
        """`least` gives the fewest bytes that the saves so far could hold, or None if there is ample room."""
        with self._lock:
            if not self._regions:
                for call in self._calls:
                    if (module := call.module()) is not None:
                        call.inner = nn_module.call_override(module)
                        nn_module.set_call_override(module, call)
            self._regions[pack] = least
        try:
            yield
        finally:
            with self._lock:
                del self._regions[pack]
                for call in () if self._regions else self._calls:
                    if (module := call.module()) is not None and nn_module.call_override(module) is call:
                        nn_module.set_call_override(module, call.inner)
                    call.inner = None

    def run(
        self, block: Block, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Within the user's own checkpoint or `comet.exact()`, other hooks than the region's are active."""
        ask = self._regions.get(active_pack_hook())
        if ask is None or internals.backward_id() != -1:
            return call(*args, **kwargs)
        with self._checkpointer.turns.taken_for(threading.get_ident()):
            if not torch.is_grad_enabled():
                return call(*args, **kwargs)
            return self._run_as_chosen(block, module, call, args, kwargs, ask())

    def _run_as_chosen(
        self,
        block: Block,
        module: nn.Module,
        call: Callable[..., Any],
        args: Any,
        kwargs: Any,
        least: float | None,
    ) -> Any:
        size = next((x.numel() for each in (*args, kwargs) for x in tensors_within(each)), 1) or 1
        if not block.size and any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            return call(*args, **kwargs)
        with self._steps:
            is_checkpointed = self.chooser.decide(block, size, least)
        if not is_checkpointed:
            return call(*args, **kwargs)

        if size > block.size:
            call = partial(_counting, call, block, size)
        modules = self._modules
        token = in_exact_region.set(modules.excludes_any and modules.excludes_part_of(module))
        try:
            result, has_cache = self._checkpointer.run(block.name, module, call, args, kwargs)
        finally:
            in_exact_region.reset(token)
        site = Site.at((block.name, 0), ("checkpoint.block",), (size,), int(block.raw * size / block.size))
        site.form, self.has_cache = Form.RECOMPUTED, has_cache
        self.sites.append(site)
        return result
