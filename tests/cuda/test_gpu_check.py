"""The logic of `make gpu-check`, with small programs in place of its steps."""

import os
import subprocess
import sys

import pytest

from bench import gpu_check
from bench.gpu_check import Step
from comet import _native

pytestmark = pytest.mark.skipif(_native.EMULATED, reason="the script has nothing to do with the emulator")


def python(name, code, **options):
    return Step(name, [sys.executable, "-c", code], **options)


def check(tmp_path, *plan):
    report = tmp_path / "report.md"
    return gpu_check.check(plan, report), report.read_text()


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    command = [sys.executable, gpu_check.__file__, "kernels", "--reports", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "sees no CUDA GPU" in done.stdout
    report = (tmp_path / "gpu-check-kernels.md").read_text()
    assert "| GPU | FAILED |" in report
    assert "| rates | not run |" in report


def test_it_passes_when_every_step_does(tmp_path):
    shown = "import os; print('found', os.environ['SETTING'])"
    passed, report = check(tmp_path, python("a", shown, environment=(("SETTING", "17"),)), python("b", ""))
    assert passed
    assert "| a | passed |" in report and "| b | passed |" in report
    assert "\nfound 17\n" in report


def test_a_failed_step_fails_the_check_and_the_rest_still_run(tmp_path):
    passed, report = check(tmp_path, python("a", "raise SystemExit('wr' + 'ong')"), python("b", ""))
    assert not passed
    assert "| a | FAILED |" in report and "| b | passed |" in report
    assert "\nwrong\n" in report


def test_a_missing_program_is_a_failure(tmp_path):
    passed, report = check(tmp_path, Step("sanitizer", [str(tmp_path / "absent")]))
    assert not passed
    assert "cannot run" in report


@pytest.mark.parametrize(("body", "expected"), [("assert 1", True), ("pytest.skip()", False)])
def test_tests_that_all_skip_are_a_failure(tmp_path, body, expected):
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    results = tmp_path / "results.xml"
    command = [sys.executable, "-m", "pytest", f"--junitxml={results}", str(tmp_path / "test_one.py")]
    assert check(tmp_path, Step("tests", command, results=results))[0] == expected


def test_results_of_an_earlier_step_do_not_count(tmp_path):
    results = tmp_path / "results.xml"
    results.write_text("<testsuite><testcase/></testsuite>")
    assert not check(tmp_path, python("tests", "", results=results))[0]


def test_only_the_benchmark_keeps_all_of_a_long_output(tmp_path):
    code = "print(*(f'<{n}>' for n in range(1000)), sep='\\n')"
    _, report = check(tmp_path, python("tests", code), python("benchmark", code, whole=True))
    assert (report.count("<0>"), report.count("<999>")) == (1, 2)


def test_a_step_without_its_optional_package_is_skipped(tmp_path):
    passed, report = check(tmp_path, python("a", "1 / 0", packages=("no_such_package",)))
    assert passed
    assert "| a | skipped: no_such_package is not installed |" in report


def test_a_step_that_hangs_keeps_its_output_and_leaves_time_for_the_next(tmp_path):
    hangs = python("a", "import time; print('so', 'far'); time.sleep(600)", seconds=3)
    passed, report = check(tmp_path, hangs, python("b", ""))
    assert not passed
    assert "so far\n" in report and "stopped after 3 s" in report and "| b | passed |" in report


def test_steps_that_would_take_a_whole_part_leave_time_for_the_last(tmp_path):
    plan = [python(name, "import time; time.sleep(600)") for name in "ab"] + [python("c", "")]
    assert not gpu_check.check(plan, report := tmp_path / "report.md", seconds=6)
    assert report.read_text().count("It was stopped") == 2 and "| c | passed |" in report.read_text()


def test_the_files_that_the_steps_name_exist(tmp_path):
    parts = gpu_check.Parts(tmp_path, rehearses=False)
    steps = [step for part in gpu_check.PARTS.values() for step in part(parts)]
    words = [word for step in steps for word in step.command if word.startswith(("bench/", "tests/"))]
    assert len(words) > 10
    assert all((gpu_check.ROOT / word).exists() for word in words)


def test_the_build_takes_none_of_a_part_s_time(tmp_path):
    plan = python("build", "import time; time.sleep(3.1)", needed=True), python("b", "")
    assert gpu_check.check(plan, tmp_path / "report.md", seconds=3)
