"""Follows training from step to step: opens forward passes, and tells the policy when backward ends."""

import warnings
import weakref
from collections.abc import Sequence
from threading import RLock

import torch
from torch import Tensor, nn

from comet import internals
from comet.measure.step import MeasuredStep
from comet.planning.sites import Site
from comet.policies.base import Policy
from comet.runtime.devices import Devices
from comet.runtime.forward import ForwardPass
from comet.runtime.handle import Perturbation
from comet.runtime.modules import ModuleTracker
from comet.runtime.saves import Runtime
from comet.runtime.site_cache import SiteCache
from comet.runtime.tied import tied_weights

WHOLE_MODEL = "the model is compiled as a whole, which saves no memory: compile its blocks one by one."


def _rank() -> int:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def _obstacle_in(model: nn.Module) -> str:
    sharded = any(
        kind.__module__.startswith("torch.distributed.fsdp")
        for m in model.modules()
        for kind in type(m).__mro__
    )
    return "FSDP gathers and reduces within the backward pass" if sharded else ""


class Steps:
    def __init__(
        self, model: nn.Module, policy: Policy, modules: ModuleTracker, seed: int, offload: bool, verify: bool
    ) -> None:
        self.policy = policy
        self.runtime = Runtime(
            modules, Devices(offload), SiteCache(policy, verify), tied_weights(model), policy.may_recompute
        )
        self.window = self.runtime.devices.window
        self.sites: list[Site] = []  # of the latest forward pass
        self.count = 0  # of steps
        self.seeds = 0  # drawn so far
        self.backward = -1  # the id of the user's running backward pass
        self.measured: MeasuredStep | None = None
        self._model, self._seed = weakref.ref(model), seed
        self._warned: set[str] = set()
        self._lock = RLock()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"comet: {message}", stacklevel=1)

    def _next_seed(self) -> int:
        """Of a forward pass, whose streams derive theirs from it, or of a measurement's probes."""
        self.seeds += 1
        return (self._seed * 0x9E3779B97F4A7C15 + _rank() * 0xD1B54A32D192ED03 + (self.seeds << 20)) % 2**64

    def begin_forward(self, first_node: int) -> ForwardPass:
        with self._lock:
            self._drop_failed_backward()
            if self.measured is None and (request := self.policy.request()) is not None:
                model = self._model()
                obstacle = _obstacle_in(model) if request.probes and model is not None else ""
                self.measured = MeasuredStep(request, self.window, self._next_seed(), obstacle)
            return ForwardPass(self.runtime, first_node, self._next_seed(), self.measured)

    def end_forward(self, forward: ForwardPass) -> None:
        self.sites = forward.finish()
        if forward.saves.compiled_whole:
            self.warn_once(WHOLE_MODEL)

    def _drop_failed_backward(self) -> None:
        """If backward raised, its end callback never ran, so clear the stale state."""
        if self.backward != -1:
            self.backward = -1
            self.stop_measuring()

    def perturbation(self) -> Perturbation | None:
        """The running probe's. The user's own pass may go on meanwhile, in another device's thread."""
        measured = self.measured
        return None if measured is None or internals.backward_id() == self.backward else measured.perturbation

    def stop_measuring(self) -> None:
        if self.measured is not None:
            self.measured.abandon()
            self.measured = None

    def in_backward(self, gradients: Sequence[Tensor | None] | None = None) -> None:
        """Called whenever a backward pass is seen. One that builds a graph is part of a larger step."""
        current, measured = internals.backward_id(), self.measured
        if current in (-1, self.backward) or torch.is_grad_enabled() or (measured and measured.perturbation):
            return
        with self._lock:
            if current == self.backward:  # each device has a thread of its own in one backward pass
                return
            self._drop_failed_backward()
            self.backward, measured = current, self.measured
        internals.after_backward(lambda: self._end_backward(current))
        if measured is not None:
            model = self._model()
            measured.begin_backward(gradients, () if model is None else model.parameters())

    @internals.never_compiled
    def _end_backward(self, which: int) -> None:
        with self._lock:
            if which != self.backward:
                return
            measured, self.measured, self.backward = self.measured, None, -1
            self.count += 1
            self.policy.learn(self.sites, None if measured is None else measured.finish())
        if self.count == 16 and WHOLE_MODEL not in self._warned:
            self._warn_of_no_saving()

    def _warn_of_no_saving(self) -> None:
        raw = sum(site.raw_bytes for site in self.sites)
        if raw > 1 << 20 and all(site.form == "exact" for site in self.sites):
            self.warn_once(
                "nothing is being compressed; print(compressor.report()) says why. If the whole model is "
                "compiled, compile its blocks one by one instead."
            )
