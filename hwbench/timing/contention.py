"""Notice when other work takes the cores. Pairing does not cancel that: a step with many thread
barriers suffers far more from it than a step with one.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from hwbench.store.schema import is_disturbing

_THREADS = Path("/proc/self/task")
# Several of the scheduler's time slices.
_TRIAL_S = 0.1
# torch gives a thread no fewer elements than this.
_GRAIN = 1 << 15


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


class FreeCores:
    """How many of a device's threads get a core.

    With one thread too many, each barrier waits for a time slice, and a step takes up to 30 times
    as long.
    """

    def __init__(self, threads: int) -> None:
        self._threads = self._free = threads
        self._since = CpuWait()

    def count(self) -> int:
        """It makes a trial only if cores were taken at the last call, or have been since."""
        if self._free < self._threads or is_disturbing(self._since.percent_of(self._threads)):
            self._free = self._threads
            while self._free > 1 and is_disturbing(_trial_wait_pct(self._free)):
                self._free //= 2
        self._since = CpuWait()
        return self._free


def _trial_wait_pct(threads: int) -> float | None:
    found, values = torch.get_num_threads(), torch.zeros(2 * threads * _GRAIN, device="cpu")
    torch.set_num_threads(threads)
    wait, deadline = CpuWait(), time.monotonic() + _TRIAL_S
    while time.monotonic() < deadline:
        values.neg_()
    torch.set_num_threads(found)
    return wait.percent_of(threads)


@contextmanager
def own_wait() -> Iterator[Callable[[], float]]:
    """Give a call that reads, in a microsecond or two, how long this thread has waited so far."""
    statistics = _THREADS / str(threading.get_native_id()) / "schedstat"
    if not statistics.exists():
        yield float
        return
    with statistics.open("rb") as file:
        yield lambda: _wait_in(os.pread(file.fileno(), 99, 0))


def _waited_seconds() -> dict[str, float]:
    waited = {}
    for statistics in _THREADS.glob("*/schedstat"):
        # A thread may end meanwhile.
        with suppress(OSError):
            waited[statistics.parent.name] = _wait_in(statistics.read_bytes())
    return waited


def _wait_in(statistics: bytes) -> float:
    return int(statistics.split()[1]) / 1e9
