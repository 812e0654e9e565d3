"""The stored forms that are streams, or that hold no values at all."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from comet import _native, internals
from comet.capture.graph.cross_entropy import Shortcut
from comet.capture.handle import Perturbation
from comet.codec.backend import engine_for
from comet.codec.layout import contiguous_strides
from comet.codec.mapping import LONGEST_ROW
from comet.codec.recipe import Mode, Recipe, Scale
from comet.devices.host import Host, Stream
from comet.planning.actions import How, Restore
from comet.planning.sites import Site
from comet.runtime.forms.copies import Copy, SharedCopies
from comet.runtime.jobs import Job, mapping_for


def renormalised(tensor: Tensor, dim: int) -> Tensor:
    total = tensor.sum(dim, keepdim=True)
    return tensor.div_(total.masked_fill_(total == 0, 1))  # a row that is wholly masked stays zero


class Encoded(Stream):
    """A buffer as a stream."""

    __slots__ = ("_shared", "copy", "device", "job", "probed")

    def __init__(self, job: Job, device: Host, shared: SharedCopies) -> None:
        self.job, self.device, self._shared = job, device, shared
        self.parcel = None
        self.copy: Copy | None = None
        self.probed: tuple[Site, Tensor | None, int] | None = None  # with its bounds and seed, if measured

    def is_exact(self, restore: Restore) -> bool:
        return restore.how is not How.DECODE or not self.job.is_lossy

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        if restore.renormalise is not None:
            return self._renormalised(restore, restore.renormalise, perturbation)
        # Dither may take a small value below zero, but never to it, so a ReLU's gate is in the magnitudes.
        magnitudes, copy = restore.how is How.NONZERO, self.copy
        if copy is None or not restore.shared or copy[1:] != (internals.version(copy[0]), perturbation):
            tensor = self.decode(None if magnitudes else perturbation, self.job.recipe.mapping, magnitudes)
            keeps = self._shared.keeps_sources
            if restore.shared and not magnitudes and (self.job.sharers > 1 if keeps is None else keeps):
                self._shared.keep(self, tensor, perturbation, keeps is not None)
        elif magnitudes:  # the ReLU made the tensor, so it is the last to read it
            tensor, self.copy, copy = copy[0], None, None
            tensor = tensor.abs_() if internals.storage_users(tensor) == 1 else tensor.abs()
        else:
            tensor = copy[0]
        return tensor if restore.whole else tensor.as_strided(*restore.view)

    def _renormalised(self, restore: Restore, dim: int, perturbation: Perturbation | None) -> Tensor:
        """The decoder does it for rows of adjacent values, and torch for any others."""
        job = self.job
        if restore.whole and job.strides[dim] == 1 and job.shape[dim] <= LONGEST_ROW:
            return self.decode(perturbation, mapping_for(job.transform, job.dtype, job.shape[dim]))
        return renormalised(self.decode(perturbation, job.recipe.mapping).as_strided(*restore.view), dim)

    def decode(
        self,
        perturbation: Perturbation | None,
        mapping: _native.Mapping | None = None,
        magnitudes: bool = False,
    ) -> Tensor:
        """A new dense tensor. Without a `mapping` it has the stream's values, which must be of its dtype."""
        if self._shared.holders and self._shared.keeps_sources is None:
            self._shared.clear(keep_sources=True)
        job, probed = self.job, self.probed
        result = torch.empty_strided(job.shape, job.strides, dtype=job.dtype, device=self.device.where)
        if perturbation is None or probed is None or probed[0].name not in perturbation.multiples:
            self.device.decode(self, result, job.size, magnitudes, mapping)
        else:
            recipe = replace(self._perturbed(*probed, perturbation), mapping=mapping and job.recipe.mapping)
            self.device.decode(self, result, job.size, False, recipe.mapping)
            engine_for(result.device).round_trip(result, recipe, result, mapping)
        return result

    def _perturbed(self, site: Site, bounds: Tensor | None, seed: int, perturbation: Perturbation) -> Recipe:
        perturbation.reached.add(site.name)
        self.device.window.drain()  # for the stream's unit
        recipe, unit = self.job.recipe, self.unit * perturbation.multiples[site.name] / site.multiple
        if recipe.mode == Mode.STOCHASTIC_SIGN:
            unit *= 1.5  # values that lie on their levels already would not move
        seed = (seed + perturbation.seed) % 2**64
        return replace(recipe, unit=unit, scale=Scale.ABSOLUTE, bounds=bounds, seed=seed)


@dataclass
class Probabilities:
    """Cross-entropy's log-softmax, whose shortcut computes the gradient in the decoded probabilities."""

    stored: Encoded
    shortcut: Shortcut

    def is_exact(self, restore: Restore) -> bool:
        return False

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        return self.shortcut.unpack(lambda: self.stored.decode(perturbation).as_strided(*restore.view))


@dataclass
class Kinked:
    """Values that a gate puts back on their own side of each threshold, where the formula jumps."""

    values: Encoded
    gate: Encoded

    def is_exact(self, restore: Restore) -> bool:
        return False

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        values, sides = self.values.load(restore, perturbation), self.gate.load(restore, None)
        return on_own_sides(values, sides, restore.thresholds)


def on_own_sides(values: Tensor, sides: Tensor, thresholds: tuple[float, ...]) -> Tensor:
    kind = torch.finfo(values.dtype)
    for threshold in set(thresholds) - {kind.max}:  # which stands for no second threshold
        gap = max(abs(threshold), kind.eps) * kind.eps
        values = torch.where(sides > threshold, values.clamp_min(threshold + gap), values)
        values = torch.where(sides < threshold, values.clamp_max(threshold - gap), values)
        values.masked_fill_(sides == threshold, threshold)
    return values


class Blank:
    """No values. A kernel that reads only a shape still takes its result's memory format from the strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.where = tensor.dtype, tensor.device

    def is_exact(self, restore: Restore) -> bool:
        return True

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        shape, strides, _ = restore.view
        # In forward mode a tangent takes the strides too, so they must be real.
        if strides == contiguous_strides(shape) and not internals.in_forward_mode():
            return torch.empty((), dtype=self.dtype, device=self.where).expand(shape)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.where)
