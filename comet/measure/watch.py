"""Watches the cancellation in every step's gradient, on a few layers and without waiting for a device.

    κ = Σ ‖dy‖² · mean‖x‖² / Σ ‖dW‖²

Here x is the input at one token or position, and dW is summed over all calls of the layer. κ is about 1 if
the tokens' gradients are unrelated, and large if they cancel. At fixed bounds, noise is proportional to it.
Gradients can also cancel in `.grad`, between backward passes. What `.grad` already holds then adds its own
squared length, times its κ, to the numerator, and the denominator is that of the sum.

The modules' hooks are in place only while the model runs, so that copies and pickles of it stay plain.
"""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet.capture.graph.nodes import nodes_behind
from comet.devices import Devices
from comet.internals import nn_module
from comet.measure import layers
from comet.measure.closed_forms import length
from comet.measure.layers import WatchedLayer
from comet.planning.sites import CALLS, Site

_STANDS_OUT = 2.0  # times a backward pass's own κ, from which that of the accumulated gradient counts
_JUMP = 5.0  # times a layer's recent peak, which takes the noise in its weight from its budget to 1
# Terms that really cancelled so far would leave more rounding error than that in float32. Such a reading
# comes from a huge dy at inputs that are zero, as behind F.normalize, and zeros are stored exactly.
_MOST_KAPPA = 1e14
_PEAK_FADING = 0.97  # in each step


@dataclass
class KappaReading:
    """Of one step."""

    sites: list[Site]
    kappa: float | None = None  # None if the gradient overflowed or vanished
    depth_ratio: float | None = None  # the first layer's term of κ's numerator, over the last one's
    accumulated: float | None = None  # κ of `.grad` if that stands out, and else the pass's own
    position: int = 0  # how many earlier passes have added to `.grad`
    is_partial: bool = False  # a later pass is expected to cancel much of this one's gradient
    by_layer: dict[WatchedLayer, float] = field(default_factory=dict)  # κ
    has_jumped: bool = False  # in a single layer, which the sum may not show
    has_arrived: bool = False
    _sums: tuple[float, float, float] = (0, 0, 0)  # κ's numerator, and `.grad` squared, before and after

    @property
    def adds_to_grad(self) -> bool:
        return self._sums[1] > 0

    def take(self, factors: dict[WatchedLayer, list[float]], lengths: Tensor) -> None:
        """`lengths` are ‖x‖ and ‖dy‖ for each of each layer's factors, then each layer's ‖dW‖, and then
        the lengths of `.grad` before and after, if all layers had one.
        """
        squares = (size * size for size in lengths.tolist())
        terms = [sum([factor * next(squares) * next(squares) for factor in own]) for own in factors.values()]
        gradients, rest = list(islice(squares, len(factors))), list(squares)
        if sum(gradients) < math.inf and 0 < sum(terms) < _MOST_KAPPA * sum(gradients):
            self.kappa = sum(terms) / sum(gradients)
            self.depth_ratio = terms[0] / terms[-1] if terms[-1] else None
            self.by_layer = {k: term / g for k, term, g in zip(factors, terms, gradients, strict=True) if g}
            self._sums = sum(terms), sum(rest[::2]), sum(rest[1::2])
        self.has_arrived = True

    def accumulate(self, earlier: float) -> float:
        """From the κ of `.grad` before the pass to that after it. Zeroing, clipping or averaging it over
        ranks in between changes its length, and is taken to leave its κ.
        """
        if self.kappa is None:
            return 0.0
        own, before, after = self._sums
        kappa = (earlier * before + own) / after if before > 0 and 0 < after < math.inf else self.kappa
        self.accumulated = kappa if kappa > _STANDS_OUT * self.kappa else self.kappa
        return kappa


class Watch:
    def __init__(self, devices: Devices) -> None:
        self.is_blind = True  # no layer was seen in the latest step
        self.has_lost_sight = False  # of these layers, for the first time, as when another branch runs
        self._lost: set[nn.Module] | None = None
        self.searches = False  # the graph, since the modules' hooks show nothing
        self._devices = devices
        self._matrices: dict[Tensor, WatchedLayer] = {}  # that the search has found
        self._layers: dict[nn.Module, WatchedLayer] = {}
        self._readings: deque[KappaReading] = deque()
        self._kappa = 0.0  # of what `.grad` holds
        self._position = self._cancels_at = 0  # among the passes that add up in `.grad`
        self._phases: set[int] = set()  # the hashes of the sets of trained parameters that have been seen
        self._has_looked = False  # at any backward pass
        self._users, self._in_backward, self._lock = 0, False, threading.RLock()

    @property
    def is_frozen(self) -> bool:
        """Whether there are watched layers, and none of them is trained now."""
        for layer in self._layers.values():
            if (weight := layer.weight) is None or weight.requires_grad:
                return False
        return bool(self._layers)

    def choose_layers(self, model: nn.Module, sites: list[Site], is_due: bool) -> None:
        """κ depends on the layers, so they stay for as long as any of them is seen, or until other parameters
        are trained. Frozen layers stay as well, since networks may be trained in turns.
        """
        with self._lock:
            if self._users:
                return
            phase = hash(tuple([parameter.requires_grad for parameter in model.parameters()]))
            if phase not in self._phases:
                self._phases.add(phase)
                chosen = layers.chosen_modules(model, ())
            elif self.is_frozen or (self.is_blind and is_due):
                chosen = layers.chosen_modules(
                    model, {site.module.rpartition(CALLS)[2] for site in sites} - {""}
                )
            else:
                return
            earlier, self._layers = self._layers, {}
            for module, is_compiled in layers.candidates(model):
                if module in earlier and (module in chosen or not layers.trained_matrices(module)):
                    self._layers[module] = earlier[module]
                elif module in chosen:
                    self._layers[module] = WatchedLayer(chosen[module], is_compiled)
            for module in earlier.keys() - self._layers.keys():
                earlier[module].is_retired = True
                earlier[module].clear()
            # Hooks that have shown nothing get another try only if they are on other modules.
            is_fruitless = self.is_blind and self._has_looked and self._layers.keys() == earlier.keys()
            self.searches = not self._layers or is_fruitless

    def search(self, results: Sequence[Node], since: int) -> None:
        """Looks for the watched matrices behind a forward pass's results, from the node numbered `since`."""
        uses = layers.matrix_uses(nodes_behind(results, since))
        with self._lock:
            if self.is_blind and not any(matrix in self._matrices for _, matrix in uses):
                self._matrices |= {matrix: WatchedLayer(None) for matrix in layers.chosen_matrices(uses)}
            for node, matrix in uses:
                if (layer := self._matrices.get(matrix)) is not None:
                    node.register_prehook(partial(layer.see_node, matrix))

    def unobserved(self, sites: list[Site]) -> float | None:
        """The κ of the step with these sites, if it has arrived and is still to be handed on."""
        return next((reading.kappa for reading in self._readings if reading.sites is sites), None)

    def compiled_layers(self, weights: Sequence[Tensor]) -> dict[int, WatchedLayer]:
        """Those among a compiled graph's weights that are watched, by their index."""
        watched = {id(layer.weight): layer for layer in self._layers.values()}
        found = {index: watched[id(weight)] for index, weight in enumerate(weights) if id(weight) in watched}
        for layer in found.values():
            layer.is_compiled = True
        return found

    def remove_hooks(self) -> None:
        for module in self._layers:
            nn_module.set_forward_hook(module, -id(self), None)

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for module, layer in self._layers.items():
                if not layer.is_compiled:
                    nn_module.set_forward_hook(module, -id(self), layer)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.remove_hooks()

    def begin_backward(self) -> None:
        if not self._in_backward and any(layer.replays for layer in self._layers.values()):
            self._in_backward = True
            self.__enter__()

    def abandon(self) -> None:
        """Forgets what backward passes have shown since the last step."""
        if self._in_backward:
            self._in_backward = False
            self.__exit__()
        for layer in [*self._layers.values(), *self._matrices.values()]:
            layer.clear()

    def end_backward(self, sites: list[Site], wait: bool) -> list[KappaReading]:
        """Returns the readings that are due. Unless `wait`, a GPU's is a step late, whenever it arrives."""
        seen = [layer for layer in self._layers.values() if layer.gradient is not None]
        self.searches &= not seen
        seen = seen or [layer for layer in self._matrices.values() if layer.gradient is not None]
        is_late = bool(seen) and self._send_reading(seen, sites)
        self.abandon()
        for layer in self._layers.values():
            layer.replays = 0
        self.has_lost_sight = not (seen or self.is_blind or self._lost == self._layers.keys())
        self._lost = set(self._layers) if self.has_lost_sight else self._lost
        self.is_blind, self._has_looked, late = not seen, True, int(is_late and not wait)
        due = [self._readings.popleft() for _ in range(len(self._readings) - late)]
        if due and not due[-1].has_arrived:
            self._devices.window.advance(until=lambda: due[-1].has_arrived)
        for reading in due:
            self._interpret(reading)
        return due

    def _send_reading(self, seen: list[WatchedLayer], sites: list[Site]) -> bool:
        """Starts the layers' lengths on their way to the host. Returns whether they may come late."""
        lengths = [size for layer in seen for term in layer.terms for size in term[1:]]
        lengths += [g if not g.ndim else length(g) for layer in seen if (g := layer.gradient) is not None]
        sums = [size for layer in seen for size in (layer.before, layer.after) if size is not None]
        lengths += sums if len(sums) == 2 * len(seen) else []
        if (device := self._devices.current(lengths[0])) is None:
            return False
        self._readings.append(reading := KappaReading(sites))
        factors = {layer: [term[0] for term in layer.terms] for layer in seen}
        stacked = torch.stack([size.to(lengths[0].device, non_blocking=True) for size in lengths])
        device.when_known(stacked, 0, partial(reading.take, factors))
        return device.is_gpu or not reading.has_arrived

    def _interpret(self, reading: KappaReading) -> None:
        """Sets a reading beside the earlier ones."""
        self._kappa = reading.accumulate(self._kappa)
        if not reading.adds_to_grad and self._position < self._cancels_at:
            self._cancels_at = 0
        reading.position = self._position = self._position + 1 if reading.adds_to_grad else 0
        if reading.accumulated != reading.kappa:
            self._cancels_at = reading.position
        reading.is_partial = reading.position < self._cancels_at
        for layer, kappa in reading.by_layer.items():
            reading.has_jumped |= 0 < _JUMP * layer.peak < kappa
            layer.peak = max(kappa, _PEAK_FADING * layer.peak)

    def expect_cancelling(self, reading: KappaReading, cancels: bool) -> None:
        """Takes whether a measured pass has cancelled much of what earlier ones left in `.grad`."""
        if cancels or not reading.is_partial:
            self._cancels_at = reading.position if cancels else 0
