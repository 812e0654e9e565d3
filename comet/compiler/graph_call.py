"""One call of a rewritten graph: hands its saves to the executor, and its layers to the watch."""

from collections.abc import Sequence
from itertools import islice
from math import prod
from types import FrameType
from typing import Protocol

from torch import Tensor

from comet import internals
from comet.capture.graph.tokens import CompiledCall
from comet.capture.handle import Activation, Handle
from comet.capture.modules import ModulePath
from comet.capture.storage import Extras, Operands, SavedStorage
from comet.compiler.description import Description, Packed
from comet.measure.closed_forms import Layer, convolution_gain, length
from comet.measure.step import MeasuredStep
from comet.measure.watch import Watch
from comet.planning.geometry import View
from comet.planning.planner import store
from comet.planning.requirement import final_consumer
from comet.planning.sites import Place, Site
from comet.planning.trace import Consumer, Remarks, consumer
from comet.rules.reasons import Reason
from comet.rules.requirements import Attention, Values
from comet.runtime import scales
from comet.runtime.forms.encoded import Encoded, Kinked
from comet.runtime.forms.kept import Kept
from comet.runtime.forward import ForwardPass

_CONSUMER = "CompiledFunction.tensors"
WHOLE_MODEL = (
    f"{Reason.OTHER_BACKEND.value}, which saves no memory: use the default backend, or compile its blocks "
    "one by one."
)


class Region(Protocol):
    @property
    def watch(self) -> Watch: ...
    @property
    def measured(self) -> MeasuredStep | None: ...
    def forward_pass(self) -> ForwardPass: ...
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
        self._entry: object = None
        if region is None:
            return
        forward = region.forward_pass()  # which leads to nodes, and so cannot be kept (invariant 8)
        modules = forward.runtime.modules
        self._modules, self._reason = modules.within_graph(frame), None
        if not description.is_inductor and modules.is_whole_model(description.parameters):
            self._reason = Reason.OTHER_BACKEND
            forward.runtime.known.hazards.warn(WHOLE_MODEL)
        self._watched = region.watch.compiled_layers(weights)
        # The compiler may run the ops in any order.
        self._places = [self._place(forward, packed.modules[0]) for packed in description.packed]
        self._first_number = forward.count
        forward.count += len(self._places)

    def _place(self, forward: ForwardPass, module: ModulePath) -> Place:
        name = self._modules[module][0]
        forward.compiled_occurrences[name] += 1
        return name, forward.compiled_occurrences[name] - 1

    def _consumer(self, forward: ForwardPass, packed: Packed, x: Tensor) -> Consumer:
        reason, runtime = self._reason, forward.runtime
        if runtime.modules.excludes_any:
            weights = {id(self._weights[layer]) for layer in packed.layers}
            if (
                any(self._modules[path][1] for path in packed.modules)
                or weights & runtime.known.weights.excluded
            ):
                reason = Reason.EXCLUDED
        return final_consumer(consumer(_CONSUMER, x.dtype, packed.requirement, False), Remarks(reason))

    def pack(self, number: int, x: Tensor, operands: list[Tensor]) -> Handle:
        region, packed = self._region, self._description.packed[number]
        is_callers = x.requires_grad and x.is_leaf and internals.viewed(x) is None
        forward = None if region is None or is_callers or not x.numel() else region.forward_pass()
        if region is None or forward is None or (device := forward.runtime.devices.current(x)) is None:
            plain = Handle(x.detach() if is_callers else x.detach().clone())
            plain.region = region
            return plain
        found = self._consumer(forward, packed, x)
        given = self._first_number + number, self._places[number], device
        handle, action = Activation(x, *given), store((found,), (View.of(x),), x.nbytes)
        if device.is_gpu or not forward.executor.is_done_at_once(action, handle):
            handle = Activation(x.detach().clone(), *given)
            action = store((found,), (View.of(handle.held),), x.nbytes)
        handle.region = region
        storage = SavedStorage([handle], {}, is_new=packed.is_new, is_held=packed.is_held)
        self._lengths |= {layer: length(x) for layer in packed.layers if layer in self._watched}
        if isinstance(required := found.requirement, Values):
            if operands:
                shared = self._operands.setdefault(packed.attention, Operands(list(operands)))
                storage.extras = {handle.number: Extras(shared)}
                scales.attention_scale(
                    handle, storage, next(s for s in required.scales if type(s) is Attention)
                )
            if region.measured is not None:
                self._expect(region.measured, packed, handle)
        forward.executor.run(action, storage)
        return handle

    def _expect(self, measured: MeasuredStep, packed: Packed, handle: Activation) -> None:
        for number in packed.layers:
            feed = "matmul" if self._description.layers[number] is None else "convolution"
            self._closed_forms[number] = Layer(feed, self._weights[number])  # type: ignore[arg-type]
        measured.found_in_graph(handle, [self._closed_forms[n] for n in packed.layers], packed.is_covered)

    def end(self, sizes: Sequence[int]) -> "GraphCall":
        """Lists what was not packed. `sizes` are those tensors' shapes, one after another."""
        if self._region is None:
            return self
        forward, remaining, sites = self._region.forward_pass(), iter(sizes), []
        for form, exact, module, itemsize, rank, sources in self._description.listed:
            shape = tuple(islice(remaining, rank))
            if exact is not None and exact.reason is Reason.SMALL:
                forward.small_bytes += prod(shape) * itemsize
                continue
            site = Site.at(self._place(forward, module), (_CONSUMER,), shape, prod(shape) * itemsize)
            site.form = form
            site.sources = [Site.name_at(self._places[source], _CONSUMER) for source in sources]
            if exact is not None:
                site.reason, site.detail, site.stored_bytes = exact.reason, exact.detail, site.raw_bytes
            sites.append(site)
        self._entry = forward.executor.count(sites)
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
