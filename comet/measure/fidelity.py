"""Checks that a probe's baseline brings each consumer the gradient that the user's own pass brings it.

An error in a saved tensor is multiplied by that gradient, so a probe with another one measures another noise.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet.internals import dtensor
from comet.measure.graph import reads_sites
from comet.measure.sketch import Blanks, is_measurable

_SAMPLE, _SUMS = 2048, 16
_STRIDE = 2_654_435_761  # a prime, whose multiples meet every row and channel of any tensor
_MOST_MISSED = 0.01  # of the gradient's square at one node, which is far above bfloat16's rounding


class Fidelity:
    """A fingerprint is a few sums of scattered values. It is linear, so it adds up over the segments through
    a node.
    """

    def __init__(self) -> None:
        self._expected: dict[Node, Tensor | None] = {}  # None until the baseline brings the node a gradient
        self._differs: dict[torch.device, Tensor] = {}
        self._blanks = Blanks()
        self._places: dict[tuple[int, torch.device], Tensor] = {}  # by a gradient's size

    def _sums(self, gradients: Mapping[int, Tensor]) -> Iterator[Tensor]:
        for gradient in map(dtensor.local, gradients.values()):
            if is_measurable(gradient) and (size := gradient.numel()):
                if (key := (size, gradient.device)) not in self._places:
                    self._places[key] = torch.arange(_SAMPLE, device=key[1]).mul_(_STRIDE).remainder_(size)
                yield gradient.detach().take(self._places[key]).view(_SUMS, -1).sum(1, dtype=torch.float64)

    def expect(self, nodes: Iterable[Node]) -> None:
        """Takes the nodes of a segment that the baseline is about to run."""
        for node in filter(reads_sites, nodes):
            self._expected.setdefault(node, None)

    def add(self, node: Node, gradients: Mapping[int, Tensor]) -> None:
        for sums in self._sums(gradients) if node in self._expected else ():
            if (total := self._expected[node]) is None:
                total = self._expected[node] = self._blanks.like(sums)
            total += sums.to(total.device)

    def compare(self, node: Node, gradients: Mapping[int, Tensor]) -> None:
        """Takes what the user's pass brings, and waits for no device."""
        if node not in self._expected:
            return
        expected = self._expected.pop(node)
        if not (parts := list(self._sums(gradients))):
            return
        found = torch.stack([part.to(parts[0].device) for part in parts]).sum(0)
        missed = found if expected is None else found - expected
        differs = missed.square().sum() > _MOST_MISSED * found.square().sum()
        self._differs.setdefault(found.device, differs).logical_or_(differs)

    def close(self) -> None:
        self._expected, self._blanks, self._places = {}, Blanks(), {}

    @property
    def has_strayed(self) -> bool:
        return any(map(bool, self._differs.values()))
