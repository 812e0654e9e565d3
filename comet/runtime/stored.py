"""The last step of a saved tensor's way: what takes its place in a handle, and gives it back in backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from weakref import ref

import torch
from torch import Tensor

from comet import internals
from comet.codec.backend import engine_for
from comet.codec.layout import contiguous_strides
from comet.codec.recipe import Mode, Scale, real_dtype
from comet.planning.plan import How, Restore
from comet.planning.sites import Site
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import Host, Stream
from comet.runtime.handle import Perturbation
from comet.runtime.jobs import Job
from comet.runtime.transforms import INVERSE_IN_PLACE, PoolingWindows

_NONZERO = How.NONZERO


class SharedCopy:
    """Consumers that follow one another, such as the projections of q, k and v, read one decoded copy. It
    lasts until all have read it, something else is decoded, or the backward pass ends.
    """

    def __init__(self) -> None:
        self.holder: ref[Compressed] | None = None
        self._watched = -1  # the backward pass whose end clears it

    def keep(self, stored: "Compressed", tensor: Tensor, perturbation: Perturbation | None) -> None:
        backward = internals.backward_id()
        if backward != -1 and not tensor.is_inference():
            stored.copy = tensor, (backward, internals.version(tensor), perturbation), stored.job.sharers - 1
            self.holder = ref(stored)
            if backward != self._watched:
                self._watched = backward
                internals.after_backward(self.clear)

    def take(self, stored: "Compressed", perturbation: Perturbation | None) -> Tensor | None:
        """The copy, if the running backward pass or probe has left it and nothing has written to it."""
        if (copy := stored.copy) is None:
            return None
        tensor, stamp, reads = copy
        valid = stamp == (internals.backward_id(), internals.version(tensor), perturbation)
        stored.copy = (tensor, stamp, reads - 1) if valid and reads > 1 else None
        self.holder = self.holder if stored.copy else None
        return tensor if valid else None

    def clear(self) -> None:
        holder, self.holder = self.holder, None
        if holder is not None and (stored := holder()) is not None:
            stored.copy = None


class Compressed(Stream):
    """A buffer as a stream."""

    __slots__ = ("_device", "_shared", "copy", "job", "later", "probed", "windows")

    def __init__(self, job: Job, device: Host, shared: SharedCopy) -> None:
        self.job, self._device, self._shared = job, device, shared
        self.later: Sequence[Stream] = ()  # of its other slabs, if its job has several
        self.copy: tuple[Tensor, tuple[object, ...], int] | None = (
            None  # with its stamp, and the reads to come
        )
        self.windows: PoolingWindows | None = None
        self.probed: tuple[Site, Tensor | None, int] | None = (
            None  # with its bounds and seed, if it is measured
        )

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        # Dither may take a small value below zero, but never to it, so a ReLU's gate is in the magnitudes.
        magnitudes = restore.how is _NONZERO
        tensor = self._shared.take(self, perturbation) if restore.shared and self.copy else None
        if tensor is None:
            tensor = self.decode(None if magnitudes else perturbation, magnitudes)
            if restore.shared and not magnitudes:
                self._shared.keep(self, tensor, perturbation)
        elif magnitudes:
            is_spent = self.copy is None and internals.storage_users(tensor) == 1
            tensor = tensor.abs_() if is_spent else tensor.abs()
        if not restore.whole:
            tensor = tensor.as_strided(*restore.view)
        if restore.renormalise is not None:
            total = tensor.sum(restore.renormalise, keepdim=True)
            tensor.div_(total.masked_fill_(total == 0, 1))  # a row that is wholly masked stays zero
        return tensor

    def decode(
        self, perturbation: Perturbation | None, magnitudes: bool = False, invert: bool = True
    ) -> Tensor:
        """A new dense tensor. Without `invert`, it holds the transformed values."""
        if self._shared.holder is not None:
            self._shared.clear()
        job = self.job
        result = torch.empty_strided(job.shape, job.strides, dtype=job.dtype, device=self._device.where)
        if job.transform is None and perturbation is None:
            self._device.decode(self, result, job.size, magnitudes)
        else:
            self._decode_slabs(result.as_strided((result.numel(),), (1,)), perturbation, invert)
        return result if self.windows is None else self.windows.indices(result)

    def _decode_slabs(self, flat: Tensor, perturbation: Perturbation | None, invert: bool) -> None:
        transform, real = self.job.transform, real_dtype(flat.dtype)
        for number, slab in enumerate(self.job.slabs):
            target = flat[slab.start : slab.start + slab.size]
            values = torch.empty_like(target, dtype=real) if transform and flat.dtype != real else target
            self._device.decode([self, *self.later][number], values, slab.size, False)
            if perturbation is not None:
                self._perturb(number, values, perturbation)
            if transform and invert:
                INVERSE_IN_PLACE[transform](values)
            if values is not target:
                target.copy_(values)

    def _perturb(self, number: int, values: Tensor, perturbation: Perturbation) -> None:
        if self.probed is None or self.probed[0].name not in perturbation.multiples:
            return
        (site, bounds, seed), recipe = self.probed, self.job.slabs[number].recipe
        perturbation.reached.add(site.name)
        self._device.window.drain()  # for the stream's unit
        # Values that lie on their levels already would not move, so the levels are set apart.
        factor = (
            perturbation.multiples[site.name]
            / site.multiple
            * (1.5 if recipe.mode == Mode.STOCHASTIC_SIGN else 1)
        )
        unit, seed = [self, *self.later][number].unit * factor, (seed + number + perturbation.seed) % 2**64
        again = replace(recipe, unit=unit, scale=Scale.ABSOLUTE, bounds=bounds, seed=seed)
        engine_for(values.device).round_trip(values, again, values)


@dataclass
class Probabilities:
    """Cross-entropy's log-softmax, whose shortcut computes the gradient in the decoded probabilities."""

    stored: Compressed
    shortcut: Shortcut

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        return self.shortcut.unpack(
            lambda: self.stored.decode(perturbation, invert=False).as_strided(*restore.view)
        )


@dataclass
class Kinked:
    """Values that a gate puts back on their own side of each threshold, where the formula jumps."""

    values: Compressed
    gate: Compressed

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        values, sides = self.values.load(restore, perturbation), self.gate.load(restore, None)
        kind = torch.finfo(values.dtype)
        for threshold in set(restore.thresholds) - {kind.max}:  # which stands for no second threshold
            gap = max(abs(threshold), kind.eps) * kind.eps
            values = torch.where(sides > threshold, values.clamp_min(threshold + gap), values)
            values = torch.where(sides < threshold, values.clamp_max(threshold - gap), values)
            values.masked_fill_(sides == threshold, threshold)
        return values


@dataclass
class Kept:
    """Exact values. A probe may ask for a `trial`: the values as a given multiple would give them back."""

    tensor: Tensor
    version: int
    device: Host
    name: str
    trial: Callable[[Tensor, float, int], Tensor] | None

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        internals.check_version(self.tensor, self.version)
        tensor = self.device.hand_over(self.tensor)
        if self.trial and perturbation and self.name in perturbation.multiples:
            perturbation.reached.add(self.name)
            tensor = self.trial(tensor, perturbation.multiples[self.name], perturbation.seed)
        shape, strides, offset = restore.view
        return tensor.as_strided(shape, strides, offset + tensor.storage_offset())


@dataclass
class Blank:
    """No values. A kernel that reads only a shape still takes its result's memory format from the strides."""

    dtype: torch.dtype
    where: torch.device

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        shape, strides, _ = restore.view
        if (
            strides == contiguous_strides(shape) and not internals.in_forward_mode()
        ):  # a tangent takes them too
            return torch.zeros((), dtype=self.dtype, device=self.where).expand(shape)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.where)
