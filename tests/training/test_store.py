"""The store's logic for a GPU, on a queue whose events complete late."""

import pytest
import torch
import torch.nn.functional as F

import comet
from comet.policies.base import Policy
from comet.saved import forward, store, verify
from comet.saved.queues import Queue
from tests.training import models
from tests.training.gradients import Apply, errors, gradient, live_bytes


class LateEvent:
    """Until it happens, the host's copy holds rubbish."""

    def __init__(self, queue, source):
        self.queue, self.source, self.done = queue, source.clone(), False
        self.host = torch.full_like(source, 1)

    def query(self):
        return self.done

    def happen(self):
        self.host.copy_(self.source)
        self.done = True

    def synchronize(self):
        self.queue.waits += 1
        assert all(event.done for event in self.queue.events[: self.queue.events.index(self)]), (
            "not the oldest"
        )
        self.happen()


class LateQueue(Queue):
    def __init__(self):
        self.events, self.waits, self.offloaded = [], 0, 0

    def fetch(self, tensor):
        self.events.append(event := LateEvent(self, tensor))
        return event.host, event

    def offload(self, tensor):
        self.offloaded += tensor.nbytes
        return super().offload(tensor)


@pytest.fixture
def queue(monkeypatch):
    late = LateQueue()
    monkeypatch.setattr(forward, "current_queue", lambda device: late)
    return late


def chain(x):
    for _ in range(12):
        x = F.gelu(x) + 1
    return x


@pytest.mark.parametrize("build", [models.Cnn, models.lora])
def test_a_step_never_waits_while_the_window_has_room(queue, monkeypatch, build):
    model = build()
    compressor = comet.attach(model, Policy(), seed=0)
    late = gradient(model, autocast=torch.bfloat16)
    assert queue.events
    assert queue.waits == 0
    sizes = compressor.report().to_dict()["sites"]
    compressor.detach()

    monkeypatch.undo()
    compressor = comet.attach(model, Policy(), seed=0)
    assert torch.equal(gradient(model, autocast=torch.bfloat16), late)
    assert compressor.report().to_dict()["sites"] == sizes


def test_the_window_bounds_what_is_in_flight_and_scratch_shrinks_once_sizes_arrive(queue):
    model = Apply(chain, torch.randn(256, 256))
    compressor = comet.attach(model, Policy())
    one = 256 * 256 * 4
    window = compressor._steps.window
    window.capacity = int(3.5 * one)
    start = live_bytes()
    output = model()
    assert queue.waits == 12 - 3
    assert 3 * one < window.nbytes <= window.capacity
    assert live_bytes() - start > 4 * one
    for event in queue.events:
        event.happen()
    stored = compressor.report().stored_bytes
    assert queue.waits == 12 - 3
    queue.events.clear()
    assert live_bytes() - start < stored + output.nbytes + 10000


def test_measuring_policies_work_with_late_events(queue):
    model = models.Transformer()
    compressor = comet.attach(model)
    for step in range(6):
        gradient(model, step)
    assert compressor.report().to_dict()["notes"] == []
    assert compressor.report().ratio > 8


def test_offload_moves_exactly_the_streams(queue):
    model = Apply(chain, torch.randn(64, 64))
    compressor = comet.attach(model, Policy(), offload=True)
    output = model()
    assert compressor.report().stored_bytes == queue.offloaded
    assert output.requires_grad


@pytest.mark.parametrize("slab_bytes", [1000, 9000, 70000])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_huge_tensors_go_in_slabs(queue, monkeypatch, slab_bytes, memory_format):
    monkeypatch.setattr(store, "SLAB_BYTES", slab_bytes)
    scales = torch.logspace(-3, 3, 6).view(6, 1, 1)
    values = (torch.randn(3, 6, 40, 41) * scales).contiguous(memory_format=memory_format)
    model = Apply(lambda x: F.batch_norm(x, None, None, training=True), values)
    compressor = comet.attach(model, Policy(), verify=True)
    saved = model().grad_fn._saved_input
    assert len(queue.events) >= values.nbytes / slab_bytes
    assert max(flight.nbytes for flight in compressor._steps.window._flights) < slab_bytes + 3000
    assert saved.stride() == values.stride()
    error = ((saved - values) / scales).abs().amax((0, 2, 3))
    assert ((error > 0.2) & (error < 0.26)).all()


@pytest.mark.parametrize("function", [F.gelu, F.relu, F.dropout, lambda x: x.sort()[0]])
def test_verify_catches_a_wrong_value(monkeypatch, function):
    engine = verify.engine_for(torch.device("cpu"))

    class Faulty:
        def decode(self, stream, values):
            engine.decode(stream, values)
            values.view(-1)[100] = -50

    monkeypatch.setattr(verify, "engine_for", lambda device: Faulty())
    with pytest.raises(RuntimeError, match=r"1 values of .* outside"):
        errors(Apply(function, torch.randn(64, 64)), verify=True)
