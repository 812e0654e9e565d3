"""Autocast's copies of parameters. Nothing is stored for them, since the parameter can be cast again."""

from itertools import islice
from weakref import ref

import torch
from torch import Tensor

from comet import internals
from comet.planning.geometry import View
from comet.planning.sites import Site
from comet.runtime.handle import Activation

_MOST_CANDIDATES = 8


class CastAgain:
    def __init__(self, parameter: Tensor, saved: Tensor) -> None:
        """`saved` is a view of the parameter's cast."""
        self._parameter, self._version = parameter, internals.version(parameter)
        self._dtype, self._view = saved.dtype, View.of(saved)

    def load(self, restore: None, perturbation: object) -> Tensor:
        internals.check_version(self._parameter, self._version)
        return self._view.onto(self._parameter.detach().to(self._dtype))


def _could_be_cast(parameter: Tensor, cast: Tensor) -> bool:
    return (
        parameter.shape == cast.shape
        and parameter.dtype != cast.dtype
        and parameter.device == cast.device
        and internals.is_plain(parameter)
        and parameter.stride() == cast.stride()
        and not parameter.is_inference()
    )


def _site(handle: Activation, cast: Tensor) -> Site:
    site = Site.at(handle.place, ("autocast.weight",), tuple(cast.shape), cast.nbytes)
    site.form = "cast again"
    return site


def replace_trainable(handle: Activation, cast: Tensor) -> Site | None:
    """Replaces a view of `cast`, if autograd says that this is an untouched copy of a parameter."""
    leaf = internals.leaf_of(cast.grad_fn.next_functions[0][0]) if cast.grad_fn else None
    if internals.version(cast) or not (isinstance(leaf, torch.nn.Parameter) and _could_be_cast(leaf, cast)):
        return None
    handle.replace(CastAgain(leaf, handle.held))
    return _site(handle, cast)


def replace_frozen(handle: Activation, cast: Tensor, module: torch.nn.Module) -> Site | None:
    """A frozen parameter's copy has no history, so the device compares the values. The handle keeps the copy
    until the answer reaches the host.
    """
    if cast.dtype not in (torch.float16, torch.bfloat16) or cast.storage_offset() or internals.version(cast):
        return None
    fitting = (p for p in module.parameters() if not p.requires_grad and _could_be_cast(p, cast))
    if not (candidates := list(islice(fitting, _MOST_CANDIDATES))):
        return None
    site, reference = _site(handle, cast), ref(handle)
    restorers = [CastAgain(candidate, handle.held) for candidate in candidates]

    def finish(equal: Tensor) -> None:
        if True not in (found := equal.tolist()):
            site.form, site.reason, site.stored_bytes = "exact", "it may be a weight", site.raw_bytes
        elif (alive := reference()) is not None and not alive.is_stale():
            alive.replace(restorers[found.index(True)])

    equal = torch.stack([(candidate.to(cast.dtype) == cast).all() for candidate in candidates])
    handle.device.when_known(equal, cast.nbytes, finish)
    return site
