"""What a settled training step encodes: the shares of the values by dtype, mode, bound, predictor and code.

    python bench/streams.py --text book.txt --images photos/

It reads the streams that the CPU backend writes. A GPU is given the same jobs.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from unittest import mock

import command
import torch
import workloads
from methods import METHODS, Run

from comet import _native
from comet.codec.header import Header
from comet.codec.recipe import Mode, Predictors

DTYPES = "float32", "float16", "bfloat16", "float64", "uint8", "int16", "int32", "int64"
SETTLING_STEPS = 12


def kind_of_bound(header: Header) -> str:
    if header.step_count == 1:
        return "one"
    if header.step_inner == 1:
        return "by column"
    return "by run of 8n" if header.step_inner % 8 == 0 else "by other run"


def traits(header: Header) -> Iterator[tuple[str, str]]:
    yield "dtype", DTYPES[header.dtype]
    yield "mode", Mode(header.mode).name.lower()
    yield "bound", kind_of_bound(header)
    yield "predictor", str(Predictors(1 << header.predictor).name).lower()
    yield "field width", str(header.width)
    yield "bits a value", str(8 * header.size // header.values)


def settled_streams(workload: workloads.Workload) -> list[bytes]:
    device, streams, store = torch.device("cpu"), [], _native.cpu_store
    run = Run(workload, METHODS["comet"], device)
    for step in range(SETTLING_STEPS):
        run.step(workload.batch_on(device, step))

    def recording_store(*arguments: object) -> tuple[bytes, float]:
        stream, unit = store(*arguments)
        streams.append(stream)
        return stream, unit

    with mock.patch.object(_native, "cpu_store", recording_store):
        run.model(*workload.batch_on(device, SETTLING_STEPS))
    return streams


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_options(parser)
    for name, workload in workloads.chosen(parser.parse_args()).items():
        streams = settled_streams(workload)
        headers = [Header.read(torch.frombuffer(bytearray(each), dtype=torch.uint8)) for each in streams]
        shares, total = defaultdict[str, Counter[str]](Counter), sum(header.values for header in headers)
        for header in headers:
            for trait, value in traits(header):
                shares[trait][value] += header.values
        print(f"{name}: {len(headers)} streams, {total:,} values")
        for trait, counts in shares.items():
            print(f"  {trait}:", ", ".join(f"{value} {n / total:.0%}" for value, n in counts.most_common()))


if __name__ == "__main__":
    command.run(main)
