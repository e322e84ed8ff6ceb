"""The most memory that one call holds at a time, beyond what was there before it."""

import os
import tracemalloc
from collections.abc import Callable
from itertools import accumulate

import torch

# The profiler otherwise logs each start and stop to stderr.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def peak_extra_bytes(run: Callable[[], object], device: str) -> int:
    """On a GPU, torch's allocations there; on a CPU, torch's, NumPy's and Python's."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            run()
            _, python_peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return python_peak + max(accumulate((event.nbytes() for event in events), initial=0))
