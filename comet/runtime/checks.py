"""Says when to compare a dropped tensor with what backward will compute in its place.

An edit through `.data` changes no version, so only a comparison finds one. Comparing every tensor in every
step would cost as much as dropping them saves.
"""

from collections.abc import Hashable


class SpotChecks:
    """A thorough pass checks every tensor. Any other checks those that are new, and one more in turn."""

    def __init__(self) -> None:
        self.has_trusted = False  # a check has been left out
        self._turns: dict[Hashable, int] = {}  # the pass in which each is next checked
        self._pass = self._last_turn = 0

    def begin_pass(self, is_thorough: bool) -> None:
        self._pass += 1
        if is_thorough:
            self.forget()

    def forget(self) -> None:
        self._turns, self._last_turn = {}, 0

    def is_due(self, key: Hashable, is_familiar: bool = True) -> bool:
        if self._turns.get(key, 0) > self._pass and is_familiar:
            self.has_trusted = True
            return False
        if self._turns.get(key, 0) <= self._pass:
            self._turns[key] = self._last_turn = max(self._last_turn, self._pass) + 1
        return True
