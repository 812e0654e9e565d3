"""Chooses the blocks to checkpoint: as few as let a step fit the budget once all else is compressed.

This alone must be chosen ahead, from what earlier steps took. So the first step checkpoints every block, and
later ones release as many as there has proved to be room for.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from comet.planning.sites import CALLS, Site

_RELEASE_UNDER, _ADD_OVER = 0.95, 0.98  # shares of the budget, apart so that the choice stays put
_MARGIN = 1.5  # on the bytes of a block that has never been released
_LEEWAY = 1.1  # on what the rest of a step is expected to take, since the bounds move
_NEAR = 0.8  # of the largest input, from which a step's figures are taken for that one's
_PATIENCE = 64  # steps without such an input, after which the sizes at hand count as the largest
_STEPS = 16  # the latest, in which a block's calls are counted


@dataclass(eq=False)
class Block:
    """Its bytes are those of one call with the largest input."""

    name: str
    size: int = 0  # the values of that input
    raw: float = 0  # what it saves
    opaque: float = 0  # the share of that which is known ahead to have no rule for a lossy stream
    rate: float | None = None  # the share of that which compression leaves
    kept: float = 0  # what a checkpoint stores
    repeats: deque[float] = field(default_factory=lambda: deque([1.0], _STEPS))  # its calls in those steps
    calls: list[tuple[int, bool]] = field(default_factory=list)  # in this step: the size, and if checkpointed
    is_wished: bool = True  # this rank would have checkpointed its latest call
    is_agreed: bool | None = None  # whether replicas checkpoint it, as all or none must

    def resize(self, size: int) -> None:
        factor = size / (self.size or size)
        self.size, self.raw, self.kept = size, self.raw * factor, self.kept * factor

    def take_total(self, nbytes: int) -> None:
        """Takes the least that this step's calls could have stored."""
        per_call = nbytes * self.size / sum(size for size, _ in self.calls)
        if all(is_checkpointed for _, is_checkpointed in self.calls):
            self.kept = per_call
        elif self.raw and not any(is_checkpointed for _, is_checkpointed in self.calls):
            self.rate = per_call / self.raw

    def state(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("size", "raw", "opaque", "rate", "kept")}
        return figures | {"repeats": list(self.repeats)}

    @classmethod
    def from_state(cls, name: str, state: Mapping[str, Any]) -> "Block":
        size, raw, opaque, kept = (float(state[key]) for key in ("size", "raw", "opaque", "kept"))
        repeats = deque(map(float, state["repeats"]), _STEPS)
        return cls(name, int(size), raw, opaque, _optional(state["rate"]), kept, repeats)


def _optional(number: Any) -> float | None:
    return None if number is None else float(number)


class BlockChooser:
    def __init__(self, names: Sequence[str]) -> None:
        self.blocks = blocks = list(map(Block, names))
        self._base: float | None = None  # the least bytes outside the blocks, in a step of the largest size
        self._head = self._head_now = 0.0  # those of them that come before the first block
        self._rate = 1.0  # assumed for a block that has never been released
        self._counts: dict[float, int] = {}  # of checkpointed blocks, by the step's scale
        self._chosen: dict[float, set[Block]] = {}
        self._owners: dict[str, Block | None] = {block.name: block for block in blocks}
        self._limit = self._carried = 0.0
        self._age, self._has_begun = 0, False

    def state(self) -> dict[str, Any]:
        """What it has learned from the steps that have ended."""
        own = {"base": self._base, "head": self._head, "rate": self._rate, "age": self._age}
        blocks = {block.name: block.state() for block in self.blocks}
        return own | {"counts": list(map(list, self._counts.items())), "blocks": blocks}

    def resumed(self, state: Mapping[str, Any] | None) -> "BlockChooser":
        """A new one for the same blocks. What was learned of other blocks says nothing of them."""
        chooser = BlockChooser(names := [block.name for block in self.blocks])
        if state is not None and set(state["blocks"]) == set(names):
            chooser.blocks = [Block.from_state(name, state["blocks"][name]) for name in names]
            chooser._owners = dict(zip(names, chooser.blocks, strict=True))
            chooser._base, chooser._age = _optional(state["base"]), int(state["age"])
            chooser._head, chooser._rate = float(state["head"]), float(state["rate"])
            chooser._counts = {float(scale): int(count) for scale, count in state["counts"]}
        return chooser

    @property
    def has_released(self) -> bool:
        """Whether this step has run a block as it is, although checkpointing it would have saved memory."""
        return any(
            not is_checkpointed and self._cost(block) > block.kept
            for block in self.blocks
            for _, is_checkpointed in block.calls
        )

    def begin(self, limit: int, carried: float) -> None:
        """`carried` is the least that earlier steps' saves still hold."""
        self._limit, self._carried, self._chosen, self._has_begun = limit, carried, {}, False
        for block in self.blocks:
            block.calls = []

    def decide(self, block: Block, size: int, least: float | None) -> bool:
        """Whether to checkpoint this call, given the `least` that the saves so far could hold. That is None
        if there is ample room.
        """
        if least is None:
            block.is_wished = False
            return bool(block.is_agreed)
        if not self._has_begun:
            self._has_begun, self._head_now = True, least - self._carried
        if self._base is None or not block.size:
            is_checkpointed = True
        else:
            # Smaller steps share a few choices, and so a few plans. Bytes may grow with a length's square.
            ratio = size / block.size
            scale = ratio**2 if ratio > 1 else 2.0 ** math.ceil(math.log2(ratio))
            is_checkpointed = block in self._choice(scale) or self._would_overflow(block, scale, least)
        block.is_wished = is_checkpointed
        if block.is_agreed is not None:
            is_checkpointed = block.is_agreed
        block.calls.append((size, is_checkpointed))
        return is_checkpointed

    def _cost(self, block: Block) -> float:
        if block.rate is not None:
            return block.raw * block.rate
        return block.raw * min(1, block.opaque + self._rate)

    def _would_overflow(self, block: Block, scale: float, least: float) -> bool:
        """Whether the step takes so much more than was foreseen that later checkpoints would be too late."""
        later = self.blocks[self.blocks.index(block) + 1 :]
        tail = max((self._base or 0) / max(block.repeats) - self._head, 0) + sum(
            [other.kept for other in later]
        )
        needed = least + scale * _LEEWAY * (self._cost(block) + tail)
        return self._cost(block) > block.kept and needed > self._limit

    def _choice(self, scale: float) -> set[Block]:
        """The largest go first, and of equal ones the latest. Errors within a late block would reach every
        earlier one's gradient, and a step that takes more than was foreseen can still checkpoint more.
        """
        if scale not in self._chosen:
            order = sorted((b for b in self.blocks[::-1] if self._cost(b) > b.kept), key=lambda b: -b.raw)
            needs = [(self._base or 0) + sum(self._cost(b) * max(b.repeats) for b in self.blocks)]
            for block in order:
                needs.append(needs[-1] - (self._cost(block) - block.kept) * max(block.repeats))

            def fewest_within(share: float) -> int:
                room = (share * self._limit - self._carried) / scale
                return next((count for count, need in enumerate(needs) if need <= room), len(order))

            count = self._counts.get(scale, len(order))
            count = max(min(count, fewest_within(_RELEASE_UNDER)), fewest_within(_ADD_OVER))
            if all(block.rate is None for block in order):  # one block shows whether the assumed rate holds
                spare = (self._limit - self._carried) / scale - needs[-1]
                count = max(count, len(order) - max(int(spare / order[0].raw), 1)) if order else count
            if scale <= 1:
                self._counts[scale] = count
            self._chosen[scale] = set(order[:count])
        return self._chosen[scale]

    def _owner(self, module: str) -> Block | None:
        if module and module not in self._owners:
            caller, is_outside, _ = module.partition(CALLS)
            self._owners[module] = self._owner(caller if is_outside else module.rpartition(".")[0])
        return self._owners.get(module)

    def _assumed_rate(self, sites: Sequence[Site], rate: float) -> float:
        if known := [block for block in self.blocks if block.rate is not None]:
            return _MARGIN * sum(map(self._cost, known)) / sum(block.raw for block in known)
        if inputs := [site for site in sites if site.is_region_input and site.is_stream and site.raw_bytes]:
            # They have tighter bounds than what is within a block, and so need no margin.
            return sum(site.stored_bytes for site in inputs) / sum(site.raw_bytes for site in inputs)
        return min(self._rate, _MARGIN * rate)

    def learn(self, least: Sequence[tuple[Site, float]], rate: float) -> None:
        """Takes each site of the step that has ended, with the fewest bytes that it could have taken, and the
        share that compression left of those that it was applied to.
        """
        if not (called := [block for block in self.blocks if block.calls]):
            return
        self._age += 1
        lead = called[0]
        for block in called:
            block.repeats.append(sum(size for size, _ in block.calls) / block.calls[0][0])
            if (largest := max(block.calls)[0]) > block.size or self._age > _PATIENCE:
                block.resize(largest)
        if self._base is not None and max(lead.calls)[0] < _NEAR * lead.size:
            return

        totals: Counter[Block | None] = Counter()
        for site, nbytes in least:
            totals[self._owner(site.module)] += int(nbytes)
        for block in called:
            block.take_total(totals[block])
        self._rate = self._assumed_rate([site for site, _ in least], rate)
        work = sum(size for size, _ in lead.calls) / lead.size
        self._base, self._age = totals[None] / work * max(lead.repeats), 0
        self._head = self._head_now * lead.size / lead.calls[0][0]
