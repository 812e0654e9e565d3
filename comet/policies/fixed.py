"""The user's own bound."""

import math

from comet.codec.bounds import checked_number
from comet.planning.sites import Choice, Scope, Site
from comet.policies.base import Policy


class FixedBound(Policy):
    """One bound for every saved tensor that may be lossy: `abs_error`, or `rel_error` of the tensor's range.

    The rules still apply: gates stay exact, and a formula that is not linear may get a tighter bound.
    """

    derives = Scope.REPEATS

    def __init__(self, *, abs_error: float | None = None, rel_error: float | None = None) -> None:
        if (abs_error is None) == (rel_error is None):
            raise ValueError("give exactly one of abs_error and rel_error")
        if abs_error is not None:
            self._choice = Choice(math.inf, abs_error=checked_number("abs_error", abs_error))
        else:
            self._choice = Choice(math.inf, rel_error=checked_number("rel_error", rel_error))

    def choose(self, site: Site) -> Choice:
        lossy = site.known and (self._choice.abs_error or self._choice.rel_error)
        return self._choice if lossy else Choice(0)

    def __repr__(self) -> str:
        name = "abs_error" if self._choice.rel_error is None else "rel_error"
        return f"FixedBound({name}={getattr(self._choice, name)})"
