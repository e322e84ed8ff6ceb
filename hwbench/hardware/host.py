"""The host: its identity, its CPU, and the cores and memory that this process may use."""

import ctypes
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from hwbench.store.schema import AxisValue

_UNITS = {"K": 1 << 10, "M": 1 << 20}
ROOT = Path("/")
# Of malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def machine_name() -> str:
    """The same after a restart."""
    return _text("/etc/machine-id") or platform.node()


def running_system() -> str:
    """The same in all the containers of one computer."""
    return _text("/proc/sys/kernel/random/boot_id") or platform.node()


def _text(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


class _Cache(NamedTuple):
    level: int
    size: int
    sharers: str


def model_name() -> str:
    """With the family and model numbers: a virtual machine's name is often just "AMD EPYC"."""
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    cpuinfo = ROOT / "proc/cpuinfo"
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = " ".join(facts.get("model name", platform.processor() or platform.machine()).split())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts)
    return f"{name} ({numbers})" if numbers else name


def last_level_cache_bytes() -> int | None:
    """Summed over the separate caches that the allowed cores reach."""
    caches = {cache for cpu in allowed_cpus() for cache in _data_caches(cpu)}
    last = max((cache.level for cache in caches), default=None)
    return sum(cache.size for cache in caches if cache.level == last) or None


def cache_levels() -> dict[int, int]:
    """The size of each level that the first allowed core reads through."""
    return {cache.level: cache.size for cache in sorted(_data_caches(min(allowed_cpus())))}


def _data_caches(cpu: int) -> Iterator[_Cache]:
    for size in ROOT.glob(f"sys/devices/system/cpu/cpu{cpu}/cache/index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            text = size.read_text().strip()
            yield _Cache(
                level=int(size.with_name("level").read_text()),
                size=int(text[:-1]) * _UNITS[text[-1]],
                sharers=size.with_name("shared_cpu_list").read_text(),
            )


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
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / folder


def _words(folder: Path, *names: str) -> list[str]:
    paths = [folder / name for name in names]
    return [word for path in paths if os.access(path, os.R_OK) for word in path.read_text().split()]


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc reuse large blocks, and not map them anew, for work that is not timed.

    Faulting their pages in takes a third of a training step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc no longer adapts these, so they are left where it would take them.
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        release_freed_memory()


def release_freed_memory() -> None:
    """Give the system back the pages that glibc keeps of freed blocks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
