"""Find the change points of each series, and how they stand. Some have been acknowledged."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import numpy as np
from cattrs import BaseValidationError, transform_error
from cattrs.preconf.json import make_converter

from hwbench.errors import HOW_TO_UPGRADE, InputError
from hwbench.grouping import grouped
from hwbench.store.files import refuse_git_leftovers, write_whole
from hwbench.store.folders import StoredRuns
from hwbench.tracking import gate
from hwbench.tracking.differences import drift_of_histories, lag_behind
from hwbench.tracking.environments import Environment, require_an_order, with_leg
from hwbench.tracking.gate import Change, Direction, limit_of, percent_of
from hwbench.tracking.observations import STATUS, Moved, tolerance_of
from hwbench.tracking.samples import depends_on_a_clock
from hwbench.tracking.series import Floats, Gathering, ResultSeries
from hwbench.tracking.steps import StepChange, StepFinder

ACKNOWLEDGED = "acknowledged.json"
_VERSION = 1
_MAX_MIB = 16
# A series that started anew is pointed out for this many runs.
_RESTARTED_FOR_RUNS = 7
# A series without a run for this long has ended, with whatever was wrong in it.
_ENDED_AFTER = timedelta(days=7)
# So has one that this many runs, measured in another way, have followed.
_REPLACING_RUNS = 3
# A step in a time and one in its ratio to the control are the same if they are this few runs apart.
_SLACK_RUNS = 3

Standing = Literal[
    "new", "unsettled", "acknowledged", "old", "recovered", "improved", "peer", "control"
]
# What can be acknowledged.
OPEN: tuple[Standing, ...] = ("new", "unsettled")

_converter = make_converter()


@dataclass(frozen=True)
class Acknowledgement:
    """Accepts a series' changes up to a time, so that a later one raises the alarm again."""

    id: str
    through: datetime
    reason: str = ""
    # For people who read the file.
    what: str = ""


def read_acknowledgements(folder: Path) -> list[Acknowledgement]:
    path = folder / ACKNOWLEDGED
    if not path.exists():
        return []
    if path.stat().st_size > _MAX_MIB << 20:
        raise InputError(f"{path}: over the limit of {_MAX_MIB} MiB. Delete its oldest entries")
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > _VERSION:
            raise InputError(f"{path}: is newer than this hwbench reads. {HOW_TO_UPGRADE}")
        entries = _converter.structure(document["acknowledged"], list[Acknowledgement])
        if all(entry.through.tzinfo for entry in entries):
            return entries
        cause = "a time lacks its zone, such as +00:00"
    except InputError:
        raise
    except BaseValidationError as error:
        cause = transform_error(error)[0]
    except (ValueError, RecursionError) as error:
        refuse_git_leftovers(path.read_bytes(), path)
        cause = f"not valid JSON ({error})"
    except (KeyError, TypeError):
        cause = "not a file of acknowledgements"
    raise InputError(f"{path}: {cause}. Mend it, or restore it from a copy")


def write_acknowledgements(folder: Path, entries: Sequence[Acknowledgement]) -> None:
    document = {"version": _VERSION, "acknowledged": _converter.unstructure(list(entries))}
    write_whole(folder / ACKNOWLEDGED, (json.dumps(document, indent=1) + "\n").encode())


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
class TrackedSeries(ResultSeries):
    points: list[ChangePoint]
    # It replaced a series that was measured in another way, within the last few runs.
    restarted: bool
    # Whether it is of our own case, has a threshold and has not ended.
    gates: bool
    # The end of the interval of the newest run's slowdown, in percent, for a time or a rate.
    may_have_missed: float | None

    def acknowledged_by(self, entries: Sequence[Acknowledgement]) -> "TrackedSeries":
        if not self.points:
            return self
        # It may have been acknowledged before the history had legs.
        ids = self.id, self.id_in("")

        def updated(point: ChangePoint) -> ChangePoint:
            covering = (
                e for e in entries if e.id in ids and point.first_after.started <= e.through
            )
            if point.standing not in (*OPEN, "old") or not (entry := next(covering, None)):
                return point
            change = replace(point.change, regression=False)
            return replace(point, change=change, standing="acknowledged", excuse=entry.reason)

        return replace(self, points=list(map(updated, self.points)))


def histories(
    gathered: Gathering,
    threshold: float | None = None,
    acknowledged: Sequence[Acknowledgement] = (),
) -> list[TrackedSeries]:
    """`threshold` is for times."""
    every = list(gathered.series())
    kin = grouped(every, lambda series: (series.case, series.metric, series.leg))
    # A machine with a wrong clock must not end every other series.
    clock = datetime.now(UTC)
    ends = (series.latest.started for series in every)
    now = max((end for end in ends if end <= clock), default=clock)

    def is_live(series: ResultSeries) -> bool:
        last, alike = series.latest.started, kin[series.case, series.metric, series.leg]
        later = sum(run.started > last for other in alike for run in other.runs[-_REPLACING_RUNS:])
        return later < _REPLACING_RUNS and now - last <= _ENDED_AFTER

    # The series that are measured alike show the noise together, and share one chance of an alarm.
    noisy = [series for series in every if series.drift and is_live(series)]
    families = {
        kind: (drift_of_histories([series.levels for series in family], kind[1]), len(family))
        for kind, family in grouped(noisy, lambda series: (series.metric, series.drift)).items()
    }
    found = []
    for series in every:
        drift, tests = families.get((series.metric, series.drift), (series.drift, 1))
        result, tolerance = series.result, tolerance_of(series.metric)
        finder = StepFinder(
            drift if depends_on_a_clock(result.unit) else series.drift,
            series.newest.threshold_pct(series.metric, threshold),
            tests,
            discrete=tolerance.threshold_pct == 0,
            repeats_exactly=tolerance.drift > 0,
            ulp=result.ulp,
            mismatch=math.hypot(*lag_behind([result.controlled] if result.controlled else [])),
        )
        has_forerunner = len(kin[series.case, series.metric, series.leg]) > 1
        tracked = _tracked(series, finder, is_live(series), has_forerunner)
        found.append(tracked.acknowledged_by(acknowledged))
    return found


def require_a_sound_history(found: Sequence[TrackedSeries], stored: StoredRuns) -> None:
    """Raise an InputError if the runs' order is unknown, or the newest may be unreadable."""
    for series in found:
        if series.metric == STATUS:
            require_an_order(series.runs)
    # A history is kept for years, and a stray file in it must not stop every night's job.
    stored.require_the_newest(max(series.latest.started for series in found), if_undated=False)


def _tracked(
    series: ResultSeries, finder: StepFinder, live: bool, has_forerunner: bool
) -> TrackedSeries:
    points, highs = list[ChangePoint](), list[float]()
    for step, control, kind in _steps(series, finder) if len(series.runs) > 1 else ():
        standing: Standing = "control" if kind == "control" else _standing(series, step, live)
        if kind == "newest":
            highs.append(step.shift.high)
            is_told = any(point.index == step.after.start for point in points)
            is_sure = step.shift.direction(finder.threshold_pct) == "worse"
            if is_told or not (is_sure or step.shift.bars_a_pass(finder.threshold_pct)):
                continue
        if kind in ("newest", "unsure"):
            if standing != "new":
                continue
            standing = "unsettled"
        elif standing == "new" and _may_be_the_host(series, step):
            standing = "unsettled"
        points.append(_point(series, step, finder.threshold_pct, control, standing))
    is_timed = depends_on_a_clock(series.result.unit)
    return TrackedSeries(
        **vars(series),
        points=sorted(points, key=lambda point: point.index),
        restarted=live and has_forerunner and len(series.runs) <= _RESTARTED_FOR_RUNS,
        gates=live and series.newest.gates and finder.threshold_pct < math.inf,
        may_have_missed=percent_of(max(highs)) if highs and is_timed else None,
    )


def _standing(series: ResultSeries, step: StepChange, live: bool) -> Standing:
    if not step.worse:
        return "improved"
    if step.undone:
        return "recovered"
    if not series.newest.gates:
        return "peer"
    return "new" if live else "old"


def _may_be_the_host(series: ResultSeries, step: StepChange) -> bool:
    """Whether a time rose with no change of code, and only on hosts that had not been faster."""
    before, after = series.runs[step.before], series.runs[step.after]
    return (
        depends_on_a_clock(series.result.unit)
        and before[-1].differs_only_in_its_host(after[0])
        and {run.card for run in before}.isdisjoint(run.card for run in after)
    )


def _steps(
    series: ResultSeries, finder: StepFinder
) -> Iterator[tuple[StepChange, str | None, str]]:
    """Each step, with the control that it is relative to, and its kind.

    That is "sure", "unsure", "control" for one that the control excuses, or "newest".
    """
    steps, newest = finder.find(series.levels, series.variances, series.controls)
    if (controlled := series.result.controlled) is None:
        yield from ((step, None, "sure") for step in steps)
        yield from [(newest, None, "newest")] if newest else []
        return

    def on_one_platform(step: StepChange) -> bool:
        earlier: Environment = series.runs[step.before.stop - 1]
        return earlier.has_the_platform_of(series.runs[step.after.start])

    def vouches(step: StepChange) -> bool:
        return controlled.may_excuse and on_one_platform(step)

    def shows_in_the_time(step: StepChange) -> bool:
        bare = step.shift.size + step.control_shift
        return vouches(step) or (bare if step.worse else -bare) > limit_of(finder.threshold_pct)

    def may_be_hidden(step: StepChange) -> bool:
        """A faster machine and a faster peer look the same."""
        return on_one_platform(step) and step.control_shift > -gate.MOST_DRIFT

    told = list(filter(shows_in_the_time, steps))
    for step in steps:
        if step in told or may_be_hidden(step):
            yield step, controlled.name, "sure" if step in told else "unsure"
    bare_steps, bare_newest = replace(finder, drift=gate.BARE_DRIFT).find(
        np.log(series.values), series.variances, np.zeros_like(series.levels)
    )
    for step in bare_steps:
        near = (other for other in told if abs(other.after.start - step.after.start) <= _SLACK_RUNS)
        if not any(other.worse == step.worse for other in near):
            excused = "control" if step.shift.size <= gate.MOST_EXPLAINED else "unsure"
            yield step, None, excused if vouches(step) else "sure"
    if newest and (shows_in_the_time(newest) or may_be_hidden(newest)):
        yield newest, controlled.name, "newest"
    if bare_newest and not vouches(bare_newest):
        yield bare_newest, None, "newest"


def _point(
    series: ResultSeries,
    step: StepChange,
    threshold: float,
    control: str | None,
    standing: Standing,
) -> ChangePoint:
    metric, device = series.metric, with_leg(series.case.device, series.leg)
    before, after = (_typical(series.values[part]) for part in (step.before, step.after))
    is_positive = bool(np.all((series.values > 0) & np.isfinite(series.values)))
    if series.drift and is_positive and not series.control:
        # These are the levels between which the change was taken, with spikes filtered out.
        sign = -1 if series.result.higher_is_better else 1
        before, after = (float(f"{math.exp(sign * level):.10g}") for level in step.levels)
    direction: Direction = "worse" if step.worse else "better"
    if standing == "unsettled":
        direction = "inconclusive"
    moved = Moved(before, after, step.shift, control, step.control_shift)
    change = moved.as_change(device, series.newest, metric, threshold, direction)
    has_reason = metric == STATUS or bool(tolerance_of(metric).explained_by)
    explains = has_reason and step.worse and step.after.stop == len(series.runs)
    note = series.newest.reason if explains else "in smaller steps" if step.gradual else ""
    change = replace(change, regression=standing == "new", note=note)
    runs = series.runs[step.before.stop - 1], series.runs[step.after.start]
    return ChangePoint(step.after.start, *runs, change, standing)


def _typical(values: Floats) -> float:
    """A median that is one of the values, and that NaN does not swallow."""
    return float(np.sort(values)[len(values) // 2])
