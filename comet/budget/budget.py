"""`budget=`: decides as each step begins how much work it needs, and says if the budget is not met."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from comet.budget.gpu_memory import room_for
from comet.budget.ledger import Account, Ledger
from comet.offload.scheduler import Scheduler
from comet.planning.sites import UNCHARGED, Site
from comet.recompute.blocks import Block
from comet.recompute.recomputer import Recomputer
from comet.runtime.forward import Runtime
from comet.sizes import readable_bytes

_BACKWARD_COPIES = 4  # of the largest saved tensor, or recomputed block, that backward may hold at once
_LITTLE = 5  # times its input, up to which what a block saves may compress to less than that input does
_LEEWAY = 1.03  # on the least budget, since sizes vary from step to step
_CANNOT_LEAVE = "cannot be met, since small tensors and norms' statistics stay on the device."
_CACHE = (
    "Checkpointed blocks fill a cache, which the budget does not count, and which adds to the peak: train "
    "with use_cache=False."
)


def _repeated_layers(sites: list[Site]) -> tuple[str, int]:
    """The pattern of the list of layers that holds the most, and its bytes."""
    totals: Counter[str] = Counter()
    for site in sites:
        if (found := re.match(r"((?:\w+\.)*?)\d+(\.|$)", site.module)) and not site.is_region_input:
            totals[found[1] + "*"] += site.stored_bytes
    return totals.most_common(1)[0] if totals else ("", 0)


class _Demand(NamedTuple):
    """What a step saved, over all its passes."""

    size: int  # the values in the model's inputs, or 0 if those were not seen
    raw: int  # the bytes, had everything been kept
    largest: int  # of its storages, and of its blocks that were computed again

    def at(self, size: int) -> "_Demand":
        """Bytes grow with a batch's size, and at worst with a length's square."""
        ratio = size / self.size if size and self.size else 1.0
        return _Demand(size, int(self.raw * ratio), int(self.largest * max(ratio, ratio**2)))


class Budget:
    def __init__(
        self,
        limit: int | None,
        model: nn.Module,
        blocks: dict[str, nn.Module],
        runtime: Runtime,
        offload: Scheduler | None,
    ) -> None:
        """Without a `limit`, each step gets what the GPU has room for."""
        self.ledger = Ledger(limit or 0)
        self._offload, self._has_tier_first = offload, offload is not None and offload.options.is_requested
        if offload is not None:
            offload.room = self.ledger.room
        self.accounts: list[Account] = []  # of this step's passes
        self.most_held = 0  # at the end of any of them
        self._most_needed = 0.0  # there, had nothing been offloaded
        # Whether the latest step that stored only what it had to was lossy. Until then nothing is measured.
        self.is_tight = False
        self._is_auto, self._model = limit is None, weakref.ref(model)
        self._recomputer = Recomputer(blocks, runtime, self.ledger.lock) if blocks else None
        self._size, self._latest = 0, _Demand(0, 0, 0)
        self._is_over, self._steps, self._knows_rate = True, 0, False
        self._is_calibrated = self._has_recomputed = False  # the latter in the latest step that has ended
        self._warned: set[object] = set()

    def state(self) -> dict[str, Any]:
        """All that later steps' choices depend on, as plain Python values."""
        with self.ledger.lock:
            return {
                "rate": self.ledger.rate,
                "knows_rate": self._knows_rate,
                "has_recomputed": self._has_recomputed,
                "is_tight": self.is_tight,
                "latest": list(self._latest),
                "chooser": None if self._recomputer is None else self._recomputer.chooser.state(),
            }

    def loader(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Raises if the state is damaged, and else returns a function that takes it up."""
        rate, latest, recomputer = float(state["rate"]), _Demand(*map(int, state["latest"])), self._recomputer
        knows_rate, has_recomputed, is_tight = (
            bool(state[key]) for key in ("knows_rate", "has_recomputed", "is_tight")
        )
        chooser = None if recomputer is None else recomputer.chooser.resumed(state["chooser"])

        def load() -> None:
            self.ledger.rate, self._latest, self.is_tight = rate, latest, is_tight
            self._knows_rate, self._has_recomputed, self._is_over = knows_rate, has_recomputed, True
            if recomputer is not None and chooser is not None:
                recomputer.chooser = chooser

        return load

    @property
    def blocks(self) -> list[Block]:
        return [] if self._recomputer is None else self._recomputer.chooser.blocks

    def recomputing(self, pack: object) -> AbstractContextManager[None]:
        """The context for the region that has this pack hook."""
        return nullcontext() if self._recomputer is None else self._recomputer.within(pack, self._least)

    def _least(self) -> float | None:
        self.prepare()
        return None if self._has_tier_first and self._tier_has_room else self.ledger.least

    @property
    def _tier_has_room(self) -> bool:
        return self._offload is not None and not self._offload.has_refused

    def _has_ended(self) -> bool:
        """A step also ends if its graphs are dropped without a backward pass."""
        return self._is_over or (
            bool(self.accounts) and not any(account.is_alive() for account in self.accounts)
        )

    def see_call(self, inputs: Iterable[Tensor]) -> None:
        size = sum(x.numel() for x in inputs)
        # Passes whose graphs were dropped, as in an evaluation without no_grad, are no part of a step.
        with self.ledger.lock:
            if self._is_over or not (self.accounts and all(account.is_alive() for account in self.accounts)):
                self._begin(size)

    def prepare(self) -> None:
        """For work that may come before any call of the model."""
        with self.ledger.lock:
            if self._has_ended():
                self._begin(0)

    def _begin(self, size: int) -> None:
        ledger, recomputer, expected = self.ledger, self._recomputer, self._latest.at(size)
        ledger.reserved, ledger.has_spilled = 0, False
        if self._is_auto and (model := self._model()) is not None:
            backward = _BACKWARD_COPIES * expected.largest or None
            ledger.limit = room_for(model, ledger.held, self._steps > 1, backward)
        self.accounts, self.most_held, self._most_needed = [], 0, 0.0
        self._size, self._is_over = size, False
        if recomputer is not None:
            # Without a rate, no block would be released unless all that it saves had room.
            is_short = self._has_recomputed and expected.raw > ledger.limit
            ledger.is_eager, recomputer.sites = is_short and not self._knows_rate, []
            in_tier = self._offload.capacity if self._offload is not None and self._has_tier_first else 0
            recomputer.chooser.begin(ledger.limit + in_tier, ledger.least)

    def end_pass(self, sites: list[Site]) -> None:
        ledger = self.ledger
        ledger.reserved += sum([site.stored_bytes for site in sites if site.consumers[0] in UNCHARGED])
        ledger.make_room()
        self.most_held = max(self.most_held, ledger.held)
        self._most_needed = max(self._most_needed, ledger.least)

    def sites(self) -> list[Site]:
        """Of all this step's passes."""
        found = [] if self._recomputer is None else self._recomputer.sites
        for account in self.accounts:
            found = [*found, *account.sites, *[site for site, _ in account.queued.values()]]
        return found

    def end_step(self, is_calibrating: bool) -> None:
        with self.ledger.lock:
            if not self._is_over:  # as it is for a second backward pass through the same graph
                self._learn(is_calibrating)

    def _learn(self, is_calibrating: bool) -> None:
        ledger, accounts = self.ledger, self.accounts
        ledger.land()
        self._is_over, self._steps = True, self._steps + (not is_calibrating)
        self._is_calibrated |= is_calibrating
        coded = [site for account in accounts for site in account.coded]
        if not any(account.is_eager for account in accounts):
            self.is_tight = any(site.multiple for site in coded)
        if raw := sum([site.raw_bytes for site in coded]):
            ledger.rate = min(1, sum([site.stored_bytes for site in coded]) / raw)
            self._knows_rate = True
        least = [pair for account in accounts for pair in account.least(ledger.rate)]
        if self._recomputer is not None:
            self._recomputer.chooser.learn(least, ledger.rate)
            self._has_recomputed = bool(self._recomputer.sites)
        sites = self.sites()
        largest = max((site.raw_bytes for site in sites if site.shape), default=0)
        self._latest = _Demand(self._size, sum(site.raw_bytes for site in sites), largest)

    def warn_if_unmet(self, warn: Callable[[str], None]) -> None:
        """Once, and once more only if the first was for a step that could have done better. A tier that is
        full gives a warning of its own.
        """
        kind = self._could_do_better() if self.most_held > self.ledger.limit else "offloaded"
        is_explained = self._offload is not None and self._offload.has_warned
        if kind not in self._warned and not is_explained and (shortfall := self.shortfall()):
            self._warned.add(kind)
            warn(shortfall)

    def _could_do_better(self) -> bool:
        return self._recomputer is not None and self._recomputer.chooser.has_released

    def notes(self) -> list[str]:
        shortfall, recomputer = self.shortfall(), self._recomputer
        has_cache = recomputer is not None and bool(recomputer.sites) and recomputer.has_cache
        return [note for note in (shortfall[:1].upper() + shortfall[1:], _CACHE if has_cache else "") if note]

    def shortfall(self) -> str:
        """Empty if the latest step kept the budget, by the means that the user has chosen."""
        is_over = self.most_held > self.ledger.limit
        if not (is_over or (self.ledger.has_spilled and not self._has_tier_first)):
            return ""
        limit, held = readable_bytes(self.ledger.limit), readable_bytes(self.most_held)
        if not is_over:
            text = f"the budget of {limit} is met only by offloading saved tensors, which costs time."
            if self._could_do_better():
                return f"{text} The step saved more than earlier ones had suggested, and later ones adapt."
            least = readable_bytes(_LEEWAY * self._most_needed)
            return f'{text} Pass offload=True to accept that, or give a budget of "{least}". {self._advice()}'
        if self._could_do_better():
            return (
                f"a step held {held}, over the budget of {limit}, since it saved more than earlier steps had "
                "suggested. Later steps like it will compress, checkpoint or offload more."
            )
        cause = (
            _CANNOT_LEAVE
            if self._tier_has_room
            else "cannot be met at the policy's noise level, which holds."
        )
        least = readable_bytes(_LEEWAY * self.most_held)
        text = f'the budget of {limit} {cause} The least budget that would do is "{least}".'
        if self._steps <= 1 and not self._is_calibrated and self._offload is None:
            text += " The first steps usually need the most, unless you call compressor.calibrate() first."
        return f"{text} {self._advice()}"

    def _advice(self) -> str:
        if self._recomputer is not None and self._recomputer.sites:
            saved = sum([site.raw_bytes for site in self._recomputer.sites])
            inputs = sum([site.raw_bytes for site in self.sites() if site.is_region_input])
            if 0 < saved <= _LITTLE * inputs:
                return (
                    f"The checkpointed blocks save only {saved / inputs:.1f} times their inputs, which need "
                    "tight bounds, so the run may hold less without `recompute`."
                )
            return "Every block in `recompute` that it helps to checkpoint is checkpointed already."
        if self._recomputer is not None:
            return (
                "No block in `recompute` could be checkpointed: they run within a checkpoint or compiled "
                "code, or are not called."
            )
        pattern, nbytes = _repeated_layers(self.sites())
        if not nbytes:
            return "With recompute=, comet could also checkpoint blocks, and keep their inputs alone."
        return (
            f'With recompute="{pattern}", comet could also checkpoint those blocks, and keep their '
            f"compressed inputs in place of {readable_bytes(nbytes)}."
        )
