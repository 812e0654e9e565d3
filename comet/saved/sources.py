"""What a handle calls at unpack, for each way in which its tensor may be stored."""

from collections.abc import Callable

import torch
from torch import Tensor

from comet.codec.layout import contiguous_strides
from comet.codec.recipe import Mode, Predictors, Recipe, Scale
from comet.saved import internals
from comet.saved.geometry import View
from comet.saved.handle import Disturbance, Handle, Source
from comet.saved.needs import Gate, Integers, Mask, Need, Unpack, Values
from comet.saved.plans import Plan
from comet.saved.sharing import CopySlot, Shared
from comet.saved.sites import Site
from comet.saved.store import Encoding, Stored


def nothing(tensor: Tensor) -> Source:
    """Kernels that read only a shape still take their result's memory format from it."""
    view, dtype, device = View.of(tensor).closed_up(), tensor.dtype, tensor.device
    contiguous = view.strides == contiguous_strides(view.shape)

    def source(disturbance: Disturbance | None) -> Tensor:
        if contiguous and not internals.in_forward_mode():  # a tangent takes its tensor's strides
            return torch.zeros((), dtype=dtype, device=device).expand(view.shape)
        return torch.empty_strided(view.shape, view.strides, dtype=dtype, device=device)

    return source


def viewing(load: Source, view: View, unpack: Unpack | None = None) -> Source:
    def viewed(disturbance: Disturbance | None) -> Tensor:
        piece = load(disturbance)  # one that was kept may still lie within its storage
        return piece.as_strided(view.shape, view.strides, view.offset + piece.storage_offset())

    return viewed if unpack is None else lambda disturbance: unpack(lambda: viewed(disturbance))


def _disturbable(stored: Stored, site: Site) -> Source:
    def load(disturbance: Disturbance | None) -> Tensor:
        if disturbance is None or site.name not in disturbance.multiples:
            return stored.load()
        disturbance.reached.add(site.name)
        return stored.load(again=(disturbance.multiples[site.name] / site.multiple, disturbance.seed))

    return load


def of_values(values: Stored, plan: Plan, slot: CopySlot) -> dict[Handle, Source]:
    """For the handles that the values serve. A custom Function or an `unpack` may write to what it gets."""
    decode, mapped = _disturbable(values, plan.site), plan.values and plan.values.domain
    needs = {h: h.need for h in plan.handles if isinstance(h.need, Values)}
    gates = [h for h in plan.handles if isinstance(h.need, Gate) and h.need.zero_or_positive and not mapped]
    sharing = [h for h, need in needs.items() if need.known and not need.unpack and not h.strided]
    readers = len(sharing) + len(gates)
    shared = Shared(decode, readers, slot) if readers > 1 else None

    def magnitudes(disturbance: Disturbance | None) -> Tensor:
        """Dither may take a small value below zero, but never to it."""
        if shared is None or (copy := shared.take()) is None:
            return values.load(magnitudes=True)
        is_spent = shared.copy is None and internals.storage_users(copy) == 1
        return copy.abs_() if is_spent else copy.abs()

    sources = {handle: viewing(magnitudes, plan.handles[handle]) for handle in gates}
    for handle, need in needs.items():
        load = shared.load if shared and handle in sharing else decode
        sources[handle] = viewing(load, plan.handles[handle], need.unpack)
    return sources


def loading(stored: Stored) -> Source:
    return lambda disturbance: stored.load()


def lossless(plan: Plan, needs: list[Need | None], store: Callable[[Tensor, Encoding], Stored]) -> Source:
    if mask := next((need for need in needs if isinstance(need, Mask)), None):
        recipe = Recipe(Mode.NEAREST, mask.level, Scale.LATTICE, predictors=Predictors.NONE)
        return loading(store(plan.source, Encoding(recipe)))
    encoding = Encoding(Recipe(Mode.INTEGER, predictors=Predictors.NONE | Predictors.LORENZO))
    first, view = needs[0], next(iter(plan.handles.values()))
    if not (isinstance(first, Integers) and first.shrink and view.shape == plan.source.shape):
        return loading(store(plan.source, encoding))
    stored, restore = store(first.shrink(plan.source), encoding), first.restore
    assert restore is not None
    return lambda disturbance: restore(stored.load())
