import gc
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from comet import _native
from comet.training import steps
from comet.training.options import tier_options
from tests.emulator.late import LateDevice

settings.register_profile(
    "comet",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=60 if _native.EMULATED else 300,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("comet")

# Tests compare one run with another, which TF32's rounding and convolutions' atomic sums would set apart.
if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)], scope="session")
def device(request):
    return (
        torch.device("cuda", torch.cuda.current_device()) if request.param == "cuda" else torch.device("cpu")
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def fresh_heap():
    """Some tests walk the heap, which the libraries that earlier ones imported would make slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def without_tier(monkeypatch):
    """Makes `offload=False` the default, for tests of what happens to compressed tensors. The first steps
    would otherwise be exact, and such a test could not fail.
    """
    monkeypatch.setattr(steps, "tier_options", lambda given, size: tier_options(given or False, size))


def pytest_addoption(parser):
    parser.addoption("--late", action="store_true", help="under tests/emulator/run, have the device run late")


@pytest.fixture(autouse=True)
def late_device(request, monkeypatch):
    if request.config.getoption("late") and not request.node.get_closest_marker("prompt"):
        if not _native.EMULATED:
            pytest.fail("--late needs tests/emulator/run")
        LateDevice(monkeypatch)
