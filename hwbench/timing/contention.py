"""Notice when other work takes the cores. Pairing does not cancel that: a step with many thread
barriers suffers far more from it than a step with one.
"""

import time
from contextlib import suppress
from pathlib import Path

_THREADS = Path("/proc/self/task")


class CpuWait:
    """The time that this process's threads were ready to run, and had no core."""

    def __init__(self) -> None:
        self._began, self._waited = time.monotonic(), _waited_seconds()

    def percent_of(self, threads: int) -> float | None:
        """Since this object was made; None where the system does not keep count."""
        now = _waited_seconds()
        if not now:
            return None
        waited = sum(seconds - self._waited.get(thread, 0) for thread, seconds in now.items())
        return 100 * waited / (threads * (time.monotonic() - self._began))


def _waited_seconds() -> dict[str, float]:
    waited = {}
    for statistics in _THREADS.glob("*/schedstat"):
        # A thread may end meanwhile.
        with suppress(OSError):
            waited[statistics.parent.name] = int(statistics.read_text().split()[1]) / 1e9
    return waited
