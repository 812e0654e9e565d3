"""All that an adaptive policy has learned, and so all that a resumed run needs."""

from dataclasses import dataclass, field

import numpy as np

from comet.measure.findings import NOISE_PARTS
from comet.planning.sites import layer_of
from comet.policies.cancellation import Cancellation
from comet.policies.estimates import Average, Estimate
from comet.policies.phases import Measuring, Phase


def kin_of(name: str, cap: float, is_source: bool) -> str:
    """Shared by the sites of one op in repeated layers or experts, and in the turns of a loop."""
    module, _, op = name.rpartition("#")[0].rpartition(":")
    return f"{layer_of(module)}:{op}/{cap}/{is_source}"


@dataclass
class Checks:
    """What the probes of all sites together have shown."""

    # Their noise over the sites'.
    gain: Average = field(default_factory=lambda: Average(np.ones(NOISE_PARTS)))
    first_gain: float = 1.0  # of the whole gradient, when the policy settled
    surprise: float = 1.0  # the latest one's noise, over what was expected
    concentration: float = 0.0  # of their noise in few tensors, on average
    biased: int = 0  # of those that drew twice, in a row


@dataclass
class Reach:
    """How probes can run on this model."""

    is_reproduced: bool = False  # their baseline gave the user's own gradient, which now serves in its place
    is_stepwise: bool = False  # it did not, so they start afresh from the user's gradient at every node
    obstacle: str = ""  # why they cannot run
    opaque: str = ""  # what they step over


@dataclass
class Parameters:
    """What probes have shown of single parameters, by their names."""

    is_rounding: dict[str, bool] = field(default_factory=dict)  # whether its gradient is, without comet too
    # Of the whole gradient's square, as a geometric mean.
    shares: dict[str, float] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)  # the checks' noise in it, over the sites'
    # For each role, its noise in the noisiest parameters over its noise in the whole gradient.
    profiles: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass
class Learned:
    phase: Phase = field(default_factory=lambda: Measuring(is_exact=True))
    measurements: int = 0
    failures: int = 0  # measured steps in a row that have shown nothing
    has_alarmed: bool = False
    is_migrated: bool = False  # from a state of version 1, and no round of probes has ended since
    estimates: dict[str, Estimate] = field(default_factory=dict)  # by the site's name
    trusted: set[str] = field(default_factory=set)  # the kin whose sites need not wait
    roles: set[str] = field(default_factory=set)  # that have been met, so that each begins only one round
    cancellation: Cancellation = field(default_factory=Cancellation)
    checks: Checks = field(default_factory=Checks)
    reach: Reach = field(default_factory=Reach)
    parameters: Parameters = field(default_factory=Parameters)
