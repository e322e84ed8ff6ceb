"""Gather runs, one at a time and in any order, into series of a few numbers a night."""

import hashlib
import json
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbench.collecting import without_collections
from hwbench.grouping import grouped
from hwbench.store.schema import Run
from hwbench.tracking.environments import (
    Environment,
    environment_of,
    in_commit_order,
    leg_of,
    matrix_axes_in_history,
)
from hwbench.tracking.observations import STATUS, CaseId, Observation, Observed, observe

Floats = NDArray[np.float64]
_Numbers = NDArray[np.int64]
# A case, a metric, and the way in which it was measured.
_SeriesKey = tuple[CaseId, str, Hashable]

_VALUE, _LEVEL, _VARIANCE, _CONTROL, _DISTURBED = _COLUMNS = range(5)
_ROW_BYTES = 8 * len(_COLUMNS)


@dataclass(frozen=True)
class ResultSeries:
    """One result of one case on like hardware, measured in one way. Oldest commit first."""

    case: CaseId
    metric: str
    # Of a CI matrix, if the history has one.
    leg: str
    # The case as the newest of these runs has it.
    newest: Observed
    runs: list[Environment]
    # By the clock. It need not be of the newest commit.
    latest: Environment
    # For a result that is a word, its index in `observations.RANKS`.
    values: Floats
    # Of the ratio to the control where there is one.
    levels: Floats
    variances: Floats
    controls: Floats
    # 1 where other work took the cores or the card, and else 0.
    disturbed: Floats

    @property
    def id(self) -> str:
        """What `--acknowledge` takes. It stays the same for the device class, case and metric."""
        return self.id_in(self.leg)

    def id_in(self, leg: str) -> str:
        device, benchmark, axes = self.case
        named = repr((device, benchmark, sorted(axes), self.metric)) + leg
        return hashlib.sha256(named.encode(errors="backslashreplace")).hexdigest()[:8]

    @property
    def result(self) -> Observation:
        return self.newest.results[self.metric]

    @property
    def control(self) -> str | None:
        return self.result.controlled.name if self.result.controlled else None

    @property
    def ratios(self) -> Floats | None:
        """The time over the control's, which is what is judged; None without a control."""
        return np.exp(self.levels) if self.control else None

    @property
    def drift(self) -> float:
        return (self.result.controlled.ratio if self.result.controlled else self.result.level).drift


class Readings(NamedTuple):
    """One run's part in the series. All but `observed` is plain text and numbers, to be cached."""

    # For each case, JSON that names it and the series of its results.
    cases: list[str]
    # A row of `_COLUMNS` for each of those results.
    rows: bytes
    observed: list[Observed]


def readings_of(run: Run) -> Readings:
    cases, every, numbers = [], [], list[float]()
    for case, observed in observe(run):
        disturbed, ways = observed.disturbed, []
        for metric, result in observed.results.items():
            value, unit, higher, level, controlled = result[:5]
            level, control = (controlled.ratio, controlled.control) if controlled else (level, 0.0)
            numbers += value, level.log, level.variance.value, control, disturbed
            ways.append((metric, unit, higher, controlled and controlled.name))
        types = map(type, observed.planned.axes.values())
        cases.append(_named(case, observed.conditions, tuple(ways), *types))
        every.append(observed)
    return Readings(cases, array("d", numbers).tobytes(), every)


@lru_cache(maxsize=1 << 13)
def _named(case: CaseId, conditions: Hashable, ways: Hashable, *_types: type) -> str:
    """The types of the axes' values keep 1 and 1.0 apart, which are equal but give other ids."""
    return json.dumps((case.device, case.benchmark, sorted(case.axes), conditions, ways))


def _series_of(case: str) -> list[_SeriesKey]:
    device, benchmark, axes, conditions, ways = json.loads(case)
    id = CaseId(device, benchmark, frozenset(map(tuple, axes)))
    shared = tuple(map(tuple, conditions))
    return [(id, metric, None if metric == STATUS else (shared, *way)) for metric, *way in ways]


@dataclass
class _Points:
    """Those of one case, from the runs in which it had the same series."""

    series: list[_SeriesKey]
    # The number of the newest of those runs, and the case as that one has it.
    holder: int
    newest: Observed | None = None
    runs: "array[int]" = field(default_factory=lambda: array("q"))
    rows: bytearray = field(default_factory=bytearray)

    def rows_of(self, key: _SeriesKey) -> Floats:
        table = np.frombuffer(self.rows).reshape(len(self.runs), -1, len(_COLUMNS))
        return table[:, self.series.index(key)]


class Gathering:
    """What the runs hold. They are numbered as they are added."""

    def __init__(self) -> None:
        self._runs: list[Environment] = []
        self._points: dict[str, _Points] = {}

    def add(self, run: Environment, cases: Sequence[str], rows: bytes) -> int:
        number, start = len(self._runs), 0
        self._runs.append(run)
        for case in cases:
            if (points := self._points.get(case)) is None:
                points = self._points[case] = _Points(_series_of(case), number)
            elif run.started >= self._runs[points.holder].started:
                points.holder, points.newest = number, None
            points.runs.append(number)
            points.rows += rows[start : (start := start + _ROW_BYTES * len(points.series))]
        return number

    def undescribed(self) -> set[int]:
        """The runs that are the newest of a series, and have yet to `describe` its case."""
        newest = map(self._newest_of, self._sources().values())
        return {points.holder for points in newest if points.newest is None}

    def describe(self, number: int, readings: Readings) -> None:
        for case, observed in zip(readings.cases, readings.observed, strict=True):
            if (points := self._points[case]).holder == number:
                points.newest = observed

    def _sources(self) -> dict[_SeriesKey, list[_Points]]:
        sources: dict[_SeriesKey, list[_Points]] = {}
        for points in self._points.values():
            for key in points.series:
                sources.setdefault(key, []).append(points)
        return sources

    def _newest_of(self, parts: list[_Points]) -> _Points:
        return max(parts, key=lambda points: (self._runs[points.holder].started, points.holder))

    def series(self) -> Iterator[ResultSeries]:
        """This empties the gathering as it goes, so that no series is in memory twice."""
        by_device = grouped(self._runs, attrgetter("device_class"))
        axes = {device: matrix_axes_in_history(runs) for device, runs in by_device.items()}
        legs = [leg_of(run, axes[run.device_class]) for run in self._runs]
        nights, names = _nights(self._runs, legs), sorted(set(legs))
        leg_numbers = np.where(nights >= 0, list(map(names.index, legs)), -1)

        # Most series have the same runs.
        @lru_cache(maxsize=64)
        def runs_at(numbers: bytes) -> tuple[list[Environment], Environment]:
            runs = [self._runs[number] for number in array("q", numbers)]
            return runs, max(reversed(runs), key=attrgetter("started"))

        sources = self._sources()
        self._points.clear()
        for key in list(sources):
            (case, metric, _), parts = key, sources.pop(key)
            newest = self._newest_of(parts).newest
            assert newest is not None
            if len(parts) == len(parts[0].runs) == 1:
                # Most series of a mixed folder have one run, and nothing to sort out.
                if nights[number := parts[0].holder] >= 0:
                    run, columns = self._runs[number], parts[0].rows_of(key).T
                    yield ResultSeries(case, metric, legs[number], newest, [run], run, *columns)
                continue
            numbers = np.concatenate([np.frombuffer(part.runs, np.int64) for part in parts])
            rows = np.concatenate([part.rows_of(key) for part in parts])
            is_exact, its_legs = not newest.results[metric].level.drift, leg_numbers[numbers]
            for leg in sorted(set(its_legs.tolist()) - {-1}):
                at = np.flatnonzero(its_legs == leg)
                if len(at) > 1:
                    at = at[_one_a_night(numbers[at], rows[at, _LEVEL], nights, worst=is_exact)]
                runs, latest = runs_at(numbers[at].tobytes())
                yield ResultSeries(case, metric, names[leg], newest, runs, latest, *rows[at].T)


@without_collections()
def gather(runs: Iterable[Run]) -> Gathering:
    """`runs` may come in any order, and only one is held at a time."""
    gathering = Gathering()
    # The sides of an experiment with `--against` are no history.
    for run in (run for run in runs if not run.header.pair):
        readings = readings_of(run)
        number = gathering.add(environment_of(run), readings.cases, readings.rows)
        gathering.describe(number, readings)
    return gathering


def _nights(runs: list[Environment], legs: list[str]) -> _Numbers:
    """For each run a number that rises through the history, or -1 for a second copy of one.

    The cards of a fleet count as one run of their device class.
    """
    fullest_last = sorted(range(len(runs)), key=lambda index: runs[index].fullness)
    kept = list({runs[index].run_id: index for index in fullest_last}.values())
    nights = np.full(len(runs), -1)
    tonight: dict[tuple[str, str], list[int]] = {}
    in_order = (kept[place] for place in in_commit_order([runs[index] for index in kept]))
    for number, index in enumerate(in_order):
        line = runs[index].device_class, legs[index]
        run, others = runs[index], tonight.get(line, [])
        together = others and all(
            run.began_beside(runs[other]) and run.has_the_code_of(runs[other]) for other in others
        )
        nights[index] = nights[others[0]] if together else number
        tonight[line] = [*others, index] if together else [index]
    return nights


def _one_a_night(runs: _Numbers, levels: Floats, nights: _Numbers, *, worst: bool) -> _Numbers:
    """Of a night's cards, the one in the middle; or the worst, for a result without noise."""
    night = nights[runs]
    order = np.lexsort((runs, levels, night))
    _, starts, counts = np.unique(night[order], return_index=True, return_counts=True)
    chosen: _Numbers = order[starts + (counts - 1 if worst else counts // 2)]
    return chosen
