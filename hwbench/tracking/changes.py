"""A change in one result of one case, as both `compare` and `track` report it."""

import math
from dataclasses import dataclass

from hwbench.tracking.gate import Direction, Shift
from hwbench.tracking.observations import RANKS, STATUS
from hwbench.tracking.samples import depends_on_a_clock

CONTROL_SLOWER, INCONCLUSIVE = "control slower too", "inconclusive"
NOT_COMPARABLE, NOT_JUDGED, NOT_MEASURED = "not comparable", "not judged", "not measured"
# A larger difference of levels is a step from or to zero, a non-finite value or the other sign.
_LARGEST_RATIO_LOG = 100


@dataclass(frozen=True, kw_only=True)
class Change:
    device: str
    case: str
    metric: str
    unit: str = ""
    before: float | str | None
    after: float | str | None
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


def shown(metric: str, value: float) -> float | str:
    return RANKS[metric][int(value)] if metric in RANKS else value


def in_percent(
    metric: str, shift: Shift, before: float, higher_is_better: bool
) -> tuple[float | None, tuple[float, float] | None]:
    """A shift as the value's own change, and its interval if it has one."""
    if metric in RANKS or not math.isfinite(before) or abs(shift.size) > _LARGEST_RATIO_LOG:
        return None, None
    sign = -1 if higher_is_better != (before < 0) else 1
    size, *ends = (percent_of(sign * log) for log in shift)
    return size, None if shift.low == shift.high else (min(ends), max(ends))


def percent_of(log: float) -> float:
    return 100 * math.expm1(min(log, _LARGEST_RATIO_LOG)) + 0.0


def verdict_of(direction: Direction, metric: str, unit: str, after: float) -> str:
    if metric == STATUS and direction == "worse":
        return RANKS[STATUS][int(after)]
    if depends_on_a_clock(unit):
        words = {"worse": "slower", "better": "faster", "no worse": "no slower"}
        return words.get(direction, direction)
    return direction
