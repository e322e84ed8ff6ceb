"""The cores and memory that this process may use, which a container can set below the host's."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from hwbench.store.schema import AxisValue

ROOT = Path("/")


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_quota() -> float | None:
    """The tightest cgroup quota, in cores."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def usable_threads(wanted: int) -> int:
    """More threads than the quota pays for would be stopped in mid-step by the scheduler."""
    quota = cpu_quota()
    return max(1, min(wanted, len(allowed_cpus()), math.floor(quota) if quota else wanted))


def free_host_memory() -> int:
    free: list[int] = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        limit = _words(folder, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The page cache counts as used, but gives way.
            words = _words(folder, "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            free.append(int(limit[0]) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return min(free)


def host_details() -> dict[str, AxisValue | None]:
    """What every device's header says about the process that drove it."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "affinity_cpus": len(allowed_cpus()),
        "quota_cpus": cpu_quota(),
    }


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2."""
    for entry in _words(ROOT / "proc/self", "cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / folder


def _words(folder: Path, *names: str) -> list[str]:
    paths = [folder / name for name in names]
    return [word for path in paths if os.access(path, os.R_OK) for word in path.read_text().split()]
