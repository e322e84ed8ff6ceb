"""Identify a device. This module imports torch, so only workers import it."""

import platform

import psutil
import torch

from hwbench.hardware import catalogue, cpu, host, limits
from hwbench.hardware.features import is_rocm
from hwbench.hardware.nvml import Card
from hwbench.store.privacy import anonymous_id
from hwbench.store.schema import AxisValue, Device
from hwbench.wording import counted

# Larger than most CPUs' cache, for systems that do not report theirs.
_ASSUMED_CACHE_BYTES = 128 << 20
# ROCm reports the L2, and not the Infinity Cache behind it. This is the largest, an MI300X's.
_INFINITY_CACHE_BYTES = 256 << 20


def available_devices() -> list[Device]:
    """The CPU, then each GPU. None of them is initialised beyond reading its properties."""
    threads = limits.usable_threads(torch.get_num_threads())
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [_cpu(threads), *(_gpu(index, threads) for index in gpus)]


def cache_bytes(spec: str) -> int:
    """The cache that a cold measurement has to defeat."""
    if spec == "cpu":
        return cpu.last_level_cache_bytes() or _ASSUMED_CACHE_BYTES
    l2_bytes = int(torch.cuda.get_device_properties(spec).L2_cache_size)
    return max(l2_bytes, _INFINITY_CACHE_BYTES) if is_rocm(spec) else l2_bytes


def free_memory(spec: str) -> int:
    if spec == "cpu":
        return limits.free_host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(spec)[0]


def card_of(spec: str) -> Card:
    return Card(str(torch.cuda.get_device_properties(spec).uuid))


def _cpu(threads: int) -> Device:
    name = cpu.model_name()
    return Device(
        device_class=f"{name}, {counted(threads, 'thread')}",
        id=anonymous_id(host.machine_name() + name),
        spec="cpu",
        memory_bytes=psutil.virtual_memory().total,
        cache_bytes=cpu.last_level_cache_bytes(),
        threads=threads,
        details={
            **_host_details(),
            "simd": torch.backends.cpu.get_cpu_capability(),
            **{f"l{level}_bytes": size for level, size in cpu.cache_levels().items()},
        },
    )


def _gpu(index: int, threads: int) -> Device:
    spec = f"cuda:{index}"
    gpu, card = torch.cuda.get_device_properties(index), card_of(spec)
    watts = card.power_limit_w()
    # CUDA puts a MIG profile in the name. Memory is rounded, as drivers reserve different amounts.
    traits = [gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB"]
    details: dict[str, AxisValue | None]
    if is_rocm(spec):
        # Many of AMD's cards are only called "AMD Radeon Graphics".
        architecture = gpu.gcnArchName.partition(":")[0]
        traits += [f"{gpu.multi_processor_count} CUs", f"{architecture}, ROCm"]
        details = {"architecture": architecture, "rocm": torch.version.hip}
    else:
        traits += [f"{gpu.multi_processor_count} SMs", *([f"{watts} W"] if watts else [])]
        details = {
            "compute_capability": f"{gpu.major}.{gpu.minor}",
            "power_limit_w": watts,
            "driver": card.driver_version(),
            "cuda": torch.version.cuda,
        }
    return Device(
        device_class=", ".join(traits),
        id=anonymous_id(str(gpu.uuid)),
        spec=spec,
        memory_bytes=gpu.total_memory,
        cache_bytes=None if is_rocm(spec) else gpu.L2_cache_size,
        threads=threads,
        details={
            **details,
            "l2_bytes": gpu.L2_cache_size,
            **catalogue.vendor_details(gpu.name),
            "host_cpu": cpu.model_name(),
            **_host_details(),
        },
    )


def _host_details() -> dict[str, str | int | float | bool | None]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "affinity_cpus": len(limits.allowed_cpus()),
        "quota_cpus": limits.cpu_quota(),
    }
