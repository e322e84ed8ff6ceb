"""Judge the runs of new code against those of a base."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from hwbench.store.folders import fullness
from hwbench.store.schema import Run
from hwbench.tracking import gate, paired
from hwbench.tracking.changes import Change, in_percent, percent_of, shown, verdict_of
from hwbench.tracking.environments import Environment
from hwbench.tracking.gate import Shift, Variance
from hwbench.tracking.observations import (
    PEER,
    STATUS,
    TIME,
    CaseId,
    Level,
    Observation,
    Observed,
    observe,
    tolerance_of,
)
from hwbench.tracking.sides import Listed, Sides, listed, sides_of

CONTROL_SLOWER = "control slower too"
NOT_COMPARABLE = "not comparable"
INCONCLUSIVE = "inconclusive"

# A case's label, and a metric.
ResultId = tuple[str, str]
# A case's appearances in the runs of one side, oldest first.
_Repeats = list[Observed]
# By run id, its cases.
_ByRun = dict[str, list[tuple[CaseId, Observed]]]


@dataclass(frozen=True)
class Comparison:
    sides: list[Sides]
    changes: list[Change]
    # For a comparison on one device: each result's difference of levels, if it has one.
    shifts: dict[ResultId, Shift] = field(default_factory=dict)
    # Of those, the ones that both sides sampled in turn.
    paired: frozenset[ResultId] = frozenset()
    # The changes of our own cases that could be regressions, as far as the runs can tell.
    inconclusive: list[Change] = field(default_factory=list)
    # The paired results that more passes should be spent on.
    unsettled: frozenset[ResultId] = frozenset()

    @property
    def regressed(self) -> bool:
        return any(change.regression for change in self.changes)


@dataclass(frozen=True)
class _Difference:
    """One result, before it is known how many others there are."""

    device: str
    metric: str
    case: Observed
    before: float
    after: float
    size: float
    variances: list[Variance]
    control: str | None = None
    control_shift: float = 0.0
    # For two runs that were sampled in turn, the difference of levels in each pass.
    ratios: Sequence[float] = ()

    @property
    def family(self) -> str | None:
        """The results that share one chance of a false alarm. An exact one has none."""
        if self.ratios:
            return "paired" if self.case.gates else None
        return ("controlled" if self.control else "bare") if self.variances else None


def compare(
    base: Iterable[Run], new: Iterable[Run], threshold: float | None, *, every_device: bool = True
) -> Comparison:
    """Each side is read twice, and only what is judged is kept.

    With `every_device`, one that `new` lacks has its cases missing.
    """
    in_base, in_new = listed(base), listed(new)
    sides = sides_of(in_base, in_new, every_device=every_device)
    before = _observed(base, in_base, (run for own in sides for run in own.base))
    after = _observed(new, in_new, (run for own in sides for run in own.new))
    found = [entry for own in sides for entry in _device_entries(own, before, after)]
    return _all_judged(sides, found, threshold)


def _all_judged(
    sides: list[Sides], found: list[Change | _Difference], for_times: float | None
) -> Comparison:
    tests = Counter(entry.family for entry in found if isinstance(entry, _Difference))
    changes, shifts, in_turn, inconclusive, unsettled = [], {}, set(), [], set()
    for entry in found:
        if isinstance(entry, Change):
            changes.append(entry)
            continue
        result, family = (entry.case.label, entry.metric), entry.family
        if entry.ratios:
            shift = paired.shift_of(entry.ratios, tests["paired"])
            in_turn.add(result)
        else:
            shift = gate.shift_with_interval(entry.size, entry.variances, tests[family])
        shifts[result], threshold = shift, entry.case.threshold_pct(entry.metric, for_times)
        changes.append(_judged(entry, shift, threshold))
        # A peer may share code with the case, so that both being slower proves nothing.
        is_excused = changes[-1].verdict == CONTROL_SLOWER and str(entry.control).startswith(PEER)
        if entry.case.gates and (changes[-1].verdict == INCONCLUSIVE or is_excused):
            inconclusive.append(changes[-1])
        if family == "paired" and not paired.is_settled(shift, math.log1p(threshold / 100)):
            unsettled.add(result)
    return Comparison(
        sides, changes, shifts, frozenset(in_turn), inconclusive, frozenset(unsettled)
    )


def _observed(
    runs: Iterable[Run], known: dict[str, Listed], chosen: Iterable[Environment]
) -> _ByRun:
    wanted = {run.run_id: known[run.run_id].fullness for run in chosen}
    return {
        run.header.run_id: [(case, found._replace(record=None)) for case, found in observe(run)]
        for run in runs
        # A run that is still going may have grown since the first reading.
        if run.header.run_id in wanted and fullness(run) >= wanted[run.header.run_id]
    }


def _device_entries(sides: Sides, before: _ByRun, after: _ByRun) -> list[Change | _Difference]:
    olds, news = _by_case(sides.base, before), _by_case(sides.new, after)
    entries = [
        entry
        for case in news | olds
        for entry in _case_entries(sides, olds.get(case, []), news.get(case, []))
    ]
    measured = [entry for entry in entries if isinstance(entry, _Difference)]
    # Other cases' controls show how far the machine moved under one that has none.
    moved = median([d.control_shift for d in measured if d.control] or [0.0])
    for difference in measured:
        if difference.metric == TIME and not (difference.control or difference.ratios):
            difference.variances.append(Variance(moved**2))
    return entries


def _by_case(runs: list[Environment], observed: _ByRun) -> dict[CaseId, _Repeats]:
    cases: dict[CaseId, _Repeats] = {}
    for run in runs:
        for case, found in observed[run.run_id]:
            cases.setdefault(case, []).append(found)
    return cases


def _case_entries(sides: Sides, base: _Repeats, new: _Repeats) -> Iterator[Change | _Difference]:
    device, before, after = sides.device, _status(base), _status(new)
    if before != after or after == "fails":
        yield _status_change(device, base, new)
    # One card that fails must not hide that the others became slower.
    base, new = _alike(base), _alike(new)
    if not (base and new):
        return
    older, newest = base[-1], new[-1]
    if unlike := dict(newest.conditions).items() ^ dict(older.conditions).items():
        why = f"measured with another {' and '.join(sorted({name for name, _ in unlike}))}"
        yield _unjudged(device, newest, STATUS, NOT_COMPARABLE, why)
        return
    for metric, result in newest.results.items():
        if metric == STATUS or metric not in older.results:
            continue
        earlier = older.results[metric]
        if (earlier.unit, earlier.higher_is_better) == (result.unit, result.higher_is_better):
            yield _difference(sides, metric, newest, _all(base, metric), _all(new, metric))
        else:
            why = f"was {_kind(earlier)}, and is {_kind(result)}"
            yield _unjudged(device, newest, metric, NOT_COMPARABLE, why)
    for metric in older.results:
        if metric not in newest.results and not newest.declines_to_judge(metric):
            gone = _unjudged(device, newest, metric, "missing", "no longer measured")
            yield replace(gone, regression=newest.gates)


def _status(repeats: _Repeats) -> str:
    """One failure among repeats is a failure. A case that only some of them reached is there."""
    found = {shown(STATUS, observed.results[STATUS].value) for observed in repeats}
    return next((status for status in ("fails", "ok") if status in found), "missing")


def _status_change(device: str, base: _Repeats, new: _Repeats) -> Change:
    before, after = _status(base), _status(new)
    verdicts = {
        ("fails", "fails"): "still fails",
        ("fails", "ok"): "fixed",
        ("fails", "missing"): "no longer run",
        ("missing", "ok"): "new",
    }
    worst = max(new, key=lambda observed: observed.results[STATUS].value, default=None)
    worse, gates = (before, after) not in verdicts, all(observed.gates for observed in base + new)
    reason = "" if after == "ok" else worst.reason if worst else "not in the new run"
    if after == "ok" and base and base[-1].reason:
        reason = f"the base: {base[-1].reason}"
    return Change(
        device=device,
        case=(new or base)[-1].label,
        metric=STATUS,
        before=before,
        after=after,
        verdict=verdicts.get((before, after), after),
        regression=worse and gates,
        note=_joined(reason, "a peer" if worse and not gates else ""),
    )


def _alike(repeats: _Repeats) -> _Repeats:
    passed = [observed for observed in repeats if observed.conditions]
    return [observed for observed in passed if observed.conditions == passed[-1].conditions]


def _all(repeats: _Repeats, metric: str) -> list[Observation]:
    found = [observed.results[metric] for observed in repeats if metric in observed.results]
    return [result for result in found if result.unit == found[-1].unit]


def _kind(result: Observation) -> str:
    better = "higher" if result.higher_is_better else "lower"
    return f"in {result.unit or 'no unit'} ({better} is better)"


def _unjudged(device: str, case: Observed, metric: str, verdict: str, note: str) -> Change:
    return Change(
        device=device,
        case=case.label,
        metric=metric,
        before=None,
        after=None,
        verdict=verdict,
        note=note,
    )


def _difference(
    sides: Sides, metric: str, case: Observed, base: list[Observation], new: list[Observation]
) -> _Difference:
    device = sides.device
    ratios = paired.pass_ratios(base[-1].rounds, new[-1].rounds)
    # One pass has no spread, and is judged like any two runs.
    if len(ratios) > 1:
        # Two medians of a machine whose speed swings need not stand in the ratio that was measured.
        before, size = base[-1].value, paired.shift_of(ratios, tests=1).size
        ratios = [-ratio for ratio in ratios] if new[-1].higher_is_better else ratios
        after = before * math.exp(size)
        return _Difference(device, metric, case, before, after, size, [], ratios=ratios)

    values = {result.value for result in base + new}
    # A drift that a tolerance assumes only applies once the result has moved at all.
    is_exact = not new[-1].level.drift or (tolerance_of(metric).drift > 0 and len(values) == 1)
    if is_exact or not all(map(math.isfinite, values)):
        # What repeats exactly, or is not finite, is judged by each side's worst.
        old, now = (max(side, key=lambda result: result.level.log) for side in (base, new))
        size = now.level.log - old.level.log
        return _Difference(device, metric, case, old.value, now.value, size, [])

    before, after = (median(result.value for result in side) for side in (base, new))
    control = new[-1].controlled and new[-1].controlled.name
    olds, news = (
        [r.controlled for r in side if r.controlled and r.controlled.name == control]
        for side in (base, new)
    )
    # An upgrade may have changed a peer, which is then no measure of the machine.
    is_unsteady = control and control.startswith(PEER) and not sides.have_the_same_packages
    if is_unsteady or not (olds and news):
        bare = _between([result.level for result in base], [result.level for result in new])
        return _Difference(device, metric, case, before, after, *bare)
    size, variances = _between([own.ratio for own in olds], [own.ratio for own in news])
    moved = fmean(own.control for own in news) - fmean(own.control for own in olds)
    variances.append(Variance((gate.CONTROL_MISMATCH * moved) ** 2))
    return _Difference(device, metric, case, before, after, size, variances, control, moved)


def _between(base: list[Level], new: list[Level]) -> tuple[float, list[Variance]]:
    """The difference of the sides' means. Repeats show the variance that is otherwise assumed."""
    means = [fmean(level.log for level in side) for side in (base, new)]
    size, levels = means[1] - means[0], base + new
    if len(levels) == 2:
        return size, [part for own in levels for part in (own.variance, Variance(own.drift**2))]
    assumed = fmean(level.drift**2 + level.variance.value for level in levels)
    squares = sum(
        (level.log - mean) ** 2
        for side, mean in zip((base, new), means, strict=True)
        for level in side
    )
    per_run = gate.moderated(assumed, squares, len(levels) - 2)
    spread = sum(
        max(per_run.value, fmean(level.variance.value for level in side)) / len(side)
        for side in (base, new)
    )
    return size, [Variance(spread, per_run.freedom)]


def _judged(found: _Difference, shift: Shift, threshold: float) -> Change:
    case, metric = found.case, found.metric
    result = case.results[metric]
    direction = shift.direction(threshold)
    verdict = verdict_of(direction, metric, result.unit, found.after)
    least_moved = min(found.control_shift, found.control_shift + found.size)
    if direction != "worse" and percent_of(least_moved) > threshold:
        verdict = CONTROL_SLOWER
    if math.isinf(threshold):
        verdict = "not judged"
    percent, interval = in_percent(metric, shift, found.before, result.higher_is_better)
    worse = direction == "worse"
    reason = case.reason if tolerance_of(metric).explained_by else ""
    note = _joined(reason, "" if case.gates else "a peer")
    return Change(
        device=found.device,
        case=case.label,
        metric=metric,
        unit=result.unit,
        before=shown(metric, found.before),
        after=shown(metric, found.after),
        percent=percent,
        interval=interval,
        control=found.control,
        control_percent=percent_of(found.control_shift) if found.control else None,
        threshold_percent=threshold,
        verdict=verdict,
        regression=worse and case.gates,
        note=note if worse else "",
    )


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))
