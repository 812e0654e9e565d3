"""Decides, for each piece of a storage, whether it may be compressed and on what terms."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from comet.saved.geometry import Piece, View, split
from comet.saved.handle import Handle
from comet.saved.merge import merge
from comet.saved.needs import Exact, Gate, Integers, Mask, Values
from comet.saved.sites import Choice, Site

SMALL = 2048
"""Fewer values than this cost more in time and headers than they save."""

_UNLABELLED = Exact("its reader was not found")


def site_of(handles: list[Handle], tensor: Tensor, nbytes: int) -> Site:
    readers = tuple(dict.fromkeys(handle.reader or "?" for handle in handles))
    return Site(*handles[0].place, readers, tuple(tensor.shape), nbytes)


@dataclass
class Plan:
    source: Tensor
    handles: dict[Handle, View]  # each as a view of the source, once that is closed up
    site: Site  # its `reason` is set if the piece must stay exact
    values: Values | None = None  # merged, if any reader needs them and they may be lossy
    choice: Choice = Choice(0)  # noqa: RUF009  (it is a tuple)


def _values_or_exact(source: View, readers: list[tuple[Handle, View]]) -> Values | Exact | None:
    values, masked, keep_zeros = [], False, False
    for handle, view in readers:
        need = handle.need or _UNLABELLED
        if isinstance(need, Values):
            values.append((need, view == source))
        elif isinstance(need, Exact):
            return need
        else:
            masked |= isinstance(need, Mask)
            keep_zeros |= isinstance(need, Gate) and need.zero_or_positive
    if source.size < SMALL:
        return Exact("it is small")
    return merge(values, source, keep_zeros) if values and not masked else None


def _plan(piece: Piece, readers: list[tuple[Handle, View]], choose: Callable[[Site], Choice]) -> Plan:
    """`readers` are those of the whole storage, each with its view of that."""
    indices = sorted(piece.members)
    members = {readers[i][0]: piece.members[i] for i in indices}
    first, view = readers[indices[0]]
    source = first.held if view == piece.source else piece.source.onto(first.held)
    site = site_of(list(members), source, source.nbytes)
    need = _values_or_exact(piece.source, [readers[i] for i in indices])
    if not isinstance(need, Values):
        site.reason = need.reason if need else ""
        return Plan(source, members, site)
    site.start, site.cap, site.known, site.terminal = need.start, need.cap, need.known, need.terminal
    choice = choose(site)
    site.multiple = min(choice.multiple, site.cap)
    if not site.multiple:
        site.reason = "the policy keeps it" if need.known else "its reader has no rule"
    return Plan(source, members, site, need, choice)


def _needs_its_strides(handle: Handle) -> bool:
    """Only the readers that have a rule are known to take any strides."""
    need = handle.need
    return (
        handle.strided or isinstance(need, Integers | None) or (isinstance(need, Values) and not need.known)
    )


def plan_pieces(handles: list[Handle], choose: Callable[[Site], Choice]) -> list[Plan]:
    """A reader with a table of units comes first, so that the piece takes its shape and its name."""
    handles = sorted(handles, key=lambda h: int(h.need.units is None) if isinstance(h.need, Values) else 2)
    views = tuple([View.of(handle.held) for handle in handles])
    readers = list(zip(handles, views, strict=True))
    return [_plan(piece, readers, choose) for piece in split(views, any(map(_needs_its_strides, handles)))]
