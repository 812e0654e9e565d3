"""A tensor held as streams, one for each slab."""

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from comet import _native
from comet.codec import header
from comet.codec.backend import engine_for
from comet.codec.layout import WHOLE, Layout, remembered
from comet.codec.recipe import Mode, Predictors, Recipe, Scale, real_dtype
from comet.saved.domains import Domain
from comet.saved.geometry import View
from comet.saved.precedents import Precedents
from comet.saved.queues import Queue, Window
from comet.saved.sharing import CopySlot
from comet.saved.sites import Site
from comet.saved.verify import verify

SLAB_BYTES = 32 << 20

Index = tuple[slice, ...]


class Encoding(NamedTuple):
    recipe: Recipe  # without its table and geometry, which each slab has its own of
    units: Tensor | None = None  # the table, with the tensor's rank; it varies along one axis of the layout
    domain: Domain | None = None


@dataclass(frozen=True)
class StoreOptions:
    window: Window
    offload: bool
    verify: bool
    slot: CopySlot = field(default_factory=CopySlot)
    precedents: Precedents = field(default_factory=Precedents)


def _slabs(layout: Layout, most: int) -> Iterator[Index]:
    """Boxes of at most `most` values, each contiguous in the coding order."""
    sizes = [layout.shape[dim] for dim in layout.order]
    if prod(sizes) <= most:
        yield ()
        return
    cut = next(place for place in range(len(sizes)) if prod(sizes[place + 1 :]) <= most)
    parts = -(-sizes[cut] // (most // prod(sizes[cut + 1 :])))
    length = -(-sizes[cut] // parts)
    for *outer, start in product(*map(range, sizes[:cut]), range(0, sizes[cut], length)):
        cuts = dict(
            zip(layout.order, [*(slice(i, i + 1) for i in outer), slice(start, start + length)], strict=False)
        )
        yield tuple(cuts.get(dim, slice(None)) for dim in range(len(sizes)))


@remembered
def _slab_layouts(layout: Layout, most: int) -> tuple[tuple[Index, Layout], ...]:
    def shape(index: Index) -> tuple[int, ...]:
        return tuple(len(range(size)[part]) for size, part in zip(layout.shape, index, strict=True))

    return tuple((i, layout._replace(shape=shape(i)) if i else layout) for i in _slabs(layout, most))


def _box(tensor: Tensor, index: Index) -> Tensor:
    if not index:
        return tensor
    return tensor[
        tuple(part if size > 1 else slice(None) for part, size in zip(index, tensor.shape, strict=True))
    ]


def _slab_recipe(encoding: Encoding, layout: Layout, index: Index, seed: int) -> Recipe:
    recipe, bounds, axis = encoding.recipe, None, None
    if encoding.units is not None:
        units = _box(encoding.units, index)
        bounds, axis = layout.coded(units).contiguous(), layout.axis_of(units.shape)
    return Recipe(  # in full, since `replace` takes ten times as long
        *(recipe.mode, recipe.unit, recipe.scale, bounds, axis or WHOLE, recipe.thresholds, seed % 2**64),
        predictors=recipe.predictors,
        channels=layout.channels(),
        lag=layout.row_length(_native.MIN_LAG, _native.MAX_LAG),
        huffman=recipe.huffman,
        ceiling=recipe.ceiling,
    )


def _requantize(values: Tensor, recipe: Recipe) -> None:
    """Sends contiguous values through the codec and back, in place, without a wait."""
    engine = engine_for(values.device)
    engine.decode(engine.enqueue(values, replace(recipe, huffman=False, predictors=Predictors.NONE)), values)


class _Slab:
    """`stream` is scratch of the worst-case size until the true size reaches the host. Either decodes."""

    __slots__ = ("__weakref__", "index", "recipe", "stream", "unit")

    def __init__(self, index: Index, stream: Tensor, recipe: Recipe | None) -> None:
        self.index, self.stream, self.recipe = index, stream, recipe
        self.unit = 0.0


class Stored:
    """Compresses `source` on `queue`, which must be active. `probed` keeps what a disturbance needs."""

    def __init__(
        self,
        source: Tensor,
        encoding: Encoding,
        site: Site,
        seed: int,
        queue: Queue,
        options: StoreOptions,
        probed: bool,
    ) -> None:
        self._view = View.of(source).closed_up()
        self._layout = Layout.dense(self._view.shape, self._view.strides)
        self._dtype, self._device = source.dtype, source.device
        self._domain, self._queue, self._options = encoding.domain, queue, options
        self._slabs: list[_Slab] = []
        size = real_dtype(source.dtype).itemsize * 2 if self._domain else source.element_size()
        for number, (index, layout) in enumerate(_slab_layouts(self._layout, SLAB_BYTES // size)):
            box = _box(source, index)
            recipe = _slab_recipe(encoding, layout, index, seed + number)
            options.window.make_room(box.nbytes)
            key = site.name, number, recipe.mode, recipe.thresholds
            if not probed:  # a policy reads a measured step's sizes
                recipe.precedent = options.precedents.find(key, recipe.unit)
            values = layout.coded(box)
            values = (self._domain.enter(values) if self._domain else values).contiguous()
            slab = _Slab(index, engine_for(self._device).enqueue(values, recipe), recipe if probed else None)
            if options.verify:
                verify(values, slab.stream, recipe, site.name)
            self._slabs.append(slab)
            self._settle(slab, site, recipe, key)

    def _settle(self, slab: _Slab, site: Site, recipe: Recipe, key: Hashable) -> None:
        reference = weakref.ref(slab)  # backward may free it first
        queue, options = self._queue, self._options
        bounded = recipe.mode < Mode.GATE and recipe.scale != Scale.LATTICE
        unit, follows = recipe.unit, recipe.precedent is not None

        def finish(front: Tensor) -> None:
            known = header.Header.read(front)
            site.stored_bytes += known.size
            if follows:
                options.precedents.followed(key, known)
            else:
                options.precedents.planned(key, unit, known, front)
            if bounded:
                site.bound = max(site.bound or 0, known.unit)
            if (slab := reference()) is not None:
                stream = slab.stream[: known.size]
                slab.stream = queue.offload(stream) if options.offload else stream.clone()
                slab.unit = known.unit

        size = header.SIZE if follows else header.front_bytes(recipe.bound_axis[1], recipe.channels[1])
        options.window.when_known(queue, slab.stream[:size], slab.stream.numel(), finish)

    def load(self, magnitudes: bool = False, again: tuple[float, int] | None = None) -> Tensor:
        """A new dense tensor. `again` quantizes it once more, with a factor on the bound and another seed."""
        self._options.slot.clear()
        self._options.window.drain() if again else self._options.window.make_room()
        result = torch.empty_strided(
            self._view.shape, self._view.strides, dtype=self._dtype, device=self._device
        )
        for slab in self._slabs:
            target = values = self._layout.coded(_box(result, slab.index))
            if self._domain and target.dtype != real_dtype(target.dtype):
                values = torch.empty(target.shape, dtype=real_dtype(target.dtype), device=self._device)
            engine_for(self._device).decode(self._queue.hand_over(slab.stream), values, magnitudes)
            if again and slab.recipe:
                # Values that lie on their levels already would not move, so the levels are set apart.
                factor = again[0] * (1.5 if slab.recipe.mode == Mode.STOCHASTIC_SIGN else 1)
                seed = (slab.recipe.seed + again[1]) % 2**64
                _requantize(
                    values, replace(slab.recipe, unit=slab.unit * factor, scale=Scale.ABSOLUTE, seed=seed)
                )
            if self._domain:
                self._domain.inverse(values)
            if values is not target:
                target.copy_(values)
        return result
