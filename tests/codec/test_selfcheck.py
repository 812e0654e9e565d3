"""The self-check refuses a device that is wrong in either direction."""

import pytest
import torch

from comet.codec import selfcheck
from comet.codec.engine import CpuEngine
from comet.codec.recipe import Mode


class StandIn:
    """A device that is the CPU, but for one planted fault."""

    device = torch.device("cpu")

    def __init__(self, fault=None):
        self.fault = fault

    def encode(self, values, recipe):
        if self.fault == "a value" and recipe.mode == Mode.STOCHASTIC_SIGN:
            values = values.index_fill(0, torch.tensor(9000), 50)
        stream = CpuEngine().encode(values, recipe)
        return torch.full_like(stream, 255) if self.fault == "the stream" else stream

    def decode(self, stream, values, mapping):
        CpuEngine().decode(stream, values, mapping=mapping)
        if self.fault == "a decoded bit" and values.dtype == torch.bfloat16:
            values.view(torch.int16)[-1] ^= 1

    def round_trip(self, values, recipe, decoded, mapping):
        CpuEngine().round_trip(values, recipe, decoded, mapping)
        if self.fault == "a round trip" and recipe.mode == Mode.GATE:
            decoded[1] = 77

    def measure(self, job, results):
        CpuEngine().measure(job, results)
        if self.fault == "a unit":
            results.view(-1)[0] *= 1.01


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("a value", "stochastic_sign"),
        ("the stream", "float32"),
        ("a decoded bit", "bfloat16"),
        ("a round trip", "gate"),
        ("a unit", "statistics"),
    ],
)
def test_a_fault_is_caught_and_named(fault, case):
    selfcheck.check(StandIn())
    with pytest.raises(RuntimeError, match=f"self-check.*{case}"):
        selfcheck.check(StandIn(fault))


def test_it_covers_every_mode():
    assert {recipe.mode for _, recipe in selfcheck._cases()} == set(Mode)
