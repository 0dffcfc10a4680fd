"""Memory and CPU limits, read from cgroup trees in the layouts of Docker, systemd and Slurm."""

import os

import numpy as np
import pytest

import typicality
from processes import run_python
from typicality.core import resources

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 24 0:26 / {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
31 24 0:27 {subtree} {root}/cpuset rw - cgroup cgroup rw,cpuset
32 24 0:28 {subtree} {root}/memory rw master:9 - cgroup cgroup rw,memory
33 24 0:29 {subtree} {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
34 24 0:30 / {root}/unified rw - cgroup2 cgroup2 rw"""

# /proc/self/cgroup, the mounts, the cgroup files, and the expected GiB and CPUs on a host with 64 of each.
LAYOUTS = {
    "docker v2": ("0::/", V2_MOUNT, {"memory.max": 2 * GIB, "cpu.max": "150000 100000"}, (2, 2)),
    "unlimited v2": ("0::/a", V2_MOUNT, {"a/memory.max": "max", "a/cpu.max": "max 100000"}, (64, 64)),
    "systemd slice v2": (
        "0::/team.slice/a:b.service",
        V2_MOUNT,
        {
            "team.slice/a:b.service/memory.max": 9 * GIB,
            "team.slice/a:b.service/cpu.max": "max 100000",
            "team.slice/memory.max": 3 * GIB,
            "team.slice/cpu.max": "400000 100000",
            "other.slice/memory.max": GIB,
        },
        (3, 4),
    ),
    "docker v1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/docker/abc\n0::/",
        V1_MOUNTS.replace("{subtree}", "/docker/abc"),
        {
            "memory/memory.limit_in_bytes": 4 * GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": 10000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        (4, 1),
    ),
    "hidden ancestor v1": (
        "4:memory:/task/abc\n0::/",
        V1_MOUNTS.replace("{subtree}", "/task/abc"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 4096\nhierarchical_memory_limit {5 * GIB}\ntotal_rss 8192",
        },
        (5, 64),
    ),
    "slurm v1": (
        "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm\n2:cpuset:/other\n0::/",
        V1_MOUNTS.replace("{subtree}", "/"),
        {
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 6 * GIB,
            "memory/other/memory.limit_in_bytes": GIB,
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/slurm/cpu.cfs_period_us": 100000,
        },
        (6, 64),
    ),
    "mount of another cgroup": (
        "4:memory:/user",
        V1_MOUNTS.replace("{subtree}", "/docker/abc"),
        {"memory/memory.limit_in_bytes": GIB},
        (64, 64),
    ),
}


@pytest.fixture(autouse=True)
def unlimited_host(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "NUMBA_NUM_THREADS"))]:
        monkeypatch.delenv(name)


def get_limits():
    return resources.apply_memory_limits(64 * GIB) / GIB, resources.get_cpu_count()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lowest_limit_of_the_cgroup_and_its_ancestors_applies(tmp_path, layout):
    membership, mounts, files, expected = LAYOUTS[layout]
    root = tmp_path / "cgroup root"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    mounts = mounts.format(root=str(root).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_bytes(b"24 1 8:1 / /caf\xe9 rw - ext4  rw\n" + f"{mounts}\n".encode())
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    assert get_limits() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (64, 64)),
        ({"MEM_PER_NODE": "8192", "CPUS_ON_NODE": "6"}, (8, 6)),
        ({"MEM_PER_CPU": "512", "CPUS_ON_NODE": "6"}, (3, 6)),
        ({"MEM_PER_GPU": "10240", "GPUS_ON_NODE": "2"}, (20, 64)),
        ({"MEM_PER_NODE": "0", "CPUS_ON_NODE": "128"}, (64, 64)),
        ({"MEM_PER_NODE": "", "MEM_PER_CPU": "512"}, (64, 64)),
    ],
)
def test_slurm_allocation_applies_without_cgroups(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert get_limits() == expected


def test_build_that_exceeds_the_allocation_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "205")
    with pytest.raises(typicality.TooLargeError, match=r"at most 0\.2 GiB"):
        typicality.build(np.eye(5), store=tmp_path / "store")


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"NUMBA_NUM_THREADS": "3"}, "3")])
def test_thread_count_defaults_to_the_cpu_limit(variables, expected):
    code = "from typicality_service.kernels.cpu.backend import THREAD_COUNT; print(THREAD_COUNT)"
    assert run_python(code, SLURM_CPUS_ON_NODE="1", **variables) == expected
