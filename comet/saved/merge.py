"""From the needs of all that read a piece of memory, and a policy's choice, to one encoding of its values."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from comet.codec import bounds
from comet.codec.layout import Layout
from comet.codec.recipe import Mode, Recipe, Scale, real_dtype
from comet.saved.geometry import View
from comet.saved.needs import Exact, Values
from comet.saved.sites import Choice
from comet.saved.store import Encoding

# Two reads of one stream on one backward path multiply its error by itself, which is a bias.
_READ_TWICE_CAP = 0.5


def _fitted_units(needs: list[tuple[Values, bool]], source: View) -> Tensor | None:
    """One table that is nowhere above any reader's, with the source's rank, along one axis of its memory."""
    tables = [need.units if whole else need.units.amin() for need, whole in needs if need.units is not None]
    if not tables:
        return None
    units = tables[0]
    for other in tables[1:]:
        units = torch.minimum(units, other if other.shape == units.shape else other.amin())
    if missing := len(source.shape) - units.dim():
        units = units.view((1,) * missing + units.shape)
    layout = Layout.dense(source.shape, source.closed_up().strides)
    while layout.axis_of(units.shape) is None:
        units = units.amin(next(dim for dim, size in enumerate(units.shape) if size > 1), keepdim=True)
    return units


def merge(needs: list[tuple[Values, bool]], source: View, keep_zeros: bool) -> Values | Exact:
    """The strictest of the needs. Each comes with whether its reader sees the source in the same shape."""
    values = [need for need, _ in needs]
    if len(values) == 1:  # as most are
        (need,) = values
        mode = max(need.mode, Mode.DITHER_ZEROS) if keep_zeros else need.mode
        return need._replace(start=min(need.start, need.cap), units=_fitted_units(needs, source), mode=mode)
    domains = {need.domain for need in values} - {None}
    domain = next(iter(domains), None)
    if domain and not all(need.domain is domain or (domain.serves_linear and need.linear) for need in values):
        return Exact("its readers need it in different forms")
    # A multiple means something else in a table's units or a domain's, where a linear reader asks for less.
    tabled = any(need.units is not None for need in values)
    leading = [need for need in values if not (need.linear and need.terminal and (tabled or domain))]
    leading = leading or values
    terminal = all(need.terminal for need in values)
    start, cap = min(need.start for need in leading), min(need.cap for need in leading)
    if not terminal:
        cap = min(cap, _READ_TWICE_CAP)
    mode = max(need.mode for need in values)
    return Values(
        min(start, cap),
        cap,
        _fitted_units(needs, source),
        min(need.reach for need in values),
        max(mode, Mode.DITHER_ZEROS) if keep_zeros else mode,
        domain,
        terminal=terminal,
        linear=all(need.linear for need in values) and terminal,
        known=all(need.known for need in values),
    )


def encoding_for(need: Values, choice: Choice, source: Tensor) -> tuple[Encoding, str]:
    """The encoding, and the name of the unit that its bound is in."""
    multiple, dtype = min(choice.multiple, need.cap), real_dtype(source.dtype)
    recipe = Recipe(need.mode, multiple, ceiling=multiple * need.reach)
    limit: Tensor | float | None = None
    if choice.abs_error is not None:
        limit = bounds.narrowed_number(choice.abs_error, dtype)
    elif choice.rel_error is not None:
        limit = bounds.share_of_range(source, choice.rel_error)[(None,) * source.dim()]

    units = None if need.units is None else need.units.to(dtype)
    if units is not None and need.reach < math.inf:
        units = units.clamp_max(need.reach)
    if limit is None and units is None:
        recipe.scale = Scale.MAGNITUDE
        return Encoding(recipe, None, need.domain), ""
    if limit is None:
        return Encoding(recipe, units, need.domain), "σ"

    # The user's limit is the bound itself, but for the cap of a formula that is not linear.
    if isinstance(limit, float) and units is None:
        if need.linear:
            return Encoding(replace(recipe, unit=limit)), ""
        capped = replace(recipe, scale=Scale.MAGNITUDE, ceiling=min(recipe.ceiling, limit))
        return Encoding(capped, None, need.domain), ""
    if isinstance(limit, float):
        assert units is not None
        shares = (units * multiple / limit).clamp_max(1)
        return Encoding(replace(recipe, unit=limit), shares, need.domain), ""
    if units is not None:
        limit = torch.minimum(units * multiple, limit)
    elif not need.linear:
        limit = limit.clamp_max(multiple * source.abs().nanmean().clamp_max(need.reach))
    return Encoding(replace(recipe, unit=1.0), limit, need.domain), "rel_error"
