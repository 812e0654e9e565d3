"""A forward pass for which the budget has ample room. It keeps every tensor, and only counts their bytes."""

from collections.abc import Callable, Iterable, Sequence
from types import FrameType

from torch import Tensor, nn
from torch.autograd.graph import Node

from comet import internals
from comet.planning.sites import FITS, Site
from comet.runtime.forward import ForwardPass
from comet.runtime.functions import ParameterSearch
from comet.runtime.handle import Handle
from comet.runtime.ledger import Ledger, Pool, Tab
from comet.runtime.saves import Saves

IDLE_SHARE = 0.5
"""Of the budget. What an idle pass keeps can never shrink, so it leaves the rest to what may follow."""

_FINAL = Pool.FINAL


class _Counted(Handle):
    """The first save of a storage, which backward is the last to drop."""

    __slots__ = ("key", "nbytes", "tab")

    def __init__(self, tensor: Tensor, tab: Tab, key: int, nbytes: int) -> None:
        self.tensor, self.version = tensor, internals.version(tensor)
        self.tab, self.key, self.nbytes = tab, key, nbytes
        tab.totals[_FINAL] += nbytes
        tab.keys.add(key)

    def __del__(self) -> None:
        self.tab.totals[_FINAL] -= self.nbytes
        self.tab.keys.discard(self.key)


class IdlePass:
    def __init__(
        self, ledger: Ledger, inputs: Iterable[int], searched: set[object], trace: Callable[[], ForwardPass]
    ) -> None:
        """`inputs` are the keys of storages that the caller holds anyway. `searched` are the saves of
        parameters that an earlier pass has found no custom Function to make.

        If the pass outgrows its room, `trace` makes one for the rest.
        """
        self._site = Site.at(("", 0), ("all tensors",), (), 0)
        self._site.reason = FITS
        self._tab, self.account = ledger.open([self._site])
        self._room = IDLE_SHARE * ledger.limit - ledger.held
        self._trace, self._next_node = trace, internals.next_sequence_number()
        self._rest: ForwardPass | None = None
        self._searched, self._parameters = searched, 0
        self._unsearched: list[object] = []
        self._search: ParameterSearch | None = None
        self._tab.keys.update(inputs)

    def save(self, tensor: Tensor, frame: FrameType | None) -> Handle:
        if self._rest is not None:
            return self._rest.save(tensor, frame)
        if type(tensor) is not Tensor:
            if not isinstance(tensor, nn.Parameter):
                return Handle(tensor.detach())
            self._parameters += 1
            if (save := (self._parameters, frame and frame.f_code)) not in self._searched:
                self._unsearched.append(save)
            return Handle(tensor)
        if type(internals.viewed(tensor)) is nn.Parameter:
            return Handle(tensor)
        storage = internals.storage_of(tensor)
        if storage is None or (key := internals.storage_key(storage)) in self._tab.keys:
            return Handle(tensor.detach())
        site, nbytes = self._site, storage.nbytes()
        if site.raw_bytes + nbytes > self._room:
            self._rest = self._trace()
            return self._rest.save(tensor, frame)
        site.stored_bytes = site.raw_bytes = site.raw_bytes + nbytes
        return _Counted(tensor.detach(), self._tab, key, nbytes)

    @property
    def saves(self) -> Saves:
        """For a compiled graph, whose tensors must be copied to be kept."""
        self._rest = self._rest or self._trace()
        return self._rest.saves

    @property
    def next_node(self) -> int:
        return self._next_node if self._rest is None else self._rest.next_node

    def take_results(self, nodes: Sequence[Node]) -> None:
        self._next_node = internals.next_sequence_number()
        if self._rest is not None:
            self._rest.take_results(nodes)
        if self._unsearched and nodes:
            self._search = self._search or ParameterSearch()
            self._search.run(nodes)

    def finish(self) -> list[Site]:
        if self._search is not None and not self._search.has_found:
            self._searched.update(self._unsearched)
        return self.account.sites if self._rest is None else self._rest.finish()
