"""Tensors that are not stored, since one cheap op gives them again from another that is.

The graph does not show what was done under `no_grad` or through `.data`, so every value is checked
(invariant 9).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from comet import internals
from comet.codec.backend import engine_for
from comet.codec.statistics import Norm, Spread, is_freed, norm_lines
from comet.planning.geometry import View
from comet.planning.sites import Place, Site
from comet.rules.requirements import Deviation, Values
from comet.rules.table import DERIVABLE
from comet.runtime.consumers import parameter_behind, tensor_in
from comet.runtime.devices import Host
from comet.runtime.handle import Activation, Operands, Origin, Perturbation

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def note_origin(handle: Activation, node: Node) -> None:
    """If a derivable op made the handle's tensor, that op's input now waits for the decision on it."""
    if type(node).__name__ == "CloneBackward0":  # an activation that works in place saves a copy of its input
        node = node.next_functions[0][0] or node
    if (derivable := DERIVABLE.get(producer := type(node).__name__)) is None:
        return
    origin = next(iter(internals.saved_in(node, derivable.slot)), None)
    if type(origin) is not Activation or origin.tensor is None:
        return
    if derivable.formula.endswith("norm"):
        # The node saves no bias, so one that is not trained is out of reach. Its weight is then frozen too.
        weight, bias = tensor_in(internals.saved_in(node, "weight")[0]), parameter_behind(node, 2)
        if (weight is None) != (bias is None) or not (bias is None or internals.is_plain(bias)):
            return
        arguments = tuple(None if tensor is None else tensor.detach() for tensor in (weight, bias))
    else:
        arguments = (internals.saved_argument(node, "approximate"),)
    handle.origin, origin.follower = Origin(producer, ref(origin), arguments), ref(handle)


class _Formula(NamedTuple):
    function: Callable[[Tensor], Tensor]  # of the origin, which it does not change
    mismatches: Tensor  # all zero if the function gives the tensor
    slopes: Tensor | None = None  # of a norm: the scale for the origin's bound


def _after_norm(z: Tensor, origin: Activation, made: Origin, device: Host) -> _Formula | None:
    required = origin.consumer and origin.consumer.requirement
    deviation = required.scales[0] if isinstance(required, Values) else None
    assert isinstance(deviation, Deviation)
    statistics, means = origin.operands_named(deviation.operands).tensors
    if statistics is None or means is None or not statistics.numel():
        return None
    spread = Spread(deviation.known, statistics, deviation.epsilon)
    norm = Norm(bool(deviation.groups), means, spread, *made.arguments)
    if (lines := norm_lines(engine_for(z.device), origin.held, z, norm)) is None:
        return None
    tables = lines.shifts, lines.scales

    def function(decoded: Tensor) -> Tensor:
        shifts, scales = map(device.hand_over, tables)
        return torch.addcmul(shifts, decoded, scales, out=torch.empty_like(decoded))

    return _Formula(function, lines.mismatches, lines.units)


def _after_activation(y: Tensor, z: Tensor, name: str, approximate: str | None) -> _Formula | None:
    """`y` is a view of the output, which has the layout of a dense input."""
    if is_freed(z):
        return None
    activation = partial(getattr(F, name), **({"approximate": approximate} if approximate else {}))
    view = View.of(y)

    def function(decoded: Tensor) -> Tensor:
        return view.onto(activation(decoded))

    bits = _BITS[y.element_size()]  # so that NaN equals itself
    return _Formula(function, (function(z).view(bits) != y.view(bits)).any()[None])


class Derived:
    """Keeps the original until the host knows that the formula fits. Meanwhile the device chooses, so that
    the gradient does not depend on when the answer comes.
    """

    def __init__(self, handle: Activation, stand_in: Activation, formula: _Formula, device: Host) -> None:
        self.original: tuple[Tensor, int, Tensor] | None = handle.held, handle.version, formula.mismatches
        self._stand_in, self._function, self._device = stand_in, formula.function, device

    def load(self, restore: None, perturbation: Perturbation | None) -> Tensor:
        result = self._function(self._stand_in.unpack(perturbation))
        if (original := self.original) is None:
            return result
        tensor, version, mismatches = original
        internals.check_version(tensor, version)
        return torch.where(self._device.hand_over(mismatches).any(), self._device.hand_over(tensor), result)


def derive(
    handle: Activation,
    made: Origin,
    origin: Activation,
    stand_in: Activation,
    device: Host,
    refused: set[Place],
) -> Site | None:
    """Replaces the handle's tensor by a formula of `stand_in`. If the check fails, its place is `refused`."""
    x, name = handle.held, DERIVABLE[made.producer].formula
    if name.endswith("norm"):
        formula = _after_norm(x, origin, made, device)
    else:
        formula = _after_activation(x, origin.held, name, *made.arguments)
    if formula is None or handle.consumer is None:
        return None
    nbytes = 0
    if formula.slopes is not None:
        stand_in.operands, nbytes = (
            {(): Operands([], (formula.slopes,))},
            formula.slopes.untyped_storage().nbytes(),
        )
    site = Site.at(handle.place, (handle.consumer.name,), tuple(x.shape), x.untyped_storage().nbytes())
    derived = Derived(handle, stand_in, formula, device)
    reference = ref(derived)  # backward may free it first

    def finish(mismatches: Tensor) -> None:
        if any(mismatches.tolist()):
            refused.add((site.module, site.occurrence))
            site.reason, site.stored_bytes = "it is not what the op before it returned", site.raw_bytes
            return
        site.form, site.stored_bytes = "computed again", nbytes
        if (alive := reference()) is not None:
            alive.original = None

    handle.replace(derived)
    device.when_known(formula.mismatches, site.raw_bytes, finish)
    return site
