#!/usr/bin/env bash
# Installs an sdist, a wheel built from it and the committed tree's git URL, each into a new environment outside
# the checkout, and runs the README's example and `cometz demo` there. The one wheel is tried with the newest
# torch and with the oldest that is supported.
#
#   tests/package/check.sh [PYTHON PYTHON]
#
# torch is large, so it is installed once a version and the new environments borrow it. The arguments are two
# interpreters of one Python version that have the dependencies already; without them both are set up.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1

if [ $# -eq 0 ]; then
    for torch in torch 'torch==2.11.*'; do
        python3 -m venv "torch-$#"
        "torch-$#/bin/pip" install --quiet "$torch" numpy rich xxhash
        set -- "$@" "$work/torch-$#/bin/python"
    done
fi
[ $# -eq 2 ] || { echo "usage: $0 [PYTHON PYTHON]" >&2; exit 2; }

torch_version() { "$1" -c 'from importlib.metadata import version; print(version("torch"))'; }
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
[ "$(torch_version "$1")" != "$(torch_version "$2")" ] || { echo "both have the same torch" >&2; exit 2; }

# try NAME PYTHON REQUIREMENT CUDA, where CUDA says whether the kernels must have been built.
try() {
    echo "== $1, with torch $(torch_version "$2")"
    "$2" -m venv "$1"
    site_packages "$2" >"$(site_packages "$1/bin/python")/borrowed.pth"
    "$1/bin/pip" install --quiet "$3"
    "$1/bin/python" - "$4" <<'PYTHON'
import sys
from pathlib import Path

import comet

package = Path(comet.__file__).parent
assert package.is_relative_to(sys.prefix), f"comet came from {package}"
assert (package / "py.typed").exists() and (package / "_native.pyi").exists(), "the types are missing"
print(comet.backends())
assert comet.backends()["cuda"]["built"] == (sys.argv[1] == "yes")
PYTHON
    sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" | "$1/bin/python" -
    "$1/bin/cometz" demo --epochs 1
}

git clone --quiet "$root" clone
"$1" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
cuda=yes
if grep -q "building the CPU backend alone" build.log; then
    cuda=no
    echo "There is no nvcc, so the wheel has no CUDA kernels."
fi

try wheel "$1" dist/*.whl $cuda
try same-wheel "$2" dist/*.whl $cuda
# The wheel has shown that the sdist holds the kernels, and they take most of a build's time.
export COMET_CUDA=0
try sdist "$1" dist/*.tar.gz no
try git "$1" "git+file://$root" no
echo "The package installs and runs."
