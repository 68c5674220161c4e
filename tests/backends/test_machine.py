"""Default resources follow a container's limits."""

import os

import pytest

from saltern.backends.machine import usable_cpus, usable_memory_bytes

V2, V1 = "0::/pods/one", "4:cpu,cpuacct:/pods/one\n3:memory:/pods/one"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lay out a 64-CPU host's files under a scratch root."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))

    def lay_out(cgroup, files):
        files = {f"sys/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": cgroup, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus"),
    [
        (V2, {}, 64),
        (V2, {"pods/one/cpu.max": "max 100000"}, 64),
        (V2, {"pods/one/cpu.max": "200000 100000"}, 2),
        (V2, {"pods/one/cpu.max": "800000 100000", "pods/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_fit_the_cpu_quota(machine, cgroup, files, cpus):
    files = {f"fs/cgroup/{name}": text for name, text in files.items()}
    assert usable_cpus(machine(cgroup, files)) == cpus


def test_a_core_with_two_hardware_threads_counts_once(machine):
    siblings = {
        f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 32},{cpu % 32 + 32}"
        for cpu in range(64)
    }
    assert usable_cpus(machine(V2, siblings)) == 32


@pytest.mark.parametrize(
    ("cgroup", "file"), [(V2, "pods/memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_memory_fits_the_containers_limit(machine, cgroup, file):
    assert usable_memory_bytes(machine(cgroup, {f"fs/cgroup/{file}": "123456789"})) == 123456789
