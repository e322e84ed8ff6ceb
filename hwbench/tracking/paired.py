"""The rule for two runs whose samples were taken in turn. See `scripts/calibrate_against.py`.

A pass is one observation, because its rounds share their processes and buffers. With equal code
each pass is as likely to favour one side as the other, so no noise has to be assumed.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from hwbench.grouping import grouped
from hwbench.tracking.gate import Shift

# The numbers of passes after which a case may be settled. Every look is another chance of a fluke,
# so there are few. They are even, as the sides take turns to be set up first.
LOOKS = (4, 6, 8, 12, 16, 24, 32, 48, 64)
# The chance of any false alarm in a comparison is shared equally among the looks, and the end of
# the budget counts as one more.
_FALSE_ALARM = 0.025 / (len(LOOKS) + 1)
# Over all the looks, this clears a result that is right at its threshold in 1 comparison of 10.
_FALSE_CLEARANCE = 0.02
# Now and then a process is slow all through, as when its heap makes it fault pages in. So one pass
# in this many is set aside at each end.
_TRIMMED_ONE_IN = 8


class Rounds(NamedTuple):
    """One result's samples in a run of a pair."""

    pair: str
    values: Sequence[float]
    passes: Sequence[float]


def pass_ratios(base: Rounds | None, new: Rounds | None) -> list[float]:
    """For each pass, the logarithm of new over base. Empty unless the rounds match."""
    if not (base and new) or (base.pair, base.passes) != (new.pair, new.passes):
        return []
    if not all(0 < value < math.inf for value in (*base.values, *new.values)):
        return []
    rounds = zip(base.passes, base.values, new.values, strict=True)
    by_pass = grouped(rounds, lambda own: own[0]).values()
    return [_midmean([math.log(now / old) for _, old, now in own]) for own in by_pass]


def _midmean(values: list[float]) -> float:
    """It ignores interruptions as a median does, and does not jump between two clusters."""
    quarter = len(values) // 4
    return fmean(sorted(values)[quarter : len(values) - quarter])


def shift_of(ratios: Sequence[float], tests: int) -> Shift:
    """A trimmed mean with Tukey and McLaughlin's interval, which is Student's under 8 passes.

    An end is widened for the number of `tests` where it would make a claim: the low end, which
    raises an alarm, and the high end before it goes below no change.
    """
    trimmed = len(ratios) // _TRIMMED_ONE_IN
    kept = sorted(ratios)[trimmed : len(ratios) - trimmed]
    winsorised = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    size, error = fmean(kept), stdev(winsorised) * math.sqrt(len(ratios)) / len(kept)

    def reach(chance: float) -> float:
        return error * float(stdtrit(len(kept) - 1, 1 - chance))

    strict = reach(_FALSE_ALARM / max(1, tests))
    high = min(size + strict, max(size + reach(_FALSE_CLEARANCE), 0.0))
    return Shift(size, size - strict, high)


def is_settled(shift: Shift, limit: float) -> bool:
    """`limit` is the threshold as a level. An alarm waits until it is well clear of no change."""
    if shift.size < -limit:
        return shift.high < 0
    return shift.high <= limit or (shift.size > limit and shift.low > limit / 2)
