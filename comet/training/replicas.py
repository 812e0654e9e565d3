"""Keeps the ranks of a tensor-parallel group in step.

They compute the same gradients for replicated parameters, and never reduce those. So a replicated tensor must
come back the same on all of them, and which plain tensors are replicated cannot be seen. Each rank measures,
alarms and fills its tier on its own. But what it stores follows only from small collectives that all make at
each call of the model.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from comet.internals import dtensor
from comet.planning.sites import Choice, Site
from comet.policies.base import Policy
from comet.recompute.blocks import Block

_PASS_STEP = 1 << 20


def groups_of(model: nn.Module, given: "dist.ProcessGroup | None") -> "list[dist.ProcessGroup]":
    found = dtensor.model_parallel_groups(model)
    return found if given is None or given in found or given.size() == 1 else [*found, given]


def groups_within(model: nn.Module) -> "list[dist.ProcessGroup]":
    """Of the collectives that a block's second run would repeat, although their ranks see other data."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    groups = [m.process_group for m in model.modules() if isinstance(m, nn.SyncBatchNorm)]
    groups += [p.ds_process_group for p in model.parameters() if hasattr(p, "ds_process_group")]  # of ZeRO-3
    return list(dict.fromkeys(group or dist.group.WORLD for group in groups))  # type: ignore[misc]


def _largest(numbers: Sequence[int], groups: "Sequence[dist.ProcessGroup]") -> list[int]:
    message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    for group in groups:
        message = message.cpu() if "gloo" in dist.get_backend(group) else message.cuda()
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
    return message.tolist()


def agree_on_blocks(blocks: Sequence[Block], groups: "Sequence[dist.ProcessGroup]") -> None:
    """All the ranks checkpoint a block if any has wished to at its latest call, since it may have
    collectives.
    """
    if blocks and groups:
        for block, wish in zip(blocks, _largest([b.is_wished for b in blocks], groups), strict=True):
            block.is_agreed = bool(wish)


class Replicas:
    """It stands in for the policy, and gives each site the tightest bound that any rank's policy would."""

    def __init__(self, policy: Policy, groups: "Sequence[dist.ProcessGroup]") -> None:
        self.revision = 0
        self._policy, self._groups = policy, groups
        self._policies: list[Policy] = []  # copies of every rank's, as they were at the latest agreement
        self._shared_revision: int | None = None  # of this rank's
        self._seed, self._has_room = 0, True

    def agree(self, seed: int, has_room: bool) -> None:
        """Takes this rank's seed, and whether its tier has room."""
        own = [seed >> 1, self._policy.revision != self._shared_revision, not has_room]
        self._seed, has_changed, is_full = _largest(own, self._groups)
        if has_changed:
            self._share_policies()
        if has_changed or self._has_room == is_full:
            self._has_room, self.revision = not is_full, self.revision + 1

    def _share_policies(self) -> None:
        self._shared_revision, states = self._policy.revision, [self._policy.state_dict()]
        for group in self._groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, states, group)
            states = [state for each in gathered for state in each]
        self._policies = [copy.copy(self._policy) for _ in states]
        for policy, state in zip(self._policies, states, strict=True):
            policy.load_state_dict(state)

    def next_seed(self) -> int:
        self._seed += _PASS_STEP
        return self._seed

    def choose(self, site: Site) -> Choice:
        self._policy.choose(site)  # which so learns of a new site
        choices = [policy.choose(site) for policy in self._policies]
        tightest = min(choices, key=lambda choice: choice.multiple)
        return tightest._replace(waits=self._has_room and any(choice.waits for choice in choices))
