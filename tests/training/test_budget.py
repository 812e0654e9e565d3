"""`budget=`: it holds in every step, and comet does the least work that fits."""

import re

import pytest
import torch
from torch import nn

import comet
from comet.budget.gpu_memory import GpuMemory, room_on, still_to_come
from comet.policies import FixedBound
from comet.policies.base import Policy
from comet.sizes import budget_bytes
from tests.integrations.common import Block, comet_warnings, stack
from tests.training import models
from tests.training.gradients import Apply, flat_gradient, forms, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")

SLACK = 0.015  # of what a plain pass holds, for comet's own tables


class Tower(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.first, self.layers = nn.Linear(16, 64), stack(Block, depth)

    def forward(self, length=256, seed=0):
        x = torch.randn(2, length, 16, generator=torch.Generator().manual_seed(seed))
        return (self.layers(self.first(x)) - x.repeat(1, 1, 4)).square().mean()


def plain_bytes(model, *inputs):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(*inputs)
    parameters = {p.untyped_storage()._cdata for p in model.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in parameters)


def held_by_step(model, *calls):
    """Measured from outside. Each call is a tuple of arguments."""
    model.zero_grad(set_to_none=False)
    torch.manual_seed(1)
    weights = [p.detach() for p in model.parameters()]  # so that a saved view of one adds nothing
    start = live_bytes()
    losses = [model(*arguments) for arguments in calls or [()]]
    held = live_bytes() - start
    del weights
    sum(losses).backward()
    return held


@pytest.mark.parametrize(
    ("given", "count"),
    [
        (123456, 123456),
        (2e9, 2 * 10**9),
        (0, 0),
        ("6GiB", 6 * 2**30),
        ("500 MB", 500 * 10**6),
        (" 1.5 gib ", 3 * 2**29),
        ("0.29MB", 290_000),
        ("64kB", 64_000),
        ("1_000_000", 10**6),
        ("Auto", None),
    ],
)
def test_sizes(given, count):
    assert budget_bytes(given) == count


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (-1, ValueError, "not negative"),
        ("-2GiB", ValueError, "not negative"),
        (float("nan"), ValueError, "finite"),
        (float("inf"), ValueError, "finite"),
        (0.5, ValueError, "not a share"),
        ("50%", ValueError, "'50%'"),
        ("6 G", ValueError, '"6GiB"'),
        ("", ValueError, '"6GiB"'),
        (True, TypeError, "not bool"),
        ([1], TypeError, "not list"),
    ],
)
def test_a_budget_that_is_no_size_is_refused(given, error, words):
    model = Tower(1)
    with pytest.raises(error, match=f"budget must be.*{words}"):
        comet.attach(model, budget=given)
    comet.attach(model).detach()


@pytest.mark.parametrize("build", [Tower, models.Cnn, models.Transformer, models.Experts, models.UNet])
@pytest.mark.parametrize("share", [1.02, 10])
def test_with_room_for_everything_the_gradient_is_the_plain_one(build, share):
    model = build()
    exact, raw = gradient(model), plain_bytes(model)
    compressor = comet.attach(model, budget=int(share * raw))
    for _ in range(12):
        assert torch.equal(gradient(model), exact)
    report = compressor.report()
    assert report.noise in (0, None)
    assert report.to_dict()["compressed_bytes"] == 0
    assert report.stored_bytes == pytest.approx(raw, rel=0.05)


def test_deriving_comes_before_any_loss():
    model = Tower()
    exact, raw = gradient(model), plain_bytes(model)
    compressor = comet.attach(model, budget=int(0.8 * raw))
    for _ in range(4):
        assert noise_between(gradient(model), exact) < 1e-10
    report = compressor.report().to_dict()
    assert report["compressed_bytes"] == 0
    assert 0.19 * raw < report["derived_bytes"] < 0.25 * raw


@pytest.mark.parametrize("build", [Tower, models.Cnn, models.Transformer])
@pytest.mark.parametrize("share", [0.6, 0.3])
def test_it_holds_in_every_step(build, share):
    model = build()
    exact, raw = gradient(model), plain_bytes(model)
    with comet_warnings() as warned:
        compressor = comet.attach(model, budget=int(share * raw))
        held = [held_by_step(model) for _ in range(11)]
    assert not warned
    assert max(held) <= (share + SLACK) * raw
    assert compressor.report().stored_bytes <= share * raw
    assert noise_between(flat_gradient(model), exact) < 0.1


def test_it_uses_its_room_and_leaves_exact_what_backward_reads_first():
    model = Tower()
    exact, raw = gradient(model), plain_bytes(model)
    noises = []
    for share in (0.45, 0.25):
        compressor = comet.attach(model, FixedBound(rel_error=0.01), budget=int(share * raw))
        for _ in range(3):
            noises.append(noise_between(gradient(model), exact))
        report = compressor.report()
        compressor.detach()
        assert 0.85 * share * raw < report.stored_bytes <= share * raw
        lossy = {
            site["module"].split(".")[1] for site in report.sites if site["bound"] and "." in site["module"]
        }
        assert "0" in lossy
    assert 0 < noises[2] < noises[5]


@pytest.mark.parametrize("before", [32, 64])
def test_it_holds_for_a_longer_sequence_than_any_before(before):
    """The length is no tensor's, so nothing tells of it ahead."""
    model = Tower()
    raw = plain_bytes(model, 512)
    exact = gradient(model, 512)
    comet.attach(model, budget=int(0.3 * raw))
    for _ in range(10):
        gradient(model, before)
    assert held_by_step(model, (512,)) <= (0.3 + SLACK) * raw
    assert noise_between(flat_gradient(model), exact) < 0.1


@pytest.mark.parametrize("earlier_calls", [1, 4])
def test_it_covers_several_calls_of_the_model(earlier_calls):
    model = Tower(3)
    gradient(model)
    raw = plain_bytes(model)
    compressor = comet.attach(model, budget=int(1.3 * raw))
    for _ in range(3):
        held_by_step(model, *[()] * earlier_calls)
    assert held_by_step(model, *[(256, seed) for seed in range(4)]) <= 1.3 * raw + SLACK * 4 * raw
    assert compressor.report().raw_bytes == pytest.approx(4 * raw, rel=0.02)


@pytest.mark.parametrize("share", [0.3, 10])
def test_dropped_graphs_and_exceptions_give_their_bytes_back(share):
    model = Tower(3)
    compressor = comet.attach(model, budget=int(share * plain_bytes(model)))
    gradient(model)
    for _ in range(3):
        model()
    with model.layers[2].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model()
    live_bytes()
    assert compressor._steps.budget.ledger.totals == [0] * 6


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("share", [1.1, 10])
def test_a_spared_tensor_that_is_changed_in_place_raises(share, steps):
    class Edits(nn.Linear):
        def forward(self, edits=False):
            h = super().forward(torch.ones(256, 64)).exp()
            loss = h.sum()
            if edits:
                h.add_(1)
            return loss

    model = Edits(64, 64)
    comet.attach(model, budget=int(share * plain_bytes(model)))
    for _ in range(steps):
        gradient(model)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        model(True).backward()


def test_a_budget_that_cannot_be_met_gives_one_warning_with_one_that_would_do():
    model = Tower()
    exact, raw = gradient(model), plain_bytes(model)
    with comet_warnings() as warned:
        compressor = comet.attach(model, budget=raw // 100)
        noises = [noise_between(gradient(model), exact) for _ in range(11)]
    assert len(warned) == 1
    assert 'recompute="layers.*"' in warned[0]
    assert max(noises) < 0.1
    assert "cannot be met" in str(compressor.report())
    compressor.detach()

    with comet_warnings() as again:
        comet.attach(model, budget=re.search(r'would do is "(.*?)"', warned[0])[1])
        for _ in range(11):
            gradient(model)
    assert not again


def test_passes_without_backward_are_no_part_of_the_next_step():
    model = Tower(2)
    exact, raw = gradient(model), plain_bytes(model)
    compressor = comet.attach(model, budget=int(2.2 * raw))
    for _ in range(30):
        loss = model()  # noqa: F841  # each graph lives until the next has been made
    assert torch.equal(gradient(model), exact)
    assert compressor.report().raw_bytes < 2.2 * raw


def test_auto_on_a_cpu_says_to_give_a_size(monkeypatch):
    model = Tower(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="On a CPU, give a size"):
        comet.attach(model, budget="auto")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # so the model may yet move to the GPU
    comet.attach(model, budget="auto")
    with pytest.raises(ValueError, match="On a CPU, give a size"):
        model()


def test_a_model_without_repeated_layers_gets_no_pattern_to_recompute():
    comet.attach(model := Apply(torch.sin, torch.randn(64, 64)), budget=0)
    with pytest.warns(UserWarning, match="With recompute=, comet could also checkpoint"):
        gradient(model)


def test_auto_leaves_room_for_the_optimizer_and_for_backward():
    parameters = [nn.Parameter(torch.zeros(1000, dtype=torch.bfloat16)), torch.zeros(500)]
    assert still_to_come(parameters, has_stepped=False) == 2000 + 12_000
    assert still_to_come(parameters, has_stepped=True) == 2000
    parameters[0].grad = torch.zeros_like(parameters[0])
    assert still_to_come(parameters, has_stepped=True) == 0

    card = GpuMemory(
        free=50_000, allowed=80_000, reserved=20_000, allocated=10_000
    )  # another process has 10,000
    assert room_on(card, held=0, to_come=14_000, backward=None) == 20_000
    assert room_on(card, held=0, to_come=2000, backward=4000) == 48_000
    assert room_on(card, held=1000, to_come=2000, backward=4000) == 49_000
    assert room_on(card._replace(allowed=40_000), held=0, to_come=2000, backward=4000) == 21_000
    assert room_on(card, held=0, to_come=60_000, backward=4000) == 0


def test_calibration_does_not_count_as_steps_of_the_optimizer(monkeypatch):
    asked = []
    monkeypatch.setattr("comet.budget.budget.room_for", lambda *given: asked.append(given[2]) or 10**6)
    compressor = comet.attach(model := Tower(1), budget=1)
    compressor._steps.budget._is_auto = True
    compressor.calibrate(model)
    for _ in range(3):
        model().backward()
    assert asked[-3:] == [False, False, True]


def test_auto_allows_for_the_square_of_a_longer_input(monkeypatch):
    asked = []
    monkeypatch.setattr("comet.budget.budget.room_for", lambda *given: asked.append(given[3]) or 10**9)
    compressor = comet.attach(model := nn.Sequential(nn.Linear(64, 64), nn.Tanh()), budget=1)
    compressor._steps.budget._is_auto = True
    for rows in (64, 64, 128):
        model(torch.randn(rows, 64)).sum().backward()
    assert asked == [None, 4 * 64 * 64 * 4, 4 * asked[1]]


@pytest.mark.parametrize("plane", [4, 32], ids=["exact", "compressed"])
def test_a_norm_whose_output_is_not_derived_holds_no_more_than_is_reported(plane):
    """The scales and shifts for deriving the output take 16 bytes a plane."""
    model = Apply(
        lambda x: torch.instance_norm(x, *[None] * 4, True, 0, 1e-5, False).sin().sum(),
        torch.randn(64, 64, plane),
    )
    compressor = comet.attach(model, Policy())
    for _ in range(2):
        assert held_by_step(model) <= compressor.report().stored_bytes + 4096


def test_a_norm_s_scales_and_shifts_are_counted_although_the_first_save_of_its_output_is_dropped():
    def function(x, w):
        y = torch.instance_norm(x, *[None] * 4, True, 0, 1e-5, False)
        y.sin()
        return (y @ w).sum()

    compressor = comet.attach(model := Apply(function, torch.randn(64, 64, 32), torch.randn(32, 8)), Policy())
    assert held_by_step(model) <= compressor.report().stored_bytes + 4096
    assert forms(compressor.report())["Mm.self"] == "computed again"
