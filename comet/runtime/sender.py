"""Hands what a forward pass has stored to the offload tier: streams, and exact storages as they are."""

from collections.abc import Mapping

import torch

from comet import internals
from comet.capture.handle import Activation
from comet.capture.storage import SavedStorage
from comet.codec.statistics import is_freed
from comet.offload.scheduler import Parcel, Scheduler, Shipment
from comet.planning.sites import Site
from comet.runtime.forms.encoded import Encoded, Kinked, Probabilities
from comet.runtime.forms.kept import Kept

Sent = list[Parcel | None]
"""None for each thing that has had to stay on the device."""


def _parts(stored: object) -> tuple[Kept | Encoded, ...]:
    if isinstance(stored, Kept | Encoded):
        return (stored,)
    if isinstance(stored, Kinked):
        return stored.values, stored.gate
    return (stored.stored,) if isinstance(stored, Probabilities) else ()


class Sender:
    """Serves one forward pass. What it sends is counted for the `site` that it is given."""

    def __init__(self, scheduler: Scheduler, is_exact: bool) -> None:
        self._scheduler, self._shipment = scheduler, Shipment(scheduler, is_exact)

    def send_stored(self, storage: SavedStorage, site: Site) -> Sent:
        """Whatever has become of the storage."""
        handles = storage.handles
        for handle in handles:
            if handle.tensor is not None and not handle.is_stale():
                handle.replace(Kept(handle.tensor, handle.version, handle.device))
        return self.send(
            storage, {handle: handle.stored for handle in handles if handle.tensor is None}, site
        )

    def send(self, storage: SavedStorage, forms: Mapping[Activation, object], site: Site) -> Sent:
        sent: Sent = []
        exact: dict[int, list[Kept]] = {}  # by the key of their memory
        number = min((handle.number for handle in forms), default=0)
        for part in dict.fromkeys(part for form in forms.values() for part in _parts(form)):
            if part.parcel is not None:
                sent.append(part.parcel)
            elif isinstance(part, Kept):
                exact.setdefault(internals.storage_key(part.tensor.untyped_storage()), []).append(part)
            else:
                sent.append(self._send_stream(part, number, site))
        # What is derived from a tensor must not see a later edit through `.data`.
        sent += [self.send_exact(views, number, site, not storage.is_source) for views in exact.values()]
        for handle, form in forms.items():
            if isinstance(form, Kept) and form.parcel is not None:
                form.shortcut = storage.extras_of(handle).shortcut
        return sent

    def _send_stream(self, stream: Encoded, number: int, site: Site) -> Parcel | None:
        device = stream.device
        with device.window.lock:  # a receipt could otherwise replace the buffer meanwhile
            parcel = self._scheduler.send(self._shipment, device.bytes_of(stream), device, number, site)
            if parcel is not None:
                stream.parcel, stream.data = parcel, None
        return parcel

    def send_exact(self, views: list[Kept], number: int, site: Site, follows_memory: bool) -> Parcel | None:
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
            view.leave(parcel, is_held and follows_memory)
        return parcel
