import contextlib
import os
from pathlib import Path

import torch

import comet
from comet.policies.base import Policy
from tests.training.gradients import gradient


def gradients(make, steps=3, policy=Policy, **options):
    """Of a new model, with a row for each step, and the last step's report."""
    torch.manual_seed(0)
    model = make()
    compressor = comet.attach(model, policy(), seed=0, **options)
    found = torch.stack([gradient(model) for _ in range(steps)])
    report = compressor.report()
    compressor.detach()
    return found, report


def on_device(report):
    return report.stored_bytes - report.offloaded_bytes


def open_files(folder):
    """The size of each deleted file in the folder that this process has open, by its descriptor."""
    sizes = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(descriptor)
            if target.startswith(f"{folder}/") and target.endswith("(deleted)"):
                sizes[int(descriptor.name)] = descriptor.stat().st_size
    return sizes
