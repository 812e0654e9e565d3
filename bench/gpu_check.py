"""Checks comet on this machine's GPU, in parts that take about half an hour in all.

    python3 bench/gpu_check.py [PART ...]

It needs no network, and uses whatever torch, nvcc and pytest are installed. Each part builds first, has its
share of the time, and writes its report as it goes. Every step runs even if one before it has failed, so
that one run tells all. --rehearse runs the same at small sizes on the emulator or the CPU, without NVIDIA's
tools.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable

# With two minutes for the build, these make half an hour.
PART_SECONDS = {"kernels": 210, "training": 270, "offload": 270, "losses": 150, "tools": 270, "compiled": 510}
STEP_SECONDS = 8 * 60
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
SHOWN_LINES = 200  # from the end of a step's output

FIND_GPU = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA GPU")
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, CUDA {torch.version.cuda}")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
"""
FIND_KERNELS = """
import sys, comet
from comet import _native
cuda = comet.backends()["cuda"]
print(cuda["detail"])
sys.exit(_native.EMULATED or not cuda["available"])
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    needed: bool = False  # nothing after it can run if it fails
    results: Path | None = None  # where pytest lists its tests, of which at least one must pass
    environment: tuple[tuple[str, str], ...] = ()
    whole: bool = False  # the report keeps all its output
    packages: tuple[str, ...] = ()  # optional ones, without which it is skipped
    seconds: float = STEP_SECONDS  # so that a step that hangs leaves time for the others


@dataclass(frozen=True)
class Outcome:
    verdict: str  # passed, FAILED, or skipped and why
    output: str
    seconds: float = 0


def find_tool(name: str) -> str:
    """If there is none, its bare name makes each of its steps fail with that as the reason."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    homes += map(str, Path(sysconfig.get_path("platlib")).glob("nvidia/cu[0-9]*"))  # where pip puts it
    path = os.pathsep.join([os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)])
    return shutil.which(name, path=path) or name


class Parts:
    """Each method gives one part's steps."""

    def __init__(self, directory: Path, rehearses: bool) -> None:
        self._results, self._rehearses = directory / "gpu-check.xml", rehearses
        self._resnet, self._llama = ("small-resnet", "small-llama") if rehearses else ("resnet50", "llama")
        self._on_device = [str(ROOT / "tests/emulator/run")] if rehearses else [PYTHON]

    def _tests(self, name: str, python: Sequence[str], arguments: str, seconds: float) -> Step:
        workers = ["-n", "8"] if find_spec("xdist") and not self._rehearses else []
        command = [
            *python,
            "-m",
            "pytest",
            "-q",
            "-rfE",
            f"--junitxml={self._results}",
            *workers,
            *shlex.split(arguments),
        ]
        environment = (("OMP_NUM_THREADS", "2"),)
        return Step(
            name, command, False, self._results, environment, packages=("hypothesis",), seconds=seconds
        )

    def start(self) -> list[Step]:
        build = Step("build", [PYTHON, "setup.py", "build_ext", "--inplace"], needed=True)
        if self._rehearses:
            return [build]
        return [
            Step("GPU", [PYTHON, "-c", FIND_GPU], True),
            build,
            Step("kernels", [PYTHON, "-c", FIND_KERNELS], True),
        ]

    def kernels(self) -> list[Step]:
        sizes = ["--sizes=16K", "--repeats=1"] * self._rehearses
        tests = (
            "tests/cuda/test_agreement.py -k test_sizes"
            if self._rehearses
            else "tests/cuda tests/codec tests/format"
        )
        return [
            Step("rates", [*self._on_device, "bench/kernel_rates.py", *sizes], whole=True, seconds=120),
            self._tests("agreement with the CPU", self._on_device, tests, STEP_SECONDS),
        ]

    def _training(self, name: str, model: str, *options: str, seconds: float = 100) -> Step:
        few = ["--warmup=2", "--steps=1", "--device=cpu"] * self._rehearses
        command = [PYTHON, "bench/gpu_training.py", model, *few, *options]
        return Step(f"{model}, {name}", command, whole=True, packages=("transformers",), seconds=seconds)

    def training(self) -> list[Step]:
        step, methods = self._training, "--methods=plain,checkpointing,comet"
        eager = [step("eager", m, f"{methods},budget", "--limits") for m in (self._llama, self._resnet)]
        tests = (
            "tests/training/test_report.py"
            if self._rehearses
            else "tests/training tests/integrations -k cuda"
        )
        mixed = step("float16 autocast, channels_last", self._resnet, methods, "--autocast")
        return [*eager, mixed, self._tests("tests", [PYTHON], tests, 90)]

    def losses(self) -> list[Step]:
        small = ["--width=64", "--layers=1", "--length=32", "--batch=4", "--steps=12", "--device=cpu"]
        command = [PYTHON, "bench/gpu_losses.py", *(small if self._rehearses else [])]
        return [Step("a GPT with and without comet", command, whole=True)]

    def compiled(self) -> list[Step]:
        """Each step compiles its model twice, with and without comet."""
        models = [self._llama] if self._rehearses else [self._llama, self._resnet]
        return [self._training("compiled", m, "--methods=comet-compiled", seconds=400) for m in models]

    def offload(self) -> list[Step]:
        size = ["--size=64K", "--device=cpu"] * self._rehearses
        rates = Step("the tiers' rates", [PYTHON, "bench/tier_rates.py", *size], whole=True, seconds=60)
        methods = "--methods=checkpointing,checkpointing-offload,comet-offload,exact-offload"
        if self._rehearses:
            return [rates, self._training("offloaded", "small-llama", methods)]
        watched = self._training(
            "torch's stream sanitizer", "deep-llama", "--methods=comet-offload", "--warmup=9", "--steps=1"
        )
        return [
            rates,
            self._training("offloaded", "llama", methods),
            self._tests("tests", [PYTHON], "tests/integrations/test_offload.py", 60),
            replace(watched, environment=(("TORCH_CUDA_SANITIZER", "1"),)),
            self._training("offloaded", "resnet50", methods),
        ]

    def tools(self) -> list[Step]:
        program = [*self._on_device, "bench/every_kernel.py"]
        if self._rehearses:
            large = Step("what Nsight Compute runs", [*program, "--large=100000"])
            return [Step("what compute-sanitizer runs", [*program, "--values=100000"]), large]
        counters = [
            find_tool("ncu"),
            "--set=full",
            "--clock-control=none",
            "--kernel-name=regex:(en|de)code_kernel",
        ]
        steps = [Step("Nsight Compute", [*counters, *program, f"--large={1 << 26}"], whole=True, seconds=100)]
        # Without torch's cache, each tensor is an allocation of its own, whose edges the sanitizer can see.
        uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
        for tool in SANITIZER_TOOLS:
            # initcheck learns what is initialised from the kernels that it watches, so it watches torch's
            # too.
            only_ours = ["--kernel-name=kns=comet"] * (tool != "initcheck")
            options = "--error-exitcode=1", "--print-limit=20", f"--tool={tool}", *only_ours
            command = [find_tool("compute-sanitizer"), *options, *program]
            steps.append(Step(f"compute-sanitizer {tool}", command, environment=uncached, seconds=120))
        return steps


PARTS = {name: getattr(Parts, name) for name in PART_SECONDS}


def any_test_passed(results: Path) -> bool:
    cases = ElementTree.parse(results).iter("testcase") if results.exists() else []
    return any(all(case.find(tag) is None for tag in ("skipped", "failure", "error")) for case in cases)


def execute(step: Step, seconds: float) -> Outcome:
    """A step that runs out of time is ended with all its processes, and keeps its output so far."""
    if missing := [name for name in step.packages if find_spec(name) is None]:
        return Outcome(f"skipped: {', '.join(missing)} is not installed", "")
    if step.results:
        step.results.unlink(missing_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHON": PYTHON, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment, start, fault = os.environ | own | dict(step.environment), time.monotonic(), ""
    with TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return Outcome("FAILED", f"cannot run {step.command[0]}: {error.strerror}")
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            fault = f"\nIt was stopped after {seconds:.0f} s."
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if process.wait() == 0 and step.results and not any_test_passed(step.results):
            fault = "\nNo test ran."
        log.seek(0)
        return Outcome(
            "FAILED" if fault or process.returncode else "passed",
            log.read() + fault,
            time.monotonic() - start,
        )


def markdown(title: str, plan: Sequence[Step], outcomes: Sequence[Outcome]) -> str:
    cells = [f"{outcome.verdict} | {outcome.seconds:.0f}" for outcome in outcomes]
    cells += ["not run |"] * (len(plan) - len(outcomes))
    lines = [f"# {title}", "", "| step | result | seconds |", "|---|---|---|"]
    lines += [f"| {step.name} | {cell} |" for step, cell in zip(plan, cells, strict=True)]
    for step, outcome in zip(plan, outcomes, strict=False):
        output = outcome.output.splitlines()[0 if step.whole else -SHOWN_LINES :]
        command = shlex.join("..." if "\n" in word else word for word in step.command)
        lines += ["", f"## {step.name}", "", "````", f"$ {command}", *output, "````"]
    return "\n".join([*lines, ""])


def check(
    plan: Sequence[Step], report: Path, seconds: float = STEP_SECONDS, say: Callable[[str], None] = print
) -> bool:
    """The report is rewritten after each step, so that an interrupted check leaves what it found. The
    `seconds` count from the last step that is needed, so that the first part does not pay for the build.
    Each step leaves every later one half of an equal share of them.
    """
    report.parent.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    deadline, reserve = time.monotonic() + seconds, seconds / len(plan) / 2
    for later, step in zip(reversed(range(len(plan))), plan, strict=True):
        left = max(deadline - time.monotonic() - later * reserve, reserve)
        say(f"gpu-check: {step.name} ...")
        outcomes.append(outcome := execute(step, step.seconds if step.needed else min(left, step.seconds)))
        report.write_text(markdown(report.stem, plan, outcomes), encoding="utf-8")
        if outcome.verdict != "passed":
            say("\n".join([*outcome.output.splitlines()[-10:], f"gpu-check: {step.name} {outcome.verdict}"]))
        if step.needed:
            if outcome.verdict == "FAILED":
                break
            deadline = time.monotonic() + seconds
    passed = len(outcomes) == len(plan) and all(outcome.verdict != "FAILED" for outcome in outcomes)
    say(f"gpu-check {'passed' if passed else 'FAILED'}. The report is {report}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU, and measure nothing")
    parser.add_argument("--reports", type=Path, default=ROOT / "build", metavar="DIR", help="default: build")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    directory = args.reports.resolve()
    parts, prefix = Parts(directory, args.rehearse), "gpu-rehearsal" if args.rehearse else "gpu-check"
    passed = [
        check([*parts.start(), *PARTS[name](parts)], directory / f"{prefix}-{name}.md", PART_SECONDS[name])
        for name in args.parts or PARTS
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
