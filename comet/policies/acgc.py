"""AC-GC (Evans and Aamodt, NeurIPS 2021)."""

from torch import Tensor

from comet.policies import tuning
from comet.policies.base import positive
from comet.policies.layerwise import LayerwisePolicy

_LONGEST_INTERVAL = 100  # steps


class ACGC(LayerwisePolicy):
    """Holds each layer's gradient error to `tolerance` times that gradient's squared norm.

    The gradient's second moment, and with it SGD's convergence bound, then grows by at most 1 + tolerance.
    """

    _passed_on_share = 0.25  # the tolerance is meant for all of a layer's error

    def __init__(self, tolerance: float = 0.1) -> None:
        super().__init__()
        self._level = positive("tolerance", tolerance)

    def _budget(self, parameter: Tensor) -> float:
        return self._level

    def _next_interval(self, interval: int, movement: float) -> int:
        return min(max(2 * interval, tuning.SHORTEST_INTERVAL), _LONGEST_INTERVAL)

    def __repr__(self) -> str:
        return f"ACGC(tolerance={self._level})"
