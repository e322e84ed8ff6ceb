"""Read-only NVML queries. A missing driver or an unsupported field gives None, never an error."""

from typing import Any

import pynvml

# Power cap, hardware slowdown, software and hardware thermal limits, and power brake. The other
# reasons, such as idling or clocks that an operator chose, are not throttling.
_THROTTLING = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


def _ask(function: str, *arguments: Any) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


class Card:
    """Found by UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        self._handle = None
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        self._handle = _ask("nvmlDeviceGetHandleByUUID", f"GPU-{bare}")
        if self._handle is None and (part := _ask("nvmlDeviceGetHandleByUUID", f"MIG-{bare}")):
            self._handle = _ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", part)

    def _ask(self, function: str, *arguments: Any) -> Any:
        return None if self._handle is None else _ask(function, self._handle, *arguments)

    def driver_version(self) -> str | None:
        version: str | None = _ask("nvmlSystemGetDriverVersion")
        return None if self._handle is None else version

    def power_limit_w(self) -> int | None:
        milliwatts = self._ask("nvmlDeviceGetPowerManagementLimit")
        return None if milliwatts is None else round(milliwatts / 1000)

    def sm_clock_mhz(self) -> int | None:
        megahertz: int | None = self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        return megahertz

    def throttled(self) -> bool | None:
        # Older drivers only know the query by its former name.
        for name in ("EventReasons", "ThrottleReasons"):
            if (reasons := self._ask(f"nvmlDeviceGetCurrentClocks{name}")) is not None:
                return bool(reasons & _THROTTLING)
        return None
