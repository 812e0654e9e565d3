"""Builds the fuzzers and runs them in turn. docs/internals/format.md says what each looks for."""

import argparse
import importlib.util
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
import torch

from comet.codec.engine import CpuEngine
from comet.codec.recipe import Mode, Recipe
from comet.files import writer
from comet.files.schema import Document
from tests.format import corpus, reference

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "fuzz"
COMPILER = os.environ.get("FUZZ_CXX", "clang++")

COMMON = ["-std=c++17", "-ffp-contract=off", "-gline-tables-only", "-I", "../../tests/emulator/include"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CHECKED = [*COMMON, *SANITIZERS, "-fsanitize=fuzzer-no-link", "-O1"]
# The emulator sees a kernel's accesses as the sanitizer's calls, as in tests/emulator/build.py.
KERNEL = [
    *CHECKED,
    "-x",
    "c++",
    "-fno-strict-aliasing",
    "-mllvm",
    "-asan-instrumentation-with-call-threshold=0",
]
WRAPS = [f"-Wl,--wrap=__asan_{kind}{size}" for kind in ("load", "store") for size in (1, 2, 4, 8, 16, "N")]
WRAPS += [f"-Wl,--wrap=__asan_{name}" for name in ("memcpy", "memmove", "memset")]

# Each target's share of a timed run, and its inputs in a short one.
TARGETS = {"stream": (0.35, 20_000), "kernel": (0.4, 3_000), "parsers": (0.25, 10_000)}


def check_tools():
    probe = [COMPILER, *SANITIZERS, "-fsanitize=fuzzer", "-x", "c++", "-", "-o", BUILD / "probe"]
    source = b'extern "C" int LLVMFuzzerTestOneInput() { return 0; }'
    if not shutil.which(COMPILER) or subprocess.run(probe, input=source).returncode:
        sys.exit("fuzzing needs clang and its runtimes: on Debian, apt-get install clang libclang-rt-dev")
    if not importlib.util.find_spec("atheris"):
        sys.exit('fuzzing needs atheris: pip install ".[fuzz]"')


def build(quick):
    def objects(pattern, flags, tag=""):
        paths = [path.relative_to(ROOT) for path in sorted(ROOT.glob(pattern)) if path.name != "module.cpp"]
        return {f"{'_'.join(path.parts)}{tag}.o": (path, flags) for path in paths}

    # Optimising the CPU's stages takes longer than a short run does.
    host = objects("src/**/*.cpp", [*CHECKED, "-O0"], ".quick") if quick else objects("src/**/*.cpp", CHECKED)
    stream = host | objects("tests/fuzz/decode.cpp", CHECKED)
    kernel = host | objects("tests/fuzz/decode.cpp", [*CHECKED, "-DFUZZ_KERNEL"], ".kernel")
    kernel |= objects("kernels/decode.cu", KERNEL) | objects("tests/emulator/*.cpp", [*COMMON, "-O2"])
    kernel |= objects("tests/fuzz/copies.cpp", [*COMMON, "-O2"])
    lines = [
        "rule compile",
        f"  command = {COMPILER} $flags -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
    ]
    lines += ["  description = fuzz: compile $in", "rule link", "  description = fuzz: link $out"]
    lines += [f"  command = {COMPILER} $in {shlex.join(SANITIZERS)} -fsanitize=fuzzer $flags -o $out"]
    for name, (path, flags) in (stream | kernel).items():
        lines += [f"build {name}: compile ../../{path}", f"  flags = {shlex.join(flags)}"]
    lines += [f"build stream: link {' '.join(stream)}", f"build kernel: link {' '.join(kernel)}"]
    (BUILD / "build.ninja").write_text("\n".join([*lines, f"  flags = {shlex.join(WRAPS)}", ""]))
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    if subprocess.run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", BUILD, *jobs]).returncode:
        sys.exit("the fuzzers did not build")


def seeds(target):
    byte_forms = [path.read_bytes() for path in sorted(corpus.GOLDEN.glob("*.cmt"))]
    if target == "parsers":
        yield from (data for data in byte_forms if len(data) < 1500)
        yield from (path.read_bytes() for path in sorted(corpus.GOLDEN.glob("*.cmz")))
        for tree in (corpus.plain_tree() | corpus.later_tree()).values():
            writer.write(Document(tree, {}), file := io.BytesIO())
            yield file.getvalue()
        return
    for form in map(reference.split_byte_form, byte_forms):
        yield from (form.stream, *form.runs)
    ramp = torch.arange(2100) % 7  # streams that have no byte form, and the same decoders
    yield CpuEngine().encode(ramp.float(), Recipe(Mode.GATE, thresholds=(1, 5))).numpy().tobytes()
    for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64):
        yield CpuEngine().encode(ramp.to(dtype), Recipe(Mode.INTEGER)).numpy().tobytes()


def fuzz(target, seconds):
    found, start, failures = BUILD / "found" / target, BUILD / "seeds" / target, BUILD / "failures"
    if not seconds:  # a seeded run starts from the seeds alone
        found = BUILD / "found" / "short"
        shutil.rmtree(found, ignore_errors=True)
    for directory in (found, start, failures):
        directory.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(seeds(target)):
        (start / str(number)).write_bytes(data)
    share, runs = TARGETS[target]
    options = (
        [f"-max_total_time={max(1, round(share * seconds))}"] if seconds else [f"-runs={runs}", "-seed=1"]
    )
    options += [
        "-timeout=60",
        "-malloc_limit_mb=256",
        "-max_len=20000",
        f"-artifact_prefix={failures}/{target}-",
    ]
    program = [sys.executable, "-m", "tests.fuzz.parsers"] if target == "parsers" else [BUILD / target]
    environment = {
        "ASAN_OPTIONS": "detect_stack_use_after_return=0",
        **os.environ,
    }  # for the emulator's fibers
    log = BUILD / f"{target}.log"
    with log.open("w") as file:
        command = [*program, *options, found, start]
        status = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file).returncode
    text = log.read_text(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", text)
    if status or not done:
        sys.exit(f"{text[-6000:]}\nfuzz: {target} failed; see {log}")
    print(f"fuzz: {target}: {done[1]} inputs, {done[2]} edges covered, no failure", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=0, help="in all (default: a short seeded run)")
    parser.add_argument("--only", choices=TARGETS, action="append", help="may be given again")
    args = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    check_tools()
    if args.only != ["parsers"]:
        build(quick=not args.seconds)
    for target in args.only or TARGETS:
        fuzz(target, args.seconds)


if __name__ == "__main__":
    main()
