"""Finds the nodes that have saved a pass's tensors, since a pack hook is not told which op calls it.

The `grad_fn` of later saves and of the pass's results leads to those nodes. The first time that a run of
saves occurs, the walk searches the graph, and notes the routes to the nodes that mattered. After that it
replays the routes. Either way the same facts are then read from this step's own nodes, so a route that has
become wrong can only fail to find a save, and then the walk searches again (invariant 6).
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch.autograd.graph import Node

from comet import internals
from comet.capture.graph.consumers import ConsumerReader, Slot, slots_of
from comet.capture.graph.hazards import FOLLOWERS, LOGARITHM_NODES, HazardSearch
from comet.capture.graph.tied import TRANSPOSES, RepeatedWeights

_MOST_KNOWN = 4096  # runs of saves. A model of a hundred layers has a few hundred


class Route(NamedTuple):
    start: int  # the index of a root; or ~i, for the end of route i
    edges: tuple[int, ...]  # indices into `next_functions`
    op: type
    slots: list[Slot]  # those to read there


class Replay(NamedTuple):
    """What a search has found out about one run of saves."""

    routes: list[Route]
    still_sought: int  # the saves whose nodes were not yet within reach
    derivable: list[int]  # the indices in the run of the saves that had a formula, which the recorder adds


Replays = dict[Hashable, Replay]
"""Of one compressor, by what identifies a run of saves."""


def _is_unfinished(node: Node, number: int, end: int) -> bool:
    """Whether it may be the node of the op that is saving. A view whose base was changed in place gets its
    new node just after that of the op which reads it.
    """
    parents = (parent for parent, _ in node.next_functions if parent is not None)
    return number == end - 1 or end - 1 in map(internals.sequence_number, parents)


class GraphWalk:
    """Serves one forward pass."""

    def __init__(
        self,
        first_node: int,
        known: Replays,
        reader: ConsumerReader,
        hazards: HazardSearch,
        is_thorough: bool,
    ) -> None:
        """`first_node` is the sequence number from which autograd's nodes belong to this pass."""
        self.first_node = self.next_node = first_node
        self.has_searched = False
        self.prehook: Callable[[internals.Gradients], None] | None = None  # for every node that is searched
        self._known, self._reader, self._hazards, self._is_thorough = known, reader, hazards, is_thorough
        self._walked: set[tuple[int, type]] = set()
        self._repeated = RepeatedWeights()

    def read(self, run: Hashable, roots: Sequence[Node | None], is_saving: bool) -> tuple[Replay, bool]:
        """Reads the new nodes behind the `roots`, and also returns whether that took a search. While an op
        `is_saving`, its own node has more to come.
        """
        earlier = self.next_node
        if internals.backward_id() == -1:  # each thread numbers its own nodes, and a GPU's backward has one
            self.next_node = internals.next_sequence_number()
        key, sought = (run, len(roots), self.next_node - earlier), self._reader.sought
        # No route leads through the inside of a checkpointed region, which may change from step to step.
        if self._is_thorough or self._hazards.has_regions:
            return Replay(self._search(roots, is_saving), 0, []), True
        known = self._known.get(key)
        if known is not None and self._follow(known.routes, roots) and len(sought) <= known.still_sought:
            return known, False
        found = Replay(self._search(roots, is_saving), len(sought), [])
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        if known is None:
            self._known[key] = found
        else:  # it lacks the routes that could be followed, so the next pass searches for them all
            self._known.pop(key, None)
        return found, True

    def _follow(self, routes: Sequence[Route], roots: Sequence[Node | None]) -> bool:
        """Whether every route has led to the kind of node that it did before."""
        ends: list[Node] = []
        for start, edges, op, slots in routes:
            node: Any = roots[start] if start >= 0 else ends[~start]
            try:
                for edge in edges:
                    node = node.next_functions[edge][0]
            except (AttributeError, IndexError):  # the way ends early
                return False
            kind: type = type(node)
            if kind is not op:
                return False
            self._reader.read(node, slots)
            if op in FOLLOWERS:
                self._hazards.see_follower(node)
            elif op in LOGARITHM_NODES:
                self._hazards.see_logarithm(node)
            ends.append(node)
        return True

    def _search(self, roots: Sequence[Node | None], is_saving: bool) -> list[Route]:
        self.has_searched = True
        routes: list[Route] = []
        transposes: list[Node] = []
        queue: list[tuple[Node | None, int, tuple[int, ...]]] = [
            (root, n, ()) for n, root in enumerate(roots)
        ]
        for node, start, edges in queue:
            kind: type = type(node)
            if node is None or kind is internals.ACCUMULATE_GRAD:
                continue
            number = internals.sequence_number(node)
            if number < self.first_node or (number, kind) in self._walked:
                continue
            is_unfinished = (
                is_saving and number >= self.next_node - 2 and _is_unfinished(node, number, self.next_node)
            )
            if not is_unfinished and (slots := self._visit(node, number)) is not None:
                routes.append(Route(start, edges, kind, slots))
                start, edges = -len(routes), ()
            if kind in TRANSPOSES:
                transposes.append(node)
            queue += [(parent, start, (*edges, edge)) for edge, (parent, _) in enumerate(node.next_functions)]
        self._repeated.see(transposes)
        return routes

    def _visit(self, node: Node, number: int) -> list[Slot] | None:
        """Returns the slots that a replay must read, or None if it can pass the node by."""
        kind: type = type(node)
        self._walked.add((number, kind))
        self._hazards.see(node, number)
        if self.prehook is not None:
            node.register_prehook(self.prehook)
        slots = self._reader.read(node, slots_of(kind))
        is_follower = kind in FOLLOWERS and self._hazards.see_follower(node)
        return slots if slots or is_follower or kind in LOGARITHM_NODES else None
