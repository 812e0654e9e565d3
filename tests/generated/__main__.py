"""Runs generated models, without shrinking them and without stopping at a failure.

    python -m tests.generated 0 999                    # the programs with these numbers
    python -m tests.generated 17                       # one of them, step by step
    python -m tests.generated "Program(['mlp'])"       # a pasted one, step by step

The exit status is 1 if any fails.
"""

import argparse
import sys
from collections import Counter

from tests.generated.checks import NoPlainGradient, Trial
from tests.generated.programs import NODES, numbered


def show(program):
    print(program)
    try:
        trial = Trial(program)
    except NoPlainGradient as error:
        print(f"skipped: {error}")
        return 0
    print(*trial.steps, *dict.fromkeys(trial.warnings), *(trial.faults or ["passed"]), sep="\n")
    return int(bool(trial.faults))


def sweep(numbers):
    outcomes, kinds = Counter(), Counter()
    for number in numbers:
        try:
            faults = Trial(program := numbered(number)).faults
        except NoPlainGradient:
            outcomes["skipped"] += 1
            continue
        outcomes["failed" if faults else "passed"] += 1
        kinds.update(fault.kind for fault in faults)
        if faults:
            print(number, *faults, program, sep=" | ", flush=True)
    print(", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("passed", "skipped", "failed")))
    for kind, count in kinds.most_common():
        print(f"{count:5} {kind}")
    return int(bool(kinds))


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", help="a program's number, or its repr")
    parser.add_argument("last", nargs="?", type=int, help="the number of the last program")
    options = parser.parse_args(arguments)
    if options.last is not None:
        return sweep(range(int(options.first), options.last + 1))
    return show(numbered(int(options.first)) if options.first.isdigit() else eval(options.first, dict(NODES)))


if __name__ == "__main__":
    sys.exit(main())
