"""Medians with distribution-free 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple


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
    outside, ways = 0, 1 + count
    while 40 * ways <= 2**count:
        outside += 1
        ways += math.comb(count, outside + 1)
    return outside
