"""Relates backward passes to the forward passes that they go through, of which a pipeline has several in
flight.

A zero-bubble schedule also splits each backward pass. One call of `autograd.grad` gives the inputs' gradients
and keeps the graph, and later calls give the weights'. Together they are one step.
"""

from dataclasses import dataclass
from weakref import ref

from torch import nn

from comet import internals
from comet.capture.graph.nodes import nodes_behind
from comet.measure.step import MeasuredStep


@dataclass(eq=False)
class Graph:
    """What is known of the graph that one region has built."""

    measured: ref[MeasuredStep] | None = None
    awaits_weights: bool = False  # a pass has gone through it for its inputs' gradients alone
    paused: MeasuredStep | None = None  # which has measured that pass, and goes on with the weights' passes

    def is_measured_in(self, step: MeasuredStep | None) -> bool:
        return step is not None and self.measured is not None and self.measured() is step


def leaves_weights_for_later() -> bool:
    """Whether the running backward pass keeps its graph, and gives no parameter there a gradient."""
    if not internals.keeps_graph():
        return False
    behind = nodes_behind([internals.running_node()])
    accumulators = (node for node in behind if isinstance(internals.leaf_of(node), nn.Parameter))
    first = next(accumulators, None)
    return first is not None and not (
        internals.is_wanted(first) or any(map(internals.is_wanted, accumulators))
    )
