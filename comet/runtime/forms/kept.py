"""What takes the place of a tensor that stays exact, on the device or in the offload tier."""

from dataclasses import dataclass, replace
from functools import partial
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from comet import internals
from comet.capture.graph.cross_entropy import Shortcut
from comet.capture.handle import Perturbation
from comet.codec.backend import engine_for
from comet.codec.layout import is_dense
from comet.codec.recipe import Scale
from comet.devices.host import Host
from comet.offload.scheduler import Parcel
from comet.planning.actions import Buffer, Restore
from comet.planning.geometry import View, with_strides
from comet.planning.sites import Choice
from comet.runtime import scales
from comet.runtime.forms.encoded import on_own_sides, renormalised
from comet.runtime.jobs import coded_table, job_for

_NUDGE = 0.33  # of ε, at most


def dense_copy(span: Tensor) -> Tensor:
    shape, strides, _ = View.of(span).closed_up()
    return span.new_empty_strided(shape, strides).copy_(span)


def _rounded_again(values: Tensor, seed: int) -> Tensor:
    """About one value in 20 moves to its neighbour, which is over half the variance of rounding."""
    generator = torch.Generator(values.device).manual_seed(seed)
    reach = _NUDGE * torch.finfo(values.dtype).eps
    nudges = torch.empty_like(values).uniform_(-reach, reach, generator=generator)
    return torch.addcmul(values, values, nudges, out=nudges)


@dataclass(slots=True)
class Trial:
    """Shows a probe what exact values would come back as, had they been compressed."""

    name: str  # of the site
    buffer: Buffer
    span: View  # of the values within their storage
    table: Tensor | None
    seed: int

    def is_in(self, perturbation: Perturbation | None) -> bool:
        return perturbation is not None and self.name in perturbation.multiples

    def quantized(self, values: Tensor, perturbation: Perturbation, in_place: bool) -> Tensor:
        buffer, choice = self.buffer, Choice(perturbation.multiples[self.name])
        assert buffer.values is not None
        perturbation.reached.add(self.name)
        job, (bound, _) = job_for(buffer, ()), scales.bound_for(buffer, buffer.values, choice)
        recipe = replace(
            job.recipe,
            scale=Scale(bound[0]),
            unit=bound[1],
            ceiling=bound[2],
            bounds=coded_table(job, scales.limited(self.table, buffer.values, choice, bound, values)),
            seed=(self.seed + perturbation.seed) % 2**64,
        )
        if not is_dense(values.shape, values.stride()):
            values, in_place = dense_copy(values), True
        result = values if in_place else torch.empty_like(values)
        engine_for(values.device).round_trip(values, recipe, result, recipe.mapping)
        return result

    def restored(self, exact: Tensor, restore: Restore, perturbation: Perturbation, in_place: bool) -> Tensor:
        """`exact` is the consumer's own view."""
        if perturbation.only_rounds:
            return _rounded_again(exact, self.seed)
        values = self.quantized(self.span.onto(exact), perturbation, in_place)
        shape, strides, offset = restore.view
        values = values.as_strided(shape, strides, offset + values.storage_offset())
        if restore.renormalise is not None:
            return renormalised(values, restore.renormalise)
        return on_own_sides(values, exact, restore.thresholds) if restore.thresholds else values


class Kept:
    """One save's exact values."""

    entry: object  # under a budget, of a tensor that no handle has one for

    def __init__(self, tensor: Tensor, version: int, device: Host) -> None:
        self.tensor, self.version, self.device = tensor, version, device
        self.trial: Trial | None = None
        self.strides: tuple[int, ...] | None = None  # of the save, if the tensor is a dense copy of it
        self.parcel: Parcel | None = None
        self.shortcut: Shortcut | None = None
        self._memory: ref[UntypedStorage] | None = None

    def is_exact(self, restore: Restore | None) -> bool:
        return True

    def leave(self, parcel: Parcel, follows_memory: bool) -> None:
        """Lets go of the storage, which is the parcel now. What stays of the tensor is its version counter.

        With `follows_memory`, the storage itself is read for as long as someone else keeps it alive.
        """
        self._view, self.parcel = View.of(self.tensor), parcel
        self._memory = ref(self.tensor.untyped_storage()) if follows_memory else None
        self.tensor = self.tensor.detach()
        self.tensor.data = self.tensor.new_empty(0)

    def read(self, keep: bool = True) -> Tensor:
        if self.parcel is None:
            internals.check_version(self.tensor, self.version)
            return self.device.hand_over(self.tensor)
        internals.check_version(self.tensor, self.version, self._view.shape)
        if (
            self._memory
            and (storage := self._memory()) is not None
            and storage.nbytes() == self.parcel.nbytes
        ):
            whole = self.tensor.detach()
            whole.data = whole.new_empty(0).set_(storage)
        else:
            data = self.parcel.get(keep)
            whole = data[: len(data) - len(data) % self.tensor.itemsize].view(self.tensor.dtype)
        return self._view.onto(self.device.hand_over(whole)).detach()

    def load(self, restore: Restore | None, perturbation: Perturbation | None) -> Tensor:
        if self.shortcut is not None:
            return self.shortcut.unpack_exact(partial(self._values, restore, perturbation))
        return self._values(restore, perturbation, False)

    def _values(self, restore: Restore | None, perturbation: Perturbation | None, is_own: bool) -> Tensor:
        """If the result `is_own`, the caller may overwrite it."""
        tensor = self.read(keep=not is_own)
        if is_own and internals.storage_users(tensor) > 1:
            tensor, is_own = tensor.clone(), False
        if self.trial is None or not self.trial.is_in(perturbation):
            return with_strides(tensor, self.strides)
        assert restore is not None and perturbation is not None
        return self.trial.restored(tensor, restore, perturbation, is_own)
