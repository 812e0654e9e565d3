import pytest

from tests.offload.stand_in import StandInGpu


@pytest.fixture
def gpu(monkeypatch):
    return StandInGpu(monkeypatch)


@pytest.fixture(params=["file", "pinned", "file from a GPU"])
def offload(request, tmp_path):
    """The keyword that selects each tier."""
    if request.param == "file":
        yield True
        return
    gpu = request.getfixturevalue("gpu")
    yield True if request.param == "pinned" else tmp_path
    assert not gpu.overwritten
