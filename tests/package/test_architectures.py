import runpy
from pathlib import Path

import pytest

CARDS = runpy.run_path(str(Path(__file__).parents[2] / "kernels/architectures.py"))
choose, nvcc_flags = CARDS["choose"], CARDS["nvcc_flags"]
CUDA_12 = [50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90]


@pytest.mark.parametrize(
    ("wanted", "present", "chosen", "words"),
    [
        ("", [], [75, 80, 90], ""),
        ("", [75], [75], ""),
        ("native", [86, 90], [86, 90], ""),
        ("All", [86], [75, 80, 90], ""),
        ("8.0;9.0a+PTX", [75], [80, 90], ""),
        ("Turing Ampere,Ada", [], [75, 80, 86, 89], ""),
        ("5.2 7.0 7.5 8.6+PTX", [], [75, 86], "leaving out sm_70, since the kernels need sm_75"),
        ("9.0 12.0+PTX", [], [90], "leaving out sm_120, since this nvcc does not support it"),
        ("Pascal", [], [75, 80, 90], "building for sm_75, sm_80, sm_90 instead"),
        ("", [120], [75, 80, 90], "leaving out sm_120"),
        ("sm_80 9.0", [], [90], "leaving out 'sm_80'"),
    ],
)
def test_the_cards_to_build_for(capsys, wanted, present, chosen, words):
    assert choose(wanted, present, CUDA_12) == chosen
    said = capsys.readouterr().err
    assert words in said if words else not said


def test_the_latest_card_also_gets_ptx():
    assert [flag.rpartition("code=")[2] for flag in nvcc_flags([75, 90])] == ["sm_75", "sm_90", "compute_90"]
