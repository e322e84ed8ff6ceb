"""When a change is a regression, and how sure that is. See `scripts/calibrate.py`.

Changes are judged as differences of levels: natural logarithms, in which higher is worse.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

TIME_THRESHOLD_PCT = 5.0
OTHER_THRESHOLD_PCT = 10.0
# An unsettled change is far past the threshold at twice it, and at least this many points over it.
_FAR_PAST_PCT = 2.0

# The chance that any of a family's intervals misses the truth, and so twice that of a false alarm.
_ANY_MISS = 0.05

# Standard deviations between runs, which stand in until results show their own: for a ratio to a
# control over several passes, for one within a single pass, and for a bare time.
POOLED_DRIFT, ONE_PASS_DRIFT, BARE_DRIFT = 0.01, 0.08, 0.1
# The most that a change of all results together is put down to the machine; and the most that a
# control, or the scatter of the other results, can explain.
MOST_DRIFT, MOST_EXPLAINED = math.log(1.5), math.log(2.25)
# No kernel feels the machine exactly as its control does. At least this share of the control's own
# change is added as a standard deviation.
CONTROL_MISMATCH = 0.1
# Where a result's own repeats show its noise, what was known before weighs as much as a few of
# them. It is trusted like many more, or a second run of a side would widen the interval.
_ASSUMED_WEIGHT, _ASSUMED_FREEDOM = 3, 15

Direction = Literal["worse", "better", "no worse", "inconclusive"]
CONTROL_SLOWER, INCONCLUSIVE = "control slower too", "inconclusive"
NOT_COMPARABLE, NOT_JUDGED, NOT_MEASURED = "not comparable", "not judged", "not measured"
# A larger difference of levels is a step from or to zero, a non-finite value or the other sign.
LARGEST_RATIO_LOG = 100


class Variance(NamedTuple):
    value: float
    # Its degrees of freedom. One that is assumed has no limit.
    freedom: float = math.inf


class Shift(NamedTuple):
    """A difference of levels, with its interval."""

    size: float
    low: float
    high: float

    def direction(self, threshold_pct: float) -> Direction:
        """Worse means surely worse, and by more than the threshold at the best estimate."""
        limit = limit_of(threshold_pct)
        if self.size > limit and self.low > 0:
            return "worse"
        if self.size < -limit and self.high < 0:
            return "better"
        return "no worse" if self.high <= limit else "inconclusive"

    def bars_a_pass(self, threshold_pct: float) -> bool:
        """Whether it is inconclusive while its best estimate is far past the threshold."""
        far = limit_of(threshold_pct + max(threshold_pct, _FAR_PAST_PCT))
        return self.size > far and self.direction(threshold_pct) == "inconclusive"


def shift_with_interval(size: float, variances: Iterable[Variance], tests: int) -> Shift:
    """Welch's interval, widened by Bonferroni's correction for the number of noisy results."""
    parts = [part for part in variances if part.value > 0]
    if not parts:
        return Shift(size, size, size)
    total = sum(part.value for part in parts)
    freedom = 1 / max(1e-6, sum((part.value / total) ** 2 / part.freedom for part in parts))
    reach = math.sqrt(total) * t_quantile(freedom, 1 - _ANY_MISS / (2 * max(1, tests)))
    return Shift(size, size - reach, size + reach)


def t_quantile(freedom: float, chance: float) -> float:
    # SciPy is slow to import, and most readers of runs need only this module's constants.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, chance))


def moderated(assumed: float, squares: float, freedom: float) -> Variance:
    """Start from an assumed variance, and move to the observed one as observations add up."""
    value = (_ASSUMED_WEIGHT * assumed + squares) / (_ASSUMED_WEIGHT + freedom)
    return Variance(value, _ASSUMED_FREEDOM + freedom)


def narrowed(bare: Shift, ratio: Shift, threshold_pct: float) -> Shift:
    """A time's own change, with the help of its ratio to something that may have changed too.

    The ratio can show that the machine is not the cause. It never takes a slowdown away.
    """
    low = max(bare.low, min(ratio.low, bare.size - limit_of(threshold_pct)))
    if abs(bare.size - ratio.size) > MOST_DRIFT:
        return bare._replace(low=low)
    size = max(bare.size, ratio.size)
    return Shift(size, low, size + min(shift.high - shift.size for shift in (bare, ratio)))


def drawn_towards(unsure: Shift, other: Shift) -> Shift:
    """With a best estimate that weighs in another measure of it. The interval is no narrower."""
    mine, theirs = ((shift.high - shift.low) ** 2 for shift in (unsure, other))
    size = (unsure.size * theirs + other.size * mine) / (mine + theirs)
    return Shift(size, min(unsure.low, size, 0.0), max(unsure.high, size))


@dataclass(frozen=True, kw_only=True)
class Change:
    """A change in one result of one case, as `compare`, `track` and `bisect` report it."""

    device: str
    case: str
    metric: str
    unit: str = ""
    before: float | str | None = None
    after: float | str | None = None
    # Of the ratio to the control where there is one, and else of the value.
    percent: float | None = None
    interval: tuple[float, float] | None = None
    control: str | None = None
    control_percent: float | None = None
    threshold_percent: float | None = None
    verdict: str
    regression: bool = False
    note: str = ""


def slowdown_pct(change: Change, *, at_most: bool = False) -> float | None:
    """How much longer the same work takes, by a time or by a rate; or the most that it may."""
    if change.percent is None:
        return None
    ends = change.interval if at_most and change.interval else [change.percent]
    if change.unit.endswith("/s"):
        return 100 * (100 / max(100 + min(ends), 1e-9) - 1)
    return max(ends)


def limit_of(threshold_pct: float) -> float:
    return math.log1p(threshold_pct / 100)


def percent_of(log: float) -> float:
    return 100 * math.expm1(min(log, LARGEST_RATIO_LOG)) + 0.0
