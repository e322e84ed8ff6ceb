"""Each series of a history, with its change points and how each of them stands."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np

from hwbench.grouping import grouped
from hwbench.tracking import gate
from hwbench.tracking.acknowledgements import Acknowledgement
from hwbench.tracking.changes import Change, in_percent, percent_of, shown, verdict_of
from hwbench.tracking.environments import Environment
from hwbench.tracking.legs import with_leg
from hwbench.tracking.observations import CEILING_PROBE, PEER, STATUS, is_discrete, tolerance_of
from hwbench.tracking.series import Floats, Gathering, Series
from hwbench.tracking.steps import Step, StepFinder

# A regression is new for this many runs from the one in which it first showed.
NEW_FOR_RUNS = 7
# A series without a run for this long has ended, with whatever was wrong in it.
_ENDED_AFTER = timedelta(days=7)
# So has one that this many runs, measured in another way, have followed.
_REPLACING_RUNS = 3
# As runs are added, the search may move a step by a few of them.
_SLACK_RUNS = 3

Standing = Literal["new", "acknowledged", "old", "recovered", "improved", "peer", "control"]


@dataclass(frozen=True)
class ChangePoint:
    # Into the series' runs: the first one at the new level.
    index: int
    last_before: Environment
    first_after: Environment
    change: Change
    standing: Standing
    # The reason that it was acknowledged with.
    excuse: str = ""


@dataclass(frozen=True)
class History:
    """What a report or a plot needs of one series. Oldest commit first."""

    # Stays the same for the device class, case and metric. It is what `--acknowledge` takes.
    id: str
    device: str
    case: str
    metric: str
    unit: str
    control: str | None
    runs: list[Environment]
    # For a result that is a word, its index in `observations.RANKS`.
    values: Floats
    # The time over the control's, which is what was judged; None without a control.
    ratios: Floats | None
    points: list[ChangePoint]
    # It replaced a series that was measured in another way, within the last few runs.
    restarted: bool
    higher_is_better: bool
    provenance: str
    # 1 where other work took the cores or the card, and else 0.
    disturbed: Floats
    # By the clock. It need not be of the newest commit.
    latest: Environment
    # Of a CI matrix, if the history has one.
    leg: str = ""
    # Its id from before the history had legs, under which it may have been acknowledged.
    id_without_leg: str = ""


def histories(
    gathered: Gathering,
    threshold: float | None = None,
    acknowledged: Sequence[Acknowledgement] = (),
) -> list[History]:
    """`threshold` is for times."""
    every = list(gathered.series())
    kin = grouped(every, lambda series: (series.case, series.metric, series.leg))
    # A machine with a wrong clock must not end every other series.
    clock = datetime.now(UTC)
    ends = (series.latest.started for series in every)
    now = max((end for end in ends if end <= clock), default=clock)

    def is_live(series: Series) -> bool:
        last = series.latest.started
        others = (
            run
            for other in kin[series.case, series.metric, series.leg]
            for run in other.runs[-_REPLACING_RUNS:]
        )
        replaced = sum(run.started > last for run in others) >= _REPLACING_RUNS
        return not replaced and now - last <= _ENDED_AFTER

    noisy = Counter(
        bool(_control(series)) for series in every if _drift(series) and is_live(series)
    )
    found = []
    for series in every:
        limit = series.newest.threshold_pct(series.metric, threshold)
        tests = noisy[bool(_control(series))]
        kind = is_discrete(series.metric), tolerance_of(series.metric).drift > 0
        finder = StepFinder(_drift(series), limit, tests, *kind)
        has_forerunner = len(kin[series.case, series.metric, series.leg]) > 1
        history = _history(series, finder, is_live(series), has_forerunner)
        found.append(with_acknowledged(history, acknowledged))
    return found


def with_acknowledged(history: History, entries: Sequence[Acknowledgement]) -> History:
    own = [entry for entry in entries if entry.id in (history.id, history.id_without_leg)]

    def updated(point: ChangePoint) -> ChangePoint:
        entry = next((entry for entry in own if point.first_after.started <= entry.through), None)
        if entry is None or point.standing not in ("new", "old"):
            return point
        change = replace(point.change, regression=False)
        return replace(point, change=change, standing="acknowledged", excuse=entry.reason)

    return replace(history, points=list(map(updated, history.points)))


def _control(series: Series) -> str | None:
    controlled = series.newest.results[series.metric].controlled
    return controlled.name if controlled else None


def _drift(series: Series) -> float:
    result = series.newest.results[series.metric]
    return (result.controlled.ratio if result.controlled else result.level).drift


def _history(series: Series, finder: StepFinder, live: bool, has_forerunner: bool) -> History:
    result, control = series.newest.results[series.metric], _control(series)

    def standing(step: Step) -> Standing:
        if not step.worse:
            return "improved"
        if step.undone:
            return "recovered"
        if not series.newest.gates:
            return "peer"
        return "new" if live and not _was_known(series, finder, step) else "old"

    points = [
        _point(series, step, finder.threshold_pct, control, standing(step))
        for step in finder.find(series.levels, series.variances, series.controls)
        if not _is_the_peers(series, step, finder.threshold_pct)
    ]
    if control and control != CEILING_PROBE and not control.startswith(PEER):
        points += _control_points(series, finder)
    return History(
        _id_of(series, series.leg),
        series.case.device,
        series.newest.label,
        series.metric,
        result.unit,
        control,
        series.runs,
        series.values,
        np.exp(series.levels) if control else None,
        sorted(points, key=lambda point: point.index),
        restarted=live and has_forerunner and len(series.runs) <= NEW_FOR_RUNS,
        higher_is_better=result.higher_is_better,
        provenance=series.newest.record.provenance if series.newest.record else "measured",
        disturbed=series.disturbed,
        latest=series.latest,
        leg=series.leg,
        id_without_leg=_id_of(series, ""),
    )


def _is_the_peers(series: Series, step: Step, threshold_pct: float) -> bool:
    """An upgrade may change a peer that serves as the control, and leave the case as it was."""
    before, after = series.runs[step.before.stop - 1], series.runs[step.after.start]
    if before.libraries == after.libraries or not (_control(series) or "").startswith(PEER):
        return False
    own = step.shift.size + step.control_shift
    return (own if step.worse else -own) <= math.log1p(threshold_pct / 100)


def _id_of(series: Series, leg: str) -> str:
    device, benchmark, axes = series.case
    named = repr((device, benchmark, sorted(axes), series.metric)) + leg
    return hashlib.sha256(named.encode(errors="backslashreplace")).hexdigest()[:8]


def _was_known(series: Series, finder: StepFinder, step: Step) -> bool:
    """A small step takes many runs to show, so its age counts from then."""
    then = len(series.levels) - NEW_FOR_RUNS
    if step.after.start >= then:
        return False
    if step.after.stop <= then:
        return True
    earlier = finder.find(series.levels[:then], series.variances[:then], series.controls[:then])
    since = min(step.before.stop, step.after.start - _SLACK_RUNS)
    return any(known.worse and known.after.start >= since for known in earlier)


def _control_points(series: Series, finder: StepFinder) -> list[ChangePoint]:
    """Where the control moved, and with it everything: the ratio does not show that."""
    none, bare = np.zeros_like(series.controls), replace(finder, drift=gate.BARE_DRIFT)
    return [
        _point(series, step, finder.threshold_pct, None, "control")
        for step in bare.find(series.controls, none, none)
    ]


def _point(
    series: Series, step: Step, threshold: float, control: str | None, standing: Standing
) -> ChangePoint:
    metric, result = series.metric, series.newest.results[series.metric]
    before, after = (_typical(series.values[part]) for part in (step.before, step.after))
    is_positive = bool(np.all((series.values > 0) & np.isfinite(series.values)))
    if _drift(series) and is_positive and not _control(series):
        # These are the levels between which the change was taken, with spikes filtered out.
        sign = -1 if result.higher_is_better else 1
        before, after = (float(f"{math.exp(sign * level):.10g}") for level in step.levels)
    percent, interval = in_percent(metric, step.shift, before, result.higher_is_better)
    has_reason = metric == STATUS or bool(tolerance_of(metric).explained_by)
    explains = has_reason and step.worse and step.after.stop == len(series.runs)
    pace = "in smaller steps" if step.gradual else ""
    change = Change(
        device=with_leg(series.case.device, series.leg),
        case=series.newest.label,
        metric=metric,
        unit=result.unit,
        before=shown(metric, before),
        after=shown(metric, after),
        percent=percent,
        interval=interval,
        control=control,
        control_percent=percent_of(step.control_shift) if control else None,
        threshold_percent=threshold,
        verdict=verdict_of("worse" if step.worse else "better", metric, result.unit, after),
        regression=standing == "new",
        note=series.newest.reason if explains else pace,
    )
    runs = series.runs[step.before.stop - 1], series.runs[step.after.start]
    return ChangePoint(step.after.start, *runs, change, standing)


def _typical(values: Floats) -> float:
    """A median that is one of the values, and that NaN does not swallow."""
    return float(np.sort(values)[len(values) // 2])
