"""Autocast's copies of parameters. Nothing is stored for them, since the parameter can be cast again.

In plain torch such a copy outlives any change of its parameter, so every way to change one is met here
(invariant 14). In the first steps the copies wait in the offload tier, so that a loop which changes its
parameters between forward and backward is found out before a gradient is lost.
"""

from collections.abc import Callable
from itertools import islice
from types import FrameType
from weakref import WeakKeyDictionary, WeakSet, finalize, ref

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from comet import internals
from comet.capture.handle import Activation
from comet.internals import call_stack, dtensor
from comet.planning.geometry import View
from comet.planning.sites import CAST_WEIGHT, Form, Site
from comet.rules.reasons import Reason
from comet.runtime.checks import SpotChecks
from comet.runtime.executor import Executor
from comet.runtime.forms.kept import Kept

_MOST_CANDIDATES = 8
CAST_MAKERS = internals.node_types(["ToCopyBackward0"]) | {type(None)}  # a frozen parameter's has no node
_CHANGED = (
    "a parameter has been modified by an inplace operation between the forward and the backward pass, other "
    "than a torch.optim optimizer's step. comet had dropped autocast's copy of it, so this gradient is lost. "
    "From now on it keeps the copies, and you can repeat the step."
)


def _checksum(cast: Tensor) -> Tensor:
    """A sum of integers does not depend on the order in which a device adds them."""
    bits = torch.int16 if cast.itemsize == 2 else torch.int32 if cast.itemsize == 4 else torch.int64
    return cast.detach().view(bits).sum(dtype=bits)


def _cast_of(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return dtensor.local(parameter).detach().to(dtype)


class CastAgain:
    def __init__(self, casts: "Casts", parameter: Tensor, handle: Activation, backup: Kept | None) -> None:
        """The handle holds a view of the parameter's cast. If there is a `backup` of that, it serves."""
        self._backup = backup
        self.parameter, self._version = parameter, internals.version(parameter)
        self.checksum: Tensor | None = None
        self._casts, self._device = casts, handle.device
        self._dtype, self._view = handle.held.dtype, View.of(handle.held)
        self._kept: Tensor | None = None
        self._is_announced = False  # a change of the parameter, by an optimizer

    def is_exact(self, restore: None) -> bool:
        return True

    def keep(self, copies: dict[tuple[int, torch.dtype], Tensor]) -> None:
        """Casts now, since the parameter is about to change. Saves of one parameter share the `copies`."""
        if self._backup is not None:
            self._is_announced = True
        elif self._kept is None and internals.version(self.parameter) == self._version:
            key = id(self.parameter), self._dtype
            if key not in copies:
                copies[key] = _cast_of(self.parameter, self._dtype)
            self._kept = copies[key]

    def load(self, restore: None, perturbation: object) -> Tensor:
        if self._backup is not None:
            if not (self._is_announced or self._casts.keeps_copies or perturbation):
                self._cast(self._casts.keep_copies)
            return self._view.onto(self._backup.read())
        return self._view.onto(self._cast(self._casts.fail))

    def _cast(self, has_changed: Callable[[], None]) -> Tensor:
        if (cast := self._kept) is None:
            if internals.version(self.parameter) != self._version:
                has_changed()
            cast = _cast_of(self.parameter, self._dtype)
        if self.checksum is not None:
            with self._device.active():
                differs = _checksum(self._device.hand_over(cast)) != self.checksum
                self._device.when_known(differs, 0, lambda known: has_changed() if known else None)
        return cast


def _could_be_cast(parameter: Tensor, cast: Tensor) -> bool:
    parameter, cast = dtensor.local(parameter), dtensor.local(cast)
    return (
        parameter.shape == cast.shape
        and parameter.dtype != cast.dtype
        and parameter.device == cast.device
        and internals.is_plain(parameter)
        and parameter.stride() == cast.stride()
        and not parameter.is_inference()
    )


def _parameters_like(cast: Tensor, frame: FrameType | None) -> list[Tensor]:
    """Those that it may be an untouched copy of. `frame` has called the op that saves it."""
    if internals.version(cast):
        return []
    if cast.grad_fn is not None:
        leaf = internals.leaf_of(cast.grad_fn.next_functions[0][0])
        return (
            [leaf]
            if leaf is not None and isinstance(leaf, nn.Parameter) and _could_be_cast(leaf, cast)
            else []
        )
    if cast.requires_grad or cast.storage_offset() or cast.itemsize != 2 or not cast.is_floating_point():
        return []
    if (module := call_stack.innermost_module(frame)) is None:
        return []
    fitting = (p for p in module.parameters() if not p.requires_grad and _could_be_cast(p, cast))
    return list(islice(fitting, _MOST_CANDIDATES))


class Casts:
    """One compressor's dropped copies."""

    def __init__(self) -> None:
        self.checks = SpotChecks()
        self._live: WeakSet[CastAgain] = WeakSet()
        self._is_hooked = False
        self.keeps_copies = False  # since parameters change between the forward and the backward pass
        self.are_doubted = False  # it has yet to be seen whether they do

    def keep_copies(self) -> None:
        self.keeps_copies = True

    def fail(self) -> None:
        self.keep_copies()
        raise RuntimeError(_CHANGED)

    def add(self, restorer: CastAgain) -> None:
        if not self._is_hooked:
            self._is_hooked, reference = True, ref(self)
            hook = register_optimizer_step_pre_hook(lambda optimizer, *_: _before_step(reference, optimizer))
            finalize(self, hook.remove)
        self._live.add(restorer)


@internals.never_compiled
def _before_step(reference: "ref[Casts]", optimizer: Optimizer) -> None:
    """A graph that is still to run backward gets its copies back."""
    if torch.compiler.is_compiling() or (casts := reference()) is None or not casts._live:
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    copies: dict[tuple[int, torch.dtype], Tensor] = {}
    for restorer in list(casts._live):
        if id(restorer.parameter) in stepped:
            restorer.keep(copies)


class PassCasts:
    """Drops the copies that one forward pass saves."""

    def __init__(self, casts: Casts, first_node: int, executor: Executor) -> None:
        self._casts, self._first_node, self._executor = casts, first_node, executor
        # The saves of one cast share its backup, and the report counts it once.
        self._backups: WeakKeyDictionary[UntypedStorage, ref[Kept] | None] = WeakKeyDictionary()

    def take(self, handle: Activation, cast: Tensor, frame: FrameType | None) -> bool:
        """Whether the handle holds, or may hold, a view of a parameter's copy. If so, this deals with it."""
        casts, node, is_trained = self._casts, cast.grad_fn, cast.requires_grad
        if handle.held.dtype != cast.dtype or not (parameters := _parameters_like(cast, frame)):
            return False
        memory = (cast := dtensor.versioned_local(cast)).untyped_storage()
        site = Site.at(handle.place, (CAST_WEIGHT,), tuple(cast.shape), cast.nbytes)
        site.form, site.reason = Form.CAST, Reason.PARAMETERS_CHANGE if casts.keeps_copies else None
        if memory not in self._backups or not is_trained:
            self._executor.sites.append(site)
            self._backups.setdefault(memory, None)
        backup = self._back_up(cast, handle, site) if casts.keeps_copies or casts.are_doubted else None
        if casts.keeps_copies and backup is None:
            site.keep_exact(Reason.PARAMETERS_CHANGE, site.raw_bytes)
            return True
        checksum = _checksum(cast) if not casts.keeps_copies and casts.checks.is_due(handle.place) else None
        restorers = [CastAgain(casts, parameter, handle, backup) for parameter in parameters]
        for restorer in restorers:
            restorer.checksum = checksum
            casts.add(restorer)
        if casts.keeps_copies or (node is not None and internals.sequence_number(node) >= self._first_node):
            handle.replace(restorers[0])
        else:
            _compare(handle, cast, site, restorers, backup is not None)
        return True

    def _back_up(self, cast: Tensor, handle: Activation, site: Site) -> Kept | None:
        memory, site.waiting_bytes = cast.untyped_storage(), 0
        if (reference := self._backups[memory]) is not None and (backup := reference()) is not None:
            return backup
        backup = Kept(cast.detach(), handle.version, handle.device)
        if not self._executor.hold(backup, handle.number, site):
            site.waiting_bytes = None
            return None
        self._backups[memory], site.waiting_bytes = ref(backup), memory.nbytes()
        return backup


def _compare(
    handle: Activation, cast: Tensor, site: Site, restorers: list[CastAgain], has_backup: bool
) -> None:
    """A frozen parameter's copy has no history, and one from autocast's cache may be older than the
    parameter's values, so the device compares them. The handle keeps the copy until the host has the answer.
    """
    reference = ref(handle)

    def finish(equal: Tensor) -> None:
        found = equal.tolist()
        if True not in found and not has_backup:
            site.keep_exact(Reason.MAYBE_WEIGHT, site.raw_bytes)
        elif (alive := reference()) is not None and not alive.is_stale():
            restorer = restorers[found.index(True) if True in found else 0]
            restorer.checksum = restorer.checksum if True in found else None
            alive.replace(restorer)

    equal = torch.stack([(_cast_of(each.parameter, cast.dtype) == cast).all() for each in restorers])
    handle.device.when_known(equal, cast.nbytes, finish)
