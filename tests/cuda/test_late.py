"""Faults that only a device which runs behind the host can show. Each is planted, and must be caught."""

import itertools
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

import comet
from comet.devices.gpu import Gpu
from comet.devices.window import Window
from comet.policies.base import Policy
from tests.cuda.test_launches import on_emulator
from tests.emulator.late import LateDevice
from tests.training.gradients import Apply, gradient

pytestmark = on_emulator


def reads_a_size_too_early(monkeypatch):
    add = Window.add
    monkeypatch.setattr(
        Window, "add", lambda window, flight: add(window, flight._replace(has_arrived=lambda: True))
    )


class Livelock(Exception):
    pass


def reuses_a_receipt_in_flight(monkeypatch):
    launch, launches = Gpu._launch, itertools.count()

    def in_the_first_slot(gpu, *arguments):
        if next(launches) > 50:  # streams that read each other's sizes are encoded again without end
            raise Livelock
        gpu._launches = 0
        launch(gpu, *arguments)

    monkeypatch.setattr(Gpu, "_launch", in_the_first_slot)


def trains_rightly():
    """Tensors of very different rates, with a report between the two passes, which settles every stream."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(64, 64))
    sparse = torch.randn(256, 64) * (torch.rand(256, 64) < 0.01)
    model = Apply(
        lambda a, b: (a @ weight).sum() + (F.pad(b, (0, 0, 0, 1)) @ weight).sum(),
        sparse,
        torch.randn(512, 64),
    )
    model.weight = weight
    exact, compressor = gradient(model), comet.attach(model, Policy())
    for _ in range(2):
        model.zero_grad()
        loss = model()
        sizes = [site["stored_bytes"] for site in compressor.report().sites]
        if not 100 < sizes[0] < sizes[1] / 3 < 512 * 64 / 3:
            return False
        loss.backward()
    return (weight.grad.flatten() - exact[: 64 * 64]).norm() < 0.5 * exact[: 64 * 64].norm()


def test_the_product_passes(monkeypatch):
    LateDevice(monkeypatch)
    assert trains_rightly()


@pytest.mark.prompt
@pytest.mark.parametrize("plant", [reads_a_size_too_early, reuses_a_receipt_in_flight])
def test_a_planted_fault_passes_on_a_prompt_device_and_fails_on_a_late_one(monkeypatch, plant):
    plant(monkeypatch)
    assert trains_rightly()
    LateDevice(monkeypatch)
    with suppress(Livelock):
        assert not trains_rightly()
