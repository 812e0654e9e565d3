"""Hands what a forward pass has stored to the offload tier: streams, and exact storages as they are."""

from collections.abc import Sequence

import torch

from comet import internals
from comet.codec.statistics import is_freed
from comet.offload.scheduler import Parcel, Scheduler, Shipment
from comet.planning.sites import Site
from comet.runtime.cross_entropy import Shortcut
from comet.runtime.handle import Activation
from comet.runtime.kept import Kept, Ungapped
from comet.runtime.stored import Encoded, Gapped, Kinked, Probabilities

Sent = list[Parcel | None]
"""None for each thing that has had to stay on the device."""


def exact_form(handle: Activation) -> Kept | Ungapped:
    """Of a handle that still has its tensor."""
    values = Kept(handle.held, handle.version, handle.device)
    if handle.gate is None:
        return values
    assert handle.lines is not None
    layout, sides = handle.gate
    return Ungapped(values, Kept(sides, internals.version(sides), handle.device), layout, handle.lines)


def _parts(stored: object) -> tuple[Kept | Encoded, ...]:
    if isinstance(stored, Kept | Encoded):
        return (stored,)
    if isinstance(stored, Gapped | Probabilities):
        return (stored.stored,)
    if isinstance(stored, Kinked):
        return stored.values, stored.gate
    return (stored.values, stored.sides) if isinstance(stored, Ungapped) else ()


class Sender:
    """Serves one forward pass. What it sends is counted for the `site` that it is given."""

    def __init__(self, scheduler: Scheduler, is_exact: bool) -> None:
        self._scheduler, self._shipment = scheduler, Shipment(scheduler, is_exact)

    def send_stored(self, handles: Sequence[Activation], site: Site) -> Sent:
        """`handles` are the saves of one storage, whatever has become of it."""
        for handle in handles:
            if handle.tensor is not None and not handle.is_stale():
                handle.replace(exact_form(handle))
                handle.gate = None
        stored = [handle for handle in handles if handle.tensor is None]
        return self.send(stored, [handle.stored for handle in stored], site)

    def send(self, handles: Sequence[Activation], forms: Sequence[object], site: Site) -> Sent:
        sent: Sent = []
        storages: dict[int, list[Kept]] = {}
        for part in dict.fromkeys(part for form in forms for part in _parts(form)):
            if part.parcel is not None:
                sent.append(part.parcel)
            elif isinstance(part, Kept):
                storages.setdefault(internals.storage_key(part.tensor.untyped_storage()), []).append(part)
            else:
                sent.append(self._send_stream(part, handles[0].number, site))
        # What is derived from a tensor must not see a later edit through `.data`.
        is_origin = any(handle.followers for handle in handles)
        sent += [self.send_exact(kept, handles[0].number, site, not is_origin) for kept in storages.values()]
        for handle, form in zip(handles, forms, strict=True):
            if isinstance(form, Kept) and form.parcel is not None and isinstance(handle.extra, Shortcut):
                form.shortcut = handle.extra
        return sent

    def _send_stream(self, stream: Encoded, number: int, site: Site) -> Parcel | None:
        device = stream.device
        with device.window.lock:  # a receipt could otherwise replace the buffer meanwhile
            parcel = self._scheduler.send(self._shipment, device.bytes_of(stream), device, number, site)
            if parcel is not None:
                stream.parcel, stream.data = parcel, None
        return parcel

    def send_exact(self, views: list[Kept], number: int, site: Site, follows_source: bool) -> Parcel | None:
        """`views` share a storage, which goes as a whole, so that they come back with the same strides."""
        tensor, device = views[0].tensor, views[0].device
        if (
            is_freed(tensor)
            or tensor.is_quantized
            or not all(internals.is_plain(view.tensor) for view in views)
        ):
            return None
        is_held = internals.storage_users(tensor) > len(views)
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        if (parcel := self._scheduler.send(self._shipment, data, device, number, site)) is None:
            return None
        if is_held:  # its holder may change it or free it in place, which must not reach the copy
            parcel.evict()
        for view in views:
            view.leave(parcel, is_held and follows_source)
        return parcel
