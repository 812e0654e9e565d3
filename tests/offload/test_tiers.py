"""The file, its room, and what happens when either fails."""

import errno
import os
import resource
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import comet
from comet.offload import room
from comet.offload.space import Space
from comet.policies import GradientNoise
from tests.integrations.common import comet_warnings
from tests.offload.common import gradients, open_files
from tests.training.gradients import flat_gradient, gradient, noise_between
from tests.training.test_budget import Tower


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), max_size=40))
def test_ranges_never_overlap_and_merge_when_they_are_freed(moves):
    space, taken = Space(), []
    space.give(0, 200)
    for size, victim in moves:
        if (start := space.take(size)) is not None:
            taken.append((start, start + size))
        assert all(a[1] <= b[0] for a, b in pairwise([(0, 0), *sorted(taken), (200, 200)]))
        if victim < len(taken):
            space.give(*taken.pop(victim))
    for each in taken:
        space.give(*each)
    assert space.take(200) == 0


def test_the_file_has_no_name_is_private_and_is_closed_by_detach(tmp_path):
    model = Tower(1)
    compressor = comet.attach(model, offload=str(tmp_path))
    loss = model()
    ((descriptor, size),) = open_files(tmp_path).items()
    assert size >= compressor.report().offloaded_bytes > 0
    assert not list(tmp_path.iterdir()) and os.fstat(descriptor).st_mode & 0o077 == 0
    compressor.detach()
    loss.backward()
    assert not open_files(tmp_path)


KILLED = """
import comet, os, sys, threading, torch

def train():
    threading.main_thread().join()
    compressor = comet.attach(model := torch.nn.Tanh(), offload=sys.argv[1])
    loss = model(torch.randn(9999, requires_grad=True))
    assert compressor.report().offloaded_bytes
    os.kill(os.getpid(), 9)

threading.Thread(target=train).start()
"""


def test_a_thread_may_outlive_the_main_one_and_a_kill_leaves_nothing_behind(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"offload": "/no/such/folder"}, FileNotFoundError, "offload must be a folder.*/no/such/folder"),
        ({"offload": __file__}, NotADirectoryError, "offload must be a folder"),
        ({"offload": Path("/proc")}, OSError, "offload must be a folder"),
        ({"offload": ""}, ValueError, "empty path"),
        ({"offload": 1}, TypeError, "offload must be"),
        ({"offload_budget": "lots"}, ValueError, "offload_budget must be"),
        ({"offload_budget": -1}, ValueError, "offload_budget must be"),
        ({"offload": False, "offload_budget": "1GiB"}, ValueError, "takes no offload_budget"),
    ],
)
def test_wrong_options_are_refused_at_attach(options, kind, cause):
    with pytest.raises(kind, match=cause):
        comet.attach(Tower(1), **options)


@pytest.mark.parametrize("fault", ["a full tier", "a full disk", "a failed write", "no folder"])
def test_training_goes_on_without_room_and_warns_once(monkeypatch, fault):
    torch.manual_seed(0)
    exact, options = gradient(Tower(2)), {"offload": True}
    if fault == "a full tier":
        options["offload_budget"] = "300kB"
    elif fault == "no folder":
        monkeypatch.setattr(room, "_is_in_memory", lambda folder: True)
    else:
        monkeypatch.setattr(os, "posix_fallocate" if "disk" in fault else "pwrite", failing(errno.ENOSPC))
    with comet_warnings() as warned:
        found, report = gradients(lambda: Tower(2), 9, GradientNoise, **options)
    assert max(noise_between(row, exact) for row in found) < 0.1
    assert report.offloaded_bytes <= 300_000 * (fault == "a full tier")
    assert ["offload_budget" in message and "calibrate" in message for message in warned] == [True]


def test_a_limit_on_the_size_of_files_is_a_full_disk(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with comet_warnings() as warned:
            _, report = gradients(lambda: Tower(2), 1, lambda: GradientNoise(0), offload=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < report.offloaded_bytes <= 500_000
    assert ["too large" in message for message in warned] == [True]


def test_a_full_tier_under_a_budget_gives_one_warning_and_no_tier_gives_none_about_it():
    for options, words in (({"offload_budget": 0}, "has no room"), ({"offload": False}, "cannot be met")):
        with comet_warnings() as warned:
            gradients(lambda: Tower(1), 3, GradientNoise, budget=1000, **options)
        assert [words in message for message in warned] == [True]


@pytest.mark.parametrize("policy", [comet.policies.FixedBound(abs_error=0.01), GradientNoise(0)], ids=repr)
@pytest.mark.parametrize("damage", ["an error", "cut short", "zeroed"])
def test_a_failed_read_raises_and_the_next_step_is_right(monkeypatch, tmp_path, damage, policy):
    model = Tower(2)
    exact = gradient(model)
    comet.attach(model, policy, offload=tmp_path)
    loss = model()
    ((descriptor, size),) = open_files(tmp_path).items()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="could not read a saved tensor"):
        if damage == "an error":
            patch.setattr(os, "preadv", failing(errno.EIO))
        else:
            os.ftruncate(descriptor, size // 2)
            os.ftruncate(descriptor, size if damage == "zeroed" else size // 2)
        loss.backward()
    del loss
    assert noise_between(gradient(model), exact) < 0.01


def test_reads_and_writes_that_end_early_are_continued(monkeypatch):
    expected, _ = gradients(lambda: Tower(1), offload=False)
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:5000], offset))
    monkeypatch.setattr(os, "preadv", lambda file, parts, offset: preadv(file, [parts[0][:5000]], offset))
    assert torch.equal(gradients(lambda: Tower(1), offload=True)[0], expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_neither_harm_the_file_nor_keep_its_space(tmp_path):
    model = Tower(1)
    exact = gradient(model)
    compressor = comet.attach(model, GradientNoise(0), offload=tmp_path)
    model.zero_grad()
    loss = model()

    def train_in_worker(items):
        compressor.detach()
        comet.attach(model, GradientNoise(0), offload=tmp_path)
        return gradient(model, 128, 5).isfinite().all()

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=train_in_worker, multiprocessing_context="fork"
    )
    assert all(loader)
    loss.backward()
    assert noise_between(flat_gradient(model), exact) < 1e-10

    inherited = os.dup(*open_files(tmp_path))
    compressor.detach()
    assert os.fstat(inherited).st_size == 0
    os.close(inherited)


def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch, tmp_path):
    if not (os.access("/dev/shm", os.W_OK) and not room._is_in_memory(tmp_path)):
        pytest.skip("it takes a tmpfs and a disk")
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    monkeypatch.setattr(room, "_SECOND_CHOICE", tmp_path)
    assert room.default_folder() == tmp_path


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8192),
        ({"proc/self/cgroup": "0::/a/b\n", "a/b/memory.max": "max", "a/memory.max": "5000",
          "a/memory.current": "3000", "a/memory.stat": "anon 9\ninactive_file 1000\n"}, 3000),
        ({"proc/self/cgroup": "4:memory:/docker/1\n", "memory/memory.limit_in_bytes": "5000",
          "memory/memory.usage_in_bytes": "1000"}, 4000),
    ],
)  # fmt: skip
def test_the_default_room_is_half_of_what_is_free_divided_among_the_ranks(monkeypatch, tmp_path, files, free):
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n"}).items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert room.room_in_memory(tmp_path) == free // 8
