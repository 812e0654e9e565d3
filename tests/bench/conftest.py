import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def script(monkeypatch):
    """Imports one of bench/."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    threads = torch.get_num_threads()
    yield importlib.import_module
    torch.set_num_threads(threads)
