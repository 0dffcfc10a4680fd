"""The memory and CPU limits that a container, systemd or Slurm sets for this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS_DIRECTORY = Path("/proc/self")
MIB = 2**20


def apply_memory_limits(total_bytes: int) -> int:
    """Return the lowest of `total_bytes`, the cgroups' memory limits and Slurm's allocation."""
    limits = [
        total_bytes,
        MIB * _read_slurm_count("MEM_PER_NODE"),
        MIB * _read_slurm_count("MEM_PER_CPU") * _read_slurm_count("CPUS_ON_NODE"),
        MIB * _read_slurm_count("MEM_PER_GPU") * _read_slurm_count("GPUS_ON_NODE"),
    ]
    for directory in _iter_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max")  # v2
        limits += _read_integers(directory / "memory.limit_in_bytes")  # v1
        # v1 also reports the limit of the ancestors that a container's mount does not show.
        limits += _read_integers(directory / "memory.stat", "hierarchical_memory_limit ")
    return min(limit for limit in limits if limit > 0)


def get_cpu_count() -> int:
    """Return the lowest of the CPU affinity's size, the cgroups' quotas rounded up and Slurm's allocation."""
    counts = [os.process_cpu_count() or 1, _read_slurm_count("CPUS_ON_NODE")]
    for directory in _iter_cgroup_directories("cpu"):
        quota_and_period = [
            value
            for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # v2 has the first, v1 the rest
            for value in _read_integers(directory / name)
        ]
        if len(quota_and_period) == 2:
            counts.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(count for count in counts if count > 0)


def _read_slurm_count(name: str) -> int:
    """Return the value of SLURM_<name>, or 0, which also means unlimited to Slurm."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its visible ancestors, in v1 and in v2."""
    cgroup_paths = {}
    for line in _read_lines(PROCESS_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read_lines(PROCESS_DIRECTORY / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, *_, options = filesystem.split(" ")
        if filesystem_type not in cgroup_paths:
            continue
        # A container may mount only its own subtree, which starts at `root`.
        root, mount_point = map(_unescape_mount_path, mount.split(" ")[3:5])
        has_controller = filesystem_type == "cgroup2" or controller in options.split(",")
        if has_controller and cgroup_paths[filesystem_type].is_relative_to(root):
            relative_path = cgroup_paths[filesystem_type].relative_to(root)
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))


def _unescape_mount_path(path: str) -> str:
    """Decode the octal escapes that mountinfo uses for whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_integers(path: Path, prefix: str = "") -> list[int]:
    """Return the non-negative integers on the lines that start with `prefix`. "max" and -1 are omitted."""
    words = [word for line in _read_lines(path) if line.startswith(prefix) for word in line.split()]
    return [int(word) for word in words if word.isdecimal()]


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    return []
