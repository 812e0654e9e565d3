"""Streams that are written straight into their buffers, while their sizes are on the way to the host."""

import gc

import pytest
import torch
import torch.nn.functional as F

import comet
from comet import _native
from comet.devices.window import Window
from comet.policies.base import Policy
from comet.runtime.forms.encoded import Encoded
from tests.cuda.test_launches import on_emulator
from tests.emulator.late import LateDevice
from tests.training.gradients import Apply, gradient
from tests.training.test_budget import Tower, plain_bytes

pytestmark = [on_emulator, pytest.mark.prompt]

BOUND = 2**-6


@pytest.fixture
def rooms(monkeypatch):
    """The size of the buffer that each launch got. The sanitizer sees any write past its end."""
    sizes, store = [], _native.cuda_store
    monkeypatch.setattr(
        _native, "cuda_store", lambda *arguments: sizes.append(arguments[4]) or store(*arguments)
    )
    return sizes


@pytest.fixture
def late(monkeypatch):
    """Once this is called, the device runs late. It returns the list of waits."""
    return lambda: LateDevice(monkeypatch).waits


class Layer:
    """A linear layer's input, under an absolute bound, so that its spread sets its stream's size."""

    def __init__(self, **options):
        weight = torch.nn.Parameter(torch.randn(8, 128))
        self.model = Apply(lambda x: F.linear(x, weight), torch.randn(160, 128))
        self.compressor = comet.attach(self.model, comet.policies.FixedBound(abs_error=BOUND), **options)

    def step(self, spread, settle=True):
        """Returns the bytes that the report counts."""
        x = self.model.values[0].data = spread * torch.randn(160, 128)
        output = self.model()
        if settle:
            self.compressor.report()
        error = (output.grad_fn._saved_self.double() - x.double()).abs().max()
        assert 0 < error <= BOUND
        output.sum().backward()
        return self.compressor.report().stored_bytes


def test_a_settled_stream_is_written_once_into_a_buffer_of_its_own_size(rooms):
    layer = Layer()
    layer.step(1)
    size = layer.step(1)
    del rooms[:]
    assert [layer.step(1) for _ in range(3)] == rooms
    assert max(rooms) <= 1.06 * size < 160 * 128 * 4 / 3


@pytest.mark.parametrize("arrives", ["before backward", "after backward"])
@pytest.mark.parametrize("spread", [1.5, 100])
def test_a_stream_that_does_not_fit_keeps_its_bound(rooms, late, spread, arrives):
    layer = Layer()
    usual = layer.step(1)
    del rooms[:]
    late()
    assert layer.step(spread, settle=arrives == "before backward") > rooms[0] >= usual
    assert len(rooms) == (2 if arrives == "before backward" else 1)
    del rooms[:]
    layer.step(spread)
    assert len(rooms) == 1


def test_memory_that_is_freed_while_its_receipt_is_on_the_way_is_not_read(monkeypatch):
    storages = []
    model = Apply(lambda x: storages.append(x.untyped_storage()) or F.gelu(x), torch.randn(160, 128))
    monkeypatch.setattr(Window, "advance", lambda *_, **__: None)
    comet.attach(model, Policy())
    output = model()
    storages[0].resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        output.sum().backward()


def test_a_stream_of_outliers_alone_comes_back_exactly():
    layer = Layer()
    layer.step(1)
    x = layer.model.values[0].data = 1e30 * torch.randn(160, 128)
    output = layer.model()
    assert layer.compressor.report().stored_bytes >= x.nbytes
    assert torch.equal(output.grad_fn._saved_self, x)


def test_a_buffer_that_is_far_too_large_is_not_kept_and_not_taken_again(rooms):
    layer = Layer()
    large = layer.step(100)
    assert layer.step(0.1) < large / 2
    layer.step(0.1)
    del rooms[:]
    assert [layer.step(0.1)] == rooms


def test_a_site_s_size_is_remembered_through_measured_steps_and_new_bounds(rooms):
    model = Apply(lambda x: F.gelu(x).sum(), torch.randn(160, 128))
    comet.attach(model)
    for _ in range(12):
        model().backward()
    assert len(rooms) <= 12 + 3


def chain(length):
    def function(x):
        for _ in range(length):
            x = F.gelu(x) + 0.5
        return x

    return Apply(function, torch.randn(64, 64))


@pytest.mark.parametrize("offload", [False, True])
def test_the_gradient_does_not_depend_on_when_the_receipts_arrive(late, offload):
    def gradients():
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(64, 64))
        model = Apply(lambda x: F.gelu(F.layer_norm(x, (64,))).tanh().relu() @ weight, torch.randn(64, 64))
        comet.attach(model, Policy(), offload=offload)
        return torch.stack([gradient(model) for _ in range(3)])

    early = gradients()
    late()
    assert torch.equal(gradients(), early)


def test_offload_changes_no_value():
    gradients = []
    for offload in (False, True):
        torch.manual_seed(0)
        compressor = comet.attach(model := chain(3), Policy(), offload=offload)
        output = model()
        compressor.report()  # waits for the receipts, so that backward decodes the streams
        gradients.append(torch.autograd.grad(output.sum(), model.values[0])[0])
    assert torch.equal(*gradients)


@pytest.mark.parametrize(("capacity", "in_flight"), [(1 << 30, 12), (6 * 64 * 64 * 4, 6), (0, Window.FEWEST)])
def test_the_host_waits_only_when_it_is_a_whole_window_ahead(late, monkeypatch, capacity, in_flight):
    monkeypatch.setattr(Window, "trim", lambda window: None)  # to see the window as it is during the pass
    model = chain(12)
    compressor = comet.attach(model, Policy())
    window = compressor._steps.window
    window.capacity = capacity
    gradient(model)
    window.drain()
    waits = late()
    output = model()
    assert (len(window.flights), len(waits)) == (in_flight, 12 - in_flight)
    output.sum().backward()
    assert len(waits) == 12 - in_flight


def test_a_tensor_that_is_changed_in_flight_raises(late):
    model = Apply(torch.relu, torch.randn(64, 64))
    comet.attach(model, Policy())
    late()
    output = model()
    output.detach().sub_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("share", [0.6, 0.35])
def test_a_budget_counts_what_is_in_flight_and_does_not_depend_on_when_it_lands(late, share):
    def run():
        torch.manual_seed(0)
        model = Tower(3)
        budget = int(share * plain_bytes(model, 64))
        compressor = comet.attach(model, Policy(), budget=budget, seed=1)
        gradients = []
        for _ in range(3):
            gradients.append(gradient(model, 64))
            assert (
                0.6 * budget
                < compressor.report().stored_bytes
                <= compressor._steps.budget.most_held
                <= budget
            )
        return torch.stack(gradients)

    prompt = run()
    late()
    assert torch.equal(run(), prompt)


def test_a_charge_lands_only_once_its_stream_has_been_encoded_again(late):
    """Until then the values are held. In the first step every stream is encoded twice."""
    late()
    model = Tower(3)
    compressor = comet.attach(model, Policy(), budget=int(0.35 * plain_bytes(model, 64)))
    loss = model(64)
    compressor._steps.budget.ledger.land()
    streams = [o for o in gc.get_referrers(Encoded) if type(o) is Encoded]
    assert len(streams) > 3
    assert all(stream.launch is None for stream in streams)
    loss.backward()
