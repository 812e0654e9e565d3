import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import comet
from tests.integrations.common import Block, mlp_block, stack


def report_of(model, **options):
    compressor = comet.attach(model, **options)
    model(torch.randn(4, 32, 64))
    return compressor.report()


def test_the_picture_shows_the_reports_bytes_and_bounds(tmp_path):
    pytest.importorskip("matplotlib")
    report = report_of(stack(Block, 2), exclude="1.down")
    sizes, bounds = report.plot(tmp_path / "report.png").axes
    raw, stored, exact = (1024 * sum(bars.datavalues) for bars in sizes.containers)
    assert (raw, stored) == pytest.approx((report.raw_bytes, report.stored_bytes))
    assert exact == pytest.approx(sum(site["stored_bytes"] for site in report.sites if site["reason"]))
    drawn = [bound for points in bounds.collections for bound, _ in points.get_offsets()]
    assert sorted(drawn) == sorted(site["bound"] for site in report.sites if site["bound"])
    assert "*.down" in [label.get_text() for label in sizes.get_yticklabels()]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_deep_model_that_is_all_exact():
    pytest.importorskip("matplotlib")
    model = nn.Sequential(OrderedDict((f"block{index}", mlp_block()) for index in range(70)))
    sizes, bounds = report_of(model, exclude="*").plot().axes
    assert len(sizes.get_yticks()) <= 60 < len(sizes.containers[0])
    assert not bounds.collections


def test_repeated_layers_share_a_bar():
    pytest.importorskip("matplotlib")
    bars = [len(report_of(stack(Block, depth)).plot().axes[0].containers[0]) for depth in (2, 12)]
    assert bars[0] == bars[1] < 10


def test_an_empty_report():
    with pytest.raises(ValueError, match="no forward pass"):
        comet.attach(mlp_block()).report().plot()


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "matplotlib.figure", raising=False)
    with pytest.raises(ImportError, match=r"matplotlib is not installed.*\[plot\]"):
        report_of(mlp_block()).plot()
