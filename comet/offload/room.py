"""Where the offload tier goes by default, and how much it may take there."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_SECOND_CHOICE = Path("/var/tmp")

# For each version of cgroups: its line in /proc/self/cgroup, its folder, the files of its limit and its use,
# and the key of the part of that use which the kernel can reclaim.
_CGROUPS = (
    (r"^0::/(.*)", "", "memory.max", "memory.current", "inactive_file"),
    (
        r"\bmemory\b.*:/(.*)",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def _share_of(free: int) -> int:
    """Half stays free, and the ranks on this machine divide the rest."""
    return free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
    return re.search(mount, Path("/proc/self/mountinfo").read_text(errors="replace"), re.M) is not None


def default_folder() -> Path:
    """A file in a tmpfs would take the very memory that it is meant to free."""
    folders = Path(tempfile.gettempdir()), _SECOND_CHOICE
    for folder in folders:
        if os.access(folder, os.W_OK) and not _is_in_memory(folder):
            return folder
    raise OSError(f"neither {folders[0]} nor {folders[1]} is a writable folder on a disk")


def room_on_disk(folder: Path) -> int:
    return _share_of(shutil.disk_usage(folder).free)


def _number(path: Path, key: str) -> int:
    found = re.search(rf"^{key}:?\s+(\d+)", path.read_text(), re.M) if path.exists() else None
    return int(found[1]) if found else 0


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """Of the process's own cgroup and of each one above it that has a limit."""
    membership = root / "proc/self/cgroup"
    for line, folder, limit, used, reclaimable in _CGROUPS if membership.exists() else ():
        if own := re.search(line, membership.read_text(), re.M):
            for name in (Path(own[1]), *Path(own[1]).parents):
                group = root / "sys/fs/cgroup" / folder / name
                if (group / limit).exists() and (most := (group / limit).read_text().strip()).isdigit():
                    in_use = int((group / used).read_text()) - _number(group / "memory.stat", reclaimable)
                    yield max(int(most) - in_use, 0)


def room_in_memory(root: Path = Path("/")) -> int:
    return _share_of(min([1024 * _number(root / "proc/meminfo", "MemAvailable"), *_free_in_cgroups(root)]))
