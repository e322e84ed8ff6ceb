"""Time one call on a CPU or a GPU."""

import time
from collections.abc import Callable
from typing import Protocol

import torch

from hwbench.device_kinds import GPU_TYPES
from hwbench.timing.contention import own_wait
from hwbench.timing.sampling import Reading

Action = Callable[[], object]

# No GPU's clock is faster, so a wait of this many cycles a second is never too short.
_FASTEST_GPU_HZ = 3.2e9
_BLOCKING_MARGIN_S = 200e-6
_GPU_MODULES = [torch.get_device_module(torch_type) for torch_type in GPU_TYPES]


class Clock(Protocol):
    def measure(self, run: Action, prepare: Action) -> Reading:
        """Time `run`. `prepare` goes before each call of it, untimed."""


class Telemetry(Protocol):
    def sm_clock_mhz(self) -> int | None: ...
    def throttled(self) -> bool | None: ...


class CpuClock:
    def measure(self, run: Action, prepare: Action) -> Reading:
        prepare()
        start = time.perf_counter()
        run()
        return Reading(time.perf_counter() - start)


class ThreadClock:
    """For work on one thread. It leaves out the time in which that thread waited for a core."""

    def measure(self, run: Action, prepare: Action) -> Reading:
        prepare()
        with own_wait() as waited:
            start, before = time.perf_counter(), waited()
            run()
            lost = waited() - before
            return Reading(time.perf_counter() - start - lost)


class HostClock:
    """For work that a GPU and its host share, from an idle card to an idle card."""

    def measure(self, run: Action, prepare: Action) -> Reading:
        prepare()
        start = synchronised_timer()
        run()
        return Reading(synchronised_timer() - start)


class CudaClock:
    """Takes wall time and device time, each from a call of its own, on the current device."""

    def __init__(self, telemetry: Telemetry | None) -> None:
        self._telemetry = telemetry

    def measure(self, run: Action, prepare: Action) -> Reading:
        prepare()
        torch.cuda.synchronize()
        begun = time.perf_counter()
        run()
        launching = time.perf_counter() - begun
        torch.cuda.synchronize()
        wall = time.perf_counter() - begun

        # Events on an idle stream would time Python. Behind a kernel that waits, all the work is
        # queued before any of it starts.
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        prepare()
        torch.cuda._sleep(int((2 * launching + _BLOCKING_MARGIN_S) * _FASTEST_GPU_HZ))
        start.record()
        run()
        end.record()
        # Code that synchronises, or that fills the launch queue, cannot be hidden in this way.
        host_bound = start.query()
        end.synchronize()
        return Reading(
            seconds=start.elapsed_time(end) / 1e3,
            wall_seconds=wall,
            host_bound=host_bound,
            throttled=self._telemetry.throttled() if self._telemetry else None,
            sm_clock_mhz=self._telemetry.sm_clock_mhz() if self._telemetry else None,
        )


def synchronised_timer() -> float:
    """A wall clock that first waits for the GPU, if one is in use."""
    # `torch.accelerator.synchronize` would initialise a GPU that a run on the CPU leaves alone.
    for module in _GPU_MODULES:
        if module.is_initialized():
            module.synchronize()
    return time.perf_counter()
