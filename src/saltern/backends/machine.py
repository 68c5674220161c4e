"""What this process may use of the machine, with a container's limits counted."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cpus(root: Path = _ROOT) -> int:
    """The physical cores in the affinity mask, within the CPU quota.

    A core's second hardware thread shares its vector units, so it adds nothing to a kernel.
    """
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        cores = {
            _read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            for cpu in os.sched_getaffinity(0)
        }
        limits = [len(cores)]
    else:
        limits = [os.cpu_count() or 1]
    for folder in _cgroups(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # "max" and -1 mean no quota
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def usable_memory_bytes(root: Path = _ROOT) -> int:
    """The machine's memory, within the container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def count_gpus() -> int:
    """The NVIDIA GPUs that this process may use. It asks the driver, and so needs no torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in versions 1 and 2. Each may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
