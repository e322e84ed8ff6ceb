"""What one run says about each of its cases, in the form in which it is judged."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from operator import truediv
from typing import NamedTuple

from hwbench.results.specs import ENGINE_METRICS
from hwbench.results.topic import Tolerance
from hwbench.store.schema import (
    FAILURES,
    AxisValue,
    Metric,
    MetricSpec,
    Plan,
    PlannedCase,
    Record,
    Run,
)
from hwbench.topics import all_topics, declaration_in, usual_name
from hwbench.tracking import gate
from hwbench.tracking.gate import Variance
from hwbench.tracking.paired import Rounds
from hwbench.tracking.units import depends_on_a_clock, normalised

TIME, STATUS = "median_ms", "status"
CEILING_PROBE = "ceiling probe"
# Begins the name of a control that is a peer.
PEER = "the peer "
_TOLERANCES = {name: own for topic in all_topics() for name, own in topic.tolerances.items()} | {
    STATUS: Tolerance(0.0, words=("ok", "missing", "fails"))
}
_USUAL_TOLERANCE = Tolerance(gate.OTHER_THRESHOLD_PCT)
# For the results that are words: their values, from best to worst.
RANKS = {name: own.words for name, own in _TOLERANCES.items() if own.words}
_EXPLANATIONS = [own.explained_by for own in _TOLERANCES.values() if own.explained_by]
# Beyond the logarithm of any float, so that zero, negative and non-finite values keep their order.
_SPAN = 750.0
_DEVIATIONS_IN_AN_INTERVAL = 3.92


class CaseId(NamedTuple):
    """The same for a case in every run on like hardware."""

    device: str
    benchmark: str
    axes: frozenset[tuple[str, AxisValue]]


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


class Observation(NamedTuple):
    value: float
    unit: str
    higher_is_better: bool
    level: Level
    controlled: Controlled | None = None
    rounds: Rounds | None = None


class Observed(NamedTuple):
    """One case in one run."""

    planned: PlannedCase
    plan: Plan
    # Our own case, whose getting worse is a regression. A peer's is only reported.
    gates: bool
    # Why the status is not "ok", or why a result is bad, such as a training run that died.
    reason: str
    # Results are only compared where all of these are equal.
    conditions: tuple[tuple[str, AxisValue | None], ...]
    results: dict[str, Observation]
    # Of a case that passed.
    record: Record | None = None

    @property
    def disturbed(self) -> bool:
        return bool(self.record and self.record.disturbed)

    @property
    def label(self) -> str:
        case = PlannedCase(self.planned.benchmark, 0, self.planned.axes, compared=())
        if case.axes.keys() == {"param"}:
            return f"{case.benchmark}[{case.axes['param']}]"
        return f"{case.benchmark} {self.plan.label(case)}".strip()

    def threshold_pct(self, metric: str, for_times: float | None) -> float:
        """`for_times` comes from the command line, and wins over the suite's."""
        result = self.results[metric]
        is_timed = depends_on_a_clock(result.unit)
        own = self.plan.thresholds.get(self.planned.benchmark, {}).get(metric)
        # In a pair, a time that the suite leaves free has not been sampled enough to be judged.
        if is_timed and for_times is not None and not (result.rounds and own == math.inf):
            return for_times
        if own is not None:
            return own
        return gate.TIME_THRESHOLD_PCT if is_timed else tolerance_of(metric).threshold_pct

    def declines_to_judge(self, metric: str) -> bool:
        """Whether it is declared as not judged, and so has no result without being missing."""
        declaration = self.plan.declarations.get(self.planned.benchmark)
        spec = declaration.metrics.get(metric) if declaration else None
        return spec is not None and spec.judged is False


def tolerance_of(metric: str) -> Tolerance:
    return _TOLERANCES.get(metric, _USUAL_TOLERANCE)


def is_discrete(metric: str) -> bool:
    """Whether any step for the worse counts."""
    return tolerance_of(metric).threshold_pct == 0


def observe(run: Run) -> Iterator[tuple[CaseId, Observed]]:
    """Every planned case, whether it was reached or not."""
    plan, device = run.header.plan, run.header.device.device_class
    cases = {case.key: case for case in plan.cases}
    for key in run.records.keys() - cases.keys():
        record = run.records[key]
        cases[key] = PlannedCase(record.benchmark, record.method_version, record.axes)
    for key, case in cases.items():
        series = plan.series_of(case.benchmark, case.axes)
        yield CaseId(device, *series), _observed(case, run.records.get(key), plan, run.header.pair)


def _observed(case: PlannedCase, record: Record | None, plan: Plan, pair: str | None) -> Observed:
    if record is None:
        reason = "the run ended before it, or its file was cut short"
        return Observed(case, plan, True, reason, (), {STATUS: ranked(STATUS, "missing")})
    if record.status != "ok":
        status = ranked(STATUS, "fails" if record.status in FAILURES else "missing")
        reason = f"{record.status}: {record.reason}"
        return Observed(case, plan, not record.peer, reason, (), {STATUS: status})

    declaration, details = declaration_in(plan, record), record.details
    inputs = [(name, details[name]) for name in sorted(declaration.inputs) if name in details]
    conditions = ("method_version", record.method_version), *inputs
    results = {STATUS: ranked(STATUS, "ok")}
    if usual_name(record):
        for name, words in RANKS.items():
            if name != STATUS and details.get(name) in words:
                results[name] = ranked(name, str(details[name]))
    has_threshold = plan.thresholds.get(record.benchmark, ())
    for name, metric in record.metrics.items():
        judged = name in has_threshold or _is_judged(name, record.metrics, declaration.metrics)
        if judged and metric.value is not None and name not in RANKS:
            results[name] = _observation(name, metric.value, metric, record)
            if pair:
                results[name] = results[name]._replace(rounds=_rounds(name, record, pair))
    reason = "; ".join(str(details[name]) for name in _EXPLANATIONS if name in details)
    return Observed(case, plan, not record.peer, reason, conditions, results, record)


def _is_judged(name: str, metrics: Mapping[str, Metric], specs: Mapping[str, MetricSpec]) -> bool:
    """Unless a spec says otherwise, a metric is judged if it has a better direction."""
    for spec in (specs.get(name), ENGINE_METRICS.get(name)):
        if spec and spec.judged is not None:
            return spec.judged
    # The rate of a count only repeats the time, and a ceiling describes the machine.
    is_rate_of_a_count = name.endswith("_per_s") and name.removesuffix("_per_s") in metrics
    is_added = is_rate_of_a_count or name.startswith("ceiling_")
    return metrics[name].better != "neither" and not is_added


@cache
def ranked(metric: str, word: str) -> Observation:
    rank = float(RANKS[metric].index(word))
    return Observation(rank, "", False, Level(rank))


def level_of(value: float, higher_is_better: bool = False) -> float:
    """NaN is the worst result, whichever direction is better."""
    if math.isnan(value):
        return 3 * _SPAN
    size = 2 * _SPAN if math.isinf(value) else _SPAN + math.log(abs(value)) if value else 0.0
    level = math.copysign(size, value) - _SPAN
    return -level if higher_is_better else level


def _observation(name: str, value: float, metric: Metric, record: Record) -> Observation:
    unit, factor = normalised(metric.unit or ("ms" if name == TIME else ""))
    value, higher = value * factor, metric.better == "higher"
    log = level_of(value, higher)
    if name == TIME:
        bare = Level(log, gate.BARE_DRIFT, _time_variance(record))
        return Observation(value, unit, False, bare, _controlled(record))
    usual = gate.BARE_DRIFT if depends_on_a_clock(unit) else 0.0
    return Observation(value, unit, higher, Level(log, tolerance_of(name).drift or usual))


def _rounds(name: str, record: Record, pair: str) -> Rounds | None:
    values, passes = (
        record.samples.get("time_ms" if name == TIME else name),
        record.samples.get("pass"),
    )
    if not (values and passes and len(values) == len(passes)):
        return None
    _, factor = normalised(record.metrics[name].unit)
    return Rounds(pair, [value * factor for value in values], passes)


def _time_variance(record: Record) -> Variance:
    ends = [record.metrics.get(f"median_{end}_ms") for end in ("low", "high")]
    low, high = (end.value or 0.0 if end else 0.0 for end in ends)
    width = math.log(high / low) if 0 < low <= high < math.inf else 0.0
    return _when_disturbed(Variance((width / _DEVIATIONS_IN_AN_INTERVAL) ** 2), record)


def _controlled(record: Record) -> Controlled | None:
    """The time over that of what was sampled beside it: a control, a peer or a bandwidth probe."""
    samples = record.samples
    times, beside = samples.get("time_ms", ()), samples.get("control_ms")
    name = str(record.details.get("control", "control"))
    if beside is None and (peer := _against_the_peer(record)):
        return peer
    # The peak product runs torch's GEMM too, so a ratio to it would hide a slower GEMM.
    if beside is None and "ceiling_gb_per_s" in samples and "ceiling_tflop_per_s" not in samples:
        name, beside = CEILING_PROBE, [rate and 1 / rate for rate in samples["ceiling_gb_per_s"]]
    if not beside or len(beside) != len(times):
        return None
    ordered = sorted(beside)
    if not (ordered[0] > 0 and math.isfinite(sum(times) + sum(beside))):
        return None
    passes = _sorted_by_pass(list(map(truediv, times, beside)), samples.get("pass", ()))
    if not min(passes)[0] > 0:
        return None

    if len(passes) > 1:
        log, variance = _mean_with_variance([_log_median(own) for own in passes])
    else:
        log, variance = _log_median(passes[0]), _variance_of_median(passes[0])
    pooled = len(passes) > 1 and name != CEILING_PROBE
    drift = gate.CONTROLLED_DRIFT if pooled else gate.CEILING_DRIFT
    ratio = Level(log, drift, _when_disturbed(variance, record))
    return Controlled(name, ratio, _log_median(ordered))


def _against_the_peer(record: Record) -> Controlled | None:
    """A user's case has a speed-up over its first peer, which was taken round by round."""
    if record.peer or usual_name(record) or "baseline" not in record.details:
        return None
    found = (record.metrics.get(name) for name in ("speedup_low", "speedup", "speedup_high", TIME))
    low, speedup, high, time = (metric.value or 0.0 if metric else 0.0 for metric in found)
    if not (0 < low <= speedup <= high < math.inf and 0 < time < math.inf):
        return None
    variance = Variance((math.log(high / low) / _DEVIATIONS_IN_AN_INTERVAL) ** 2)
    ratio = Level(-math.log(speedup), gate.CEILING_DRIFT, _when_disturbed(variance, record))
    return Controlled(f"{PEER}{record.details['baseline']}", ratio, math.log(time * speedup))


def _log_median(ordered: list[float]) -> float:
    middle = len(ordered) // 2
    return math.log((ordered[middle] + ordered[-1 - middle]) / 2)


def _sorted_by_pass(values: list[float], numbers: Sequence[float]) -> list[list[float]]:
    if len(numbers) != len(values):
        return [sorted(values)]
    passes, start = [], 0
    while start < len(values):
        stop = bisect_right(numbers, numbers[start], start + 1)
        passes.append(sorted(values[start:stop]))
        start = stop
    return passes


def _mean_with_variance(logs: list[float]) -> tuple[float, Variance]:
    count, mean = len(logs), sum(logs) / len(logs)
    squares = sum((log - mean) ** 2 for log in logs)
    return mean, Variance(squares / (count - 1) / count, count - 1)


def _variance_of_median(ordered: list[float]) -> Variance:
    """From the quartiles, whose distance is 1.35 deviations. A median varies 1.25 times as much."""
    quarter = len(ordered) // 4
    deviation = math.log(ordered[-1 - quarter] / ordered[quarter]) / 1.35
    return Variance((1.25 * deviation) ** 2 / len(ordered))


def _when_disturbed(variance: Variance, record: Record) -> Variance:
    """Pairing does not cancel the time that other work kept our threads from the cores."""
    excess = record.excess_wait_pct / 100
    return Variance(excess**2) if 0 < excess <= 100 and excess**2 > variance.value else variance
