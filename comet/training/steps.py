"""Follows training from step to step: opens forward passes, and tells the policy when backward ends."""

import warnings
import weakref
from functools import partial
from threading import RLock

import torch
from torch import nn

from comet import internals
from comet.measure.step import MeasuredStep
from comet.measure.watch import Watch
from comet.planning.sites import Site
from comet.policies.base import Policy
from comet.runtime.consumers import Knowledge
from comet.runtime.deriver import Derivations
from comet.runtime.devices import Devices
from comet.runtime.forward import ForwardPass
from comet.runtime.hazards import Hazards
from comet.runtime.modules import ModuleTracker
from comet.runtime.plan_cache import PlanCache
from comet.runtime.saves import Runtime
from comet.runtime.site_cache import SiteCache
from comet.runtime.tied import tied_weights

WHOLE_MODEL = "the model is compiled as a whole, which saves no memory: compile its blocks one by one."
_FAILED_IN_CHECKPOINT = (
    "a backward pass raised while the inputs of checkpointed regions were compressed. If that was a "
    "CheckpointError, a region selects by value in a way that its graph does not show: list the module that "
    "calls it in `exclude`."
)


def _rank() -> int:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def _obstacle_in(model: nn.Module) -> str:
    is_flat = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    return "the first FSDP gathers weights ahead of their use (fully_shard does not)" if is_flat else ""


class _Warnings(set[str]):
    """Gives each warning once."""

    def __call__(self, message: str) -> None:
        if message not in self:
            self.add(message)
            warnings.warn(f"comet: {message}", stacklevel=1)


class Steps:
    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        modules: ModuleTracker,
        seed: int,
        offload: bool,
        verify: bool,
        rules: dict[type, tuple[str, ...]],
    ) -> None:
        self.policy = policy
        self.warn_once = _Warnings()
        self.hazards = Hazards(self.warn_once)
        known = Knowledge(tied_weights(model), modules.excluded_parameters, rules, self.hazards)
        plans = PlanCache()
        derivations = Derivations(policy.derives, self.warn_once, plans)
        self.runtime = Runtime(
            modules, Devices(offload), SiteCache(policy, verify), known, plans, derivations
        )
        self.window = self.runtime.devices.window
        self.watch = Watch(self.runtime.devices)
        self.is_calibrating = self._has_alarmed = False
        self.sites: list[Site] = []  # of the latest forward pass
        self.count = 0  # of steps
        self.seeds = 0  # drawn so far
        self.backward = -1  # the id of the user's running backward pass
        self.measured: MeasuredStep | None = None
        self._model, self._seed = weakref.ref(model), seed
        self._lock = RLock()

    def _next_seed(self) -> int:
        """Of a forward pass, whose streams derive theirs from it, or of a measurement's probes."""
        self.seeds += 1
        return (self._seed * 0x9E3779B97F4A7C15 + _rank() * 0xD1B54A32D192ED03 + (self.seeds << 20)) % 2**64

    def watching(self) -> Watch:
        """The context for a region."""
        with self._lock:
            self._drop_failed_backward()
            self.watch.abandon()
            if self.policy.is_adaptive and self.policy.is_due() and (model := self._model()) is not None:
                self.watch.choose_layers(model, self.sites)
        return self.watch

    def begin_forward(self, first_node: int) -> ForwardPass:
        with self._lock:
            self._drop_failed_backward()
            if self.measured is None and (request := self.policy.request()) is not None:
                model = self._model()
                obstacle = _obstacle_in(model) if request.probes and model is not None else ""
                self.measured = MeasuredStep(request, self.window, self._next_seed(), obstacle)
            if self.measured is not None:
                self.measured.passes += 1
            return ForwardPass(self.runtime, first_node, self._next_seed(), self.measured)

    def end_forward(self, forward: ForwardPass) -> None:
        self.sites = forward.finish()
        if forward.saves.compiled_whole:
            self.warn_once(WHOLE_MODEL)

    def _drop_failed_backward(self, which: int | None = None) -> None:
        """If backward raised, its end callback never ran, so clear the stale state."""
        with self._lock:
            if self.backward != -1 and which in (None, self.backward):
                self.backward = -1
                self.stop_measuring()
                if any(site.multiple and site.is_region_input for site in self.sites):
                    self.warn_once(_FAILED_IN_CHECKPOINT)

    def stop_measuring(self) -> None:
        self.watch.abandon()
        if self.measured is not None:
            self.measured.abandon()
            self.measured = None

    def in_backward(self) -> None:
        """Called whenever a backward pass is seen. One that builds a graph is part of a larger step."""
        current, measured = internals.backward_id(), self.measured
        is_probing = measured and measured.prober and measured.prober.running.perturbation
        if current in (-1, self.backward) or torch.is_grad_enabled() or is_probing:
            return
        with self._lock:
            if current == self.backward:  # each device has a thread of its own in one backward pass
                return
            self._drop_failed_backward()
            self.backward, measured = current, self.measured
        # If backward raises, autograd drops the callback without calling it.
        internals.after_backward(callback := partial(self._end_backward, current))
        weakref.finalize(callback, self._drop_failed_backward, current).atexit = False
        self.watch.begin_backward()
        if measured is not None:
            model = self._model()
            measured.begin_backward(() if model is None else model.parameters())

    @internals.never_compiled
    def _end_backward(self, which: int) -> None:
        with self._lock:
            if which != self.backward:
                return
            measured, self.measured, self.backward = self.measured, None, -1
            self.count += 1
            kappa = findings = None
            for reading in self.watch.end_backward(self.sites, wait=measured is not None):
                if reading.kappa is not None:
                    self.policy.observe(reading.kappa, reading.tilt, reading.sites)
                kappa = reading.kappa if reading.sites is self.sites else None
            if measured is not None:
                model = self._model()
                findings = measured.finish(
                    kappa, {} if model is None else internals.sharded_parameters(model)
                )
            self.policy.learn(self.sites, findings)
            alarm, self.policy.alarm = self.policy.alarm, ""
        if alarm and not (self.is_calibrating or self._has_alarmed):
            self._has_alarmed = True
            self.warn_once(alarm)
        if self.count == 16 and WHOLE_MODEL not in self.warn_once:
            self._warn_of_no_saving()

    def _warn_of_no_saving(self) -> None:
        raw = sum(site.raw_bytes for site in self.sites)
        if raw > 1 << 20 and all(site.form == "exact" for site in self.sites):
            self.warn_once(
                "nothing is being compressed; print(compressor.report()) says why. If the whole model is "
                "compiled, compile its blocks one by one instead."
            )
