"""Softmax, log-softmax and fused attention."""

from collections.abc import Callable
from math import sqrt

import torch
from torch import Tensor

from comet.codec.backend import engine_for
from comet.codec.recipe import Mode, real_dtype
from comet.codec.statistics import attention_units, usable
from comet.saved import cross_entropy, domains
from comet.saved.needs import Exact, Need, Values
from comet.saved.reading import Reading


def _doubt(peaks: Tensor) -> Tensor:
    """A typical 1 - max p, weighted as the gradient is. Rounding with a step of b adds about b(1 - max p)
    of variance to a row, whose gradient is of the size (1 - max p)²: a confident model needs a finer step.
    """
    rest = (1 - peaks).nan_to_num_(0).clamp_(1e-7, 1)
    return rest.square().sum() / rest.sum()


def softmax(reading: Reading) -> Need:
    """Unless they are attention's weights, even the smallest probabilities keep their relative precision."""
    p, dim = reading.tensor, reading.dimension()
    units = (_doubt(p.amax(dim).to(real_dtype(p.dtype))) / 16).clamp_max(1 / p.shape[dim])

    def renormalise(decode: Callable[[], Tensor]) -> Tensor:
        decoded = decode()
        total = decoded.sum(dim, keepdim=True)
        return decoded.div_(total.masked_fill_(total == 0, 1))  # a row that is wholly masked stays zero

    attending = Values(0.25, 2.0, units, mode=Mode.STOCHASTIC_SIGN, unpack=renormalise)
    return Values(0.1, 0.7, reach=1.0, domain=domains.LOGARITHM, unpack=renormalise, if_vouched=attending)


def log_softmax(reading: Reading) -> Need:
    """Backward is linear in the probabilities. Against soft targets the gradient is their small difference
    from those, and needs a much finer step than against one class a row.
    """
    peaks = reading.tensor.amax(reading.dimension()).to(real_dtype(reading.tensor.dtype)).exp_()
    doubt = _doubt(peaks)
    hard = Values(2**-8, 2**-7, doubt, mode=Mode.STOCHASTIC_SIGN, domain=domains.PROBABILITIES)
    hard = cross_entropy.with_shortcut(hard, reading)
    units = usable(torch.minimum(doubt, peaks.nan_to_num_(0).square_().mean()))
    return hard._replace(start=2**-13, units=units, if_vouched=hard)


def _attention_units(reading: Reading) -> dict[str, Tensor]:
    saved = [reading.other(slot) for slot in ("query", "key", "value")]
    operands = [x for x in saved if x is not None and x.numel() and x.dtype == reading.tensor.dtype]
    if len(operands) < 3:
        return {}
    tokens = -3 if type(reading.node).__name__.startswith(("FlashAttention", "EfficientAttention")) else -2
    scale = reading.argument("scale") or 1 / sqrt(operands[0].shape[-1])
    query, key, value = attention_units(engine_for(reading.tensor.device), operands, tokens, scale)
    return {"query": query, "key": key, "value": value, "output": value}


def fused(reading: Reading) -> Need:
    if "units" not in reading.shared:
        reading.shared["units"] = _attention_units(reading)
    if (units := reading.shared["units"].get(reading.slot)) is None:
        return Exact("attention's other operands are not at hand")
    # The caps also bound the noise of q's and k's gradients, which v's would hide in a joint projection.
    return Values(0.15, 0.5, units) if reading.slot in ("query", "key") else Values(0.04, 0.3, units)
