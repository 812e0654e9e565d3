"""GACT (Liu et al., ICML 2022)."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from comet.measure.curves import Array
from comet.measure.findings import Findings
from comet.policies import tuning
from comet.policies.allocator import allocate
from comet.policies.base import positive
from comet.policies.estimates import Average, Tuned
from comet.policies.probing import ProbingPolicy

_WEIGHTS = np.array([1.0, 0.3, 0.0])  # of the parts of a noise
_VARIANCE_SHARE = 0.1


class GACT(ProbingPolicy):
    """The least gradient noise that an average of `bits` for each lossy value allows, by probes alone.

    It warns when that noise passes a tenth of the gradient's own variance between batches. `probes` and
    `repeatable` are as for GradientNoise.
    """

    _advice = "Give GACT more bits"

    def __init__(self, bits: float = 4, *, probes: bool = True, repeatable: Iterable[type] = ()) -> None:
        self._bits = positive("bits", bits)
        super().__init__(probes, repeatable, closed_forms=False, level=tuning.USUAL_LEVEL)
        self._direction: Array | None = None
        self._variance = Average()  # between batches, over ‖g‖²
        self._warned = False

    def _allocate(self, tuned: Tuned, findings: Findings) -> None:
        lossy = [(site, estimate) for site, estimate in tuned if estimate.multiple]
        if not lossy:
            return
        values = sum(site.values for site, _ in lossy)
        cancellation = self._learned.cancellation
        assumed = self._level * cancellation.tightening_at_unit
        sensitivities = [
            e.onward.value @ _WEIGHTS if e.modelled else assumed * site.values / values / e.error(site.start)
            for site, e in lossy
        ]
        noise = np.array(sensitivities)[:, np.newaxis] * np.array(
            [estimate.curve.error for _, estimate in lossy]
        )
        bits = np.array([estimate.bits(site) for site, estimate in lossy])
        for (_, estimate), pick in zip(lossy, allocate(noise, bits, self._bits * values), strict=True):
            estimate.multiple = float(estimate.multiples[pick])
        self._compare_with_variance(findings)

    def _compare_with_variance(self, findings: Findings) -> None:
        """Directions are compared, since a loss scale may change between the two steps."""
        if findings.direction is None or not findings.direction.any():
            return
        earlier, self._direction = self._direction, findings.direction / np.linalg.norm(findings.direction)
        if earlier is not None:
            self._variance.add(1 - float(earlier @ self._direction))
        as_compressed = [replace(site, waiting_bytes=None) for site in findings.sites.values()]
        estimate, variance = self.noise(as_compressed, None), self._variance.value[0]
        is_known = self._learned.checks.gain.count >= tuning.CHECK_STEPS
        noise = estimate.whole if estimate and is_known else 0.0
        if noise > _VARIANCE_SHARE * variance and not self._warned:
            self._warned = True
            warnings.warn(
                f"comet: at {self._bits:g} bits the compression's noise ({noise:.2g} of ‖g‖²) is "
                f"over a tenth of the gradient's own variance ({variance:.2g}), which may slow convergence. "
                "Give GACT more bits.",
                stacklevel=1,
            )

    def __repr__(self) -> str:
        return f"GACT(bits={self._bits:g})"
