"""What the compressor asks of a policy. A policy sees sites and statistics, never bytes."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from comet.measure.findings import Findings, Request
from comet.measure.watch import KappaReading
from comet.planning.sites import Choice, Scope, Site

_STATE_VERSION = 2


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, and is {value}")
    return float(value)


@dataclass(frozen=True)
class Noise:
    """An estimate of ‖δ‖²/‖g‖²."""

    whole: float
    each: dict[str, float]  # by the parameter's name
    is_rough: bool  # it rests largely on assumptions


class Policy:
    """The base policy keeps every site at its rule's starting bound. A subclass overrides `choose`."""

    derives = Scope.ALL
    """Which tensors may be derived. Those have no bound of their own, so `choose` is not asked about them."""

    watches = False
    """Whether `observe` is given the cancellation in every step's gradient."""

    revision = 0
    """It changes whenever `choose` may give another answer. Until then the executor keeps the answers."""

    alarm = ""
    """A warning of too much noise in the latest step, which the compressor takes from here."""

    @property
    def is_measuring(self) -> bool:
        """Whether no bound is to be trusted yet, so that every choice `waits`."""
        return False

    def choose(self, site: Site) -> Choice:
        return Choice(site.start if site.known else 0)

    def request(self) -> Request | None:
        """What to measure in the step that begins, if anything."""
        return None

    def is_due(self) -> bool:
        """Whether the next step will be measured."""
        return False

    def calibration(self) -> range:
        """Starts over, and numbers the steps that it takes to settle."""
        return range(0)

    def doubt(self) -> None:
        """The gradient may be another than the bounds were chosen for."""

    def observe(self, reading: KappaReading) -> None:
        """Takes what the watch saw of a step, which may be the one before the latest."""

    def learn(self, sites: list[Site], findings: Findings | None) -> None:
        """Called at the end of every step."""

    def noise(self, sites: list[Site], kappa: float | None) -> Noise | None:
        """Of these sites at the multiples that they had. `kappa` is their step's, unless it is observed."""
        return None

    def notes(self) -> list[str]:
        """For the report."""
        return []

    def release(self) -> None:
        """Removes whatever the policy has added to the user's objects."""

    def state_dict(self) -> dict[str, Any]:
        """What the policy has learned, as plain numbers, strings, lists and dicts."""
        return {"policy": type(self).__name__, "version": _STATE_VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()` of the same kind of policy, so that a resumed run starts settled."""
        found = state.get("policy") if isinstance(state, Mapping) else None
        if found != type(self).__name__:
            raise ValueError(f"this is the state of {found or 'no policy'}, not of {type(self).__name__}")
        if state.get("version") not in (1, _STATE_VERSION):
            raise ValueError(f"the policy's state has version {state.get('version')}: upgrade cometz")
