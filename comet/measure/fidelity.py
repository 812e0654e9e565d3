"""Checks that a probe's baseline brings each consumer the gradient that the user's own pass brings it.

An error in a saved tensor is multiplied by that gradient, so a probe with another one measures another noise.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import Node

from comet.codec.recipe import real_dtype
from comet.measure.graph import reads_sites
from comet.measure.sketch import is_measurable

_SAMPLE, _SUMS = 4096, 16
_STRIDE = 2_654_435_761  # a prime, whose multiples meet every row and channel of any tensor
_MOST_MISSED = 0.01  # of the gradient's square at one node, which is far above bfloat16's rounding


def _fingerprint(gradients: Mapping[int, Tensor]) -> Tensor | None:
    """A few sums of scattered values. They are linear, so they add up over the stretches through a node."""
    total = None
    for gradient in gradients.values():
        if is_measurable(gradient) and gradient.numel():
            places = torch.arange(_SAMPLE, device=gradient.device) * _STRIDE % gradient.numel()
            sums = gradient.detach().take(places).view(_SUMS, -1).sum(1, dtype=real_dtype(gradient.dtype))
            total = sums if total is None else total + sums.to(total)
    return total


class Fidelity:
    def __init__(self) -> None:
        self._expected: dict[Node, Tensor | None] = {}  # None until the baseline brings the node a gradient
        self._differs: dict[torch.device, Tensor] = {}

    def expect(self, nodes: Iterable[Node]) -> None:
        """Takes the nodes of a stretch that the baseline is about to run."""
        for node in filter(reads_sites, nodes):
            self._expected.setdefault(node, None)

    def add(self, node: Node, gradients: Mapping[int, Tensor]) -> None:
        if node in self._expected and (found := _fingerprint(gradients)) is not None:
            earlier = self._expected[node]
            self._expected[node] = found if earlier is None else earlier + found

    def compare(self, node: Node, gradients: Mapping[int, Tensor]) -> None:
        """Takes what the user's pass brings, and waits for no device."""
        if node not in self._expected:
            return
        expected = self._expected.pop(node)
        if (found := _fingerprint(gradients)) is not None:
            missed = found if expected is None else found - expected
            differs = missed.double().square().sum() > _MOST_MISSED * found.double().square().sum()
            self._differs[found.device] = differs | self._differs.get(found.device, differs)

    def close(self) -> None:
        self._expected = {}

    @property
    def has_strayed(self) -> bool:
        return any(map(bool, self._differs.values()))
