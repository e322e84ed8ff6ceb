"""Sample several things in turn, so that drift falls on all alike, and take their medians."""

import math
import random
import statistics
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from hwbench.store.schema import Settings

WARM_UP_S = 0.2


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    def is_within(self, percent: float) -> bool:
        return (self.high - self.low) / 2 <= self.median * percent / 100


def median_with_interval(values: Sequence[float]) -> Estimate:
    """The interval lies between two order statistics. It needs 6 values to reach 95%."""
    ordered = sorted(values)
    outside = _values_outside(len(ordered))
    return Estimate(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Ratios within a round cancel the drift that both sides of it felt."""
    return median_with_interval([a / b for a, b in zip(numerators, denominators, strict=True)])


@cache
def _values_outside(count: int) -> int:
    """The most values that each end can drop while the chance of a miss there stays at 2.5%."""

    def chance_of(heads: int) -> float:
        ways = math.lgamma(count + 1) - math.lgamma(heads + 1) - math.lgamma(count - heads + 1)
        return math.exp(ways - count * math.log(2))

    # Imported tests have millions of rounds, and ten deviations below the middle nothing adds up.
    first = max(0, count // 2 - 5 * math.isqrt(count) - 5)
    tails = list(accumulate(map(chance_of, range(first, count // 2 + 1))))
    return max(0, first + bisect_right(tails, 0.025) - 1)


@dataclass(frozen=True)
class Reading:
    """One sample."""

    seconds: float
    # Only a GPU has these four.
    wall_seconds: float | None = None
    host_bound: bool | None = None
    throttled: bool | None = None
    sm_clock_mhz: int | None = None
    # The share of its time in which its threads had no core, where that was counted.
    cpu_wait_pct: float | None = None


def sample_interleaved(
    samplers: Sequence[Callable[[], Reading]], settings: Settings, *, is_warm: bool = False
) -> list[list[Reading]]:
    """Each sampler's readings, one per round. Every round has a new order."""
    shuffler = random.Random(0)

    def one_round() -> list[Reading]:
        order = shuffler.sample(range(len(samplers)), len(samplers))
        taken = {index: samplers[index]() for index in order}
        return [taken[index] for index in range(len(samplers))]

    # Callers have compiled by now, but clocks and thread pools only wake up under load.
    warm_at = time.monotonic() + WARM_UP_S
    while not is_warm and time.monotonic() < warm_at:
        one_round()

    readings: list[list[Reading]] = [[] for _ in samplers]
    deadline = time.monotonic() + settings.sample_s
    while not _enough(readings, settings, out_of_time=time.monotonic() >= deadline):
        for series, reading in zip(readings, one_round(), strict=True):
            series.append(reading)
    return readings


def _enough(readings: list[list[Reading]], settings: Settings, *, out_of_time: bool) -> bool:
    rounds = len(readings[0])
    if rounds < settings.min_samples:
        return False
    estimates = (median_with_interval([r.seconds for r in series]) for series in readings)
    return (
        out_of_time
        or rounds >= settings.max_samples
        or all(estimate.is_within(settings.target_interval_pct) for estimate in estimates)
    )
