"""`attach` and `ActivationCompressor`."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from comet import internals
from comet.capture.arguments import tensors_within
from comet.capture.calls import Calls, owners_of
from comet.capture.graph.hazards import Hazards
from comet.capture.hooks import active_pack_hook
from comet.capture.modules import ModuleTracker
from comet.codec.backend import is_capturing
from comet.internals import dynamo
from comet.planning.sites import Site
from comet.policies import GradientNoise
from comet.policies.base import Noise, Policy
from comet.policies.tuning import EXACT_STEPS
from comet.recompute.finding import WITHIN_GRAPH, outermost_blocks
from comet.report.peak import Peak
from comet.report.report import Report, held_notes
from comet.rules.derivable import NODE_ARGUMENTS
from comet.rules.lookup import RULES, argument_names
from comet.rules.reasons import Reason
from comet.training.calibration import calibrate
from comet.training.options import Options
from comet.training.region import Region, Results
from comet.training.steps import Steps
from comet.training.tripwire import Tripwire

_NOT_WATCHED = (
    "No trained matrix was seen in the latest step, so the noise is not watched between measurements."
)
_MEASURING = (
    "The policy is still measuring, so tensors stay exact and wait in the offload tier. That takes up to "
    f"{EXACT_STEPS} steps, and the saving shows after them."
)


def _unwrapped(model: nn.Module) -> nn.Module:
    """A probe from outside DistributedDataParallel would pass through its reductions."""
    while True:
        inner = dynamo.compiled_original(model)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            inner = model.module
        elif type(model).__name__ == "DeepSpeedEngine":
            inner = model.get_submodule("module")
        if inner is None:
            return model
        model = inner


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.region: Region | None = None
        self.results: Results | None = None
        self.blocks: list[ExitStack] = []


class ActivationCompressor:
    """Compresses what autograd saves within `with compressor:`, the loss included.

    Args:
        model: Gives the sites their names. Saves outside it are compressed too.
        policy: One of `comet.policies`; the default is GradientNoise().
        seed: Seed for the rounding noise, `torch.initial_seed()` by default. It is mixed with the rank.
        exclude: Modules, or shell patterns of their names, whose saves stay exact.
        offload: True moves saved tensors to the offload tier while the forward pass runs: pinned host memory
            for a GPU, and a temporary file for the CPU. A path does the same with a file in that folder. By
            default only the first steps use the tier, and a budget that cannot be met otherwise. False
            turns it off.
        offload_budget: The most that the tier may hold. By default it is half of what is free.
        verify: Check the bound on every saved tensor, which is slow.
        rules: For each custom Function, how its backward reads each tensor that it saves, in order: "linear",
            "smooth", "exact", "input", "norm", "query", "key", "value" or "attended".
        budget: The most that saved tensors may hold at once: bytes, a text such as "6GiB", or on a GPU
            "auto". comet then does the least that fits. By default it stores the fewest bytes.
        recompute: Modules, or shell patterns of their names, that comet may checkpoint to meet the budget.
            True stands for the model's repeated blocks.
        replicas: For tensor parallelism without DTensors, the process group whose ranks must get the same
            gradients for their replicated parameters.
    """

    __module__ = "comet"

    def __init__(self, model: nn.Module, policy: Policy | None = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be an instance of one of comet.policies, not {policy!r}")
        chosen = Options(**options)
        internals.check(
            [*NODE_ARGUMENTS, *((op, name) for op, slot in RULES for name in argument_names(op, slot))]
        )
        self._model = _unwrapped(model)
        modules = ModuleTracker(self._model, chosen.exclude, names_from=model)
        blocks = outermost_blocks(self._model, chosen.recompute, model)
        self._steps = Steps(self._model, policy or GradientNoise(), modules, blocks, chosen)
        self._thread = _ThreadState()
        self._recomputes = bool(blocks)
        wrappers = [m for m in model.modules() if dynamo.compiled_original(m) is self._model]
        self._calls = Calls([self._model, *wrappers], self._enter_call, self._steps.warn_once)
        self._attached = False
        self._tripwire = Tripwire(self._steps)

    def report(self) -> Report:
        """What the latest forward pass saved, and how. Under a budget it covers all the step's passes."""
        steps, budget = self._steps, self._steps.budget
        steps.finish_step()
        steps.window.drain()
        sites = steps.sites if budget is None else budget.sites()
        sites = [site.as_stored() for site in sites]
        noise, limit = steps.noise() if sites else None, None if budget is None else budget.ledger.limit
        weights = [p.nbytes for p in self._model.parameters() if p.requires_grad and internals.is_plain(p)]
        peak = Peak.of(sites, max(weights, default=0), steps.packs_exact or budget is not None)
        notes = self._notes(sites, noise)
        return Report(sites, repr(steps.policy), steps.count, steps.exact_steps, noise, notes, limit, peak)

    def _notes(self, sites: list[Site], noise: Noise | None) -> list[str]:
        steps = self._steps
        notes = [_MEASURING] if any(site.reason is Reason.MEASURING for site in sites) else []
        notes += [] if steps.budget is None else steps.budget.notes()
        notes += steps.policy.notes() + held_notes(sites)
        if noise and noise.whole and steps.watch.is_blind and any(site.terminal for site in steps.sites):
            notes.append(_NOT_WATCHED)
        if noise and noise.whole and noise.is_rough:
            notes.append("The noise is a rough estimate, since much of it has not been measured.")
        if not sites:
            notes.append(self._tripwire.note or "No forward pass has saved anything yet.")
        return notes

    def calibrate(self, closure: Callable[[], torch.Tensor]) -> None:
        """Settles the bounds before training, by running `closure` and the backward pass of its loss.

        The closure should compute the loss of a typical batch, which may be small. Every `.grad`, the model's
        buffers and the random state stay as they were. In distributed training, call it on all ranks.
        """
        calibrate(self._steps, self._model, closure, nullcontext() if self._attached else self)

    def state_dict(self) -> dict[str, Any]:
        """The policy's state, the budget's and the dither's position, as plain Python values."""
        steps = self._steps
        steps.finish_step()
        own = {"steps": steps.count, "streams": steps.seeds, "keeps_casts": steps.runtime.casts.keeps_copies}
        budget = {} if steps.budget is None else {"budget": steps.budget.state()}
        return steps.policy.state_dict() | own | budget | steps.hazards.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()`, so that a resumed run starts settled."""
        steps = self._steps
        try:
            exact, never_safe = Hazards.parse_state(state)
            count, seeds = (operator.index(state.get(key, 0)) for key in ("steps", "streams"))
            load_budget = steps.budget.loader(state["budget"]) if steps.budget and "budget" in state else None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is no policy's state, or it is damaged: {error}") from None
        steps.finish_step()
        steps.policy.load_state_dict(state)
        if load_budget is not None:
            load_budget()
        steps.hazards.exact |= exact
        steps.hazards.never_safe |= never_safe
        steps.runtime.casts.keeps_copies |= bool(state.get("keeps_casts"))
        steps.stop_measuring()
        steps.count, steps.seeds = count, seeds

    def detach(self) -> None:
        """Leaves the model and the optimizer as they were. A live graph can still run backward."""
        if self._attached:
            self._attached = False
            self._calls.release()
            self._calls.restore_wrappers()
        self._tripwire.remove()
        self._steps.stop_measuring()
        self._steps.policy.release()
        self._steps.window.drain()
        if self._steps.offload is not None:
            self._steps.offload.release()

    def __enter__(self) -> "ActivationCompressor":
        with ExitStack() as block:
            self._calls.hold()
            block.callback(self._calls.release)
            if self._thread.results is None and (region := block.enter_context(self._region())) is not None:
                self._thread.results = block.enter_context(Results(region))
                block.callback(setattr, self._thread, "results", None)
            self._thread.blocks.append(block.pop_all())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._thread.blocks.pop().__exit__(*exception)

    def __reduce__(self) -> Any:
        raise TypeError("an ActivationCompressor cannot be copied or pickled: use its state_dict()")

    def _attach(self) -> None:
        if any(owner.__self__._attached for owner in owners_of(self._model)):  # type: ignore[attr-defined]
            raise ValueError("comet is attached to this model already: detach() that compressor first")
        self._calls.hold()
        self._attached = True
        self._tripwire.install(self._model)

    def _refusal(self) -> str:
        """Why no region can be opened here, if none can."""
        if not internals.hooks_allowed():
            return "torch.func's transforms allow no saved-tensor hooks, so they run uncompressed."
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return "torch.jit.trace is running, so this pass is uncompressed."
        if internals.in_func_jvp():
            return (
                "the model runs within torch.func.jvp, and so uncompressed: attach to a module around that."
            )
        if torch.cuda.is_initialized() and is_capturing(torch.device("cuda")):
            return "sizes are not known during CUDA graph capture, so the captured step is uncompressed."
        outer = active_pack_hook()
        if outer is not None and internals.is_checkpoint_hook(outer):
            return (
                "the model runs within a checkpoint, where nothing is saved: attach to the module around it."
            )
        if outer is not None and not isinstance(getattr(outer, "__self__", None), Region):
            self._steps.warn_once(
                "other saved-tensor hooks, such as save_on_cpu's, have no effect within comet's."
            )
        return ""

    @contextmanager
    def _region(self) -> Iterator[Region | None]:
        """The thread's open region, or a new one."""
        if self._thread.region is not None or internals.backward_id() != -1:
            if internals.backward_id() == -1:
                self._steps.agree()
            yield self._thread.region
            return
        self._tripwire.was_called = True
        if refusal := self._refusal():
            self._steps.warn_once(refusal)
            yield None
            return
        self._thread.region = region = Region(self._steps)
        try:
            with region.hooked():
                self._steps.agree()
                yield region
        finally:
            self._thread.region = None

    def _enter_call(
        self, scope: ExitStack, inputs: object, is_compiled: bool
    ) -> Callable[[object], None] | None:
        if (results := self._thread.results) is not None:
            scope.enter_context(results.paused())
        if not torch.is_grad_enabled() or not (self._attached or self._thread.blocks):
            return None
        if is_compiled and self._recomputes:
            raise ValueError(WITHIN_GRAPH)
        if (region := scope.enter_context(self._region())) is None:
            return None
        if is_compiled:
            self._steps.watch.remove_hooks()
        if (budget := self._steps.budget) is not None:
            budget.see_call(tensors_within(inputs))
        return region.results


def attach(model: nn.Module, policy: Policy | None = None, **options: Any) -> ActivationCompressor:
    """Compresses what every forward pass of `model` saves, until `detach()` is called on the result.

    The training loop stays as it is. The arguments are those of `ActivationCompressor`, whose keywords are
    seed, exclude, offload, offload_budget, verify, rules, budget, recompute and replicas.
    """
    compressor = ActivationCompressor(model, policy, **options)
    compressor._attach()
    return compressor
