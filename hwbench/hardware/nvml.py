"""Read-only NVML queries. A missing driver or an unsupported field gives None, never an error."""

import os
from typing import Any

import pynvml

# The other reasons, such as idling or clocks that an operator chose, are not throttling.
_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}
_INSTANT_POWER_FIELD = 186


def _ask(function: str, *arguments: Any) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    # Older bindings lack the newer queries.
    except (pynvml.NVMLError, UnicodeDecodeError, AttributeError):
        return None


def _in_units(thousandths: int | None) -> float | None:
    return None if thousandths is None else thousandths / 1000


class Card:
    """Found by UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        self._handle = self._slice = None
        # How many of the processes on the card are hwbench's.
        self.own_processes = 1
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        self._handle = _ask("nvmlDeviceGetHandleByUUID", f"GPU-{bare}")
        if self._handle is None and (part := _ask("nvmlDeviceGetHandleByUUID", f"MIG-{bare}")):
            self._slice = part
            self._handle = _ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", part)

    def _ask(self, function: str, *arguments: Any) -> Any:
        return None if self._handle is None else _ask(function, self._handle, *arguments)

    @property
    def found(self) -> bool:
        return self._handle is not None

    def is_partitioned(self) -> bool:
        """Under MIG the sensors cover the whole card, with the other slices' work."""
        current, _pending = self._ask("nvmlDeviceGetMigMode") or (0, 0)
        return self._slice is not None or bool(current)

    def driver_version(self) -> str | None:
        version = _ask("nvmlSystemGetDriverVersion") if self.found else None
        return None if version is None else os.fsdecode(version)

    def power_limit_w(self) -> int | None:
        milliwatts = self._ask("nvmlDeviceGetPowerManagementLimit")
        return None if milliwatts is None else round(milliwatts / 1000)

    def energy_j(self) -> float | None:
        """A counter that advances in steps of up to 0.1 s. Each read loses it 10 ms' worth."""
        return _in_units(self._ask("nvmlDeviceGetTotalEnergyConsumption"))

    def instant_power_w(self) -> float | None:
        """Reading this costs the energy counter as much."""
        (field,) = self._ask("nvmlDeviceGetFieldValues", [_INSTANT_POWER_FIELD]) or [None]
        # The call succeeds for a field that the card lacks, and leaves its value at 0.
        if field is None or field.nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return _in_units(field.value.uiVal)

    def averaged_power_w(self) -> float | None:
        """On most cards since Ampere, the mean of the last second."""
        return _in_units(self._ask("nvmlDeviceGetPowerUsage"))

    def sm_clock_mhz(self) -> int | None:
        megahertz: int | None = self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        return megahertz

    def memory_clock_mhz(self) -> int | None:
        megahertz: int | None = self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM)
        return megahertz

    def temperature_c(self) -> int | None:
        degrees: int | None = self._ask("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        return degrees

    def throttle_reasons(self) -> list[str] | None:
        # Older drivers only know the query by its former name.
        for name in ("EventReasons", "ThrottleReasons"):
            if (bits := self._ask(f"nvmlDeviceGetCurrentClocks{name}")) is not None:
                return [reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit]
        return None

    def throttled(self) -> bool | None:
        reasons = self.throttle_reasons()
        return None if reasons is None else bool(reasons)

    def other_processes(self) -> int | None:
        """Those that only compute on the card. Ask while this process uses it.

        In a container NVML gives the host's process ids, or none, so ours are found by counting.
        """
        query = "nvmlDeviceGetComputeRunningProcesses"
        computing = _ask(query, self._slice) if self._slice else self._ask(query)
        if not computing:
            return None
        # A desktop's programs are often in both lists.
        desktop = set(self._drawing()) - {os.getpid()}
        return max(0, sum(process.pid not in desktop for process in computing) - self.own_processes)

    def draws(self) -> bool:
        """Whether it also serves a display, which takes little until something there moves."""
        return bool(set(self._drawing()) - {os.getpid()})

    def _drawing(self) -> list[int]:
        return [process.pid for process in self._ask("nvmlDeviceGetGraphicsRunningProcesses") or []]
