"""What the command says of a field's bound and errors."""

import re

import numpy as np
import pytest


def numbers(text):
    return {name: float(value) for name, value in re.findall(r"^(\D+): (\S+?)(?: dB)?$", text, re.MULTILINE)}


@pytest.mark.parametrize("fill", ["-999", "-1e3", "nan"])
def test_the_bound_and_the_errors_leave_out_missing_points(cometz, field, fill):
    marked = field.copy()
    marked[:3] = float(fill)
    marked.astype(">f4").tofile("wind.float")
    present = field[3:].astype(float)
    said = cometz(
        f"compress wind.float a.cmz --rel-error 1e-3 --fill {fill} --dtype '>f4' --shape 10x20x30"
    ).err
    assert numbers(said)["absolute bound"] == pytest.approx(1e-3 * np.ptp(present), rel=1e-5)
    printed = numbers(cometz("decompress a.cmz b.npy --compare wind.float").out)
    back = np.load("b.npy")
    error = back[3:] - present
    assert np.array_equal(back[:3], marked[:3], equal_nan=True)
    assert printed["largest error"] == pytest.approx(abs(error).max(), rel=1e-5)
    assert printed["PSNR"] == pytest.approx(
        20 * np.log10(np.ptp(present) / np.sqrt(np.mean(error**2))), abs=0.01
    )
    assert printed["ratio"] == pytest.approx(field.nbytes / cometz.json("info a.cmz")["file_bytes"], abs=0.01)


def test_many_tensors_get_their_least_and_largest_bound(cometz, field):
    np.savez("a.npz", **{f"t{power}": field * 2**power for power in range(9)})
    said = cometz("compress a.npz a.cmz --rel-error 1e-3").err
    assert re.search(r"least absolute bound: \S+, for t0\nlargest absolute bound: \S+, for t8", said)
    assert (
        len(re.findall(r"^ ?t\d ", cometz("decompress a.cmz b.npz --compare a.npz").out, re.MULTILINE)) == 9
    )


def test_another_file_is_not_taken_for_the_original(cometz, field):
    cometz("compress field.npy a.cmz --abs-error 0")
    np.save("other.npy", field[1:])
    assert "is not the original" in cometz.error("decompress a.cmz b.npy --compare other.npy")
    assert "is the input" in cometz.error("decompress a.cmz field.npy --force --compare field.npy")
    assert "largest error: 0\nPSNR: inf" in cometz("decompress a.cmz b.npy --compare field.npy").out
