"""Chooses the cards that setup.py compiles the kernels for."""

import re
import shutil
import subprocess
import sys
from collections.abc import Collection

OLDEST = 75
DEFAULT = 75, 80, 90  # a card also runs the code of an earlier one with the same first digit

_BY_NAME = {
    "kepler": "3.5",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "volta+tegra": "7.2",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ampere+tegra": "8.7",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 10.3 12.0 12.1",
    "blackwell+tegra": "11.0",
}
_PRESENT, _ANY = {"native", "auto"}, {"all", "common"}


def _say(message: str) -> None:
    print(f"cometz: {message}", file=sys.stderr)


def _numbers(text: str) -> set[int]:
    return {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", text)}


def present_cards() -> set[int]:
    """Without a driver, nvidia-smi is missing or prints no number of this form."""
    if shutil.which("nvidia-smi") is None:
        return set()
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return set() if done.returncode else _numbers(done.stdout)


def compiled_by(nvcc: str) -> set[int]:
    listing = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
    return set(map(int, re.findall(r"sm_(\d+)", listing)))


def choose(wanted: str, present: Collection[int], supported: Collection[int]) -> list[int]:
    """`wanted` is TORCH_CUDA_ARCH_LIST, in any of the forms that torch takes."""
    default = {number for number in DEFAULT if number in supported}
    numbers: set[int] = set()
    for word in re.findall(r"[^\s;,]+", wanted) or ["native"]:
        name = word.lower().removesuffix("+ptx")
        if name in _PRESENT | _ANY:
            numbers |= set(present) if present and name in _PRESENT else default
        elif name in _BY_NAME or re.fullmatch(r"\d+\.\d[af]?", name):
            numbers |= _numbers(_BY_NAME.get(name, name))
        else:
            _say(
                f"leaving out {word!r} in TORCH_CUDA_ARCH_LIST, which takes cards like '8.0;9.0' or 'Ampere'"
            )
    usable = {number for number in supported if number >= OLDEST}
    for number in sorted(numbers - usable):
        cause = (
            f"the kernels need sm_{OLDEST} or later" if number < OLDEST else "this nvcc does not support it"
        )
        _say(f"leaving out sm_{number}, since {cause}")
    if not numbers & usable:
        _say(f"building for {', '.join(f'sm_{number}' for number in sorted(default))} instead")
    return sorted(numbers & usable or default)


def nvcc_flags(numbers: list[int]) -> list[str]:
    """Machine code for each card, and PTX of the latest for the cards that come after it."""
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*flags, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]
