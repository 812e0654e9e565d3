"""Warns when an attached model is trained and comet sees nothing of it."""

from weakref import ref

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from comet import internals
from comet.training.steps import Steps

_NOT_CALLED = (
    "gradients were computed, but nothing was compressed: the module that comet is attached to was not "
    "called, or was called from within compiled code. Attach to the module that the training step calls, or "
    "to the one that torch.compile returned, or put the step under `with compressor:`."
)
_PATIENCE = 3  # backward passes in a row, since one may be of a penalty on the weights alone


class Tripwire:
    """A hook on one parameter, which every backward pass fires however the model was run."""

    def __init__(self, steps: Steps) -> None:
        self.was_called = False  # since the last backward pass
        self.note = ""
        # The garbage collector does not see through a parameter's hook, so that must not hold the steps.
        self._steps, self._count, self._unseen = ref(steps), 0, _PATIENCE - 1
        self._hook: RemovableHandle | None = None

    def install(self, model: nn.Module) -> None:
        trained = [p for p in model.parameters() if p.requires_grad and internals.is_plain(p)]
        if trained:
            self._hook = trained[-1].register_post_accumulate_grad_hook(self._fire)

    def remove(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _fire(self, parameter: Tensor) -> None:
        if is_compiling() or (steps := self._steps()) is None:
            return
        is_seen = self.was_called or steps.count != self._count or steps.backward != -1
        self.was_called, self._count, self._unseen = False, steps.count, 0 if is_seen else self._unseen + 1
        if self._unseen >= _PATIENCE:
            steps.sites, self.note = [], "In the latest steps, " + _NOT_CALLED
            if steps.budget is not None:
                steps.budget.accounts = []
            steps.warn_once(_NOT_CALLED)
