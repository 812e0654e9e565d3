"""DTensor's private parts. Importing it is slow, and no tensor is one until the user's code has."""

import sys
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from comet import internals
from comet.internals import nn_module

T = TypeVar("T")

Spec = Any
"""How a DTensor's local tensors make up the whole."""

_HOME = "torch.distributed.tensor"
_PLAIN = Tensor, nn.Parameter


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is getattr(sys.modules.get(_HOME), "DTensor", None)


def local(tensor: T) -> T:
    """This rank's part, without a history, and once its collective is done. Any other tensor is its own."""
    if type(tensor) in _PLAIN:
        return tensor
    part: Any = tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    return cast(T, part.trigger_wait() if type(part).__name__ == "AsyncCollectiveTensor" else part)


def versioned_local(tensor: Tensor) -> Tensor:
    """An op in place raises the version of the wrapper alone, so this alias has the wrapper's counter."""
    if type(inner := local(tensor)) is not Tensor or inner is tensor:
        return tensor
    with internals.without_dispatch_modes():
        alias = tensor.detach()
    alias.data = inner
    return alias


def spec_of(tensor: Tensor) -> Spec | None:
    return tensor._spec if is_dtensor(tensor) else None  # type: ignore[attr-defined]


def wrapped(part: Tensor, spec: Spec) -> Tensor:
    return sys.modules[_HOME].DTensor(part, spec, requires_grad=False)  # type: ignore[no-any-return]


def placements(spec: Spec | None) -> tuple[Any, ...]:
    return () if spec is None else tuple(spec.placements)


def model_parallel_groups(model: nn.Module) -> "list[torch.distributed.ProcessGroup]":
    """Those over which the parameters are spread, but for the ones of FSDP, whose ranks see other data."""
    # DDP puts a DTensor's local part in its place, and notes the rest on that.
    specs = (spec_of(p) or getattr(p, "_st_info", None) for p in model.parameters())
    meshes = dict.fromkeys(spec.mesh for spec in specs if spec is not None)
    of_fsdp = {
        tuple(torch.distributed.get_process_group_ranks(group))
        for sharded in nn_module.fsdp_groups(model)
        for group in sharded.mesh_info.mesh.get_all_groups()
    }
    groups = {
        tuple(torch.distributed.get_process_group_ranks(group)): group
        for mesh in meshes
        for group in mesh.get_all_groups()
    }
    return [group for ranks, group in groups.items() if len(ranks) > 1 and ranks not in of_fsdp]
