"""What a build needs is in the sdist. check.sh builds and installs it, which takes minutes."""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TREES = ("comet", "src", "kernels")


def test_the_sdist_holds_every_source_and_nothing_built(tmp_path):
    for module in ("setuptools", "pybind11", "ninja"):
        pytest.importorskip(module)
    for tree in TREES:
        shutil.copytree(ROOT / tree, tmp_path / tree, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path.relative_to(tmp_path) for tree in TREES for path in (tmp_path / tree).rglob("*.*")}
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    with tarfile.open(next((tmp_path / "dist").iterdir())) as archive:
        shipped = {Path(*Path(member.name).parts[1:]) for member in archive if member.isfile()}
    assert {path for path in shipped if path.parts[0] in TREES} == {p for p in files if p.suffix != ".so"}
    assert {Path("comet/py.typed"), Path("comet/_native.pyi"), Path("comet/cli/data/digits.txt")} <= shipped


def test_the_demo_needs_no_optional_library(tmp_path):
    optional = ["sklearn", "matplotlib", "transformers", "lightning", "safetensors", "PIL"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({optional}))
import comet.cli
sys.argv = ["cometz", "demo", "--epochs", "1"]
sys.exit(comet.cli.main())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    peaks = dict(re.findall(r"^ +(\S.*?) +([\d.]+) MiB", result.stdout, re.MULTILINE))
    held = re.search(r"^ +comet +\S+ MiB +([\d.]+) MiB", result.stdout, re.MULTILINE)
    assert float(held[1]) > 1  # the streams, which torch's allocator does not see on a CPU
    assert float(peaks["comet, offload=True"]) < float(peaks["checkpointing"]) < float(peaks["plain"])
