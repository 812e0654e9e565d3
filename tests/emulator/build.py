"""Builds one of the emulator's products, and prints its path.

    build.py module   comet._native
    build.py faults   the program of planted faults

It imports neither torch nor comet, so it is quick when there is nothing to do.
"""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ninja
import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "emulator"

COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-g1", "-Wall", "-Wextra"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
INCLUDE = ["-I", str(HERE / "include")]

# Every access in a kernel becomes a call, which memory.cpp intercepts. Stores stay where the source has them.
KERNEL = [*COMMON, *SANITIZERS, *INCLUDE, "-x", "c++", "-O1", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
KERNEL += ["--param=asan-instrumentation-with-call-threshold=0", "-fno-move-loop-stores", "-fno-tree-dse"]
WRAPS = [f"-Wl,--wrap=__asan_{kind}{size}" for kind in ("load", "store") for size in (1, 2, 4, 8, 16, "N")]

MACHINE = [*COMMON, *INCLUDE, "-I", str(HERE), "-O2"]
HOST = [*COMMON, *SANITIZERS, "-O1"]
BINDINGS = [*COMMON, "-DCOMET_CUDA", "-DCOMET_EMULATOR", "-isystem", pybind11.get_include()]
BINDINGS += ["-isystem", sysconfig.get_path("include")]

Sources = dict[Path, list[str]]


def with_flags(paths: Iterable[Path], flags: list[str]) -> Sources:
    return dict.fromkeys(sorted(paths), flags)


def escaped(path: Path) -> str:
    return re.sub(r"([ :$])", r"$\1", str(path))


def build(name: str, sources: Sources, link_flags: list[str]) -> Path:
    """Products share one directory and one log, and so the objects that they have in common."""
    compiler = os.environ.get("COMET_EMULATOR_CXX", "g++")
    sources = sources | with_flags(HERE.glob("*.cpp"), MACHINE)
    objects = {path: "_".join(path.relative_to(ROOT).parts) + ".o" for path in sources}
    lines = ["rule compile", f"  command = {compiler} $flags -MD -MF $out.d -c $in -o $out"]
    lines += ["  depfile = $out.d", "  description = emulator: compile $out"]
    lines += [
        "rule link",
        f"  command = {compiler} $in $flags -o $out",
        "  description = emulator: link $out",
    ]
    for path, flags in sources.items():
        lines += [f"build {objects[path]}: compile {escaped(path)}", f"  flags = {shlex.join(flags)}"]
    lines += [f"build {name}: link {' '.join(objects.values())}"]
    lines += [f"  flags = {shlex.join([*SANITIZERS, *WRAPS, '-pthread', *link_flags])}", ""]

    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (BUILD / "build.ninja").write_text("\n".join(lines))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        command = [program, "-C", str(BUILD), *jobs]
        stale = "no work to do" not in subprocess.run([*command, "-n"], capture_output=True, text=True).stdout
        if stale and subprocess.run(command, stdout=sys.stderr).returncode:
            raise SystemExit("the emulator did not build")
    return BUILD / name


def build_module() -> Path:
    sources = with_flags(ROOT.glob("kernels/*.cu"), KERNEL)
    sources |= with_flags(ROOT.glob("src/**/*.cpp"), HOST) | {ROOT / "src/module.cpp": BINDINGS}
    return build("kernels" + sysconfig.get_config_var("EXT_SUFFIX"), sources, ["-shared"])


def build_faults() -> Path:
    return build("faults", {HERE / "faults.cu": KERNEL}, [])


if __name__ == "__main__":
    product = {"module": build_module, "faults": build_faults}[sys.argv[1]]
    print(product())
