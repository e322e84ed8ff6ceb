"""What a record's own samples show: its level, its noise, and its ratio to a control.

Rounds in which other work took a core are set aside, case by case.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, groupby
from operator import itemgetter, truediv
from statistics import fmean, median
from typing import NamedTuple

from hwbench.results.report import usual_name
from hwbench.results.specs import interval_names
from hwbench.store.schema import ON_HALF, SHARES_CODE, Record, is_disturbing
from hwbench.tracking import gate
from hwbench.tracking.gate import Variance

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4}
_DECIMAL = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_AMOUNTS = {
    **{unit: ("ms", factor) for unit, factor in _MILLISECONDS.items()},
    **{f"{prefix}B": ("B", factor) for prefix, factor in (_DECIMAL | _BINARY).items()},
    **{f"{p}{unit}": (unit, factor) for unit in ("FLOP", "ops") for p, factor in _DECIMAL.items()},
}
TIME = "median_ms"
CEILING_PROBE = "ceiling probe"
# A pass counts as calm with this many calm rounds, and a run with this many calm passes.
FEWEST_CALM_ROUNDS, _FEWEST_CALM_PASSES = 4, 3
# Passes that follow each other share a process and the neighbours' mood, so that a run has about
# this many independent ones.
_INDEPENDENT_PASSES = 6
# A kernel that reaches this share of the bandwidth is bound by memory, as the probe is.
_BOUND_BY_MEMORY_PCT = 50
_DEVIATIONS_IN_AN_INTERVAL = 3.92

Samples = Mapping[str, Sequence[float]]
# For each pass, what picks its rounds out of a series.
_Passes = Sequence[Callable[[Sequence[float]], Sequence[float]]]


@cache
def normalised(unit: str) -> tuple[str, float]:
    """The common unit, and the factor that leads to it. An unknown unit only matches itself."""
    amount, _, per = (part.strip() for part in unit.partition("/"))
    common, factor = _AMOUNTS.get(amount, (amount, 1.0))
    if per in _MILLISECONDS:
        return f"{common}/s", factor * 1e3 / _MILLISECONDS[per]
    return (f"{common}/{per}" if per else common), factor


@cache
def depends_on_a_clock(common_unit: str) -> bool:
    return common_unit == "ms" or common_unit.startswith("ms/") or common_unit.endswith("/s")


class Level(NamedTuple):
    log: float
    # The deviation between runs that is assumed. It is 0 for a result that repeats exactly.
    drift: float = 0.0
    # What the run's own samples leave open.
    variance: Variance = Variance(0.0)


class Controlled(NamedTuple):
    name: str
    ratio: Level
    # The logarithm of the control's own time.
    control: float
    # False for one that may share code with the case, or is bound by something else.
    may_excuse: bool
    # For each pass, the logarithms of the control's time and of the ratio.
    passes: Sequence[tuple[float, float]] = ()
    is_calm: bool = True


class Timing(NamedTuple):
    """A case's time on one number of threads."""

    level: Level
    controlled: Controlled | None
    # False if other work took the cores nearly all through.
    is_calm: bool


def on_half(samples: Samples) -> Samples:
    """The series that were taken on half of the threads, under their usual names."""
    return {n.removeprefix(ON_HALF): samples[n] for n in samples if n.startswith(ON_HALF)}


def rounds_by_pass(*sides: Samples, calm: bool) -> dict[float, list[int]]:
    """The positions of each pass's rounds; or of those in which no side waited for a core."""
    count = len(sides[0].get("time_ms", ()))
    numbers, kept = sides[0].get("pass", ()), list(range(count))
    for waits in (side.get("cpu_wait_pct", ()) for side in sides if calm):
        if len(waits) == count:
            kept = [at for at in kept if not is_disturbing(waits[at])]
    if len(numbers) != count:
        numbers = [1.0] * count
    passes = ((number, list(rounds)) for number, rounds in groupby(kept, numbers.__getitem__))
    return {n: rounds for n, rounds in passes if not calm or len(rounds) >= FEWEST_CALM_ROUNDS}


def _picking(passes: Mapping[float, list[int]]) -> _Passes:
    return [
        itemgetter(*rounds) if rounds[1:] else itemgetter(slice(rounds[0], rounds[0] + 1))
        for rounds in passes.values()
    ]


@lru_cache(maxsize=16)
def _whole_passes(numbers: tuple[float, ...], count: int) -> _Passes:
    """Most cases of a run have the same ones."""
    return _picking(rounds_by_pass({"time_ms": range(count), "pass": numbers}, calm=False))


def _log_medians(values: Sequence[float], passes: _Passes) -> list[float]:
    """Much of a history's time is spent here, and `median` would double it."""
    ordered = [sorted(pick(values)) for pick in passes]
    return [math.log((part[len(part) // 2] + part[(len(part) - 1) // 2]) / 2) for part in ordered]


def timing_of(record: Record, samples: Samples, whole: float) -> Timing:
    """`whole` is the level of the median of all these samples."""
    times = samples.get("time_ms", ())
    passes = _whole_passes(tuple(samples.get("pass", ())), len(times))
    is_calm = not record.excess_wait_pct > 0
    if samples is not record.samples or "cpu_wait_pct" in samples:
        calm = _picking(rounds_by_pass(samples, calm=True))
        is_calm = len(calm) >= min(_FEWEST_CALM_PASSES, len(passes))
        passes = calm if is_calm else passes
    if len(passes) > 1 and _are_times(times):
        kept = list(chain.from_iterable([pick(times) for pick in passes]))
        moved = math.log(median(kept) / median(times)) if len(kept) != len(times) else 0.0
        level = Level(whole + moved, gate.BARE_DRIFT, over_passes(_log_medians(times, passes))[1])
    else:
        level = Level(whole, gate.BARE_DRIFT, _variance_between(record, TIME))
    controlled = _controlled(record, samples, passes)
    if not is_calm:
        level = _disturbed(level, record)
        if controlled:
            ratio = _disturbed(controlled.ratio, record)
            controlled = controlled._replace(ratio=ratio, is_calm=False)
    return Timing(level, controlled, is_calm)


def _are_times(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and math.isfinite(sum(values))


def _controlled(record: Record, samples: Samples, passes: _Passes) -> Controlled | None:
    """The time over that of what was sampled beside it: a control, a peer or a bandwidth probe."""
    times, beside = samples.get("time_ms", ()), samples.get("control_ms")
    name = str(record.details.get("control", "control"))
    may_excuse = not record.details.get(SHARES_CODE)
    if beside is None and samples is record.samples and (peer := _against_the_peer(record)):
        return peer
    # The peak product runs torch's GEMM too, so a ratio to it would hide a slower GEMM.
    if beside is None and "ceiling_gb_per_s" in samples and "ceiling_tflop_per_s" not in samples:
        name, beside = CEILING_PROBE, [rate and 1 / rate for rate in samples["ceiling_gb_per_s"]]
        may_excuse = not 0 < record.amount("ceiling_pct") < _BOUND_BY_MEMORY_PCT
    if not (beside and len(beside) == len(times) and _are_times(beside) and _are_times(times)):
        return None
    ratios = list(map(truediv, times, beside))
    controls, logs = _log_medians(beside, passes), _log_medians(ratios, passes)
    if len(passes) == 1:
        ratio = Level(logs[0], gate.ONE_PASS_DRIFT, _variance_of_median(sorted(passes[0](ratios))))
        return Controlled(name, ratio, controls[0], may_excuse)
    log, variance = over_passes(logs)
    drift = gate.ONE_PASS_DRIFT if name == CEILING_PROBE else gate.POOLED_DRIFT
    by_pass = list(zip(controls, logs, strict=True))
    return Controlled(name, Level(log, drift, variance), fmean(controls), may_excuse, by_pass)


def _against_the_peer(record: Record) -> Controlled | None:
    """A user's case has a speed-up over its first peer, which was taken round by round."""
    if record.peer or usual_name(record) or "baseline" not in record.details:
        return None
    speedup, time = record.amount("speedup"), record.amount(TIME)
    if not _are_times([speedup, time]):
        return None
    ratio = Level(-math.log(speedup), gate.ONE_PASS_DRIFT, _variance_between(record, "speedup"))
    name = f"the peer {record.details['baseline']}"
    return Controlled(name, ratio, math.log(time * speedup), may_excuse=False)


def _variance_between(record: Record, name: str) -> Variance:
    """From the ends of a metric's interval."""
    low, high = (record.amount(end) for end in interval_names(name))
    width = math.log(high / low) if 0 < low <= high < math.inf else 0.0
    return Variance((width / _DEVIATIONS_IN_AN_INTERVAL) ** 2)


def over_passes(logs: list[float]) -> tuple[float, Variance]:
    """Their mean and its variance. The extremes of many are drawn in to their neighbours."""
    count, ordered = len(logs), sorted(logs)
    if count >= 2 * _FEWEST_CALM_PASSES:
        ordered[0], ordered[-1] = ordered[1], ordered[-2]
    mean = sum(ordered) / count
    squares = sum([(log - mean) ** 2 for log in ordered])
    return mean, Variance(squares / (count - 1) / min(count, _INDEPENDENT_PASSES), count - 1)


def _variance_of_median(ordered: list[float]) -> Variance:
    """From the quartiles, whose distance is 1.35 deviations. A median varies 1.25 times as much."""
    quarter = len(ordered) // 4
    deviation = math.log(ordered[-1 - quarter] / ordered[quarter]) / 1.35
    return Variance((1.25 * deviation) ** 2 / len(ordered))


def _disturbed(level: Level, record: Record) -> Level:
    """A control does not cancel the time that other work kept our threads from the cores."""
    excess = record.excess_wait_pct / 100
    is_wider = 0 < excess <= 100 and excess**2 > level.variance.value
    return level._replace(variance=Variance(excess**2)) if is_wider else level
