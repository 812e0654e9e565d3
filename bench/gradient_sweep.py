"""Compares gradients with and without comet over PyTorch's own op_db and module_db.

    python bench/gradient_sweep.py                 # all of both
    python bench/gradient_sweep.py --match norm    # those whose name has this word

Their samples are tiny, so the size under which a tensor stays exact is lowered for the sweep. A sample fails
if comet raises where plain torch does not, changes the loss, or gives too much noise once settled, or any
beyond rounding in the first step. The exit status is 1 if any fails.
"""

import argparse
import copy
import math
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import comet
from comet.policies.tuning import EXACT_STEPS

SMALL = 16
SETTLED_STEPS = 8
MOST_FIRST, MOST_SETTLED = 1e-4, 0.1


class Sample(nn.Module):
    """Calls `function` with fresh copies of its tensors, as activations are, and projects the result."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.function = function
        self.leaves, self.structure = tree_flatten((args, kwargs))
        self.trained = nn.ParameterDict(
            {
                str(index): nn.Parameter(leaf.detach().clone())
                for index, leaf in enumerate(self.leaves)
                if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.layout is torch.strided
            }
        )

    def forward(self) -> Tensor:
        leaves = [
            self.trained[str(index)].clone() if str(index) in self.trained else leaf
            for index, leaf in enumerate(self.leaves)
        ]
        args, kwargs = tree_unflatten(leaves, self.structure)
        del leaves
        outputs = [y for y in tree_leaves(self.function(*args, **kwargs)) if getattr(y, "requires_grad", 0)]
        reals = (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense() for y in outputs)
        generator = torch.Generator().manual_seed(0)
        with comet.exact():  # the projection is not what is tested
            return sum((y * torch.randn(y.shape, generator=generator)).sum() for y in reals)


def step(model: Sample) -> tuple[Tensor, Tensor]:
    """The loss and the gradient."""
    model.zero_grad()
    torch.manual_seed(0)
    (loss := model()).backward()
    gradients = [p.grad.to_dense().flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(gradients).double()


def judge(model: Sample) -> tuple[str, str]:
    """The outcome, and for a failure its cause."""
    try:
        twin = copy.deepcopy(model)
        loss, exact = step(twin)
        if not (0 < exact.norm() < math.inf and all(map(torch.equal, step(twin), (loss, exact)))):
            return "skipped", ""  # there is no gradient to compare with
    except Exception:
        return "skipped", ""
    compressor, noises = comet.attach(model, seed=0), []
    try:
        for _ in range(EXACT_STEPS + SETTLED_STEPS):
            own, lossy = step(model)
            if not torch.allclose(own, loss, rtol=1e-5, equal_nan=True):  # LAPACK rounds by alignment
                return "failed", f"the loss is {own}, not {loss}"
            noises.append(float((lossy - exact).square().sum() / exact.square().sum()))
    except Exception as error:
        return "failed", repr(error)[:200]
    finally:
        compressor.detach()
    settled = statistics.mean(noises[EXACT_STEPS:])
    if not (noises[0] <= MOST_FIRST and settled <= MOST_SETTLED):
        return "failed", f"noise {noises[0]:.2g} in the first step, and {settled:.2g} once settled"
    return "lossy" if any(noises) else "exact", ""


def _largest(samples: Iterator[Sample], count: int) -> list[Sample]:
    def size(sample: Sample) -> int:
        return sum(leaf.numel() for leaf in sample.leaves if isinstance(leaf, Tensor))

    return sorted(samples, key=size, reverse=True)[:count]


def _op_samples(op: Any) -> Iterator[Sample]:
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=True):
        yield Sample(lambda *args, **kwargs: op(*args, **kwargs), (sample.input, *sample.args), sample.kwargs)


def _module_samples(info: Any) -> Iterator[Sample]:
    for each in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True):
        if (given := each.forward_input) is not None and not info.is_lazy:
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            yield Sample(module, given.args, given.kwargs)


def cases(match: str, count: int) -> Iterator[tuple[str, Sample]]:
    """The largest samples of each op and module."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    ops = (
        op for op in op_db if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    )
    sources = [(op.full_name, _op_samples(op)) for op in ops]
    for name, samples in [*sources, *((info.name, _module_samples(info)) for info in module_db)]:
        if match.lower() in name.lower():
            torch.manual_seed(0)
            yield from ((name, sample) for sample in _largest(samples, count))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--match", default="", help="only the ops and modules whose name contains this")
    parser.add_argument("--samples", type=int, default=3, help="how many of each, the largest first")
    options, outcomes = parser.parse_args(arguments), Counter[str]()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for module in ("planning.buffers", "runtime.forward"):
            stack.enter_context(mock.patch(f"comet.{module}.SMALL", SMALL))
        for name, sample in cases(options.match, options.samples):
            outcome, cause = judge(sample)
            outcomes[outcome] += 1
            if cause:
                shapes = [list(leaf.shape) for leaf in sample.leaves if isinstance(leaf, Tensor)]
                print(f"{name} on {shapes}: {cause}", flush=True)
    print(", ".join(f"{outcomes[kind]} {kind}" for kind in ("lossy", "exact", "skipped", "failed")))
    return int(outcomes["failed"] > 0 or not outcomes)


if __name__ == "__main__":
    sys.exit(main())
