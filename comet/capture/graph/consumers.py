"""Reads a node's slots, which show the handles that it has saved, and looks up their consumers' rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.graph import functions
from comet.capture.graph.cross_entropy import add_shortcut
from comet.capture.graph.nodes import parameter_behind
from comet.capture.graph.tied import sum_in_place
from comet.capture.handle import Activation, Handle
from comet.capture.storage import Extras, Operands, Reference
from comet.codec.recipe import FLOATS
from comet.codec.statistics import is_freed
from comet.internals import dtensor
from comet.planning.trace import Consumer, consumer
from comet.rules.kernels import Kernel, kernels_of, requirement_of
from comet.rules.lookup import RULES, RuleContext, argument_names, requirement_for
from comet.rules.reasons import Reason
from comet.rules.requirements import Exact, Integers, Mask, Requirement, Shape, Transform, Values
from comet.rules.table import PADDED, consumer_name

_QKV = "query", "key", "value"


class Slot(NamedTuple):
    """How to read one slot of a type of node, and what its rules ask."""

    op: str
    name: str
    read: Callable[[Node], Any]
    arguments: tuple[Callable[[Node], Any], ...]
    partner: int  # the tensor input that may be a parameter
    asks_for_parameter: bool
    may_be_mask: bool


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> tuple[Slot, ...]:
    def slot_of(name: str) -> Slot:
        rules = RULES.get((kind.__name__, name), ())
        readers = (internals.argument_reader(kind, names) for names in argument_names(kind.__name__, name))
        return Slot(
            kind.__name__,
            name,
            internals.slot_reader(name),
            tuple(reader or (lambda node: None) for reader in readers),
            next((rule.partner for rule in rules if rule.partner is not None), 0),
            any("feeds_parameter" in rule.when for rule in rules),
            any(isinstance(rule.requirement, Mask) for rule in rules),
        )

    return tuple(map(slot_of, internals.slots_of(kind)))


def _consumer(op: str, slot: str, dtype: torch.dtype, required: Requirement, is_custom: bool) -> Consumer:
    """A custom Function may have noted its tensors' strides."""
    return consumer(consumer_name(op, slot), dtype, required, is_custom or (op, slot) in PADDED)


@lru_cache(maxsize=4096)
def consumer_in(*context: Any, is_custom: bool = False) -> Consumer:
    """Takes the fields of a RuleContext."""
    return _consumer(context[0], context[1], context[2], requirement_for(RuleContext(*context)), is_custom)


def _tensor_of(saved: object, beside: Handle) -> Tensor | None:
    """If it is a handle of plain memory, which is spread over ranks as that of the handle `beside` it is."""
    if not isinstance(saved, Handle) or dtensor.placements(saved.spec) != dtensor.placements(beside.spec):
        return None
    tensor = saved.unpack() if saved.tensor is None else saved.tensor
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor if is_plain and not tensor.is_nested else None


def _tensor_in(node: Node, slot: str, beside: Handle) -> Tensor | None:
    return _tensor_of(internals.slot_reader(slot)(node).data, beside)


def _has_own_formula(required: Requirement, handle: Activation) -> bool:
    """Whether a DTensor's backward may read more than the rule says. Under `loss_parallel`, that of the loss
    reads values in place of a shape, and a softmax's rows are spread over the ranks.
    """
    if isinstance(required, Values) and (
        required.renormalise or required.transform is Transform.PROBABILITIES
    ):
        return any(each.is_shard(required.dim % handle.held.ndim) for each in dtensor.placements(handle.spec))
    return isinstance(required, Shape)


def _mask_level(constant: Tensor) -> float | None:
    """Dropout on the CPU multiplies by a float mask. A look at its start is enough, as a mask is lossless.
    This is 0 for any other constant, and None if the start has only zeros.
    """
    if constant.dtype not in FLOATS or not internals.is_plain(constant) or is_freed(constant):
        return 0.0
    while constant.dim() > 1 and constant.numel() >= 512 * len(constant):
        constant = constant[0]
    levels = set(constant[:512].flatten()[:512].tolist()) - {0.0} if constant.dim() else set()
    if not levels:
        return None
    return min(levels) if len(levels) == 1 and 0 < min(levels) < 1e4 else 0.0


class Weights(NamedTuple):
    """What is known of the model's parameters, by their ids."""

    tied: frozenset[int]
    excluded: frozenset[int]


class LayerObserver(Protocol):
    def found(
        self, node: Node, slot: str, handle: Activation, required: Values, parameter: Tensor
    ) -> None: ...


class ConsumerReader:
    """Serves one forward pass."""

    def __init__(
        self, weights: Weights, declared: Mapping[type, tuple[str, ...]], observer: LayerObserver | None
    ) -> None:
        """`declared` are the user's rules for custom Functions. The `observer` is that of a measured step."""
        self.sought: dict[Reference, bool] = {}  # the saves without a consumer, and if they need a gradient
        self.found: dict[Reference, Consumer] = {}
        self.extras: defaultdict[int, Extras] = defaultdict(Extras)  # by the number of a save
        self.kept: dict[Reference, Reason] = {}  # exact, whatever reads them
        self.in_cross_entropy: set[Reference] = set()
        self._weights, self._declared, self._observer = weights, declared, observer

    def read(self, node: Node, slots: Sequence[Slot]) -> list[Slot]:
        """Finds the consumers of the sought saves in these slots. Returns the slots that mattered."""
        mattered, operands = [], None
        for slot in slots:
            try:
                saved = slot.read(node)
            except RuntimeError:  # backward has been through the node and freed it
                break
            if type(saved) is tuple:
                if self._read_list(node, slot, [each.data for each in saved]):
                    mattered.append(slot)
            elif type(handle := saved.data) is Activation and (reference := ref(handle)) in self.sought:
                x, needs_grad = handle.held, self.sought.pop(reference)
                feeds = slot.asks_for_parameter and self._feeds_parameter(node, slot.partner, reference)
                level = _mask_level(x) if slot.may_be_mask and not needs_grad and x.is_cpu else None
                arguments = tuple([read(node) for read in slot.arguments]) if slot.arguments else ()
                found = consumer_in(
                    slot.op, slot.name, x.dtype, x.ndim, needs_grad, feeds, level or 0.0, arguments
                )
                self.found[reference] = found
                if handle.spec is not None and _has_own_formula(found.requirement, handle):
                    self.kept[reference] = Reason.OWN_FORMULA
                if found.needs_extras or self._observer:
                    operands = self._take_extras(node, slot, handle, found.requirement, operands)
                # The look at a constant is slow, and it is safe to take a mask for any other constant.
                mattered.append(slot._replace(may_be_mask=False) if level == 0 else slot)
        return mattered

    def _feeds_parameter(self, node: Node, partner: int, reference: Reference) -> bool:
        if (parameter := parameter_behind(node, partner)) is None:
            return False
        if id(parameter) in self._weights.tied:
            sum_in_place(node.next_functions[partner][0])
        if id(parameter) in self._weights.excluded:  # its module need not have been called
            self.kept[reference] = Reason.EXCLUDED
        return True

    def _take_extras(
        self, node: Node, slot: Slot, handle: Activation, required: Requirement, operands: Operands | None
    ) -> Operands | None:
        """Takes what a few consumers need from the node. Returns the `operands`, which its saves share."""
        if (
            isinstance(required, Integers)
            and required.window
            and (x := _tensor_in(node, "self", handle)) is not None
        ):
            self.extras[handle.number].plane = x.shape[-2:]
        if not isinstance(required, Values):
            return operands
        if required.scales and (names := required.scales[0].operands):
            operands = operands or Operands([_tensor_in(node, name, handle) for name in names])
            self.extras[handle.number].operands = operands
        if required.transform is Transform.PROBABILITIES and ref(handle) in self.in_cross_entropy:
            self.extras[handle.number].shortcut = add_shortcut(node, handle.held, required.dim)
        self._observe(node, slot, handle, required)
        return operands

    def _observe(self, node: Node, slot: Slot, handle: Activation, required: Requirement) -> None:
        if self._observer is None or not (isinstance(required, Values) and required.feed):
            return
        if (fed := parameter_behind(node, slot.partner)) is not None:
            self._observer.found(node, slot.name, handle, required, fed)

    def _read_list(self, node: Node, slot: Slot, saved: Sequence[Any]) -> bool:
        """A slot of several tensors, as a custom Function has."""
        function = internals.function_of(node)
        words, kernel = self._words_for(node, function, saved) if function else (None, None)
        matters, operands = functions.override_saved_tensors(node), None
        factor = functions.attention_factor(node) if words and "query" in words else None
        for index, handle in enumerate(saved):
            if type(handle) is not Activation or (reference := ref(handle)) not in self.sought:
                continue
            x, needs_grad, matters = handle.held, self.sought.pop(reference), True
            if function is None or x.dtype not in FLOATS or not (words or kernels_of(function)):
                own = consumer_in(slot.op, slot.name, x.dtype, x.ndim, needs_grad, is_custom=bool(function))
            elif not words:
                own = _consumer(
                    slot.op, slot.name, x.dtype, Exact(Reason.UNEXPECTED, function.__name__), True
                )
            else:
                required = requirement_of(words[index], x.ndim, kernel, factor)
                own = _consumer(slot.op, slot.name, x.dtype, required, kernel is None)
                if own.needs_extras:
                    operands = operands or Operands([_tensor_of(saved[words.index(w)], handle) for w in _QKV])
                    self.extras[handle.number].operands = operands
                self._observe(node, slot._replace(partner=1), handle, required)
            self.found[reference] = own
        return matters

    def _words_for(
        self, node: Node, function: type, saved: Sequence[Any]
    ) -> tuple[tuple[str, ...] | None, Kernel | None]:
        """The user's words come first, and have no row."""
        if (declared := self._declared.get(function)) is not None:
            functions.check_count(function, declared, len(saved))
            return declared, None
        found = functions.match(node, function, saved) if kernels_of(function) else None
        return (None, None) if found is None else (found.words, found.kernel)
