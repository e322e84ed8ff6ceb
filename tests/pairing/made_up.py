"""Two runs as if they had been sampled in turn."""

import math
import statistics
from dataclasses import replace

from hwbench.store.schema import Metric
from tests.tracking.made_up import night, record


def sampled(passes, name="step", error=1e-7, **changes):
    """Each pass has this time, in rounds through which the machine's own speed swings."""
    times = [ms * pace for ms in passes for pace in (0.7, 1.0, 1.1, 2.0)]
    numbers = [float(number) for number in range(len(passes)) for _ in range(4)]
    metrics = {
        "median_ms": Metric(statistics.median(times), "ms", "lower"),
        "error": Metric(error, "", "lower"),
    }
    return record(name, metrics, samples={"time_ms": times, "pass": numbers}, **changes)


def noisy(ms, count, chance, deviation=0.01):
    return [ms * math.exp(chance.gauss(0, deviation)) for _ in range(count)]


def pair(base, new, token="ab", day=1, **plan):
    """From each side's records."""
    runs = night(day, *base, **plan), night(day + 1, *new, **plan)
    for run in runs:
        run.header = replace(run.header, pair=token)
    return runs
