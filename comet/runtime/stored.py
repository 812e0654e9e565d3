"""The last step of a saved tensor's way: what takes its place in a handle, and gives it back in backward."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol
from weakref import ref

import torch
from torch import Tensor

from comet import _native, internals
from comet.codec.backend import engine_for
from comet.codec.layout import contiguous_strides
from comet.codec.lines import SCALES, SHIFTS, GapLayout, GapMap, Gaps
from comet.codec.mapping import LONGEST_ROW
from comet.codec.recipe import Mode, Recipe, Scale
from comet.planning.plan import How, Restore
from comet.planning.sites import Site
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.devices import Host, Stream
from comet.runtime.handle import Activation, Perturbation
from comet.runtime.jobs import Job, mapping_for

_NONZERO = How.NONZERO


Copy = tuple[Tensor, int, Perturbation | None]
"""It serves for as long as its version stays the same, and only the probe that it was decoded for."""


class _Holder(Protocol):
    copy: Copy | None


class SharedCopies:
    """Consumers that follow one another read one decoded copy, as the projections of q, k and v do. So do a
    derived tensor and its origins. A copy lasts until autograd frees its saves, something unrelated is
    restored, or the backward pass ends.
    """

    def __init__(self) -> None:
        self.holders: list[tuple[ref[_Holder], bool]] = []  # each with whether it is still lasting
        self.keeps_origins: bool | None = None  # None unless a tensor is being derived
        self._watched = -1  # the backward pass whose end clears them

    def keep(self, holder: _Holder, tensor: Tensor, perturbation: Perturbation | None, lasting: bool) -> None:
        """A `lasting` copy outlasts one unrelated tensor, since the branches of a gated MLP take turns."""
        if (backward := internals.backward_id()) == -1:
            return
        try:
            holder.copy = tensor, internals.version(tensor), perturbation
        except RuntimeError:  # an inference tensor has no version
            return
        self.holders += ((ref(holder), lasting),)
        if backward != self._watched:
            self._watched = backward
            internals.after_backward(self.clear)

    def clear(self, spare_lasting: bool = False) -> None:
        holders, self.holders = self.holders, []
        for reference, lasting in holders:
            if (holder := reference()) is None:
                continue
            if lasting and spare_lasting:
                self.holders += ((reference, False),)
            else:
                holder.copy = None


def renormalised(tensor: Tensor, dim: int) -> Tensor:
    total = tensor.sum(dim, keepdim=True)
    return tensor.div_(total.masked_fill_(total == 0, 1))  # a row that is wholly masked stays zero


class Encoded(Stream):
    """A buffer as a stream."""

    __slots__ = ("_shared", "copy", "device", "job", "probed")
    is_exact = False

    def __init__(self, job: Job, device: Host, shared: SharedCopies) -> None:
        self.job, self.device, self._shared = job, device, shared
        self.parcel = None
        self.copy: Copy | None = None
        self.probed: tuple[Site, Tensor | None, int] | None = None  # with its bounds and seed, if measured

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        if restore.renormalise is not None:
            return self._renormalised(restore, restore.renormalise, perturbation)
        # Dither may take a small value below zero, but never to it, so a ReLU's gate is in the magnitudes.
        magnitudes, copy = restore.how is _NONZERO, self.copy
        if copy is None or not restore.shared or copy[1:] != (internals.version(copy[0]), perturbation):
            tensor, keeps = (
                self.decode(None if magnitudes else perturbation, self.job.recipe.mapping, magnitudes),
                self._shared.keeps_origins,
            )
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
        if self._shared.holders and self._shared.keeps_origins is None:
            self._shared.clear(spare_lasting=True)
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


@dataclass(slots=True)
class Gapped:
    """A norm's input whose stream has gaps, so that it also gives the gate of the activation that follows."""

    stored: Encoded
    gaps: Gaps
    device: Host
    is_exact = False

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        tensor = self.read(GapMap.INPUT, perturbation)
        return tensor if restore.whole else tensor.as_strided(*restore.view)

    def read(self, gap_map: GapMap, perturbation: Perturbation | None, leak: float = 0.0) -> Tensor:
        """A probe moves the values, and leaves the gate as it is."""
        stored, device = self.stored, self.device
        sides = values = stored.decode(None)
        if perturbation is not None and stored.probed and stored.probed[0].name in perturbation.multiples:
            values = stored.decode(perturbation)
        if device.is_gpu:
            for table in self.gaps.tables:
                device.hand_over(table)
        return self.gaps.apply(device.engine, gap_map, values, sides, values, leak)


def read_through_gaps(
    x: Activation, gap_map: GapMap, leak: float, perturbation: Perturbation | None
) -> Tensor:
    """The output of the norm whose input is `x`, or that of the activation which follows it."""
    if x.gate is None:
        return x.stored.read(gap_map, perturbation, leak)  # type: ignore[attr-defined,no-any-return]
    (layout, sides), lines = x.gate, x.lines  # it has stayed exact
    assert lines is not None
    return without_gaps(gap_map, leak, layout, lines, x.unpack, lambda: sides)


def without_gaps(
    gap_map: GapMap,
    leak: float,
    layout: GapLayout,
    lines: Tensor,
    values: Callable[[], Tensor],
    sides: Callable[[], Tensor],
) -> Tensor:
    """What the map gives, from a norm's exact input and from the tensor that shows its gate."""
    if gap_map is GapMap.INPUT:
        return values()
    if gap_map is GapMap.LEAKY:
        return torch.nn.functional.leaky_relu_(lines[SHIFTS].addcmul(values(), lines[SCALES]), leak)
    return sides().clamp(*layout.thresholds[:2]) if gap_map is GapMap.CLAMPED else sides()


@dataclass
class Probabilities:
    """Cross-entropy's log-softmax, whose shortcut computes the gradient in the decoded probabilities."""

    stored: Encoded
    shortcut: Shortcut
    is_exact = False

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        return self.shortcut.unpack(lambda: self.stored.decode(perturbation).as_strided(*restore.view))


@dataclass
class Kinked:
    """Values that a gate puts back on their own side of each threshold, where the formula jumps."""

    values: Encoded
    gate: Encoded
    is_exact = False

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


@dataclass
class Blank:
    """No values. A kernel that reads only a shape still takes its result's memory format from the strides."""

    dtype: torch.dtype
    where: torch.device
    is_exact = True

    def load(self, restore: Restore, perturbation: Perturbation | None) -> Tensor:
        shape, strides, _ = restore.view
        # In forward mode a tangent takes the strides too, so they must be real.
        if strides == contiguous_strides(shape) and not internals.in_forward_mode():
            return torch.empty((), dtype=self.dtype, device=self.where).expand(shape)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.where)
