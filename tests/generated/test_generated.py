"""Generated models, beside their plain twins. `make generated-models` runs many more."""

import pytest
from hypothesis import given, reject, settings

from tests.generated.checks import NoPlainGradient, Trial
from tests.generated.programs import Program, programs

EXAMPLES = 50  # about a minute on one core


@settings(max_examples=EXAMPLES)
@given(programs())
def test_a_generated_model_keeps_every_promise(program):
    try:
        faults = Trial(program).faults
    except NoPlainGradient:
        reject()
    assert not faults, "\n".join([*map(str, faults), f'Its steps: python -m tests.generated "{program}"'])


@pytest.mark.parametrize(
    "program",
    [Program(["half_in_place", "tanh"]), Program(["sliced", "linear"], budget=0.6, recompute=True)],
    ids=str,
)
def test_a_program_with_an_odd_view(program):
    assert not Trial(program).faults
