"""Follows training from step to step: opens forward passes, and tells the policy when backward ends."""

import warnings
import weakref
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from threading import RLock, get_ident

import torch
from torch import nn

from comet import internals
from comet.budget.budget import Budget
from comet.budget.queue import ActionQueue
from comet.capture.graph.consumers import Weights
from comet.capture.graph.functions import checked_rules
from comet.capture.graph.hazards import Hazards
from comet.capture.graph.tied import tied_weights
from comet.capture.modules import ModuleTracker
from comet.capture.recorder import Knowledge
from comet.compiler.graph_call import WHOLE_MODEL
from comet.devices import Devices
from comet.measure.step import MeasuredStep
from comet.measure.watch import Watch
from comet.offload.scheduler import Scheduler
from comet.planning.sites import Form, Site
from comet.policies.base import Noise, Policy
from comet.policies.tuning import EXACT_STEPS
from comet.runtime.casts import Casts
from comet.runtime.checks import Derivations
from comet.runtime.executor import Executor
from comet.runtime.forward import ForwardPass, Runtime
from comet.runtime.sender import Sender
from comet.runtime.site_cache import SiteCache
from comet.runtime.store import Storer
from comet.sizes import budget_bytes
from comet.training.graphs import Graph, leaves_weights_for_later
from comet.training.options import Options, tier_options
from comet.training.replicas import Replicas, agree_on_blocks, groups_of, groups_within

# A change that saves no tensor, such as a second use of attention's weights, shows only in a search.
_MOST_REPLAYS = 256  # forward passes in a row
_PATIENCE = 16  # steps in which probes may yet admit a tensor, before a warning that nothing is compressed
_MOST_BARREN = 128  # backward passes in a row for inputs alone, from which no training step is expected
_is_trained = attrgetter("requires_grad")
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
        blocks: dict[str, nn.Module],
        options: Options,
    ) -> None:
        """`blocks` are those that a budget may checkpoint."""
        self.policy = policy
        self.warn_once = _Warnings()
        self.hazards = Hazards(self.warn_once)
        weights = Weights(tied_weights(model), modules.excluded_parameters)
        known = Knowledge(weights, checked_rules(options.rules), self.hazards)
        self.runtime = Runtime(modules, Devices(), known, Casts(), policy.derives)
        self._cache = SiteCache(policy, options.verify)
        self._derivations = Derivations(self.warn_once, known.underivable)
        tier = tier_options(options.offload, options.offload_budget)
        self.offload = None if tier is None else Scheduler(tier, self.warn_once)
        self.budget: Budget | None = None
        if options.budget is not None:
            self.budget = Budget(budget_bytes(options.budget), model, blocks, self.runtime, self.offload)
        self.exact_steps = 0  # in which tensors have waited for their bounds
        self.window = self.runtime.devices.window
        self.watch = Watch(self.runtime.devices)
        self.searches = 0  # the forward passes that have searched the graph
        self._replays = _MOST_REPLAYS  # the passes since the last thorough one
        self.is_calibrating = self._has_alarmed = False
        self.sites: list[Site] = []  # of the latest forward pass, or the first that a budget has compressed
        self.count = 0  # of steps, with those of the run that this one resumes
        self._steps_here = 0
        self._is_new_pass = False  # no backward pass has followed the latest forward pass
        self._barren = 0  # measured backward passes in a row that have reached no parameter
        self.seeds = 0  # drawn so far
        self.backward = -1  # the id of the user's running backward pass
        self._backward_thread = 0
        self._graph = Graph()  # the first that the latest backward pass has come to
        self._is_for_inputs = self._is_unfinished = False  # that pass; and the step, if it was for weights
        self._paused: weakref.WeakSet[MeasuredStep] = weakref.WeakSet()  # since the latest measurement
        self.measured: MeasuredStep | None = None
        self._model = weakref.ref(model)
        self._seed = torch.initial_seed() if options.seed is None else int(options.seed)
        self._never_trained: list[nn.Parameter] = []
        self._lock = RLock()
        self._group, self._has_sought_replicas = options.replicas, False
        self._replicas: Replicas | None = None
        self._block_groups: list[
            torch.distributed.ProcessGroup
        ] = []  # whose ranks checkpoint the same blocks

    @property
    def packs_exact(self) -> bool:
        """Whether compiled graphs are to hand over their exact tensors too."""
        return self.offload is not None and (self.offload.options.is_requested or self.budget is not None)

    def noise(self) -> Noise | None:
        """Of the latest forward pass. Before any gradient has been seen, that of compression is not known."""
        if not (self.count or self._steps_here) and any(site.is_lossy for site in self.sites):
            return None
        return self.policy.noise(self.sites, self.watch.unobserved(self.sites))

    def _next_seed(self) -> int:
        """Of a forward pass, whose streams derive theirs from it, or of a measurement's probes."""
        self.seeds += 1
        return (self._seed * 0x9E3779B97F4A7C15 + _rank() * 0xD1B54A32D192ED03 + (self.seeds << 20)) % 2**64

    def watching(self) -> Watch:
        """The context for a region."""
        self.finish_step()
        with self._lock:
            self._drop_failed_backward()
            if self.backward == -1:
                self.watch.abandon()
            if any(map(_is_trained, self._never_trained)):
                self._never_trained = list(filterfalse(_is_trained, self._never_trained))
                self.policy.doubt()
            # A resumed run may be far from a measurement. Its first step shows which layers are active.
            is_due = self.policy.is_due() or (self.policy.watches and self._steps_here < 2)
            if (is_due or self.watch.is_frozen) and (model := self._model()) is not None:
                self.watch.choose_layers(model, self.sites, is_due)
        return self.watch

    def agree(self) -> None:
        """Ranks that share a model call this together, at each of its calls."""
        if not self._has_sought_replicas and (model := self._model()) is not None:
            self._has_sought_replicas = True
            if groups := groups_of(model, self._group):
                self._cache.policy = self._replicas = Replicas(self.policy, groups)
                self.runtime.has_replicas = True
            self._block_groups = groups + groups_within(model)
        if self.budget is not None:
            agree_on_blocks(self.budget.blocks, self._block_groups)
        if self._replicas is not None:
            self.finish_step()
            has_room = self.offload is not None and not self.offload.has_refused
            self._replicas.agree(self._next_seed(), has_room)

    def begin_forward(self, first_node: int, graph: Graph) -> ForwardPass:
        self.finish_step()
        with self._lock:
            self._drop_failed_backward()
            if self.budget is not None:
                self.budget.prepare()
            self._begin_measuring()
            graph.measured = None if self.measured is None else weakref.ref(self.measured)
            is_thorough = self.measured is not None or self._replays >= _MOST_REPLAYS
            self._replays = 0 if is_thorough else self._replays + 1
            casts = self.runtime.casts
            casts.are_doubted = self.policy.is_measuring and self._steps_here < EXACT_STEPS
            for checks in (casts.checks, self._derivations.checks):
                checks.begin_pass(is_thorough)
            return ForwardPass(self.runtime, first_node, self._new_executor(), self.measured, is_thorough)

    def _begin_measuring(self) -> None:
        """A measured step compresses everything, which a budget with room enough has no need of."""
        budget = self.budget
        is_lossy = budget is None or budget.is_tight or self.is_calibrating or self._replicas is not None
        may_measure = is_lossy and not (budget and budget.accounts)
        if self.measured is None and may_measure and (request := self.policy.request()) is not None:
            model = self._model()
            obstacle = _obstacle_in(model) if request.probing and model is not None else ""
            self.measured = MeasuredStep(request, self.window, self._next_seed(), obstacle)
        if self.measured is not None:
            self.measured.begin_pass()

    def _new_executor(self) -> Executor:
        offload, budget, is_measuring = self.offload, self.budget, self.policy.is_measuring
        sender = None if offload is None else Sender(offload, is_measuring)
        is_replica = (replicas := self._replicas) is not None
        seed = replicas.next_seed() if replicas else self._next_seed()
        storer = Storer(self._cache, seed, self.measured, sender, is_replica)
        if budget is None:
            offloads = offload is not None and (offload.options.is_requested or is_measuring)
            return Executor(storer, self._derivations, offloads)
        is_eager = budget.ledger.is_eager or self.measured is not None or is_replica
        queue = ActionQueue(storer, self._derivations, budget.ledger, self.hazards, is_eager)
        budget.accounts.append(queue.account)
        return queue

    def end_forward(self, forward: ForwardPass) -> None:
        self.sites, self._is_new_pass = forward.finish(), True
        self.searches += forward.recorder.walk.has_searched
        if (budget := self.budget) is not None:
            budget.end_pass(self.sites)
            if self.measured is None:
                self.sites = next((a.sites for a in budget.accounts if a.coded), self.sites)
        if self.offload is not None:
            self.offload.end_pass()
        self.window.trim()

    def _drop_failed_backward(self, which: int | None = None) -> None:
        """If backward raised, its end callback never ran, so clear the stale state. Without `which`, only the
        thread that ran the pass can know that it is over.
        """
        with self._lock:
            is_over = self._backward_thread == get_ident() if which is None else which == self.backward
            if self.backward != -1 and is_over:
                self.backward = -1
                self.stop_measuring()
                if any(site.is_lossy and site.is_region_input for site in self.sites):
                    self.warn_once(_FAILED_IN_CHECKPOINT)

    def stop_measuring(self) -> None:
        self.watch.abandon()
        if self.measured is not None:
            self.measured.abandon()
            self.measured = None

    def in_backward(self, graph: Graph) -> None:
        """Called whenever a backward pass is seen in a graph. One that builds a graph is part of a larger
        step.
        """
        current, measured = internals.backward_id(), self.measured
        if current == -1 or torch.is_grad_enabled() or (measured and measured.is_probing):
            return
        if current != self.backward:
            if graph is not self._graph:
                self.finish_step()
            self._begin_backward(current, graph)
        with self._lock:
            measured = self.measured if current == self.backward else None
            if measured is not None and graph.is_measured_in(measured) and not measured.has_begun:
                model = self._model()
                measured.begin_backward(() if model is None else model.parameters(), self._is_for_inputs)

    def _begin_backward(self, current: int, graph: Graph) -> None:
        with self._lock:
            if current == self.backward:  # each device has a thread of its own in one backward pass
                return
            self._drop_failed_backward()
            if self.backward != -1:  # another thread trains too, and one pass at a time is followed
                return
            self.backward, self._backward_thread, self._graph = current, get_ident(), graph
            may_split = not graph.awaits_weights and self._barren < _MOST_BARREN
            self._is_for_inputs = may_split and leaves_weights_for_later()
            paused, graph.paused = graph.paused, None
            if paused is not None and paused in self._paused:
                if self.measured is not None:  # it is of a later forward pass, and asks the same
                    self.measured.abandon()
                self.measured = paused
        # If backward raises, autograd drops the callback without calling it.
        internals.after_backward(callback := partial(self._end_backward, current))
        weakref.finalize(callback, self._drop_failed_backward, current).atexit = False
        self.watch.begin_backward()
        waiting = [site for site in self.sites if site.waiting_bytes is not None and site.multiple]
        self.hazards.inspects = any(site.is_region_input for site in waiting)
        if waiting and self._is_new_pass and not self.is_calibrating:
            self.exact_steps += 1
        self._is_new_pass = False
        if self.budget is not None and not self.is_calibrating:
            self.budget.warn_if_unmet(self.warn_once)

    @internals.never_compiled
    def _end_backward(self, which: int) -> None:
        with self._lock:
            if which != self.backward:
                return
            self.backward, graph = -1, self._graph
            if graph.awaits_weights:  # more such passes may follow
                self._is_unfinished = True
                return
            if not self._steps_here and (model := self._model()) is not None:
                self._never_trained = list(filterfalse(_is_trained, model.parameters()))
            self.count, self._steps_here = self.count + 1, self._steps_here + 1
        self._end_step()
        if self._steps_here == _PATIENCE and self.budget is None and WHOLE_MODEL not in self.warn_once:
            self._warn_of_no_saving()

    def finish_step(self) -> None:
        """The passes for a graph's weights are over only once something else begins."""
        if self._is_unfinished and self.backward == -1:
            self._is_unfinished = False
            self._end_step()

    def _end_step(self) -> None:
        with self._lock:
            measured = self.measured if self.measured is not None and self.measured.has_begun else None
            if measured is not None:
                self.measured = None
            was_measuring = self.policy.is_measuring
            if self._is_for_inputs:
                self._pause(measured)
            else:
                self._teach(measured)
            if self.budget is not None:
                self.budget.end_step(self.is_calibrating)
            if self.offload is not None:
                self.offload.is_needed |= self.budget is not None and self.budget.ledger.has_spilled
                self.offload.end_backward(is_oversized=was_measuring and not self.policy.is_measuring)
            alarm, self.policy.alarm = self.policy.alarm, ""
            self._graph = Graph()
        if alarm and not (self.is_calibrating or self._has_alarmed):
            self._has_alarmed = True
            self.warn_once(alarm)

    def _pause(self, measured: MeasuredStep | None) -> None:
        self._graph.awaits_weights, self._graph.paused = True, measured
        self.watch.abandon()
        if measured is not None:
            measured.pause()
            self._paused.add(measured)
            self._barren += 1

    def _teach(self, measured: MeasuredStep | None) -> None:
        """Tells the policy what the backward pass has shown."""
        own = None
        for reading in self.watch.end_backward(self.sites, wait=measured is not None):
            if not reading.is_partial:
                self.policy.observe(reading)
            own = reading if reading.sites is self.sites else None
        if self.watch.has_lost_sight:
            self.policy.doubt()
        if measured is None:
            # The policy awaits a measurement of another graph, or has had one that this graph was part of.
            if not (self.measured or self._paused or (self._graph.measured and self.policy.is_measuring)):
                self.policy.learn(self.sites, None)
            return
        self._paused.clear()
        findings = measured.finish(own, self._model())
        if own is not None and findings is not None:
            self.watch.expect_cancelling(own, findings.cancels)
        if not (self._precedes_a_step(measured) or (own is not None and own.is_partial)):
            self.policy.learn(self.sites, findings)

    def _precedes_a_step(self, measured: MeasuredStep) -> bool:
        """Whether the pass gave only an input's gradient, as those do that make an adversarial example."""
        self._barren = 0 if measured.has_gradients else self._barren + 1
        model = self._model()
        is_trained = model is not None and any(parameter.requires_grad for parameter in model.parameters())
        return is_trained and 0 < self._barren <= _MOST_BARREN

    def _warn_of_no_saving(self) -> None:
        raw = sum(site.stored_bytes - site.offloaded_bytes for site in self.sites)
        if raw > 1 << 20 and all(site.form in (Form.EXACT, Form.CAST) for site in self.sites):
            self.warn_once("nothing is being compressed; print(compressor.report()) says why.")
