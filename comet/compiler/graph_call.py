"""One call of a rewritten graph: hands its saves to the executor, and its layers to the watch."""

from collections.abc import Sequence
from itertools import islice
from math import prod
from types import FrameType
from typing import Protocol

import torch
from torch import Tensor

from comet import internals
from comet.compiler.description import Description, Packed
from comet.measure.closed_forms import Layer, convolution_gain, length
from comet.measure.step import MeasuredStep
from comet.measure.watch import Watch
from comet.planning.buffers import lay_out
from comet.planning.geometry import View
from comet.planning.sites import Place, Site
from comet.planning.trace import Consumer, consumer
from comet.rules.requirements import Attention, Exact, Values
from comet.runtime import scales
from comet.runtime.handle import Activation, Handle, Operands
from comet.runtime.kept import Kept
from comet.runtime.modules import EXCLUDED, ModulePath
from comet.runtime.saves import Saves
from comet.runtime.stored import Encoded, Kinked
from comet.runtime.tokens import CompiledCall

_CONSUMER = "CompiledFunction.tensors"
_OTHER_BACKEND = "the model is compiled as a whole, on another backend than Inductor"
WHOLE_MODEL = (
    f"{_OTHER_BACKEND}, which saves no memory: use the default backend, or compile its blocks one by one."
)


class Region(Protocol):
    @property
    def watch(self) -> Watch: ...
    @property
    def measured(self) -> MeasuredStep | None: ...
    def saves(self) -> Saves: ...
    def see_backward(self) -> bool: ...
    @staticmethod
    def unpack(handle: Handle) -> Tensor: ...


class GraphCall(CompiledCall):
    """Inductor reuses a buffer once the graph has read it for the last time. So whatever stays of a tensor
    beyond its op must be a copy.
    """

    def __init__(
        self, description: Description, weights: list[Tensor], region: Region | None, frame: FrameType
    ) -> None:
        """Without a region, as when backward runs the graph again, everything stays exact."""
        super().__init__(description.side_effect)
        self._description, self._weights, self._region = description, weights, region
        self._operands: dict[int, Operands] = {}  # by attention op
        self._lengths: dict[int, Tensor] = {}  # of the watched layers' inputs
        self._closed_forms: dict[int, Layer] = {}
        self._charge: object = None
        if region is None:
            return
        saves = region.saves()  # which leads to nodes, and so cannot be kept (invariant 8)
        modules, self._reason = saves.runtime.modules, ""
        self._modules = modules.within_graph(frame)
        if not description.is_inductor and modules.is_whole_model(description.parameters):
            self._reason = _OTHER_BACKEND
            saves.runtime.known.hazards.warn(WHOLE_MODEL)
        self._watched = region.watch.compiled_layers(weights)
        # The compiler may run the ops in any order.
        self._places = [self._place(saves, packed.modules[0]) for packed in description.packed]
        self._first_number = saves.compiled_number
        saves.compiled_number += len(self._places)

    def _place(self, saves: Saves, module: ModulePath) -> Place:
        name = self._modules[module][0]
        saves.compiled_places[name] += 1
        return name, saves.compiled_places[name] - 1

    def _consumer(self, saves: Saves, packed: Packed, dtype: torch.dtype) -> Consumer:
        reason = self._reason
        if saves.runtime.modules.excludes_any:
            weights = {id(self._weights[layer]) for layer in packed.layers}
            if (
                any(self._modules[path][1] for path in packed.modules)
                or weights & saves.runtime.known.excluded
            ):
                reason = EXCLUDED
        return consumer(_CONSUMER, dtype, Exact(reason) if reason else packed.requirement, False)

    def pack(self, number: int, x: Tensor, operands: list[Tensor]) -> Handle:
        region, packed = self._region, self._description.packed[number]
        is_callers = x.requires_grad and x.is_leaf and internals.viewed(x) is None
        saves = None if region is None or is_callers or not x.numel() else region.saves()
        if region is None or saves is None or (device := saves.runtime.devices.current(x)) is None:
            handle = Handle(x.detach() if is_callers else x.detach().clone())
            handle.region = region
            return handle
        x, storer, measured = x.detach(), saves.storer, region.measured
        activation = Activation(x, self._first_number + number, self._places[number], device, None)
        activation.region = region
        activation.consumer = found = self._consumer(saves, packed, x.dtype)
        buffers = lay_out((found,), (View.of(x),))
        if device.is_gpu or storer.defers or not storer.executor.is_direct(buffers, activation):
            activation.tensor = x.clone()
            activation.version = internals.version(activation.tensor)
            buffers = lay_out((found,), (View.of(activation.tensor),))
        self._lengths |= {layer: length(x) for layer in packed.layers if layer in self._watched}
        if isinstance(required := found.requirement, Values):
            if operands:
                shared = self._operands.setdefault(packed.attention, Operands(list(operands)))
                activation.operands = {Attention.operands: shared}
                scales.attention_scale(activation, next(s for s in required.scales if type(s) is Attention))
            if measured is not None:
                self._expect(measured, packed, activation)
        storer.take(buffers, activation, activation.held.nbytes, packed.is_new, packed.is_held)
        return activation

    def _expect(self, measured: MeasuredStep, packed: Packed, handle: Activation) -> None:
        for number in packed.layers:
            feed = "matmul" if self._description.layers[number] is None else "convolution"
            self._closed_forms[number] = Layer(feed, self._weights[number])  # type: ignore[arg-type]
        measured.found_in_graph(handle, [self._closed_forms[n] for n in packed.layers], packed.is_covered)

    def end(self, sizes: Sequence[int]) -> "GraphCall":
        """Lists what was not packed. `sizes` are those tensors' shapes, one after another."""
        if self._region is None:
            return self
        saves, remaining, sites = self._region.saves(), iter(sizes), []
        for form, reason, module, itemsize, rank, origins in self._description.listed:
            shape = tuple(islice(remaining, rank))
            if form == "exact" and not reason:
                saves.small_bytes += prod(shape) * itemsize
                continue
            site = Site.at(self._place(saves, module), (_CONSUMER,), shape, prod(shape) * itemsize)
            site.form, site.reason, site.stored_bytes = form, reason, site.raw_bytes * bool(reason)
            site.origins = [Site.name_at(self._places[origin], _CONSUMER) for origin in origins]
            sites.append(site)
        self._charge = saves.storer.count(sites)
        return self

    @staticmethod
    def unpack(handle: Handle) -> tuple[Tensor, bool]:
        """The tensor, and whether nothing else has its memory."""
        tensor = handle.unpack() if handle.region is None else handle.region.unpack(handle)
        if handle.tensor is None and isinstance(handle.stored, Kept) and handle.stored.parcel is not None:
            handle.stored.parcel.evict()
            return tensor, internals.storage_users(tensor) == 1
        return tensor, handle.tensor is None and type(handle.stored) in (Encoded, Kinked)

    def see(self, number: int, x: Tensor, dy: Tensor) -> None:
        """Backward has come to a layer. A linear one's input has a row for each token."""
        region = self._region
        if region is None or not region.see_backward():
            return
        watched, layer = self._watched.get(number), self._closed_forms.get(number)
        if watched is None and layer is None:
            return
        weight, convolution = self._weights[number], self._description.layers[number]
        if watched is not None and x.numel():
            fan_in = x.shape[1] if convolution is None else weight.numel() / dy.shape[1]
            size = self._lengths[number] if number in self._lengths else length(x)
            watched.see(weight, fan_in / x.numel(), size, dy)
        if layer is not None and region.measured is not None and region.measured.take_layer(layer):
            layer.lengths = [length(dy)]
            if convolution is None:
                layer.gain = x.shape[1]
            else:
                layer.gain = convolution_gain(x.shape, *convolution)(dy.shape)
