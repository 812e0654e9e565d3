"""Runs a program's steps, with or without comet."""

import gc
import math
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import numpy as np
import torch

import comet
from comet.planning.buffers import SMALL
from comet.recompute.samples import Samples
from comet.rules.reasons import Reason
from tests.generated.losses import LOSSES, PENALTIES, Batch, batch_of
from tests.generated.models import Model, Switch, Tap
from tests.training.gradients import live_bytes


class Result(NamedTuple):
    """Of one step. It holds arrays, which `live_bytes` does not count."""

    forward: dict  # all that the forward passes gave or changed
    gradients: dict  # by parameter
    held: int  # bytes that the graph held before backward, if the run weighs it
    spared: list  # for each backward pass, the sites that a budget left exact


def as_array(tensor):
    return np.array(tensor.detach().double().numpy())


def storage_bytes(tensors):
    return sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}.values())


def random_state_bytes():
    """Each checkpoint keeps a copy of the generator's state, which is on the host and is no saved tensor."""
    state = torch.get_rng_state()
    tensors = (each for each in gc.get_referrers(torch.Tensor) if type(each) is torch.Tensor)
    return storage_bytes(x for x in tensors if (x.dtype, x.shape) == (state.dtype, state.shape))


def sample_bytes():
    """A recomputed block keeps a few hundred values of each save, by which its second run is checked."""
    runs = (each for each in gc.get_referrers(Samples) if type(each) is Samples)
    return storage_bytes(sample for run in runs for sample, _ in run._taken.values())


class Run:
    """A model of its own. Every run of a program draws the same batches and the same dropout masks."""

    def __init__(self, program, in_float64=False):
        self.program = program
        self.data_dtype = torch.bfloat16 if program.precision == "bfloat16" else torch.float32
        self.dtype = torch.float64 if in_float64 else self.data_dtype
        self.autocasts = program.precision == "autocast" and not in_float64
        self.model = Model(program).to(self.dtype)
        # `live_bytes` sees no parameter, and would take a saved view of one for new memory.
        self._weights = [parameter.detach() for parameter in self.model.parameters()]
        self.compressor, self.region, self.weighs = None, nullcontext(), False

    def compress(self, policy, budget):
        options = {"seed": 0, "offload": self.program.offload, "budget": budget}
        if budget is not None and self.program.recompute:
            options["recompute"] = list(self.model.body)
        if self.program.form == "attach":
            self.compressor = comet.attach(self.model, policy, **options)
        else:
            self.compressor = self.region = comet.ActivationCompressor(self.model, policy, **options)
        return self.compressor

    def forget_replays(self):
        """So that the next pass searches the graph, and ends a window at every save."""
        self.compressor._steps._replays = math.inf

    def offloaded_parcels(self):
        return sum(parcel.place is not None for parcel in self.compressor._steps.offload._parcels)

    def derives_from_a_norm(self):
        sites = self.compressor.report().sites
        norms = {site["name"] for site in sites if any("Norm.input" in name for name in site["readers"])}
        return any(norms.intersection(site["derived_from"]) for site in sites)

    def _spared_sites(self):
        if self.compressor is None or self.program.budget is None:
            return []
        return sorted(
            site["name"] for site in self.compressor.report().sites if site["reason"] == Reason.FITS
        )

    def step(self, number, state=None, backward=True):
        if state is not None:
            self.model.load_state_dict(state)
        for switch in self.model.every(Switch):
            switch.now = number
        torch.manual_seed(1000 * self.program.seed + number)
        batch = Batch(*(tensor.to(self.dtype) for tensor in batch_of(self.program.batch, self.data_dtype)))
        forward, held, spared = {}, 0, []
        self.model.zero_grad()
        for index, term in enumerate(LOSSES[self.program.loss_at(number)]):
            loss, seen, nbytes = self._forward(term, batch)
            held = max(held, nbytes)
            if not index:  # a checkpoint updates buffers again in backward, from inputs that may be lossy
                seen |= {name: as_array(buffer) for name, buffer in self.model.named_buffers()}
            forward |= {f"{name} of pass {index}": value for name, value in seen.items()}
            spared.append(self._spared_sites())
            if backward:
                loss.backward()
            del loss
            for tap in self.model.every(Tap):  # a checkpoint's second run has filled them again
                tap.take()
        forward["the random state"] = torch.get_rng_state().numpy().copy()
        named = self.model.named_parameters()
        gradients = {name: as_array(p.grad) for name, p in named if p.grad is not None}
        return Result(forward, gradients, held, spared)

    def _forward(self, term, batch):
        """The loss, the values to compare, and the bytes that a budget answers for."""
        start = self._live_bytes()
        with self.region:
            with self._autocast():
                outputs, reads = self._call([getattr(batch, name) for name in term.inputs])
            if self.program.form == "attach":  # the loss is not comet's to count
                end = self._live_bytes()
            with self._autocast():
                loss = self._loss(term, batch, outputs, reads)
        if self.program.form == "with":
            end = self._live_bytes()
        returned = storage_bytes([*outputs, *(tensor for _, tensor in reads)])
        seen = {f"output {index}": as_array(output) for index, output in enumerate(outputs)}
        return loss, seen | {"the loss": as_array(loss)}, end - start - returned

    def _loss(self, term, batch, outputs, reads):
        wide = torch.promote_types(self.dtype, torch.float32)
        loss = term.function(batch.target.to(wide), *(output.to(wide) for output in outputs))
        return loss + sum(PENALTIES[penalty](tensor.to(wide)) for penalty, tensor in reads)

    def _autocast(self):
        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts)

    def _call(self, inputs):
        taps = self.model.every(Tap)
        with ExitStack() as hooks:
            for tap in taps:
                if tap.by == "hook":
                    hooks.enter_context(tap.register_forward_hook(lambda tap, _, x: tap.kept.append(x)))
            results = [self.model(x) for x in inputs]
        reads = [read for _, extra in results for read in extra]
        return [y for y, _ in results], reads + [read for tap in taps for read in tap.take()]

    def _live_bytes(self):
        return live_bytes() - random_state_bytes() - sample_bytes() if self.weighs else 0


def budget_for(program, steps):
    """The program's share of the most that plain torch saves in these steps, and all that cannot shrink."""
    run, budgets = Run(program), []
    for number in steps:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x), lambda _: None):
            run.step(number, backward=False)
        weights = {p.untyped_storage()._cdata for p in run.model.parameters()}
        saved = [x for x in saved if x.untyped_storage()._cdata not in weights]
        small = storage_bytes(x for x in saved if x.numel() < SMALL)
        budgets.append(small + int(program.budget * storage_bytes(x for x in saved if x.numel() >= SMALL)))
    return max(budgets)


class Twin:
    """The plain run, which AdamW trains. Every other run takes each step's weights from it."""

    def __init__(self, program):
        self._run, self._precise = Run(program), Run(program, in_float64=True)
        self._optimizer = torch.optim.AdamW(self._run.model.parameters())
        self._states, self._results = [], []

    def result(self, number):
        while len(self._results) <= number:
            self._states.append({name: value.clone() for name, value in self._run.model.state_dict().items()})
            self._results.append(self._run.step(len(self._results)))
            self._optimizer.step()
            self._run.model.zero_grad()
        return self._results[number]

    def state(self, number):
        self.result(number)
        return self._states[number]

    def in_float64(self, number):
        gradients = self._precise.step(number, self.state(number)).gradients
        self._precise.model.zero_grad()
        return gradients

    def live_bytes(self):
        """Of what it gathers from step to step."""
        tables = [*self._states, *self._optimizer.state.values()]
        return storage_bytes(tensor for table in tables for tensor in table.values())
