"""The keywords of `attach`, of `ActivationCompressor` and of the callbacks."""

import numbers
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from comet.budget.gpu_memory import NO_GPU
from comet.capture.graph.functions import FunctionRules, checked_rules
from comet.capture.modules import Modules
from comet.offload.scheduler import TierOptions
from comet.offload.tiers import unnamed_file
from comet.sizes import Size, budget_bytes

Offload = bool | str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """`ActivationCompressor` describes them. All that needs no model is checked here."""

    seed: int | None = None
    exclude: Modules = ()
    offload: Offload = None
    offload_budget: Size | None = None
    verify: bool = False
    rules: FunctionRules | None = None
    budget: Size | None = None
    recompute: Modules | bool = ()
    replicas: "torch.distributed.ProcessGroup | None" = None

    def __post_init__(self) -> None:
        if self.seed is not None and (
            isinstance(self.seed, bool) or not isinstance(self.seed, numbers.Integral)
        ):
            raise TypeError(f"seed must be an integer or None, not {type(self.seed).__name__}")
        if not isinstance(self.verify, bool):
            raise TypeError(f"verify must be True or False, not {self.verify!r}")
        for name in ("exclude", "recompute"):  # a callback reads them again for each run
            if isinstance(modules := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(modules))
        if self.replicas is not None and not isinstance(self.replicas, torch.distributed.ProcessGroup):
            raise TypeError(
                "replicas must be a process group that this rank is in, such as mesh.get_group(), not "
                f"{self.replicas!r}"
            )
        checked_rules(self.rules)
        tier_options(self.offload, self.offload_budget)
        if self.budget is None and self.recompute:
            raise ValueError(
                'recompute checkpoints blocks only to meet a budget: give one too, such as budget="6GiB"'
            )
        if self.budget is not None and budget_bytes(self.budget) is None and not torch.cuda.is_available():
            raise ValueError(NO_GPU)


def tier_options(offload: Offload, offload_budget: Size | None) -> TierOptions | None:
    """None if there is to be no tier."""
    capacity = None if offload_budget is None else budget_bytes(offload_budget, "offload_budget")
    if offload is False:
        if offload_budget is not None:
            raise ValueError("offload=False turns the offload tier off, so it takes no offload_budget")
        return None
    if offload is None or offload is True:
        return TierOptions(offload is True, None, capacity)
    if not isinstance(offload, str | os.PathLike):
        raise TypeError(f"offload must be True, False, None or the path of a folder, not {offload!r}")
    if not os.fspath(offload):
        raise ValueError("offload is an empty path: give a folder, or True for the default place")
    folder = Path(offload).expanduser().absolute()
    try:
        unnamed_file(folder).close()
    except OSError as error:
        message = f"offload must be a folder that can be written to ({error.strerror})"
        raise OSError(error.errno, message, str(folder)) from None
    return TierOptions(True, folder, capacity)
