"""bench/converge.py, on made-up data."""

import gzip
import json

import numpy as np
import pytest


@pytest.fixture
def command(script, tmp_path):
    generator = np.random.default_rng(0)
    for split in ("train", "t10k"):
        for kind, header, shape, top in (("images-idx3", 16, (128, 784), 256), ("labels-idx1", 8, 128, 10)):
            data = bytes(header) + generator.integers(top, size=shape, dtype=np.uint8).tobytes()
            (tmp_path / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(data, 1))
    words = ["--tasks", "fashion", "--steps", "2", "--fashion", str(tmp_path), "--out", str(tmp_path / "out")]
    return lambda more: script("converge").main([*words, *more.split()])


@pytest.mark.slow
@pytest.mark.usefixtures("without_tier")
def test_it_pairs_runs_and_resumes(command, tmp_path):
    out = tmp_path / "out"
    command("--seeds 1 --methods plain,GradientNoise")
    written = {path: path.stat().st_mtime_ns for path in out.glob("*.json")}
    ours, plain = (json.loads(path.read_text()) for path in sorted(written))
    assert ours["losses"][0] == plain["losses"][0] and ours["losses"][1] != plain["losses"][1]
    assert ours["ratio"] > 8 and plain["ratio"] == 1

    command("--seeds 2 --methods plain,GradientNoise,fixed-1.0")
    assert len(list(out.glob("*.json"))) == 6
    assert written == {path: path.stat().st_mtime_ns for path in written}
    rows = [line.split(" | ")[1:3] for line in (out / "table.md").read_text().splitlines()[2:]]
    assert rows == [["GradientNoise", "2"], ["fixed-1.0", "2"]]
    assert (out / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_differences_are_taken_seed_by_seed(script):
    outcomes = script("outcomes")
    scores = [("plain", 0, 2.0), ("plain", 1, 4.0), ("ours", 0, 2.02), ("ours", 1, 4.12), ("ours", 2, 9.0)]
    runs = [outcomes.Run("characters", method, seed, 1, score, 10, 0, []) for method, seed, score in scores]
    assert "| 2 | 3.0000 ± 1.4142 | 3.0700 | +2.00 ± 1.41% | +1.00 to +3.00 | 10.0 |" in outcomes.table(runs)


def test_a_second_score_gets_a_row_of_its_own(script):
    outcomes = script("outcomes")
    runs = [
        outcomes.Run("dpo", m, 0, 1, 0.5, 9, 0, [], {"margin": x}) for m, x in [("plain", 2.0), ("ours", 2.2)]
    ]
    assert "TRL: margin | ours | 1 | 2.0000 | 2.2000 | +10.00% |" in outcomes.table(runs)


def test_missing_data_shows_before_any_training(command, tmp_path):
    with pytest.raises(ValueError, match="gcn needs --cora"):
        command("--tasks fashion,gcn")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("cap", [10, 125, 1000, 54321])
@pytest.mark.parametrize("peak", [lambda n: 100 + 10 * n, lambda n: 20 + n * n, lambda n: 50 * (n // 7 + 1)])
def test_the_search_finds_the_largest_batch(script, peak, cap):
    fitting = [batch for batch in range(2, 10000) if peak(batch) <= cap]
    assert script("memory").largest(peak, cap) == max(fitting, default=0)
