"""Find the steps in bandwidth against working-set size, without looking at the reported caches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from hwbench.results.result import DeviceResults, Result

# From one size to the next, a smaller fall is a plateau; over a whole step, it is noise.
_FALLING, _SMALLEST_STEP = 1.05, 1.18
# Two falls with no more level stretches than this between them are one step.
_PAUSE = 1
# Half of the reads miss at the cache's size if it evicts the oldest line, and at twice its size
# if it evicts at random. One that is shared or partitioned holds less than it says.
_AGREEING_FACTOR = 2


@dataclass(frozen=True)
class CacheStep:
    # Where the time of a read is halfway between the plateaus on both sides.
    size: float
    rate_before: float
    rate_after: float

    def agrees_with(self, reported: float) -> bool:
        return 1 / _AGREEING_FACTOR <= self.size / reported <= _AGREEING_FACTOR


def undisturbed_curve(device: DeviceResults) -> list[tuple[float, float]]:
    """Sizes in order, each with the GB/s that a tenth of its samples beat.

    Other tenants only ever take cache and cycles away, so the fast samples show the hardware.
    """
    points = [(r.number("working_set_bytes"), _fast_rate(r)) for r in device.passed("working_set")]
    return sorted((size, rate) for size, rate in points if size > 0 and 0 < rate < math.inf)


def _fast_rate(result: Result) -> float:
    times = [ms for ms in result.record.samples.get("time_ms", []) if 0 < ms < math.inf]
    if not times:
        return math.nan
    return result.number("gb_per_s") * result.number("median_ms") / float(np.quantile(times, 0.1))


def reported_caches(device: DeviceResults) -> dict[str, float]:
    sizes = {f"L{level}": device.details.get(f"l{level}_bytes") for level in range(1, 5)}
    return {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}


def find_steps(curve: Sequence[tuple[float, float]]) -> list[CacheStep]:
    sizes = [size for size, _ in curve]
    # A larger set is never truly faster, so a dip that recovers is no step.
    rates = list(accumulate((rate for _, rate in reversed(curve)), max))[::-1]
    falls: list[list[int]] = []
    for index in range(len(rates) - 1):
        if rates[index] > _FALLING * rates[index + 1]:
            if falls and index - falls[-1][1] <= _PAUSE:
                falls[-1][1] = index + 1
            else:
                falls.append([index, index + 1])

    steps = []
    for first, last in falls:
        if rates[first] >= _SMALLEST_STEP * rates[last]:
            times = [1 / rate for rate in rates[first : last + 1]]
            halfway = np.interp((times[0] + times[-1]) / 2, times, np.log(sizes[first : last + 1]))
            steps.append(CacheStep(math.exp(halfway), rates[first], rates[last]))
    return steps
