"""One measured step: what is gathered in its forward and backward pass, and the findings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from threading import get_ident
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.handle import Activation, Handle
from comet.devices.window import Window
from comet.internals import Gradients, dtensor, nn_module
from comet.measure import closed_forms, curves, graph
from comet.measure.closed_forms import Layer, length
from comet.measure.findings import FEW_VALUES, ClosedForm, Findings, Gradient, Request
from comet.measure.probes import Prober
from comet.measure.results import ProbeRun, on_host
from comet.measure.sketch import Sketcher, Sketches, is_measurable
from comet.measure.watch import KappaReading
from comet.planning.actions import Derive
from comet.planning.sites import Site
from comet.rules.requirements import Values
from comet.runtime.forms.kept import Trial

# The squares of two passes' gradients over that of their sum, which is 1 if they are unrelated.
_CANCELS = 4.0


@dataclass
class _Account:
    """Of one save: the site that stores it, or else the saves that it is derived from."""

    site: str = ""
    sources: "list[_Account]" = field(default_factory=list)

    def sites(self) -> set[str]:
        return {self.site} if self.site else {site for source in self.sources for site in source.sites()}


class MeasuredStep:
    def __init__(self, request: Request, window: Window, seed: int, obstacle: str) -> None:
        """`obstacle` is what the model itself has against probes, if anything."""
        self._prober: Prober | None = None
        self.passes = 0  # forward ones
        self._request, self._window, self._seed = request, window, seed
        self._findings = Findings({}, obstacle=obstacle if request.probing else "")
        self._errors: dict[str, tuple[float, float]] = {}
        self._complete: dict[str, bool] = {}
        self._unstored: WeakKeyDictionary[Activation, list[Layer | None]] = WeakKeyDictionary()
        self._accounts: WeakKeyDictionary[Activation, _Account] = WeakKeyDictionary()
        # None stands for a consumer without a closed form. A layer holds a sample, and goes with its graph.
        self._charges: list[tuple[ref[Layer] | None, _Account]] = []
        self._layers: dict[int, Layer] = {}  # those that the user's backward has been through
        self._hooks = ExitStack()
        self._backward: tuple[int, int] | None = None  # the id of the measured pass, and its thread
        self._sketch = Sketcher()
        self._lengths: dict[Tensor, Tensor] = {}
        self._sketches: Sketches = {}
        self._before: dict[Tensor, Tensor] = {}  # the length of `.grad`, where there is one
        self._after: dict[Tensor, Tensor] = {}
        self._run: ProbeRun | None = None
        self._is_for_inputs = self._is_resumed = False

    @property
    def wants_probes(self) -> bool:
        return self._request.probing is not None and not self._findings.obstacle

    @property
    def _in_backward(self) -> bool:
        """Other threads may run passes too. A reentrant checkpoint's has another id, in the same thread."""
        backward = self._backward
        return backward is not None and (backward[0] == internals.backward_id() or backward[1] == get_ident())

    @property
    def is_probing(self) -> bool:
        """Whether this thread is within a probe, and not in the user's own backward pass."""
        return self._prober is not None and self._prober.running.perturbation is not None

    @property
    def has_gradients(self) -> bool:
        return bool(self._lengths)

    def begin_pass(self) -> None:
        """Forgets the passes whose graphs were dropped, of which there may be any number."""
        self.passes += 1
        alive = set(map(id, self._accounts.values()))
        self._charges = [(layer, account) for layer, account in self._charges if id(account) in alive]

    def found(self, node: Node, slot: str, handle: Activation, required: Values, parameter: Tensor) -> None:
        """Takes a consumer whose values enter the parameter's gradient."""
        if self._request.closed_forms:
            layer = closed_forms.watch(node, slot, handle.held, required, parameter, self.take_layer)
            layer.is_opaque = handle.spec is not None or internals.function_of(node) is not None
            self._unstored[handle] = [layer]

    def found_in_graph(self, handle: Activation, layers: list[Layer], is_covered: bool) -> None:
        """Takes a compiled graph's save, with the layers that it is the input of."""
        if self._request.closed_forms:
            self._unstored[handle] = [*layers] if layers and is_covered else [*layers, None]

    def take_layer(self, layer: Layer) -> bool:
        if self._in_backward:
            self._layers[id(layer)] = layer
        return self._in_backward

    def _account(self, handle: Activation) -> _Account:
        return self._accounts.setdefault(handle, _Account())

    def derived(
        self, action: Derive, handles: list[Activation], sources: list[Activation], exact: Tensor
    ) -> tuple[Callable[[Tensor], None] | None, int]:
        """Charges the consumers of a derived tensor to its lossy sources. Returns a function that must see
        the tensor in backward, and the bytes that it holds until then.
        """
        accounts, layers = [self._account(sources[index]) for index in action.lossy], []
        for handle, found in zip(handles, action.consumers, strict=True):
            self._account(handle).sources = accounts
            if isinstance(found.requirement, Values):
                layers.append(layer := self._unstored.pop(handle, [None])[0])
                self._charges.append((ref(layer) if layer else None, self._account(handle)))
        # Only a probe can tell what each of several sources adds. Without one, they share the error evenly.
        own = [layer for layer in layers if layer and (len(accounts) == 1 or layer.is_opaque)]
        if not (own and accounts):
            return None, 0
        error = closed_forms.DerivedError(exact)
        for layer in own:
            layer.derived_error = error
        return error.see, error.nbytes

    def stored(self, site: Site, trial: Trial, span: Tensor, handles: list[Activation]) -> None:
        """Takes a site whose values may be lossy, with the saves that read them."""
        name, buffer, table = site.name, trial.buffer, trial.table
        assert buffer.values is not None
        layers = [layer for handle in handles for layer in self._unstored.pop(handle, [None])]
        self._findings.sites[name], self._complete[name] = site, None not in layers
        for handle in handles:
            self._account(handle).site = name
        for layer in filter(None, layers):
            layer.sites = {name}
        wants_curve, wants_errors = self._request.wants_curve(site), any(layers) and site.multiple
        mode, tabled = buffer.values.mode, table is not None

        def finish(picked: Tensor) -> None:
            scale = 1.0 if tabled else site.bound / site.multiple if site.bound is not None else None
            sample = curves.Sample(picked, mode, scale)
            if wants_curve:
                self._findings.curves[name] = sample.curve(site.cap)
            if wants_errors:
                self._errors[name] = sample.errors(site.multiple)

        if wants_curve or wants_errors:
            picked = curves.sample(span, buffer.values.transform, table)
            handles[0].device.when_known(picked, picked.nbytes, finish)

    @property
    def has_begun(self) -> bool:
        """Whether a backward pass has come to the graph that it measures."""
        return self._backward is not None

    def begin_backward(self, known: Iterable[Tensor], is_for_inputs: bool) -> None:
        """`known` are the model's parameters. The graph may show others, as FSDP's gathered ones. If the pass
        `is_for_inputs`, later ones bring the parameters' gradients.
        """
        for parameter in dict.fromkeys([*graph.parameters_behind(internals.running_node()), *known]):
            if parameter.requires_grad and internals.is_plain(dtensor.local(parameter)):
                hook = nn_module.register_first_hook(parameter, partial(self._take_gradient, parameter))
                self._hooks.callback(hook.remove)
        self._backward, self._is_for_inputs = (internals.backward_id(), get_ident()), is_for_inputs

    def pause(self) -> None:
        """The probes are done, and the parameters' gradients are still to come."""
        self.abandon()
        self._is_resumed = True

    def _take_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if torch.compiler.is_compiling() or not (self._in_backward and is_measurable(gradient)):
            return
        if self.wants_probes or self.passes > 1:
            self._sketch.add(self._sketches, parameter, gradient)
        # Each reentrant checkpoint delivers its own part, and the parts may cancel.
        in_parts = parameter in self._lengths and parameter in self._sketches
        self._lengths[parameter] = length(self._sketches[parameter] if in_parts else gradient)
        if parameter.is_leaf and is_measurable(earlier := parameter.grad):
            sketch = self._sketch(earlier)
            self._before.setdefault(parameter, length(sketch))
            self._after[parameter] = length(sketch + self._sketch(gradient))

    def at_node(self, gradients: Gradients) -> None:
        """The user's pass is about to run a node of a measured forward pass."""
        probing = None if self._is_resumed else self._request.probing
        if not (self._in_backward and probing and self.wants_probes and internals.is_running_a_node()):
            return
        if self._prober is None:
            sites = list(self._findings.sites.values())
            self._run = ProbeRun(probing.choose(sites), probing, self._seed, sites, self._is_for_inputs)
            self._prober = self._run.prober
            self._hooks.callback(self._prober.close)
        self._prober.enter(gradients)

    def unpack(self, handle: Handle) -> Tensor:
        """For a probe, or for the user's pass, whose reads show the consumers that no probe has run."""
        prober = self._prober
        if prober is not None and self.is_probing:
            tensor = handle.unpack(prober.running.perturbation)
            # A custom Function may overwrite what it reads, and the user's own pass is still to come.
            return tensor.clone() if prober.running.in_function else tensor
        is_ours = isinstance(handle, Activation) and handle in self._accounts and self._in_backward
        if (
            is_ours
            and not self._is_resumed
            and (prober is None or not prober.has_repeated(internals.running_node()))
        ):
            self._findings.unreached |= self._accounts[handle].sites()  # type: ignore[index]
        return handle.unpack()

    def abandon(self) -> None:
        self._backward = None
        self._hooks.close()

    def finish(self, reading: KappaReading | None, model: nn.Module | None) -> Findings | None:
        """None if the gradient overflowed or reached no parameter, and so shows nothing."""
        self.abandon()
        self._window.drain()
        self._findings = replace(self._findings, sites=dict(self._findings.sites))  # another thread may go on
        shards = {} if model is None else nn_module.sharded_parameters(model)
        names: dict[Tensor, str] = (
            {p: name for name, p in model.named_parameters()} if model is not None else {}
        )
        names |= {gathered: names[shard] for gathered, shard in shards.items() if shard in names}
        squares = {parameter: size * size for parameter, size in on_host(self._lengths).items()}
        if reading is not None and reading.position:
            squares |= self._after_cancelling(squares, reading.position + 1)
        gradient, findings = Gradient(squares, names, self._request), self._findings
        if not 0 < gradient.total < math.inf:
            return None
        if reading is not None:
            findings.kappa = reading.accumulated if findings.cancels else reading.kappa
        if self._run is not None:
            self._run.add_to(findings, gradient, self._sketches)
        elif self.wants_probes:
            findings.obstacle = "the backward pass did not run autograd's nodes one by one"
        self._add_closed_forms(gradient, shards)
        findings.shares = gradient.shares()
        return findings

    def _after_cancelling(self, squares: dict[Tensor, float], passes: int) -> dict[Tensor, float]:
        """If this pass has cancelled much of `.grad`, all the passes' errors meet what is left of that."""
        before, after = (
            {p: size * size for p, size in on_host(x).items()} for x in (self._before, self._after)
        )
        large = [p for p in after if nn_module.gathered_shape(p).numel() >= 4 * FEW_VALUES]
        self._findings.cancels = any(before[p] + squares[p] > _CANCELS * after[p] for p in large)
        return {p: square / passes for p, square in after.items()} if self._findings.cancels else {}

    def _layers_with_errors(self) -> list[Layer]:
        """A layer whose input is derived counts for the sites that it is derived from."""
        lossy = {name for name, site in self._findings.sites.items() if site.multiple}
        for reference, account in self._charges:
            charged, names = reference and reference(), account.sites()
            if charged and charged.derived_error and (len(names) == 1 or charged.is_opaque):
                charged.sites = names & lossy
            self._complete |= dict.fromkeys(names, False)  # only a probe can tell what each source adds
        return [x for x in self._layers.values() if x.derived_error or x.sites <= self._errors.keys()]

    def _add_closed_forms(self, gradient: Gradient, shards: Mapping[Tensor, Tensor]) -> None:
        """`shards` gives the optimizer's parameter for any that autograd saw in its place."""
        layers = self._layers_with_errors()
        sizes = on_host({(id(layer), i): size for layer in layers for i, size in enumerate(layer.lengths)})
        errors: dict[str, dict[Tensor, float]] = defaultdict(lambda: defaultdict(float))
        passed_on: dict[str, float] = defaultdict(float)
        assumed = {site for layer in layers if not layer.is_complete for site in layer.sites}
        derived = on_host(
            {id(e): e.rms for layer in layers if (e := layer.derived_error) and e.rms is not None}
        )
        for layer in layers:
            lengths = [sizes[id(layer), i] for i in range(len(layer.lengths))]
            own = layer.derived_error
            for site in layer.sites:
                error = (
                    (0.0, derived.get(id(own), 0.0) ** 2 / len(layer.sites)) if own else self._errors[site]
                )
                errors[site][layer.parameter] += layer.weight_error(lengths, error)
                passed_on[site] += layer.input_noise(lengths, error)
        for name, each in errors.items():
            if all(parameter in gradient.squares for parameter in each) and math.isfinite(sum(each.values())):
                relative = {shards.get(p, p): error for p, error in gradient.relative(each).items()}
                self._findings.closed_forms[name] = ClosedForm(
                    relative,
                    gradient.by_name(each),
                    gradient.noise(each),
                    passed_on[name],
                    self._complete[name],
                    name not in assumed,
                )
