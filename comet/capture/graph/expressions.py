"""Reads from autograd's graph how a tensor was made, as a term that can be evaluated again in backward.

A term's operands are only what its nodes keep: saves, parameters and scalars. Small ones are copied, so that
nothing that happens to them later can change the result (invariant 9).
"""

from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.capture.graph import operations
from comet.capture.graph.consumers import ConsumerReader
from comet.capture.graph.functions import match_of
from comet.capture.graph.nodes import maker_of
from comet.capture.handle import Activation, Handle
from comet.capture.storage import Expression, Reference, Term
from comet.codec.engine import Engine
from comet.codec.layout import contiguous_strides
from comet.codec.lines import norm_lines
from comet.codec.statistics import is_freed
from comet.internals import dtensor
from comet.planning.buffers import BROADCAST
from comet.planning.schedule import RECENT
from comet.planning.trace import Formula
from comet.rules.derivable import DERIVABLE, EDGE, KERNEL_OUTPUTS, OF_THE_OUTPUT, PARAMETER, Derivable
from comet.rules.kernels import is_identity
from comet.rules.lookup import RULES
from comet.rules.requirements import Deviation, Values

_MOST_OPS = 8
_MOST_VECTORS = 16  # more than the norms of one window have


class _Reader(NamedTuple):
    """A row, prepared for its type of node."""

    op: str
    kind: str
    function: Callable[..., Tensor]
    slots: tuple[tuple[str, Callable[[Any], Any] | None], ...]
    arguments: tuple[tuple[str, Callable[[Any], Any]], ...]
    parameter: int | None  # the operand that must be a trained parameter


def _signed(value: Any) -> Any:
    """torch gives a negative dimension as unsigned."""
    return tuple(map(_signed, value)) if isinstance(value, tuple) else value - 2**64 * (value >= 2**63)


def _argument_reader(kind: type, name: str) -> Callable[[Any], Any]:
    if name in OF_THE_OUTPUT:
        field = attrgetter("dtype" if name == "dtype" else "shape")
        return lambda node: field(internals.input_metadata(node)[0])
    # If a node lacks the argument, `attach` says so. The import must not fail, since the codec needs none.
    read = internals.argument_reader(kind, name) or (lambda node: None)
    return (lambda node: _signed(read(node))) if name.startswith("dim") else read


def _reader(kind: type, row: Derivable) -> _Reader:
    function = next(
        getattr(home, row.function) for home in (operations, Tensor, F) if hasattr(home, row.function)
    )
    slots = (
        (name, None if name in (EDGE, PARAMETER) else internals.slot_reader(name))
        for name in row.operands.split()
    )
    arguments = ((name, _argument_reader(kind, name)) for name in row.arguments.split())
    parameter = row.operands.split().index(PARAMETER) if PARAMETER in row.operands else None
    return _Reader(kind.__name__, row.kind, function, tuple(slots), tuple(arguments), parameter)


_READERS = {kind: _reader(kind, DERIVABLE[kind.__name__]) for kind in internals.node_types(DERIVABLE)}
_CLONE, _EXPAND = (internals.node_types([name]) for name in ("CloneBackward0", "ExpandBackward0"))
_RESHAPES = internals.node_types(["ViewBackward0", "UnsafeViewBackward0"])
_COPYING, _CAST = _CLONE | _RESHAPES, internals.node_types(["ToCopyBackward0"])
_STARTS = _CLONE | _READERS.keys()
_REPEAT = internals.node_types(["RepeatBackward0"])
# A norm's statistics and dropout's mask, which only the node has.
_PRIVATE = "result1", "result2", "inverse", "mean"

Output = tuple[Reference, Node | None, int]
"""A save, with the node of the op that made its tensor, and the number of that output."""


class _NotDerivable(Exception):
    pass


@cache
def _training_reader(kind: type) -> Callable[[Any], Any] | None:
    return internals.argument_reader(kind, "training")


@cache
def _statistics_of(
    kind: type, training: bool
) -> tuple[Deviation, Callable[[Any], Any] | None, tuple[Any, ...]]:
    """How a norm knows its input's spread, and the readers of its epsilon, statistic, mean and weight."""
    rule = next(rule for rule in RULES[kind.__name__, "input"] if not rule.when or training in rule.when[1:])
    deviation = rule.requirement.scales[0] if isinstance(rule.requirement, Values) else None
    assert isinstance(deviation, Deviation)
    slots = map(internals.slot_reader, (*deviation.operands, "weight"))
    return deviation, internals.argument_reader(kind, "eps|epsilon"), tuple(slots)


def _bias_behind(edge: Any) -> Tensor | None:
    """A norm's node saves no bias, so only a trained one is within reach. Instance norm repeats its own."""
    is_repeated = type(edge) in _REPEAT
    bias = internals.leaf_of(edge.next_functions[0][0] if is_repeated else edge)
    if type(bias) is not nn.Parameter or not bias.untyped_storage().nbytes():
        return None
    return bias.data.repeat(internals.saved_argument(edge, "repeats")) if is_repeated else bias


def _norm_lines(node: Any, x: Tensor, engine: Engine) -> Tensor | None:
    kind: type = type(node)
    training = _training_reader(kind)
    deviation, epsilon, slots = _statistics_of(kind, training is None or training(node))
    saved = [read(node).data for read in slots]
    statistics, means, weight = [each.tensor if isinstance(each, Handle) else None for each in saved]
    bias = _bias_behind(edge := node.next_functions[-1][0])
    is_plain = weight is None or type(weight) is nn.Parameter or internals.is_plain(weight)
    is_known = edge is None if weight is None else bias is not None and is_plain
    if statistics is None or means is None or not is_known:
        return None
    spread = deviation.known, statistics, epsilon(node) if epsilon else 0.0
    return norm_lines(engine, x, deviation.over == "plane", spread, means, weight, bias)


def _repeating(base: Tensor, node: Any) -> tuple[Formula, Expression] | None:
    """If the tensor is a copy of an expanded one."""
    while type(node) in _RESHAPES:
        node = node.next_functions[0][0]
    if type(node) not in _CLONE or type(node := node.next_functions[0][0]) not in _EXPAND:
        return None
    after = tuple(internals.input_metadata(node)[0].shape)
    before = internals.saved_argument(node, "self_sym_sizes")
    before = (1,) * (len(after) - len(before)) + before
    if before == after or not base.is_contiguous():
        return None
    first = before, tuple(contiguous_strides(after)), 0
    formula = Formula((), (), internals.version(base), base.shape, base.stride(), base.dtype, first)
    return formula, Expression((operations.repeated, [], {"size": after}), [], 0)


class ExpressionReader:
    """Serves one forward pass, whose saves alone may be sources."""

    def __init__(self, consumers: ConsumerReader) -> None:
        self._consumers = consumers
        self._outputs: list[Output] = []  # the latest saves, for the ops that read them without saving them
        self._vectors: dict[Handle, Tensor] = {}  # copies of the latest saved parameters with one dimension
        # Of the term that is being read: its nodes' names, its saves, the bytes of its copies, and the most
        # values that one of those may have.
        self._ops: list[str] = []
        self._sources: list[Activation] = []
        self._nbytes = self._most = 0

    def copy_vector(self, handle: Handle) -> None:
        """A formula may read a scale or a bias, which FSDP frees before the window ends. The pack hook calls
        this, and runs without gradients.
        """
        if internals.storage_of(parameter := dtensor.local(handle.held)) is not None and not is_freed(
            parameter
        ):
            self._vectors[handle] = parameter.clone()
            if len(self._vectors) > _MOST_VECTORS:
                del self._vectors[next(iter(self._vectors))]

    def add_outputs(self, outputs: Iterable[Output]) -> None:
        self._outputs = [*self._outputs[-RECENT:], *outputs]

    def read(self, handle: Activation, tensor: Tensor) -> tuple[Formula, Expression] | None:
        """`handle` is the first save of the tensor's storage."""
        base = internals.base_of(tensor)
        node, output = maker_of(tensor, base), base.output_nr
        base = dtensor.local(base)
        if type(node) in _COPYING and handle.spec is None and (repeating := _repeating(base, node)):
            return repeating
        wide = self._wider_cast_of(node, output) if base.itemsize == 2 else None
        if wide is None and (output or not (type(node) in _STARTS or (node and internals.function_of(node)))):
            return None
        sources: list[Activation] = []
        self._ops, self._sources, self._nbytes, self._most = [], sources, 0, base.numel() // BROADCAST
        try:
            term = self._term(node) if wide is None else self._narrowed(wide, base.dtype)
        except (_NotDerivable, RuntimeError):  # the latter if backward has been through a node and freed it
            return None
        finally:
            self._sources = []
        distances = tuple([handle.number - source.number for source in sources])
        formula = Formula(tuple(self._ops), distances, handle.version, base.shape, base.stride(), base.dtype)
        return formula, Expression(term, sources, self._nbytes)

    def _is_ours(self, reference: Reference) -> bool:
        return reference in self._consumers.found or reference in self._consumers.sought

    def _save_of(self, node: Node, output: int) -> Activation | None:
        for reference, maker, number in self._outputs:
            if maker is node and number == output and (saved := reference()) and saved.tensor is not None:
                return None if saved.is_stale() else saved
        return None

    def _wider_cast_of(self, node: Node | None, output: int) -> Activation | None:
        """A save of the 16-bit tensor's cast to float32."""
        for reference, maker, _ in self._outputs:
            if type(maker) in _CAST and node is not None and maker.next_functions[0] == (node, output):  # type: ignore[union-attr]
                wide = reference()
                return (
                    wide if wide and wide.tensor is not None and wide.tensor.dtype is torch.float32 else None
                )
        return None

    def _narrowed(self, wide: Activation, dtype: torch.dtype) -> Term:
        """The tensor as the cast back of its own wider cast."""
        self._ops.append("ToCopyBackward0")
        self._sources.append(wide)
        return Tensor.to, [wide], {"dtype": dtype}

    def _term(self, node: Any) -> Term:
        while type(node) in _CLONE or is_identity(internals.function_of(node)):
            node, output = node.next_functions[0]
            if output:
                raise _NotDerivable
        if len(self._ops) == _MOST_OPS:
            raise _NotDerivable
        if (row := _READERS.get(type(node))) is None:
            return self._kernel_term(node)
        if row.parameter is not None and internals.leaf_of(node.next_functions[row.parameter][0]) is None:
            raise _NotDerivable  # most sums end here, before their other term has been read
        self._ops.append(row.op)
        operands = []
        for index, (name, read) in enumerate(row.slots):
            saved = None if read is None else read(node).data
            operands.append(self._unsaved(node, row, index) if saved is None else self._saved(saved, name))
        if row.kind == "channel norm":
            operands.append(self._lines_of(node, operands[0]))
        return row.function, operands, {name: read(node) for name, read in row.arguments}

    def _kernel_term(self, node: Any) -> Term:
        if (found := match_of(node)) is None or not found.kernel.output:
            raise _NotDerivable
        row = KERNEL_OUTPUTS[found.kernel.output]
        self._ops.append(row.ops)
        saved = dict(zip(found.words, internals.saved_in(node, "tensors"), strict=False))
        if not saved:
            raise _NotDerivable
        operands = [None if saved.get(w) is None else self._saved(saved[w], w) for w in row.operands.split()]
        arguments = {name: getattr(node, name) for name in row.arguments.split() if hasattr(node, name)}
        return getattr(operations, row.function), operands, arguments

    def _saved(self, saved: Any, slot: str) -> Any:
        """The operand for what a slot holds."""
        if type(saved) is Activation and saved.tensor is not None and self._is_ours(ref(saved)):
            self._sources.append(saved)
            return saved
        if (
            type(saved) is Handle
            and (copy := self._vectors.get(saved)) is not None
            and len(copy) <= self._most
        ):
            self._nbytes += copy.nbytes
            return copy
        if type(saved) is Handle and not saved.is_stale():
            return saved.tensor if slot in _PRIVATE else self._copy_of(saved.tensor)
        if type(saved) is Tensor and saved.is_cpu and not saved.ndim:
            return saved.item()  # a Python number, which no hook sees
        raise _NotDerivable

    def _unsaved(self, node: Any, row: _Reader, index: int) -> Any:
        """The operand for an input that the node has not saved."""
        if index and row.kind == "row norm":  # which may lack a weight or a bias
            return None
        parent, output = node.next_functions[index]
        if index == row.parameter:
            return self._copy_of(internals.leaf_of(parent))
        if parent is not None and row.kind != "clamp" and (saved := self._save_of(parent, output)):
            self._sources.append(saved)
            return saved
        if output:
            raise _NotDerivable
        return self._term(parent)

    def _copy_of(self, tensor: Any) -> Tensor:
        tensor = dtensor.local(tensor)
        is_plain = type(tensor) in (nn.Parameter, Tensor) and internals.storage_of(tensor) is not None
        if not is_plain or tensor.numel() > self._most or is_freed(tensor):
            raise _NotDerivable
        self._nbytes += tensor.nbytes
        return (tensor.detach() if tensor.requires_grad else tensor).clone()  # type: ignore[no-any-return]

    def _lines_of(self, node: Any, x: Any) -> Tensor:
        """The norm's input keeps them too, since its bound may depend on them."""
        if type(x) is not Activation:
            raise _NotDerivable
        if (extras := self._consumers.extras[x.number]).lines is None:
            extras.lines = _norm_lines(node, x.held, x.device.engine)
        if extras.lines is None:
            raise _NotDerivable
        self._nbytes += extras.lines.nbytes
        return extras.lines
