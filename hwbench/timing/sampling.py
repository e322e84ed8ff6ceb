"""Sample several things in turn, so that a machine's drift falls on all of them alike."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hwbench.store.schema import Settings
from hwbench.timing.statistics import median_with_interval

WARM_UP_S = 0.2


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
