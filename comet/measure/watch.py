"""Watches the cancellation in every step's gradient, on a few layers and without waiting for a device.

    κ = Σ ‖dy‖² · mean‖x‖² / Σ ‖dW‖²

Here x is the input at one token or position, and dW is summed over all calls of the layer. κ is about 1 if
the tokens' gradients are unrelated, and large if they cancel. At fixed bounds, noise is proportional to it.
Gradients can also cancel in `.grad`, between backward passes. What `.grad` already holds then adds its own
squared length, times its κ, to the numerator, and the denominator is that of the sum.

Only a module's hook sees the layers within a checkpointed region. Those hooks are in place only while the
model runs, so that copies and pickles of it stay plain.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized
from torch.utils.hooks import RemovableHandle

from comet import internals
from comet.internals import Gradients
from comet.measure.closed_forms import length
from comet.planning.sites import CALLS, Site
from comet.runtime.devices import Devices
from comet.runtime.tied import tied_weights

_LAYERS = 6
_STANDS_OUT = 2.0  # times a backward pass's own κ, from which that of the accumulated gradient counts
_NO_LAYERS = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.LayerNorm,
    nn.RNNBase,
    nn.MultiheadAttention,
    ParametrizationList,
)

_Weight = tuple[nn.Module, str]
"""The module that holds it, and its name there. FSDP puts other tensors in that place."""


def _modules(module: nn.Module, is_compiled: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Each with whether it lies within a compiled block."""
    if not isinstance(module, _NO_LAYERS):
        yield module, is_compiled
        for child in module.children():
            is_block = (
                internals.compiled_original(child) is not None or internals.call_override(child) is not None
            )
            yield from _modules(child, is_compiled or is_block)


def _trained_matrices(module: nn.Module) -> list[_Weight]:
    """Its own, the largest first. Those of a parametrization such as weight_norm count as the module's."""
    owners = [module, *(module.parametrizations.values() if is_parametrized(module) else ())]  # type: ignore[operator,union-attr]
    own = [(p, owner, name) for owner in owners for name, p in owner.named_parameters(recurse=False)]
    matrices = [each for each in own if each[0].requires_grad and not is_lazy(each[0]) and each[0].ndim > 1]
    return [(owner, name) for _, owner, name in sorted(matrices, key=lambda each: -each[0].numel())]


def _chosen_layers(model: nn.Module, active: Collection[str]) -> dict[nn.Module, _Weight]:
    """Spread over the depth, and if possible among the `active` modules. A module that is more than one layer
    gives κ only up to a factor, so it serves only if there is no other.
    """
    names, tied = {module: name for name, module in model.named_modules()}, tied_weights(model)
    ranked: dict[tuple[bool, bool], dict[nn.Module, _Weight]] = defaultdict(dict)
    for module, _ in _modules(model):
        if matrices := _trained_matrices(module):
            is_single = is_parametrized(module) or (
                len(matrices) == 1 and next(module.children(), None) is None
            )
            is_layer = is_single and id(internals.own_parameters(matrices[0][0])[matrices[0][1]]) not in tied
            ranked[names[module] in active, is_layer][module] = matrices[0]
    found = list(ranked[max(ranked)].items()) if ranked else []
    if len(found) <= _LAYERS:
        return dict(found)
    # Every other one is moved on by one, since layers come in pairs, as LoRA's do.
    return dict(found[(2 * i + 1) * (len(found) - 1) // (2 * _LAYERS) + i % 2] for i in range(_LAYERS))


def _nothing(*arguments: object) -> None:
    return None


class _Layer:
    """It is the module's forward hook."""

    def __init__(self, weight: _Weight, is_compiled: bool) -> None:
        self.is_compiled = is_compiled  # so an op of its graph shows it, and a hook would recompile that
        self.terms: list[tuple[float, Tensor, Tensor]] = []  # of each call: a factor, ‖x‖ and ‖dy‖
        self.gradient: Tensor | None = None  # its length, or while it comes in parts, their sum
        self.accumulation: tuple[Tensor, Tensor] | None = None  # the length of `.grad`, before and after
        self.replays = 0  # calls that a reentrant checkpoint will make again in backward
        self._owner, self._name = weight
        self._hook: RemovableHandle | None = None

    def __reduce__(self) -> Any:
        return partial, (_nothing,)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
        if not torch.compiler.is_compiling():
            x = args[0] if args else next(iter(kwargs.values()), None)
            self._see_call(self.weight, x, y)

    @property
    def weight(self) -> Tensor | None:
        own = internals.own_parameters(self._owner)  # a scripted module's has no `get`
        return own[self._name] if self._name in own else None  # noqa: SIM401

    @internals.never_compiled
    def _see_call(self, weight: Any, x: Any, y: Any) -> None:
        if not torch.is_grad_enabled():
            self.replays += 1
            return
        if type(x) is not Tensor or type(y) is not Tensor or not isinstance(weight, Tensor):
            return
        if not (weight.requires_grad and x.is_floating_point() and x.numel() and y.ndim and y.numel()):
            return
        base = internals.viewed(y)  # a view loses its node if it is changed in place
        output = y if base is None or base.numel() != y.numel() else base
        if output.grad_fn is None or not (internals.is_plain(x) and internals.is_plain(weight)):
            return
        fan_in = weight.numel() / y.shape[-1 if weight.ndim == 2 or y.ndim < 2 else 1]
        with internals.without_dispatch_modes():  # selective checkpointing counts a region's ops
            size = length(x)
        hook = partial(self._see_dy, weight, fan_in / x.numel(), size, output.output_nr)
        output.grad_fn.register_prehook(hook)

    def _see_dy(self, weight: Tensor, factor: float, size: Tensor, index: int, gradients: Gradients) -> None:
        if not torch.compiler.is_compiling() and _is_real(dy := gradients[index]) and weight.requires_grad:
            self.see(weight, factor, size, dy)  # type: ignore[arg-type]

    def see(self, weight: Tensor, factor: float, size: Tensor, dy: Tensor) -> None:
        self.terms.append((factor, size, length(dy)))
        if self._hook is None:
            self._hook = internals.register_first_hook(weight, partial(self._see_weight_gradient, weight))

    def _see_weight_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        if torch.compiler.is_compiling() or not _is_real(gradient):
            return
        if self.replays < 2:
            self.gradient = length(gradient)
            if weight.is_leaf and (earlier := weight.grad) is not None and _is_real(earlier):
                self.accumulation = length(earlier), length(earlier + gradient)
        else:  # each reentrant region delivers its own part
            self.gradient = gradient.detach().clone() if self.gradient is None else self.gradient + gradient

    def clear(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self.terms, self.gradient, self.accumulation, self._hook = [], None, None, None


def _is_real(gradient: Tensor | None) -> bool:
    return internals.is_final(gradient) and gradient.is_floating_point()


@dataclass
class KappaReading:
    """Of one step."""

    sites: list[Site]
    kappa: float | None = None  # None if the gradient overflowed or vanished
    tilt: float | None = None  # the first layer's term of κ's numerator, over the last one's
    accumulated: float | None = None  # κ of `.grad` if that stands out, and else the pass's own
    has_arrived: bool = False
    _sums: tuple[float, float, float] = (0, 0, 0)  # κ's numerator, and `.grad` squared, before and after

    def take(self, factors: list[list[float]], lengths: Tensor) -> None:
        """`lengths` are ‖x‖ and ‖dy‖ for each of each layer's factors, then each layer's ‖dW‖, and then
        the lengths of `.grad` before and after, if all layers had one.
        """
        squares = (size * size for size in lengths.tolist())
        terms = [sum([factor * next(squares) * next(squares) for factor in own]) for own in factors]
        total, rest = sum(islice(squares, len(factors))), list(squares)
        if 0 < total < math.inf and 0 < sum(terms) < math.inf:
            self.kappa, self.tilt = sum(terms) / total, terms[0] / terms[-1] if terms[-1] else None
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
        self._devices = devices
        self._layers: dict[nn.Module, _Layer] = {}
        self._readings: deque[KappaReading] = deque()
        self._kappa = 0.0  # of what `.grad` holds
        self._phases: set[int] = set()  # the hashes of the sets of trained parameters that have been seen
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
                chosen = _chosen_layers(model, ())
            elif self.is_frozen or (self.is_blind and is_due):
                chosen = _chosen_layers(model, {site.module.rpartition(CALLS)[2] for site in sites} - {""})
            else:
                return
            earlier, self._layers = self._layers, {}
            for module, is_compiled in _modules(model):
                if module in earlier and (module in chosen or not _trained_matrices(module)):
                    self._layers[module] = earlier[module]
                elif module in chosen:
                    self._layers[module] = _Layer(chosen[module], is_compiled)

    def compiled_layers(self, weights: Sequence[Tensor]) -> dict[int, _Layer]:
        """Those among a compiled graph's weights that are watched, by their index."""
        watched = {id(layer.weight): layer for layer in self._layers.values()}
        found = {index: watched[id(weight)] for index, weight in enumerate(weights) if id(weight) in watched}
        for layer in found.values():
            layer.is_compiled = True
        return found

    def remove_hooks(self) -> None:
        for module in self._layers:
            internals.set_forward_hook(module, -id(self), None)

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for module, layer in self._layers.items():
                if not layer.is_compiled:
                    internals.set_forward_hook(module, -id(self), layer)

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
        for layer in self._layers.values():
            layer.clear()

    def end_backward(self, sites: list[Site], wait: bool) -> list[KappaReading]:
        """Returns the readings that are due. Unless `wait`, a GPU's is a step late, whenever it arrives."""
        seen = [layer for layer in self._layers.values() if layer.gradient is not None]
        by_layer = [layer.terms for layer in seen]
        lengths = [size for terms in by_layer for term in terms for size in term[1:]]
        lengths += [g if not g.ndim else length(g) for layer in seen if (g := layer.gradient) is not None]
        if None not in (pairs := [layer.accumulation for layer in seen]):
            lengths += [size for pair in pairs for size in pair or ()]
        self.abandon()
        for layer in self._layers.values():
            layer.replays = 0
        self.is_blind, late = not seen, 0
        if seen and (device := self._devices.current(lengths[0])) is not None:
            self._readings.append(reading := KappaReading(sites))
            factors = [[term[0] for term in terms] for terms in by_layer]
            stacked = torch.stack([size.to(lengths[0].device, non_blocking=True) for size in lengths])
            device.when_known(stacked, 0, partial(reading.take, factors))
            late = int(not wait and (device.is_gpu or not reading.has_arrived))
        due = [self._readings.popleft() for _ in range(len(self._readings) - late)]
        if due and not due[-1].has_arrived:
            self._devices.window.advance(until=lambda: due[-1].has_arrived)
        for reading in due:
            self._kappa = reading.accumulate(self._kappa)
        return due
