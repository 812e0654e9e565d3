"""COMET (Jin et al., VLDB 2022). The formula, derived in docs/internals/method.md, is ours."""

from torch import Tensor
from torch.optim import Optimizer

from comet.measure.findings import Findings, Request
from comet.policies import tuning
from comet.policies.base import positive
from comet.policies.estimates import Tuned
from comet.policies.layerwise import LayerwisePolicy
from comet.policies.momentum import Momentum

_LONGEST_INTERVAL = 1000  # steps
_STILL = 0.15  # octaves, under which the bounds count as not moving


class COMET(LayerwisePolicy):
    """Holds the σ of each weight gradient's error to `share` of the layer's mean absolute momentum.

    The momentum is put on the scale of SGD's buffer at 0.9. For an optimizer without one, an average is kept.
    """

    _passed_on_share = 1.0  # the share is meant for the error of a layer's own input, and this is a guard

    def __init__(self, optimizer: Optimizer, share: float = 0.1) -> None:
        super().__init__()
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # a framework's wrapper
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"COMET takes the optimizer that trains the model, not {type(optimizer).__name__}"
            )
        self._share = positive("share", share)
        self._momentum = Momentum(optimizer)
        self._unmatched, self._level = False, tuning.USUAL_LEVEL

    def request(self) -> Request | None:
        self._momentum.watch()
        # The momentum is read one optimizer step ahead of the measurement that needs it.
        self._momentum.wanted |= self._wait <= 1
        return super().request()

    def _budget(self, parameter: Tensor) -> float | None:
        ratio = self._momentum.ratios.get(parameter)
        return None if ratio is None else self._share**2 * ratio

    def _take(self, tuned: Tuned, findings: Findings) -> bool:
        is_doubtful = super()._take(tuned, findings)
        layers = [parameter for form in findings.closed_forms.values() for parameter in form.layers]
        self._unmatched = bool(layers) and not any(parameter in self._momentum.ratios for parameter in layers)
        self._level = max([tuning.USUAL_LEVEL, *filter(None, map(self._budget, layers))])
        return is_doubtful

    def _next_interval(self, interval: int, movement: float) -> int:
        """More often while the bounds still move."""
        interval = interval // 2 if movement > _STILL or self._unmatched else 2 * interval
        return min(max(interval, tuning.SHORTEST_INTERVAL), _LONGEST_INTERVAL)

    def notes(self) -> list[str]:
        if not self._unmatched:
            return []
        return ["The optimizer has not stepped these parameters yet, so the starting bounds are in use."]

    def release(self) -> None:
        self._momentum.release()

    def __repr__(self) -> str:
        return f"COMET(share={self._share})"
