"""What a run says about each case, in the form in which it is judged, and how a result moved."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from statistics import median
from typing import NamedTuple

from hwbench.results.common import TOLERANCES, Tolerance
from hwbench.results.report import declaration_in, usual_name
from hwbench.results.specs import ENGINE_METRICS
from hwbench.store.schema import (
    FAILURES,
    RESULT_ULP,
    AxisValue,
    CaseKey,
    Cause,
    Metric,
    MetricSpec,
    Plan,
    PlannedCase,
    Record,
    Run,
)
from hwbench.tracking import gate
from hwbench.tracking.gate import Change, Direction, Shift, percent_of
from hwbench.tracking.paired import Ratios, Rounds
from hwbench.tracking.samples import (
    TIME,
    Controlled,
    Level,
    Timing,
    depends_on_a_clock,
    normalised,
    on_half,
    timing_of,
)

STATUS = "status"
_TOLERANCES = TOLERANCES | {STATUS: Tolerance(0.0, words=("ok", "missing", "fails"))}
_USUAL_TOLERANCE = Tolerance(gate.OTHER_THRESHOLD_PCT)
# For the results that are words: their values, from best to worst.
RANKS = {name: rule.words for name, rule in _TOLERANCES.items() if rule.words}
_EXPLANATIONS = [rule.explained_by for rule in _TOLERANCES.values() if rule.explained_by]
_VERDICTS_ON_A_TIME = {"worse": "slower", "better": "faster", "no worse": "no slower"}
# Beyond the logarithm of any float, so that zero, negative and non-finite values keep their order.
_SPAN = 750.0
# Of fp32 between 4 and 8, where the largest of many normal values lies.
_USUAL_ULP = 2.0**-21
# A larger number without a unit may as well be a loss or a count.
_LARGEST_ROUNDING = 0.25


class CaseId(NamedTuple):
    """The same for a case in every run on like hardware."""

    device: str
    benchmark: str
    axes: frozenset[tuple[str, AxisValue]]


class Observation(NamedTuple):
    value: float
    unit: str
    higher_is_better: bool
    level: Level
    controlled: Controlled | None = None
    # Of a time: False if other work took the cores nearly all through.
    is_calm: bool = True
    on_half: Timing | None = None
    rounds: Rounds | None = None
    # Of a user's metric that may be an error: one unit in the last place of the case's result.
    ulp: float = 0.0

    @property
    def timing(self) -> Timing:
        return Timing(self.level, self.controlled, self.is_calm)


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
    # The version may well have it, but the run had no time or no room to measure it.
    was_left_out: bool = False
    cause: Cause | None = None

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
        of_suite = self.plan.thresholds.get(self.planned.benchmark, {}).get(metric)
        # In a pair, a time that the suite leaves free has not been sampled enough to be judged.
        if is_timed and for_times is not None and not (result.rounds and of_suite == math.inf):
            return for_times
        if of_suite is not None:
            return of_suite
        return gate.TIME_THRESHOLD_PCT if is_timed else tolerance_of(metric).threshold_pct

    def declines_to_judge(self, metric: str) -> bool:
        """Whether it is declared as not judged, and so has no result without being missing."""
        declaration = self.plan.declarations.get(self.planned.benchmark)
        spec = declaration.metrics.get(metric) if declaration else None
        return spec is not None and spec.judged is False


class Moved(NamedTuple):
    before: float
    after: float
    shift: Shift
    control: str | None = None
    control_shift: float = 0.0
    # The control vouches that the machine, and not the code, made the time longer.
    is_excused: bool = False
    # It rests on samples from half of the threads, as other work took the cores.
    is_halved: bool = False
    # Of two runs that were sampled in turn.
    ratios: Ratios | None = None

    def as_change(
        self, device: str, case: Observed, metric: str, threshold_pct: float, direction: Direction
    ) -> Change:
        """Put it in the result's own terms: words or values, and a percentage of those."""
        result, words, shift = case.results[metric], RANKS.get(metric), self.shift
        percent = interval = None
        if not words and math.isfinite(self.before) and abs(shift.size) <= gate.LARGEST_RATIO_LOG:
            sign = -1 if result.higher_is_better != (self.before < 0) else 1
            percent, *ends = (percent_of(sign * log) for log in shift)
            interval = None if shift.low == shift.high else (min(ends), max(ends))
        verdicts = _VERDICTS_ON_A_TIME if depends_on_a_clock(result.unit) else {}
        if metric == STATUS:
            verdicts = {"worse": RANKS[STATUS][int(self.after)]}
        return Change(
            device=device,
            case=case.label,
            metric=metric,
            unit=result.unit,
            before=words[int(self.before)] if words else self.before,
            after=words[int(self.after)] if words else self.after,
            percent=percent,
            interval=interval,
            control=self.control,
            control_percent=percent_of(self.control_shift) if self.control else None,
            threshold_percent=threshold_pct,
            verdict=verdicts.get(direction, direction),
        )


def tolerance_of(metric: str) -> Tolerance:
    return _TOLERANCES.get(metric, _USUAL_TOLERANCE)


def is_rounding(before: float, after: float, ulp: float) -> bool:
    """Whether another order of the same roundings can move an error this far.

    One that is far below the result's last place is a mean or a relative error, and moves less.
    """
    least, most = sorted((before, after))
    room = ulp if least == 0 or least >= ulp / 4 else least / 2
    return bool(ulp) and 0 <= least <= most <= min(least + room, _LARGEST_ROUNDING)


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


def keys_by_label(run: Run) -> dict[str, CaseKey]:
    return {observed.label: observed.planned.key for _, observed in observe(run)}


def _observed(case: PlannedCase, record: Record | None, plan: Plan, pair: str | None) -> Observed:
    if record is None:
        reason = "the run ended before it, or its file was cut short"
        results = {STATUS: ranked(STATUS, "missing")}
        return Observed(case, plan, True, reason, (), results, was_left_out=True)
    if record.status != "ok":
        status = ranked(STATUS, "fails" if record.status in FAILURES else "missing")
        reason = f"{record.status}: {record.reason}"
        # The sides of a pair share the memory, and one may have other cases in this one's place.
        is_new = record.cause == "not there"
        is_unmatched = pair and record.status in ("skipped", "oom") and not is_new
        left_out = bool(is_unmatched) or not record.is_final
        return Observed(
            case, plan, not record.peer, reason, (), {STATUS: status}, None, left_out, record.cause
        )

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
    if (spec := specs.get(name)) and spec.judged is not None:
        return spec.judged
    if (spec := ENGINE_METRICS.get(name)) and spec.judged is not None:
        return spec.judged
    if metrics[name].better == "neither":
        return False
    # The rate of a count only repeats the time, and a ceiling describes the machine.
    is_rate_of_a_count = name.endswith("_per_s") and name.removesuffix("_per_s") in metrics
    return not (is_rate_of_a_count or name.startswith("ceiling_"))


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
        level, controlled, is_calm = timing_of(record, record.samples, log)
        value = value * math.exp(level.log - log) if level.log != log else value
        return Observation(value, unit, False, level, controlled, is_calm, _on_half(record))
    usual = gate.BARE_DRIFT if depends_on_a_clock(unit) else 0.0
    level = Level(log, tolerance_of(name).drift or usual)
    is_users_error = not (usual_name(record) or unit or higher or name in _TOLERANCES)
    ulp = record.details.get(RESULT_ULP, _USUAL_ULP) if is_users_error else 0.0
    return Observation(value, unit, higher, level, ulp=ulp if isinstance(ulp, float) else 0.0)


def _on_half(record: Record) -> Timing | None:
    samples = on_half(record.samples)
    times = samples.get("time_ms")
    return timing_of(record, samples, level_of(median(times))) if times else None


def _rounds(name: str, record: Record, pair: str) -> Rounds | None:
    samples = record.samples
    values = samples.get("time_ms" if name == TIME else name, [])
    if not values or len(values) != len(samples.get("pass", ())):
        return None
    _, factor = normalised(record.metrics[name].unit)
    scaled = samples | {"time_ms": [value * factor for value in values]}
    return Rounds(pair, scaled, on_half(samples) if name == TIME else {})
