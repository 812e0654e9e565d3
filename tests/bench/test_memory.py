import subprocess
import sys
from pathlib import Path

PEAKS = """
import torch
from memory import keep_freed_memory, peak_of

def step():
    kept = []
    for size in range(8, 24):
        passing = torch.ones(size << 20, dtype=torch.uint8)
        kept.append(torch.ones(1 << 20, dtype=torch.uint8))
        del passing

print(peak_of(step, torch.device("cpu")) / 2**20)
keep_freed_memory()
blocks = [(torch.ones(size << 20, dtype=torch.uint8), torch.ones(1 << 16)) for size in range(9, 25)]
blocks = [pin for _, pin in blocks]
print(peak_of(step, torch.device("cpu")) / 2**20)
"""


def test_a_peak_does_not_depend_on_the_holes_that_earlier_steps_left_in_the_heap():
    said = subprocess.check_output([sys.executable, "-c", PEAKS], cwd=Path(__file__).parents[2] / "bench")
    fresh, later = map(float, said.split())
    assert 38 < fresh < 44  # the largest passing tensor, and all that are kept
    assert 38 < later < 44
