"""Builds comet._native with ninja: the CPU backend always, and the CUDA kernels where there is an nvcc."""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

# Backends agree to the bit only without FMA contraction. Nothing reads the exception flags, and loops that
# select between floats vectorise only if the compiler knows that.
HOST_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"]
DEVICE_FLAGS = ["-std=c++17", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"]
# These passes turn the quantizer's selects into branches, and GCC then leaves its loops scalar.
GCC_FLAGS = ["-fno-thread-jumps", "-fno-tree-pre", "-fno-tree-sink"]
X86_TARGETS = {
    "avx2": ["-mavx2", "-mbmi", "-mbmi2", "-mlzcnt"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mbmi", "-mbmi2", "-mlzcnt"],
}


def find_nvcc() -> str | None:
    if os.environ.get("COMET_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home and (nvcc := shutil.which("nvcc", path=f"{home}/bin")):
        return nvcc
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def architecture_flags(nvcc: str) -> list[str]:
    cards = runpy.run_path(str(ROOT / "kernels/architectures.py"))  # a build has no path to import from
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    return cards["nvcc_flags"](cards["choose"](wanted, cards["present_cards"](), cards["compiled_by"](nvcc)))


def runtime_flags(nvcc: str) -> list[str]:
    """Links the CUDA runtime statically, from the directories that nvcc itself would search."""
    steps = subprocess.run([nvcc, "--dryrun", "a.o"], capture_output=True, text=True, check=True).stderr
    libraries = re.search(r"LIBRARIES=(.*)", steps)
    directories = shlex.split(libraries[1]) if libraries else []
    beside = f"-L{Path(nvcc).resolve().parent.parent / 'lib'}"
    return [*directories, beside, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


def escaped(path: Path) -> str:
    return re.sub(r"([ :$])", r"$\1", str(path))


def ninja_file(output: Path) -> str:
    nvcc = find_nvcc()
    strict = os.environ.get("COMET_WERROR") == "1"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    threads = ["-fopenmp"] if sys.platform == "linux" else []
    host = [*compiler, *HOST_FLAGS, *threads, *(["-Wall", "-Wextra", "-Werror"] if strict else [])]
    if "clang" not in subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout:
        host += GCC_FLAGS
    link = [*threads, "-pthread", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    x86 = X86_TARGETS if platform.machine() in ("x86_64", "AMD64") else {}

    extra = {
        "module": ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include"), "-O1"]
        + (["-DCOMET_CUDA"] if nvcc else []),
        "backend": ["-DCOMET_X86_TARGETS"] if x86 else [],
    }
    objects = {}
    if nvcc:
        device = [
            nvcc,
            *DEVICE_FLAGS,
            *architecture_flags(nvcc),
            *(["-Werror=all-warnings"] if strict else []),
        ]
        objects |= {f"cuda_{path.stem}.o": (path, device) for path in sorted(ROOT.glob("kernels/*.cu"))}
        link += runtime_flags(nvcc)
    else:
        print("cometz: building the CPU backend alone, without nvcc or the CUDA kernels", file=sys.stderr)
    for name, flags in x86.items():
        defines = [f"-DCOMET_STAGES=k{name.title()}", f'-DCOMET_STAGES_NAME="{name}"']
        objects[f"stages_{name}.o"] = (ROOT / "src/cpu/stages.cpp", [*host, *flags, *defines])
    for path in sorted(ROOT.glob("src/**/*.cpp")):
        objects[f"{path.stem}.o"] = (path, host + extra.get(path.stem, []))

    lines = ["rule compile", "  command = $run -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
    lines += ["  description = compile $out", "rule link", "  command = $run -shared $in -o $out $flags"]
    for name, (path, command) in objects.items():
        lines += [f"build {name}: compile {escaped(path)}", f"  run = {shlex.join(command)}"]
    lines += [f"build {escaped(output)}: link {' '.join(objects)}", f"  run = {shlex.join(compiler)}"]
    return "\n".join([*lines, f"  flags = {shlex.join(link)}", ""])


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # One directory for every kind of build, so that an editable install reuses what is compiled.
        directory = ROOT / "build" / f"native-{sys.implementation.cache_tag}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "build.ninja").write_text(ninja_file(Path(self.get_ext_fullpath(ext.name)).resolve()))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run([program, "-C", str(directory), *jobs], check=True)


setup(ext_modules=[Extension("comet._native", sources=[])], cmdclass={"build_ext": NinjaBuild})
