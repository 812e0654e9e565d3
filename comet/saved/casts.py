"""Autocast's copies of parameters. Nothing is stored for them: the parameter is cast again."""

import weakref
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from comet.saved import internals
from comet.saved.geometry import View
from comet.saved.handle import Handle, Source, check_version
from comet.saved.queues import Queue, Window
from comet.saved.reading import leaf_of
from comet.saved.sites import Site

_MOST_CANDIDATES = 8


def _could_be_cast(parameter: Tensor, cast: Tensor) -> bool:
    return (
        parameter.shape == cast.shape
        and parameter.dtype != cast.dtype
        and parameter.device == cast.device
        and internals.is_plain(parameter)
        and parameter.stride() == cast.stride()
        and not parameter.is_inference()
    )


def trainable_original(cast: Tensor) -> Tensor | None:
    """The parameter that autograd says `cast` is an untouched copy of."""
    node = cast.grad_fn
    if node is None or type(node).__name__ != "ToCopyBackward0" or internals.version(cast):
        return None
    leaf = leaf_of(node.next_functions[0][0])
    return leaf if isinstance(leaf, torch.nn.Parameter) and _could_be_cast(leaf, cast) else None


def frozen_candidates(cast: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """A frozen parameter's copy has no history, so only comparing the values can tell."""
    if cast.dtype not in (torch.float16, torch.bfloat16) or cast.storage_offset() or internals.version(cast):
        return []
    fitting = (p for p in parameters if not p.requires_grad and _could_be_cast(p, cast))
    return list(islice(fitting, _MOST_CANDIDATES))


def cast_site(handle: Handle, cast: Tensor) -> Site:
    return Site(*handle.place, ("autocast.weight",), tuple(cast.shape), cast.nbytes, form="cast again")


def cast_again(parameter: Tensor, saved: Tensor) -> Source:
    """`saved` is a view of the parameter's cast."""
    version, dtype, view = internals.version(parameter), saved.dtype, View.of(saved)

    def source(disturbance: object) -> Tensor:
        check_version(parameter, version)
        return view.onto(parameter.detach().to(dtype))

    return source


def replace_if_equal(
    handle: Handle, cast: Tensor, candidates: list[Tensor], queue: Queue, window: Window
) -> Site:
    """Compares on the device. The handle keeps the cast until the answer reaches the host."""
    site, reference = cast_site(handle, cast), weakref.ref(handle)
    sources = [cast_again(candidate, handle.held) for candidate in candidates]

    def finish(equal: Tensor) -> None:
        if True not in (found := equal.tolist()):
            site.form, site.reason, site.stored_bytes = "exact", "it may be a weight", site.raw_bytes
        elif (alive := reference()) is not None and not alive.is_stale():
            alive.replace(sources[found.index(True)])

    window.make_room(cast.nbytes)
    equal = torch.stack([(candidate.to(cast.dtype) == cast).all() for candidate in candidates])
    window.when_known(queue, equal, cast.nbytes, finish)
    return site
