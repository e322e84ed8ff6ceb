"""The rule for two runs whose samples were taken in turn. See `scripts/calibrate.py`.

A pass is one observation, because its rounds share their processes and buffers. With equal code
each pass is as likely to favour one side as the other, so no noise has to be assumed.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from hwbench.tracking.gate import Shift, t_quantile
from hwbench.tracking.samples import Samples, rounds_by_pass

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
# In passes.
_FEWEST_ON_ALL_THREADS, _WAITING_FOR_CALM = 2, 8


class Rounds(NamedTuple):
    """One result's samples in a run of a pair."""

    pair: str
    # With the result's own values as `time_ms`.
    samples: Samples
    on_half: Samples


class Ratios(NamedTuple):
    """For each pass, the logarithm of new over base."""

    # From its calm rounds; else from those on half of the threads; else from all.
    best: list[float]
    # From all its rounds on all threads.
    every: list[float]
    # The number of passes whose best is from half of the threads.
    halved: int

    @property
    def saw_all_threads(self) -> bool:
        return len(self.best) - self.halved >= _FEWEST_ON_ALL_THREADS or not self.halved

    @property
    def may_stop(self) -> bool:
        """Fewer threads can miss a loss of parallel speed, so a calm moment is waited for."""
        return self.saw_all_threads or len(self.best) >= _WAITING_FOR_CALM


def pass_ratios(base: Rounds | None, new: Rounds | None) -> Ratios | None:
    """None unless the rounds match, in more than one pass: one has no spread."""
    if not (base and new) or base.pair != new.pair:
        return None
    every = _by_pass(base.samples, new.samples, calm=False)
    calm = _by_pass(base.samples, new.samples, calm=True)
    halved = _by_pass(base.on_half, new.on_half, calm=True)
    best = list((every | halved | calm).values())
    return Ratios(best, [*every.values()], len(halved.keys() - calm)) if len(every) > 1 else None


def _by_pass(base: Samples, new: Samples, *, calm: bool) -> dict[float, float]:
    olds, news = base.get("time_ms", ()), new.get("time_ms", ())
    if base.get("pass") != new.get("pass") or not all(0 < ms < math.inf for ms in (*olds, *news)):
        return {}
    return {
        number: _midmean([math.log(news[at] / olds[at]) for at in rounds])
        for number, rounds in rounds_by_pass(base, new, calm=calm).items()
    }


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
        return error * t_quantile(len(kept) - 1, 1 - chance)

    strict = reach(_FALSE_ALARM / max(1, tests))
    high = min(size + strict, max(size + reach(_FALSE_CLEARANCE), 0.0))
    return Shift(size, size - strict, high)


def is_settled(shift: Shift, limit: float) -> bool:
    """`limit` is the threshold as a level. An alarm waits until it is well clear of no change."""
    if shift.size < -limit:
        return shift.high < 0
    return shift.high <= limit or (shift.size > limit and shift.low > limit / 2)
