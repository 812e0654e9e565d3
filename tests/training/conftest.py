from functools import partial

import pytest

from comet.capture.graph import consumers
from comet.devices import Devices
from comet.devices.host import Host
from comet.devices.window import Flight
from comet.rules.lookup import RULES
from comet.rules.table import Rule


@pytest.fixture
def fresh_rules():
    """For a test that changes the table, whose answers are cached."""
    caches = consumers.consumer_in, consumers.slots_of
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def add_rule(monkeypatch, fresh_rules):
    return lambda op, slot, requirement: monkeypatch.setitem(
        RULES, (op, slot), (Rule(op, slot, requirement),)
    )


class LateHost(Host):
    """The CPU's codec, with a GPU's habit: a result reaches the host only when it waits."""

    flights = waits = 0

    def when_known(self, tensor, nbytes, finish):
        self.window.advance(nbytes)
        self.window.add(Flight(lambda: False, self.wait, partial(finish, tensor.clone()), nbytes))
        self.flights += 1

    def wait(self):
        self.waits += 1


@pytest.fixture
def late_host(monkeypatch):
    host = LateHost(None)

    def current(devices, tensor):
        host.window = devices.window
        return host

    monkeypatch.setattr(Devices, "current", current)
    return host
