"""Notice when other work takes the cores. Pairing does not cancel that: a step with many thread
barriers suffers far more from it than a step with one.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path

_THREADS = Path("/proc/self/task")


class CpuWait:
    """The time that this process's threads were ready to run, and had no core."""

    def __init__(self) -> None:
        self._began, self._waited = time.monotonic(), _waited_seconds()

    def percent_of(self, threads: int) -> float | None:
        """Since this object was made; None where the system does not keep count.

        It is the mean over the threads, or this thread's own share if that is larger: a GPU's
        launches and a single-threaded case have no other.
        """
        now = _waited_seconds()
        if not now:
            return None
        waited = {thread: seconds - self._waited.get(thread, 0) for thread, seconds in now.items()}
        own = waited.get(str(threading.get_native_id()), 0.0)
        return 100 * max(own, sum(waited.values()) / threads) / (time.monotonic() - self._began)


def _waited_seconds() -> dict[str, float]:
    waited = {}
    for statistics in _THREADS.glob("*/schedstat"):
        # A thread may end meanwhile.
        with suppress(OSError):
            waited[statistics.parent.name] = int(statistics.read_text().split()[1]) / 1e9
    return waited
