"""Keeps a few plans, for models whose steps differ: alternating inputs, skipped layers, routed experts."""

from collections.abc import Collection
from threading import Lock

from comet.planning.plan import Plan

MOST_PLANS = 8

# When a tensor's last use moves earlier, no guard fails. Tracing again now and then finds that.
MOST_REPLAYS = 256


class PlanCache:
    def __init__(self) -> None:
        self.traced = self.replayed = 0  # forward passes
        self._replays: dict[Plan, int] = {}  # the most recently used plan is last
        self._lock = Lock()

    @property
    def plans(self) -> list[Plan]:
        """The most recently used first."""
        with self._lock:
            return list(reversed(self._replays))

    def find(self, number: int = 0, prefix: int = 0, tried: Collection[Plan] = ()) -> Plan | None:
        """A plan whose step at `number` follows this prefix."""
        fitting = (
            plan for plan in self.plans if number < len(plan.steps) and plan.steps[number].prefix == prefix
        )
        return next((plan for plan in fitting if plan not in tried), None)

    def add(self, plan: Plan) -> None:
        """It replaces any plan with the same steps."""
        with self._lock:
            self.traced += 1
            others = [
                item for item in self._replays.items() if item[0].steps[-1].prefix != plan.steps[-1].prefix
            ]
            self._replays = dict([*others, (plan, 0)][-MOST_PLANS:])

    def turn_of(self, plan: Plan) -> int:
        """The derivation that its next replay checks. Each round begins one later, so that the turns cannot
        keep in step with an edit that comes and goes.
        """
        replays, count = self._replays.get(plan, 0), max(plan.derivations, 1)
        return (replays + replays // count) % count

    def clear(self) -> None:
        with self._lock:
            self._replays = {}

    def record_replay(self, plan: Plan, is_outdated: bool) -> None:
        with self._lock:
            self.replayed += 1
            replays = self._replays.pop(plan, MOST_REPLAYS) + 1
            if replays < MOST_REPLAYS and not is_outdated:
                self._replays[plan] = replays
