"""`compress` and `decompress`."""

import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from comet import _native
from comet.codec import bounds, lossless, missing
from comet.codec.backend import engine_for, is_capturing
from comet.codec.byte_form import MAX_DIMENSIONS, Parts
from comet.codec.compressed import Compressed
from comet.codec.engine import Engine
from comet.codec.layout import WHOLE, Layout
from comet.codec.recipe import FLOATS, Mode, Predictors, Recipe

T = TypeVar("T")

_MODES: dict[str, dict[str | None, Mode]] = {
    "nearest": {None: Mode.NEAREST, "zeros": Mode.NEAREST, "sign": Mode.NEAREST_SIGN},
    "unbiased": {None: Mode.DITHER, "zeros": Mode.DITHER_ZEROS, "sign": Mode.STOCHASTIC_SIGN},
}
_PREDICTORS = {
    "auto": Predictors.ALL,
    "none": Predictors.NONE,
    "channel": Predictors.CHANNEL,
    "lorenzo": Predictors.LORENZO,
}
_USES_HUFFMAN = {"huffman": True, "bitpack": False}
MOST_NAMED_FILLS = 4


def _choose(name: str, value: object, choices: Mapping[Any, T]) -> T:
    try:
        return choices[value]
    except (KeyError, TypeError):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}") from None


def from_numpy(array: "np.ndarray[Any, Any]") -> Tensor:
    if np.ma.isMaskedArray(array):
        raise TypeError(
            "x is a masked array, and its mask would be lost: compress x.filled(np.nan), in which the "
            "missing values cost little, and mask the result again with np.ma.masked_invalid"
        )
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise TypeError(f"comet compresses float16, float32 and float64 arrays, not {array.dtype} ones")
    if not (array.dtype.isnative and array.flags.aligned) or any(
        s < 0 or s % array.itemsize for s in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
        return torch.from_numpy(array)


def _check_tensor(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(f"{name} must be a dense tensor, not a {kind} one")
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(x).__name__}, which has no memory of its own: pass a plain tensor"
        )
    if x.dim() > MAX_DIMENSIONS:
        raise ValueError(f"{name} has {x.dim()} dimensions, and the limit is {MAX_DIMENSIONS}")
    if x.numel() > _native.MAX_VALUES:
        raise ValueError(f"{name} has {x.numel()} values, and the limit is 2**40")
    if x.numel() and not x.is_meta and not x.untyped_storage().nbytes():
        raise ValueError(f"{name}'s memory has been freed")


def _seed(seed: int | None, rounding: str) -> int:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}")
    if rounding == "nearest":
        return 0
    return int.from_bytes(os.urandom(8), "little") if seed is None else int(seed) % 2**64


def recipe_for(
    rounding: str = "nearest",
    seed: int | None = None,
    preserve: str | None = None,
    predictor: str = "auto",
    coder: str = "huffman",
) -> Recipe:
    return Recipe(
        _choose("preserve", preserve, _choose("rounding", rounding, _MODES)),
        seed=_seed(seed, rounding),
        predictors=_choose("predictor", predictor, _PREDICTORS),
        huffman=_choose("coder", coder, _USES_HUFFMAN),
    )


def checked_fills(fill: Any) -> list[float]:
    fills = [] if fill is None else list(fill) if isinstance(fill, list | tuple) else [fill]
    for each in fills:
        if isinstance(each, bool) or not isinstance(each, numbers.Real):
            raise TypeError(f"fill must be a number, a list of them or None, not {type(each).__name__}")
    if len(fills) > MOST_NAMED_FILLS:
        raise ValueError(f"fill has {len(fills)} values, and the limit is {MOST_NAMED_FILLS}")
    return fills


def compress(
    x: "Tensor | np.ndarray[Any, Any]",
    *,
    abs_error: float | Tensor | None = None,
    rel_error: float | None = None,
    rounding: Literal["nearest", "unbiased"] = "nearest",
    seed: int | None = None,
    preserve: Literal["zeros", "sign"] | None = None,
    predictor: Literal["auto", "none", "channel", "lorenzo"] = "auto",
    coder: Literal["huffman", "bitpack"] = "huffman",
    fill: float | Sequence[float] | None = None,
) -> Compressed:
    """Compress `x` so that every value comes back within a bound. NaN and infinities come back as they were.

    It works on x's device and the current stream, and waits for that stream, to learn the size.

    Args:
        x: A float32, float16, bfloat16 or float64 tensor of any shape and strides, or a NumPy array.
        abs_error: The bound; 0 is lossless. A tensor must broadcast to x's shape and vary along one run of
            adjacent dimensions, such as channels or rows.
        rel_error: The bound as a share of the finite values' range. Give this or `abs_error`.
        rounding: With "unbiased", the mean over seeds is x, up to the rounding of x's dtype.
        seed: For "unbiased". The default is a fresh one, never drawn from torch's generators.
        preserve: "zeros" keeps each zero, and "sign" each value's sign as well.
        predictor: Changes the size, never the values.
        coder: "bitpack" is faster and larger.
        fill: A value that marks missing points, such as -999, or up to four. It comes back exactly, costs
            little, and stays out of `rel_error`'s range. NaN and infinities need not be named, nor a huge
            fill such as 1e20 that occurs 16 times or more.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(compress)(  # type: ignore[no-any-return]
            x,
            abs_error=abs_error,
            rel_error=rel_error,
            rounding=rounding,
            seed=seed,
            preserve=preserve,
            predictor=predictor,
            coder=coder,
            fill=fill,
        )
    if isinstance(x, np.ndarray):
        x = from_numpy(x)
    _check_tensor("x", x)
    if is_capturing(x.device):
        raise RuntimeError("compress must learn its result's size, which it cannot during CUDA graph capture")
    engine = engine_for(x.device)
    if (abs_error is None) == (rel_error is None):
        raise ValueError("give exactly one of abs_error and rel_error")
    recipe, fills = recipe_for(rounding, seed, preserve, predictor, coder), checked_fills(fill)
    x = x.detach().resolve_neg()
    layout = Layout.of(x)

    share = 0.0
    if isinstance(abs_error, np.ndarray):
        abs_error = torch.tensor(abs_error.astype(np.float64))
    if isinstance(abs_error, Tensor):
        table, dims, layout = bounds.fit_table(abs_error, layout)
        if not ((table >= 0) & (table < math.inf)).all():
            raise ValueError("abs_error must be finite and not negative everywhere")
        if x.numel():
            recipe.unit, recipe.bound_axis = 1.0, layout.axis(dims) or WHOLE
            recipe.bounds = bounds.narrowed(table, x.dtype).to(x.device).resolve_neg().contiguous()
    elif abs_error is not None:
        recipe.unit = bounds.narrowed_number(bounds.checked_number("abs_error", abs_error), x.dtype)
    else:
        share = bounds.checked_number("rel_error", rel_error)

    values = in_coding_order(x, layout, recipe)
    if not (len(values) and (recipe.unit or share)):
        return Compressed(without_loss(engine, values, layout, recipe))
    packed = Compressed(_within_bound(engine, values, layout, recipe, share, fills))
    restored = decompress(packed) if fills else x
    for each in fills:
        if lost := int(((restored == each) & (x != each)).count_nonzero()):
            remedy = 'give preserve="sign"' if each == 0 else "use a fill that lies outside the data"
            message = f"comet: {lost} values will come back equal to the fill, {each}: {remedy}"
            warnings.warn(message, stacklevel=2)
    return packed


def in_coding_order(x: Tensor, layout: Layout, recipe: Recipe) -> Tensor:
    """The flat values. This also tells the recipe where their channels and rows lie."""
    recipe.channels = layout.channels()
    recipe.lag = layout.row_length(_native.MIN_LAG, _native.MAX_LAG)
    return layout.coded(x).contiguous().view(-1)


def _encoded(engine: Engine, values: Tensor, layout: Layout, recipe: Recipe) -> Parts:
    subtracts_dither = recipe.mode in (Mode.DITHER, Mode.DITHER_ZEROS)
    return Parts(engine.encode(values, recipe), layout, values.dtype, has_group_dither=subtracts_dither)


def without_loss(engine: Engine, values: Tensor, layout: Layout, recipe: Recipe) -> Parts:
    if values.element_size() == 2:
        stream = engine.encode(lossless.to_integers(values), replace(recipe, mode=Mode.INTEGER, seed=0))
        if len(stream) < values.nbytes:
            return Parts(stream, layout, values.dtype, as_integers=True)
    return _encoded(engine, values, layout, recipe)


def _within_bound(
    engine: Engine, values: Tensor, layout: Layout, recipe: Recipe, share: float, fills: list[float]
) -> Parts:
    """A `share` of the range is the bound, unless it is 0. A fill that a sample missed would widen that."""
    present, places = values, missing.find(values, list(map(float, fills)), thoroughly=share > 0)
    if places:
        absent = reduce(torch.logical_or, places.values())
        present = values[~absent] if share else values
        values = missing.with_stand_ins(values, absent, recipe.lag)
    if share and len(present):
        recipe.unit = float(bounds.share_of_range(present, share))
    runs = tuple(missing.encode(engine, *each) for each in places.items())
    return _encoded(engine, values, layout, recipe)._replace(missing=runs)


def _check_out(out: Tensor, packed: Compressed) -> None:
    _check_tensor("out", out)
    for name in ("shape", "dtype", "device"):
        if getattr(out, name) != getattr(packed, name):
            raise ValueError(
                f"out's {name} is {getattr(out, name)}, and the data's is {getattr(packed, name)}"
            )
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires grad: write to it under torch.no_grad()")
    if out.numel() and any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is broadcast, so its values share memory")


def decompress(packed: Compressed, *, out: Tensor | None = None) -> Tensor:
    """The tensor, with its shape, dtype and (if it was dense) strides, on the device that `packed` is on.

    It works on the current stream and never waits for it. `out`, if given, is filled and returned.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(decompress)(packed, out=out)  # type: ignore[no-any-return]
    if not isinstance(packed, Compressed):
        hint = "; read bytes with Compressed.from_bytes" if isinstance(packed, bytes | bytearray) else ""
        raise TypeError(f"decompress takes a Compressed, not {type(packed).__name__}{hint}")
    stream, layout, _, as_integers, fills, _ = packed._parts
    engine = engine_for(stream.device)
    if out is None:
        out = torch.empty_strided(layout.shape, layout.strides, dtype=packed.dtype, device=stream.device)
    else:
        _check_out(out, packed)
        torch.autograd.graph.increment_version(out)
    target = layout.coded(out)
    is_direct = target.is_contiguous() and not target.is_neg()
    values = target if is_direct else torch.empty(target.shape, dtype=target.dtype, device=target.device)
    engine.decode(stream, values)
    if as_integers:
        lossless.restore(values.detach().view(-1))
    if fills:
        missing.restore(engine, fills, values.detach().view(-1))
    if not is_direct:
        target.copy_(values)
    return out
