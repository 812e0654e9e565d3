"""Reads from autograd's graph how a tensor was made, as a term that can be evaluated again in backward.

A term's operands are only what its nodes keep: saves, parameters and scalars. Small ones are copied, so that
nothing that happens to them later can change the result (invariant 9).
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from comet import internals
from comet.codec.lines import norm_lines
from comet.planning.buffers import BROADCAST
from comet.planning.trace import Formula
from comet.rules.derivable import DERIVABLE, EDGE, OF_THE_OUTPUT, PARAMETER, Derivable
from comet.rules.lookup import RULES
from comet.rules.requirements import Deviation, Values
from comet.runtime import recomputed
from comet.runtime.handle import Activation, Handle, Perturbation, Provenance, Term

_MOST_OPS = 8


class _Reader(NamedTuple):
    """A row, prepared for its type of node."""

    op: str
    kind: str
    function: Callable[..., Tensor]
    slots: tuple[tuple[str, Callable[[Any], Any] | None], ...]
    arguments: tuple[tuple[str, Callable[[Any], Any]], ...]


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
        getattr(home, row.function) for home in (recomputed, Tensor, F) if hasattr(home, row.function)
    )
    slots = (
        (name, None if name in (EDGE, PARAMETER) else internals.slot_reader(name))
        for name in row.operands.split()
    )
    arguments = ((name, _argument_reader(kind, name)) for name in row.arguments.split())
    return _Reader(kind.__name__, row.kind, function, tuple(slots), tuple(arguments))


_READERS = {kind: _reader(kind, DERIVABLE[kind.__name__]) for kind in internals.node_types(DERIVABLE)}
_CLONE, _EXPAND = (internals.node_types([name]) for name in ("CloneBackward0", "ExpandBackward0"))
_RESHAPES = internals.node_types(["ViewBackward0", "UnsafeViewBackward0"])
_COPYING, _CAST = _CLONE | _RESHAPES, internals.node_types(["ToCopyBackward0"])
_REPEAT = internals.node_types(["RepeatBackward0"])
_RELU: dict[str, Any] = {"min_val": 0, "max_val": torch.inf, "negative_slope": 0.0}
_PRIVATE = "result1", "result2"  # a norm's statistics and dropout's mask, which only the node has

_Edge = tuple[int, int]
"""A node's sequence number, and the number of its op's output."""


class _NotDerivable(Exception):
    pass


def _copy_of(tensor: Any, most: int, copies: list[Tensor]) -> Tensor:
    is_plain = (type(tensor) is nn.Parameter or type(tensor) is Tensor) and tensor.layout is torch.strided
    if not (
        is_plain
        and not tensor.is_nested
        and tensor.nbytes <= most * tensor.itemsize
        and tensor.untyped_storage().nbytes()
    ):
        raise _NotDerivable
    copies += (tensor.data.clone(),)
    return copies[-1]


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


def _lines_of(node: Any, x: Any) -> Tensor:
    if type(x) is not Activation or x.tensor is None:
        raise _NotDerivable
    if x.lines is None:
        kind: type = type(node)
        training = _training_reader(kind)
        deviation, epsilon, slots = _statistics_of(kind, training is None or training(node))
        tensors: tuple[Tensor | None, ...] = ()
        for read in slots:
            tensors += (saved.tensor if type(saved := read(node).data) in (Handle, Activation) else None,)
        statistics, means, weight = tensors
        bias = _bias_behind(edge := node.next_functions[-1][0])
        is_plain = weight is None or type(weight) is nn.Parameter or internals.is_plain(weight)
        is_known = edge is None if weight is None else bias is not None and is_plain
        if statistics is None or means is None or not is_known:
            raise _NotDerivable
        spread = deviation.known, statistics, epsilon(node) if epsilon else 0.0
        x.lines = norm_lines(
            x.device.engine, x.tensor, deviation.over == "plane", spread, means, weight, bias
        )
        if x.lines is None:
            raise _NotDerivable
        x.uncounted = x.lines.nbytes
    return x.lines


def _repeats_in(base: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """If the tensor is a copy of an expanded one, that one's shape before and after."""
    node: Any = base.grad_fn
    while type(node) in _RESHAPES:
        node = node.next_functions[0][0]
    if type(node) not in _CLONE or type(node := node.next_functions[0][0]) not in _EXPAND:
        return None
    after, before = (
        tuple(internals.input_metadata(node)[0].shape),
        internals.saved_argument(node, "self_sym_sizes"),
    )
    before = (1,) * (len(after) - len(before)) + before
    return (before, after) if before != after and base.is_contiguous() else None


class FormulaReader:
    """Serves one forward pass, whose saves alone may be origins."""

    def __init__(self, token: object) -> None:
        self._token = token
        self._saved: dict[_Edge, ref[Activation]] = {}  # by the edge of their tensor
        self._widened: dict[
            _Edge, ref[Activation]
        ] = {}  # by that of the tensor that they are a wider cast of
        # Of the term that is being read: its nodes' names, its saves and its copies, and the size of a copy.
        self._ops: list[str] = []
        self._origins: list[Activation] = []
        self._copies: list[Tensor] = []
        self._most, self._has_offers = 0, False

    def offer(self, handle: Activation, tensor: Tensor) -> None:
        """Makes a save known as an operand of ops that do not save it themselves."""
        if (node := tensor.grad_fn) is None:
            return
        self._saved[internals.sequence_number(node), tensor.output_nr] = ref(handle)
        if type(node) in _CAST and tensor.dtype is torch.float32:
            parent, output = node.next_functions[0]
            if parent is not None and internals.input_metadata(parent)[output].dtype.itemsize == 2:
                self._widened[internals.sequence_number(parent), output] = ref(handle)

    def read(self, base: Tensor, checked: Formula | None) -> Provenance | None:
        """`base` is no view. `checked` is the formula that a traced pass has checked in this place."""
        node, layout = base.grad_fn, (base.shape, base.stride(), base.dtype)
        if node is None:
            return None
        if type(node) in _COPYING and (repeats := _repeats_in(base)) is not None:
            formula = Formula((), internals.version(base))
            repeating: Term = recomputed.repeated, [], {"size": repeats[1]}
            return Provenance(formula, formula == checked, repeating, [], layout, 0, repeats[0])
        self._ops, self._origins, self._copies = [], [], []
        ops, origins, copies = self._ops, self._origins, self._copies
        self._most, self._has_offers = base.nbytes // base.itemsize // BROADCAST, False
        try:
            term = self._narrowed(node, base) if self._widened else None
            if term is None and base.output_nr:
                return None
            term = term or self._term(node)
        except (_NotDerivable, RuntimeError):  # the latter if backward has been through a node and freed it
            return None
        finally:
            self._origins, self._copies = [], []
        clamp: tuple[float, ...] = ()
        leak = 0.0
        if DERIVABLE[ops[0]].kind == "clamp":
            given = _RELU | term[2]
            clamp, leak = (given["min_val"], given["max_val"]), given["negative_slope"]
        fields = (*ops,), internals.version(base), clamp, leak, self._has_offers
        is_checked, nbytes = fields == checked, 0
        for copy in copies:
            nbytes += copy.nbytes
        return Provenance(
            checked if is_checked and checked else Formula(*fields), is_checked, term, origins, layout, nbytes
        )

    def _narrowed(self, node: Any, base: Tensor) -> Term | None:
        """The tensor as the cast back of its own wider cast, if that has been saved."""
        edge = internals.sequence_number(node), base.output_nr
        if edge not in self._widened or (wide := self._widened[edge]()) is None or wide.tensor is None:
            return None
        self._ops += ("ToCopyBackward0",)
        self._origins += (wide,)
        self._has_offers = True
        return Tensor.to, [wide], {"dtype": base.dtype}

    def _behind(self, node: Any, index: int, may_be_saved: bool) -> Activation | Term:
        parent, output = node.next_functions[index]
        if not may_be_saved and type(parent) in _RESHAPES:  # instance norm returns a view of a batch norm
            parent, output = parent.next_functions[0]
        edge = parent is not None and may_be_saved and (internals.sequence_number(parent), output)
        if edge in self._saved and (saved := self._saved[edge]()) and saved.tensor is not None:  # type: ignore[index]
            self._origins += (saved,)
            self._has_offers = True
            return saved
        if output:
            raise _NotDerivable
        return self._term(parent)

    def _term(self, node: Any) -> Term:
        while type(node) in _CLONE:
            node = node.next_functions[0][0]
        if self._ops[_MOST_OPS - 1 :] or type(node) not in _READERS:
            raise _NotDerivable
        op, kind, function, slots, argument_readers = _READERS[type(node)]
        self._ops += (op,)
        operands: list[Any] = []
        for index, (name, read) in enumerate(slots):
            saved = None if read is None else read(node).data
            if type(saved) is Activation and saved.tensor is not None and saved.token is self._token:
                self._origins += (saved,)
            elif type(saved) is Handle and internals.version(saved.tensor) == saved.version:  # type: ignore[arg-type]
                saved = saved.tensor if name in _PRIVATE else _copy_of(saved.tensor, self._most, self._copies)
            elif type(saved) is Tensor and saved.is_cpu and not saved.ndim:
                saved = saved.item()  # a Python number, which no hook sees
            elif saved is not None:
                raise _NotDerivable
            elif name == PARAMETER:
                saved = _copy_of(internals.leaf_of(node.next_functions[index][0]), self._most, self._copies)
            elif not (index and kind == "row norm"):  # which may lack a weight or a bias
                saved = self._behind(node, index, kind != "clamp")
            operands += (saved,)
        if kind == "channel norm":
            operands += (_lines_of(node, operands[0]),)
        arguments = {}
        for name, read in argument_readers:
            arguments[name] = read(node)
        return function, operands, arguments


def evaluate(
    term: Term, hand_over: Callable[[Tensor], Tensor] | None, perturbation: Perturbation | None
) -> Tensor:
    """From the origins as they are now, which is exact until they have been encoded."""
    function, operands, arguments = term
    values: list[Any] = []
    for operand in operands:
        if type(operand) is Activation:
            is_stored = operand.tensor is None
            operand = operand.stored.load(operand.restore, perturbation) if is_stored else operand.unpack()
        elif type(operand) is tuple:
            operand = evaluate(operand, hand_over, perturbation)
        elif hand_over and type(operand) is Tensor:
            operand = hand_over(operand)
        values += (operand,)
    return function(*values, **arguments)
