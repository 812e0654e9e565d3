"""What the callbacks share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from comet.policies.base import Policy
from comet.training.compressor import ActivationCompressor
from comet.training.options import Options

PolicySource = Policy | Callable[[Optimizer], Policy] | None


class Settings:
    """A callback's arguments, kept until the framework has made its optimizer."""

    def __init__(self, policy: PolicySource, options: Mapping[str, Any]) -> None:
        takes_none = isinstance(policy, type) and "optimizer" not in inspect.signature(policy).parameters
        if takes_none or not (policy is None or isinstance(policy, Policy) or callable(policy)):
            raise TypeError(
                "policy must be an instance of one of comet.policies, or a callable that makes one from the "
                f"optimizer, not {policy!r}"
            )
        self._policy, self.keywords = policy, vars(Options(**options))  # wrong ones fail before training

    def policy(self, optimizers: Sequence[Optimizer]) -> Policy | None:
        if self._policy is None or isinstance(self._policy, Policy):
            return self._policy
        if len(optimizers) != 1:
            raise ValueError(
                f"a policy that is made from the optimizer needs exactly one, and there are "
                f"{len(optimizers)}: give a policy that needs none, such as GradientNoise()"
            )
        return self._policy(optimizers[0])


def metrics(compressor: ActivationCompressor) -> dict[str, float]:
    """Of the latest step. The noise is left out where the policy has no estimate."""
    report = compressor.report()
    found = {"comet/ratio": report.ratio if report.raw_bytes else None, "comet/noise": report.noise}
    return {name: value for name, value in found.items() if value is not None}
