"""Follows training from step to step: opens forward passes, and tells the policy when backward ends."""

import warnings
import weakref
from collections.abc import Sequence
from threading import RLock

import torch
from torch import Tensor, nn

from comet.measure.step import MeasuredStep
from comet.policies.base import Policy
from comet.saved import internals
from comet.saved.forward import COMPILED_WHOLE, ForwardPass
from comet.saved.handle import Disturbance
from comet.saved.places import Places
from comet.saved.queues import Window
from comet.saved.recomputed import Recomputer
from comet.saved.sealing import Sealer
from comet.saved.sites import Site
from comet.saved.store import StoreOptions
from comet.saved.tied import TiedWeights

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
        self, model: nn.Module, policy: Policy, places: Places, seed: int, offload: bool, verify: bool
    ) -> None:
        self.policy = policy
        self.window = Window()
        self.sites: list[Site] = []  # of the latest forward pass
        self.count = 0  # of steps
        self.streams = 0  # made so far; each has a seed of its own
        self.measured: MeasuredStep | None = None
        self._model, self._places, self._seed = weakref.ref(model), places, seed
        self._tied = TiedWeights(model)
        self._recomputer = Recomputer(self.window) if policy.may_recompute else None
        self._options = StoreOptions(self.window, offload, verify)
        self._backward = -1
        self._warned: set[str] = set()
        self._lock = RLock()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"comet: {message}", stacklevel=1)

    def _next_seed(self) -> int:
        """A stream's slabs count on from its seed, and the codec hashes each."""
        with self._lock:
            self.streams += 1
            return (
                self._seed * 0x9E3779B97F4A7C15 + _rank() * 0xD1B54A32D192ED03 + (self.streams << 20)
            ) % 2**64

    def begin_forward(self, first_node: int) -> ForwardPass:
        with self._lock:
            self._drop_failed_backward()
            if self.measured is None and (request := self.policy.request()) is not None:
                model = self._model()
                obstacle = _obstacle_in(model) if request.probes and model is not None else ""
                self.measured = MeasuredStep(request, self.window, self._next_seed(), obstacle)
            sealer = Sealer(self.policy.choose, self._next_seed, self._options, self.measured)
            return ForwardPass(self._places, self._tied, self._recomputer, sealer, first_node)

    def end_forward(self, forward: ForwardPass) -> None:
        forward.finish()
        self.sites = forward.sites
        if any(site.reason == COMPILED_WHOLE.reason for site in self.sites):
            self.warn_once(WHOLE_MODEL)

    def _drop_failed_backward(self) -> None:
        """One that raised never called back."""
        if self._backward != -1:
            self._backward = -1
            self.stop_measuring()

    def disturbance(self) -> Disturbance | None:
        """The running probe's. The user's own pass may go on meanwhile, in another device's thread."""
        measured = self.measured
        return None if measured is None or internals.backward_id() == self._backward else measured.disturbance

    def stop_measuring(self) -> None:
        if self.measured is not None:
            self.measured.abandon()
            self.measured = None

    def in_backward(self, gradients: Sequence[Tensor | None] | None = None) -> None:
        """Called whenever a backward pass is seen. One that builds a graph is part of a larger step."""
        current, measured = internals.backward_id(), self.measured
        if current in (-1, self._backward) or torch.is_grad_enabled() or (measured and measured.disturbance):
            return
        with self._lock:
            if current == self._backward:  # each device has a thread of its own in one backward pass
                return
            self._drop_failed_backward()
            self._backward, measured = current, self.measured
        internals.after_backward(lambda: self._end_backward(current))
        if measured is not None:
            model = self._model()
            measured.begin_backward(gradients, () if model is None else model.parameters())

    @internals.never_compiled
    def _end_backward(self, which: int) -> None:
        with self._lock:
            if which != self._backward:
                return
            measured, self.measured, self._backward = self.measured, None, -1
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
