"""The cores and memory available to this process under affinity, cgroup and Slurm limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMORY_FRACTION = 0.9  # that jobs may use


def count_usable_cores() -> int:
    limits = [len(os.sched_getaffinity(0)), *_read_slurm_limit("SLURM_CPUS_ON_NODE")]
    for directory in _iterate_cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = " ".join((directory / file).read_text() for file in files).split()
                limits += [math.ceil(int(quota) / int(period))] if int(quota) > 0 else []
    return min(limits)


def get_memory_limit_mb() -> int:
    limits = [
        psutil.virtual_memory().total,
        *(mb * 2**20 for mb in _read_slurm_limit("SLURM_MEM_PER_NODE")),
    ]
    for directory in _iterate_cgroups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((directory / file).read_text()))
    return int(min(limits) / 1e6)


def get_memory_budget_mb() -> int:
    """Return the memory that jobs may use, given what is currently free."""
    return int(
        MEMORY_FRACTION * min(get_memory_limit_mb(), psutil.virtual_memory().available / 1e6)
    )


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and each one above it, in version 1 or 2. Any may set a limit."""
    for line in (
        CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    ):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (
                CGROUP_ROOT / controllers / directory for directory in (cgroup, *cgroup.parents)
            )


def _read_slurm_limit(variable: str) -> list[int]:
    """Return [value], which applies even if Slurm does not enforce it, or [] if unset or 0."""
    value = os.environ.get(variable, "")
    return [int(value)] if value.isdecimal() and int(value) else []
