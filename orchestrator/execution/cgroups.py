"""The CPU and memory limits that a container or a batch system has set for this process, in cgroups v1 or v2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class CgroupLimits(NamedTuple):
    """Infinite where there is no limit."""

    cpus: float
    memory_bytes: float


def read_cgroup_limits(
    membership_file: Path = Path("/proc/self/cgroup"), mount_point: Path = Path("/sys/fs/cgroup")
) -> CgroupLimits:
    """Return the lowest limits of this process's cgroups and of their ancestors.

    Args:
        membership_file: Lists the cgroups, as `ID:CONTROLLERS:PATH`.
        mount_point: The root of the v2 hierarchy, or the parent of the v1 hierarchies.
    """
    cpus = memory_bytes = math.inf
    for directory in _list_cgroup_directories(membership_file, mount_point):
        quota = _read_numbers(directory / "cpu.max") or [
            *_read_numbers(directory / "cpu.cfs_quota_us"),
            *_read_numbers(directory / "cpu.cfs_period_us"),
        ]
        if quota:
            cpus = min(cpus, quota[0] / quota[1])
        for name in ("memory.max", "memory.limit_in_bytes"):
            memory_bytes = min([memory_bytes, *_read_numbers(directory / name)])
    return CgroupLimits(cpus, memory_bytes)


def _list_cgroup_directories(membership_file: Path, mount_point: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):  # Only Linux has cgroups.
        for line in membership_file.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            # A container may mount its own cgroup as the root, and then only the last of these exists.
            path = Path(name.lstrip("/"))
            yield from (mount_point / controllers / ancestor for ancestor in (path, *path.parents))


def _read_numbers(path: Path) -> list[float]:
    try:
        return [math.inf if word in ("max", "-1") else float(word) for word in path.read_text().split()]
    except OSError:
        return []
