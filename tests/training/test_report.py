"""The user sees what was stored, and steers it."""

import json

import pytest
import torch
import torch.nn.functional as F

import comet
from tests.integrations.common import comet_warnings
from tests.training import models
from tests.training.gradients import Apply, errors, gradient
from tests.training.test_budget import Tower

pytestmark = pytest.mark.usefixtures("without_tier")


def test_totals_match_what_autograd_would_hold(device):
    model, storages = models.Cnn().to(device), {}
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model()
    report = errors(model, draws=1).report
    assert report.raw_bytes == pytest.approx(
        sum(size for key, size in storages.items() if key not in own), rel=0.001
    )
    assert report.stored_bytes == sum(site["stored_bytes"] for site in report.sites)
    assert report.ratio == report.raw_bytes / report.stored_bytes
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert {"raw_bytes", "stored_bytes", "ratio", "noise", "sites"} <= set(data)


def test_the_table_gives_bounds_and_what_stayed_exact_and_why():
    model = Apply(lambda x, y: F.gelu(x) + y.sin(), *torch.randn(2, 64, 64))
    report = errors(model, policy=comet.policies.FixedBound(abs_error=0.125), draws=1).report
    assert {site["readers"][0]: site["bound"] for site in report.sites} == {
        "Gelu.self": 0.125,
        "Sin.self": None,
    }
    lines = str(report).splitlines()
    assert any("Gelu.self" in line and "0.125" in line and "16 KiB" in line for line in lines)
    assert any("Sin.self" in line and "has no rule" in line and "16 KiB" in line for line in lines)


def test_a_report_of_nothing_and_of_nothing_stored():
    model = Apply(lambda x: F.avg_pool2d(x, 2), torch.randn(4, 32, 32))
    compressor = comet.attach(model)
    assert "No forward pass" in str(compressor.report())
    gradient(model)
    assert json.loads(json.dumps(compressor.report().to_dict(), allow_nan=False))["stored_bytes"] == 0


@pytest.mark.parametrize(
    "exclude", [lambda model: [model.blocks], lambda model: "blocks.*", lambda model: ["blocks"]]
)
def test_excluded_modules_stay_exact(exclude):
    model = models.Cnn()
    sites = errors(model, draws=1, exclude=exclude(model)).report.sites
    inside = [site for site in sites if site["module"].startswith("blocks")]
    assert inside
    assert all(site["reason"] == "it is excluded" for site in inside)
    assert any(site["form"] == "values" for site in sites)


def test_an_exact_region_stays_exact():
    def partly(x, y):
        with comet.exact():
            x = F.gelu(x)
        return x + F.gelu(y)

    model = Apply(partly, *torch.randn(2, 64, 64))
    exact = gradient(model)
    comet.attach(model)
    assert [bool(half.any()) for half in (gradient(model) - exact).chunk(2)] == [False, True]


def test_a_deep_models_report_fits_one_screen_and_the_whole_table_is_one_call_away():
    model = Tower(30)
    compressor = comet.attach(model, budget="4MiB", exclude="layers.*.down")
    with comet_warnings():
        gradient(model, 64)
    report = compressor.report()
    lines, totals = str(report).splitlines(), report.to_dict()
    assert len(lines) < 35 < len(report.sites) < len(report.table().splitlines())
    assert "of a budget of 4 MiB" in lines[0]
    assert "noise" in lines[0]
    assert all(word in lines[1] for word in ("kept", "derived", "compressed", "recomputed"))
    assert lines[2].startswith("The peak is about")
    assert "it is excluded" in lines[7]
    assert "narrow `exclude`" in lines[7]
    assert any(line.startswith("layers.* ") and " 30 " in line for line in lines)
    parts = [totals[f"{name}_bytes"] for name in ("kept", "derived", "compressed", "recomputed")]
    assert sum(parts) == report.raw_bytes
    assert totals["budget"] == report.budget == 4 << 20


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_a_resumed_run_that_compresses_nothing_says_so(autocast):
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 8))
    compressor = comet.attach(model, comet.policies.FixedBound(abs_error=0))
    compressor.load_state_dict(compressor.state_dict() | {"steps": 1000})
    with pytest.warns(UserWarning, match="nothing is being compressed"):
        for _ in range(16):
            gradient(model, torch.randn(2048, 64), autocast=autocast)
