"""Autocast's copies of parameters. Nothing is stored for them, since the parameter can be cast again.

In plain torch such a copy outlives any change of its parameter, so every way to change one is met here
(invariant 14). In the first steps the copies wait in the offload tier, so that a loop which changes its
parameters between forward and backward is found out before a gradient is lost.
"""

from collections.abc import Callable
from itertools import islice
from weakref import WeakSet, finalize, ref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from comet import internals
from comet.planning.geometry import View
from comet.planning.sites import CAST, CAST_WEIGHT, Site
from comet.runtime.handle import Activation
from comet.runtime.kept import Kept

_MOST_CANDIDATES = 8
_CHANGING = "parameters change between the forward and the backward pass"
_CHANGED = (
    "a parameter has been modified by an inplace operation between the forward and the backward pass, other "
    "than a torch.optim optimizer's step. comet had dropped autocast's copy of it, so this gradient is lost. "
    "From now on it keeps the copies, and you can repeat the step."
)


def checksum(cast: Tensor) -> Tensor:
    """A sum of integers does not depend on the order in which a device adds them."""
    bits = torch.int16 if cast.itemsize == 2 else torch.int32 if cast.itemsize == 4 else torch.int64
    return cast.detach().view(bits).sum(dtype=bits)


class CastAgain:
    is_exact = True

    def __init__(self, casts: "Casts", parameter: Tensor, handle: Activation, backup: Kept | None) -> None:
        """The handle holds a view of the parameter's cast. If there is a `backup` of that, it serves."""
        self._backup = backup
        self.parameter, self._version = parameter, internals.version(parameter)
        self.checksum: Tensor | None = None
        self._casts, self._device = casts, handle.device
        self._dtype, self._view = handle.held.dtype, View.of(handle.held)
        self._kept: Tensor | None = None
        self._is_announced = False  # a change of the parameter, by an optimizer

    def keep(self, copies: dict[tuple[int, torch.dtype], Tensor]) -> None:
        """Casts now, since the parameter is about to change. Saves of one parameter share the `copies`."""
        if self._backup is not None:
            self._is_announced = True
        elif self._kept is None and internals.version(self.parameter) == self._version:
            key = id(self.parameter), self._dtype
            if key not in copies:
                copies[key] = self.parameter.detach().to(self._dtype)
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
            cast = self.parameter.detach().to(self._dtype)
        if self.checksum is not None:
            with self._device.active():
                differs = checksum(self._device.hand_over(cast)) != self.checksum
                self._device.when_known(differs, 0, lambda known: has_changed() if known else None)
        return cast


def _could_be_cast(parameter: Tensor, cast: Tensor) -> bool:
    return (
        parameter.shape == cast.shape
        and parameter.dtype != cast.dtype
        and parameter.device == cast.device
        and internals.is_plain(parameter)
        and parameter.stride() == cast.stride()
        and not parameter.is_inference()
    )


def _stay_exact(site: Site, reason: str) -> None:
    site.form, site.reason, site.stored_bytes = "exact", reason, site.raw_bytes


class Casts:
    """One compressor's dropped copies."""

    def __init__(self) -> None:
        self.turn = 0  # the number of the save from which a replay checks one copy
        self._live: WeakSet[CastAgain] = WeakSet()
        self._is_hooked = False
        self.keeps_copies = False  # since parameters change between the forward and the backward pass
        self.are_doubted = False  # it has yet to be seen whether they do

    def keep_copies(self) -> None:
        self.keeps_copies = True

    def fail(self) -> None:
        self.keep_copies()
        raise RuntimeError(_CHANGED)

    def take(
        self,
        handle: Activation,
        cast: Tensor,
        module: nn.Module | None,
        first_node: int,
        check: bool,
        back_up: Callable[[Site], Kept | None],
    ) -> Site | None:
        """Replaces a view of `cast`, if that is an untouched copy of a parameter.

        An edit through `.data` changes no version. With `check`, backward compares a checksum to find it.
        """
        node, candidates = cast.grad_fn, []
        if internals.version(cast):
            return None
        if type(node).__name__ == "ToCopyBackward0":
            leaf = internals.leaf_of(node.next_functions[0][0])  # type: ignore[union-attr]
            candidates = [leaf] if isinstance(leaf, nn.Parameter) and _could_be_cast(leaf, cast) else []
        elif module is not None and not (cast.requires_grad or cast.storage_offset()) and cast.itemsize == 2:
            fitting = (p for p in module.parameters() if not p.requires_grad and _could_be_cast(p, cast))
            candidates = list(islice(fitting, _MOST_CANDIDATES)) if cast.is_floating_point() else []
        if not candidates:
            return None

        site = Site.at(handle.place, (CAST_WEIGHT,), tuple(cast.shape), cast.nbytes)
        site.form = CAST
        backup = back_up(site) if self.keeps_copies or self.are_doubted else None
        if self.keeps_copies and backup is None:
            _stay_exact(site, _CHANGING)
            return site
        checked = cast if check and not self.keeps_copies else None
        restorers = [self._restorer(parameter, handle, checked, backup) for parameter in candidates]
        if self.keeps_copies:
            site.reason = _CHANGING
            handle.replace(restorers[0])
        elif node is not None and internals.sequence_number(node) >= first_node:
            handle.replace(restorers[0])
        else:
            _compare(handle, cast, site, restorers, backup)
        return site

    def _restorer(
        self, parameter: Tensor, handle: Activation, checked: Tensor | None, backup: Kept | None
    ) -> CastAgain:
        if not self._is_hooked:
            self._is_hooked, reference = True, ref(self)
            hook = register_optimizer_step_pre_hook(lambda optimizer, *_: _before_step(reference, optimizer))
            finalize(self, hook.remove)
        restorer = CastAgain(self, parameter, handle, backup)
        restorer.checksum = None if checked is None else checksum(checked)
        self._live.add(restorer)
        return restorer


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


def _compare(
    handle: Activation, cast: Tensor, site: Site, restorers: list[CastAgain], backup: Kept | None
) -> None:
    """A frozen parameter's copy has no history, and one from autocast's cache may be older than the
    parameter's values, so the device compares them. The handle keeps the copy until the host has the answer.
    """
    reference = ref(handle)

    def finish(equal: Tensor) -> None:
        found = equal.tolist()
        if True not in found and backup is None:
            _stay_exact(site, "it may be a weight")
        elif (alive := reference()) is not None and not alive.is_stale():
            restorer = restorers[found.index(True) if True in found else 0]
            restorer.checksum = restorer.checksum if True in found else None
            alive.replace(restorer)

    equal = torch.stack([(each.parameter.detach().to(cast.dtype) == cast).all() for each in restorers])
    handle.device.when_known(equal, cast.nbytes, finish)
