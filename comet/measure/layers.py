"""The layers that the watch looks at, and how it sees their inputs and gradients.

A module that is a single layer gets a forward hook, which costs little and also sees into checkpointed
regions. A model without such a module has its matrices searched for in autograd's graph.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized
from torch.utils.hooks import RemovableHandle

from comet import internals
from comet.capture.graph.tied import tied_weights
from comet.capture.handle import Handle
from comet.internals import Gradients, dtensor, dynamo, nn_module
from comet.measure.closed_forms import length
from comet.measure.graph import edges_of, is_view_of_parameter
from comet.rules.ops import MATRIX_PRODUCTS
from comet.runtime.casts import CastAgain

T = TypeVar("T")

_LAYERS = 6  # that are watched at most, since each costs three reductions in every step
_NO_LAYERS = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.LayerNorm,
    nn.RNNBase,
    nn.MultiheadAttention,
    ParametrizationList,
)
_INPUT_SLOTS = "input", "self", "mat1", "mat2", "other", "tensors"

Weight = tuple[nn.Module, str]
"""The module that holds it, and its name there. FSDP puts other tensors in that place."""


def candidates(module: nn.Module, is_compiled: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Each with whether it lies within a compiled block."""
    if not isinstance(module, _NO_LAYERS):
        yield module, is_compiled
        for child in module.children():
            is_block = (
                dynamo.compiled_original(child) is not None or nn_module.call_override(child) is not None
            )
            yield from candidates(child, is_compiled or is_block)


def _is_trained_matrix(parameter: Tensor) -> bool:
    return parameter.requires_grad and not is_lazy(parameter) and len(nn_module.gathered_shape(parameter)) > 1


def trained_matrices(module: nn.Module) -> list[Weight]:
    """Its own, the largest first. Those of a parametrization such as weight_norm count as the module's."""
    owners = [module, *(module.parametrizations.values() if is_parametrized(module) else ())]  # type: ignore[operator,union-attr]
    own = [(p, owner, name) for owner in owners for name, p in owner.named_parameters(recurse=False)]
    matrices = [each for each in own if _is_trained_matrix(each[0])]
    return [
        (owner, name)
        for _, owner, name in sorted(matrices, key=lambda each: -nn_module.gathered_shape(each[0]).numel())
    ]


def _spread(found: Sequence[T]) -> Sequence[T]:
    """Over the depth. Every other one is moved on by one, since layers come in pairs, as LoRA's do."""
    if len(found) <= _LAYERS:
        return found
    return [found[(2 * i + 1) * (len(found) - 1) // (2 * _LAYERS) + i % 2] for i in range(_LAYERS)]


def chosen_modules(model: nn.Module, active: Collection[str]) -> dict[nn.Module, Weight]:
    """Those that are a single layer, and if possible among the `active` ones."""
    names, tied = {module: name for name, module in model.named_modules()}, tied_weights(model)
    found = []
    for module, _ in candidates(model):
        matrices = trained_matrices(module)
        is_single = len(matrices) == 1 and next(module.children(), None) is None
        if matrices and (is_single or is_parametrized(module)):
            owner, name = matrices[0]
            if id(nn_module.own_parameters(owner)[name]) not in tied:
                found.append((module, matrices[0]))
    return dict(_spread([each for each in found if names[each[0]] in active] or found))


def matrix_uses(nodes: Iterable[Node]) -> list[tuple[Node, Tensor]]:
    """The nodes that give a trained matrix its gradient, each with that matrix.

    Gradients cancel in the sum over the batch. So if a weight is computed from parameters alone, as by a mask
    or a scale, their use is the product that takes that weight.
    """
    computed: dict[Node, list[Tensor]] = {}  # with the matrices that each is computed from
    uses: list[tuple[Node, Tensor]] = []
    indirect: list[tuple[Node, Tensor]] = []
    for node in sorted(filterfalse(is_view_of_parameter, nodes), key=internals.sequence_number):
        edges = edges_of(node)
        own = [e.parameter for e in edges if e.parameter is not None and e.parameter.ndim > 1]
        earlier = list(dict.fromkeys(matrix for e in edges for matrix in computed.get(e.parent, ())))
        uses += [(node, matrix) for matrix in own]
        if _is_layer(node, len(own)):
            indirect += [(node, matrix) for matrix in earlier if not own]  # or else those make its input
        elif "Embedding" not in node.name() and all(
            e.parameter is not None or e.parent in computed for e in edges
        ):
            computed[node] = own + earlier
    found = {matrix for _, matrix in indirect}
    return [(node, matrix) for node, matrix in uses if not (node in computed and matrix in found)] + indirect


def _is_layer(node: Node, matrices: int) -> bool:
    """A product of two trained `matrices` gives a weight, and so does a Function that saves no input."""
    if internals.function_of(node) is not None:
        return _input_of(node) is not None
    return type(node).__name__ in MATRIX_PRODUCTS and matrices < 2


def chosen_matrices(uses: list[tuple[Node, Tensor]]) -> Sequence[Tensor]:
    """If possible among those whose input can be seen."""
    ordered = sorted(uses, key=lambda use: internals.sequence_number(use[0]))
    matrices = [matrix for node, matrix in ordered if _input_of(node)] or [matrix for _, matrix in ordered]
    return _spread(list(dict.fromkeys(matrices)))


def _input_of(node: Node) -> Handle | None:
    for slot in filter(internals.slots_of(type(node)).__contains__, _INPUT_SLOTS):
        for saved in internals.saved_in(node, slot):
            if not isinstance(saved, Handle):
                continue
            is_cast = saved.tensor is None and isinstance(saved.stored, CastAgain)
            if not is_cast and (saved.tensor is None or not internals.is_parameter(saved.tensor)):
                return saved
    return None


def _nothing(*arguments: object) -> None:
    return None


class WatchedLayer:
    """It is the forward hook of its module, if it has one."""

    def __init__(self, weight: Weight | None, is_compiled: bool = False) -> None:
        self.is_compiled = is_compiled  # so an op of its graph shows it, and a hook would recompile that
        self.terms: list[tuple[float, Tensor, Tensor]] = []  # of each call: a factor, ‖x‖ and ‖dy‖
        self.gradient: Tensor | None = None  # its length, or while it comes in parts, their sum
        self.before: Tensor | None = None  # the length of `.grad`, if there was one
        self.after: Tensor | None = None
        self.peak = 0.0  # of its own κ in recent steps
        self.is_retired = False  # no longer watched, though a live graph may still lead to it
        self.replays = 0  # calls that a reentrant checkpoint will make again in backward
        self._weight = weight
        self._hooks: list[RemovableHandle] = []  # one, unless threads have raced for it

    def __reduce__(self) -> Any:
        return partial, (_nothing,)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
        if not torch.compiler.is_compiling():
            x = args[0] if args else next(iter(kwargs.values()), None)
            self._see_call(self.weight, x, y)

    @property
    def weight(self) -> Tensor | None:
        assert self._weight is not None
        owner, name = self._weight
        own = nn_module.own_parameters(owner)  # a scripted module's has no `get`
        return own[name] if name in own else None  # noqa: SIM401

    @internals.never_compiled
    def _see_call(self, weight: Any, x: Any, y: Any) -> None:
        if not torch.is_grad_enabled():
            self.replays += 1
            return
        x = dtensor.local(x)
        if type(x) is not Tensor or not (isinstance(y, Tensor) and isinstance(weight, Tensor)):
            return
        if not (weight.requires_grad and x.is_floating_point() and x.numel() and y.ndim and y.numel()):
            return
        base = internals.viewed(y)  # a view loses its node if it is changed in place
        output = y if base is None or base.numel() != y.numel() else base
        if output.grad_fn is None or not (
            internals.is_plain(x) and internals.is_plain(dtensor.local(weight))
        ):
            return
        with internals.without_dispatch_modes():  # selective checkpointing counts a region's ops
            size = length(x)
        hook = partial(self._see_dy, weight, _fan_in(weight, y) / x.numel(), size, output.output_nr)
        output.grad_fn.register_prehook(hook)

    def _see_dy(self, weight: Tensor, factor: float, size: Tensor, index: int, gradients: Gradients) -> None:
        if not torch.compiler.is_compiling() and _is_real(dy := gradients[index]) and weight.requires_grad:
            self.see(weight, factor, size, dy)

    def see_node(self, weight: Tensor, gradients: Gradients) -> None:
        """The prehook of a node that uses the weight. If a product's input cannot be seen, as within a
        checkpoint, its values count as 1. Any other input counts as a unit vector, as an embedding's is.
        """
        if torch.compiler.is_compiling() or not internals.is_running_a_node():
            return
        if (dy := next(filter(_is_real, gradients), None)) is None or not (dy.ndim and dy.numel()):
            return
        handle = _input_of(node := internals.running_node())
        if handle is not None and _is_real(x := handle.unpack()) and x.numel():
            self.see(weight, _fan_in(weight, dy) / x.numel(), length(x), dy)
        else:
            factor = _fan_in(weight, dy) if type(node).__name__ in MATRIX_PRODUCTS else 1.0
            self.see(weight, factor, length(dy.new_ones(1)), dy)

    def see(self, weight: Tensor, factor: float, size: Tensor, dy: Tensor) -> None:
        if self.is_retired:
            return
        self.terms.append((factor, size, length(dy)))
        if not self._hooks:
            self._hooks.append(
                nn_module.register_first_hook(weight, partial(self._see_weight_gradient, weight))
            )

    def _see_weight_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        if torch.compiler.is_compiling() or not _is_real(gradient := dtensor.local(gradient)):
            return
        if weight.is_leaf and (earlier := dtensor.local(weight.grad)) is not None and _is_real(earlier):
            self.before = length(earlier) if self.gradient is None else self.before
            self.after = None if self.before is None else length(earlier, plus=gradient)
        if self.replays < 2:
            self.gradient = length(gradient)
        else:  # each reentrant region delivers its own part
            self.gradient = gradient.detach().clone() if self.gradient is None else self.gradient + gradient

    def clear(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.terms, self.gradient, self.before, self.after = [], None, None, None


def _is_real(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return (
        gradient is not None and internals.is_final(dtensor.local(gradient)) and gradient.is_floating_point()
    )


def _fan_in(weight: Tensor, y: Tensor) -> float:
    shape = nn_module.gathered_shape(dtensor.local(weight))
    y = dtensor.local(y) if dtensor.is_dtensor(y) else y  # nothing need wait for a collective yet
    return shape.numel() / y.shape[-1 if len(shape) == 2 or y.ndim < 2 else 1]
