"""When a change is a regression, and the noise that is assumed. See `scripts/calibrate_gate.py`.

Changes are judged as differences of levels: natural logarithms, in which higher is worse.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from scipy.special import stdtrit

TIME_THRESHOLD_PCT = 5.0
OTHER_THRESHOLD_PCT = 10.0

# The chance that any of a family's intervals misses the truth, and so twice that of a false alarm.
# Results with a control are one family and the rest another, and each is counted alone.
_ANY_MISS = 0.05

# Standard deviations between runs of the same code, beyond what a run's own samples show.
CONTROLLED_DRIFT = 0.005
CEILING_DRIFT = 0.08
BARE_DRIFT = 0.1
# No kernel feels the machine exactly as its control does. This share of the control's own change
# is added as a standard deviation.
CONTROL_MISMATCH = 0.1
# Where noise can be observed, an assumed variance weighs as much as a few observations. It is
# trusted like many more, or a second run of a side would widen the interval.
_ASSUMED_WEIGHT, _ASSUMED_FREEDOM = 3, 15

Direction = Literal["worse", "better", "no worse", "inconclusive"]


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
        limit = math.log1p(threshold_pct / 100)
        if self.size > limit and self.low > 0:
            return "worse"
        if self.size < -limit and self.high < 0:
            return "better"
        return "no worse" if self.high <= limit else "inconclusive"


def shift_with_interval(size: float, variances: Iterable[Variance], tests: int) -> Shift:
    """Welch's interval, widened by Bonferroni's correction for the number of noisy results."""
    parts = [part for part in variances if part.value > 0]
    if not parts:
        return Shift(size, size, size)
    total = sum(part.value for part in parts)
    freedom = 1 / max(1e-6, sum((part.value / total) ** 2 / part.freedom for part in parts))
    reach = math.sqrt(total) * float(stdtrit(freedom, 1 - _ANY_MISS / (2 * max(1, tests))))
    return Shift(size, size - reach, size + reach)


def moderated(assumed: float, squares: float, freedom: float) -> Variance:
    """Start from an assumed variance, and move to the observed one as observations add up."""
    value = (_ASSUMED_WEIGHT * assumed + squares) / (_ASSUMED_WEIGHT + freedom)
    return Variance(value, _ASSUMED_FREEDOM + freedom)
