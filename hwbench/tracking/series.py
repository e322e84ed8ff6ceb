"""Gather runs, one at a time and in any order, into series of a few numbers a night."""

import gc
import multiprocessing
import os
import warnings
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hwbench.errors import InputError
from hwbench.grouping import grouped
from hwbench.store.folders import (
    NewestRuns,
    StoredRuns,
    each_readable_run,
    fullness,
    newest_of,
    run_files_in,
)
from hwbench.store.schema import Run
from hwbench.tracking.environments import (
    Environment,
    environment_of,
    in_commit_order,
    leg_of,
    telling_in_history,
)
from hwbench.tracking.observations import STATUS, CaseId, Observed, observe

Floats = NDArray[np.float64]

_FILE, _VALUE, _LEVEL, _VARIANCE, _CONTROL, _DISTURBED = _COLUMNS = range(6)
# Fewer files would not repay a process's start.
_FILES_PER_PROCESS, _MOST_PROCESSES = 200, 8


@dataclass(frozen=True)
class Series:
    """One result of one case on like hardware, measured in one way. Oldest commit first."""

    case: CaseId
    metric: str
    # The case as the newest of these runs has it.
    newest: Observed
    runs: list[Environment]
    values: Floats
    # Of the ratio to the control where there is one.
    levels: Floats
    variances: Floats
    controls: Floats
    # 1 where other work took the cores or the card, and else 0.
    disturbed: Floats
    # Of a CI matrix, if the history has one.
    leg: str = ""

    @cached_property
    def latest(self) -> Environment:
        """By the clock."""
        return max(reversed(self.runs), key=attrgetter("started"))


@dataclass
class _Points:
    newest: Observed
    newest_run: Environment
    rows: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class _File:
    device: str
    run: Environment
    fullness: tuple[int, int]


@dataclass
class Gathering:
    """What some of the runs hold. Several processes may each fill one."""

    _files: list[_File] = field(default_factory=list)
    _points: dict[tuple[CaseId, str, Hashable], _Points] = field(default_factory=dict)

    def absorb(self, other: "Gathering") -> None:
        for key, theirs in other._points.items():
            numbers = np.frombuffer(theirs.rows)[_FILE :: len(_COLUMNS)]
            numbers += len(self._files)
            own = self._points.setdefault(key, _Points(theirs.newest, theirs.newest_run))
            own.rows.extend(theirs.rows)
            if theirs.newest_run.started >= own.newest_run.started:
                own.newest, own.newest_run = theirs.newest, theirs.newest_run
        self._files += other._files

    def series(self) -> Iterator[Series]:
        """This empties the gathering as it goes, so that no series is in memory twice."""
        files, legs = self._files, _legs(self._files)
        nights, names = _nights(files, legs), np.array(legs)
        for key in list(self._points):
            own = self._points.pop(key)
            every = np.array(own.rows).reshape(-1, len(_COLUMNS))
            own_legs = names[every[:, _FILE].astype(int)]
            is_exact = not own.newest.results[key[1]].level.drift
            for leg in np.unique(own_legs).tolist():
                rows = _one_a_night(every[own_legs == leg], nights, worst=is_exact)
                if len(rows):
                    runs = [files[index].run for index in rows[:, _FILE].astype(int).tolist()]
                    values, levels, variances, controls, disturbed = rows[:, _VALUE:].T
                    numbers = values, levels, variances, controls, disturbed
                    yield Series(key[0], key[1], own.newest, runs, *numbers, leg)


def gather(runs: Iterable[Run]) -> Gathering:
    """`runs` may come in any order, and only one is held at a time."""
    files: list[_File] = []
    points: dict[tuple[CaseId, str, Hashable], _Points] = {}
    # Reading makes millions of small objects and no cycles, and collecting would double its time.
    gc.disable()
    try:
        # The sides of an experiment with `--against` are no history.
        for run in (run for run in runs if not run.header.pair):
            try:
                environment = environment_of(run.header)
            except InputError as error:
                warnings.warn(f"left out {error}", stacklevel=2)
                continue
            for case, observed in observe(run):
                _add(points, case, observed, environment, len(files))
            files.append(_File(run.header.device.device_class, environment, fullness(run)))
    finally:
        gc.enable()
    return Gathering(files, points)


def _add(
    points: dict[tuple[CaseId, str, Hashable], _Points],
    case: CaseId,
    observed: Observed,
    run: Environment,
    file: int,
) -> None:
    disturbed = observed.disturbed
    for metric, result in observed.results.items():
        value, unit, higher, level, controlled = result[:5]
        control = 0.0
        way: Hashable = None if metric == STATUS else (observed.conditions, unit, higher)
        if controlled:
            way, level, control = (way, controlled.name), controlled.ratio, controlled.control
        own = points.get((case, metric, way))
        if own is None:
            own = points[case, metric, way] = _Points(observed, run)
        elif run.started >= own.newest_run.started:
            own.newest, own.newest_run = observed, run
        own.rows.extend((file, value, level.log, level.variance.value, control, disturbed))


def _legs(files: list[_File]) -> list[str]:
    by_device = grouped(files, lambda file: file.device).items()
    telling = {device: telling_in_history([f.run for f in own]) for device, own in by_device}
    return [leg_of(file.run, telling[file.device]) for file in files]


def _nights(files: list[_File], legs: list[str]) -> NDArray[np.int64]:
    """For each file a number that rises through the history, or -1 for a second copy of a run.

    The cards of a fleet count as one run of their device class.
    """
    fullest_last = sorted(range(len(files)), key=lambda index: files[index].fullness)
    kept = list({files[index].run.run_id: index for index in fullest_last}.values())
    nights = np.full(len(files), -1)
    tonight: dict[tuple[str, str], list[int]] = {}
    in_order = (kept[place] for place in in_commit_order([files[index].run for index in kept]))
    for number, index in enumerate(in_order):
        line = files[index].device, legs[index]
        run, others = files[index].run, tonight.get(line, [])
        together = others and all(
            run.began_beside(other) and run.has_the_code_of(other)
            for other in (files[each].run for each in others)
        )
        nights[index] = nights[others[0]] if together else number
        tonight[line] = [*others, index] if together else [index]
    return nights


def _one_a_night(rows: Floats, nights: NDArray[np.int64], *, worst: bool) -> Floats:
    """Of a night's cards, the one in the middle; or the worst, for a result without noise."""
    night = nights[rows[:, _FILE].astype(int)]
    rows, night = rows[night >= 0], night[night >= 0]
    order = np.lexsort((rows[:, _LEVEL], night))
    _, starts, counts = np.unique(night[order], return_index=True, return_counts=True)
    chosen: Floats = rows[order[starts + (counts - 1 if worst else counts // 2)]]
    return chosen


Part = tuple[Gathering, list[Run]]


def read_history(paths: Sequence[Path]) -> Part:
    """Every series, and the runs that still have something to show."""
    whole, newest = Gathering(), []
    for path in paths:
        parts = list(_in_parallel(run_files_in(path) if path.is_dir() else []))
        # This reading also says what is wrong with a path that gives no run.
        if not any(runs for _, runs in parts):
            parts = [_read(StoredRuns([path]))]
        for gathered, runs in parts:
            whole.absorb(gathered)
            newest += runs
    return whole, newest_of(newest)


def _read(runs: Iterable[Run]) -> Part:
    newest = NewestRuns()
    return gather(newest.watching(runs)), newest.runs


def _in_parallel(files: list[Path]) -> Iterator[Part]:
    count = min(len(files) // _FILES_PER_PROCESS, os.cpu_count() or 1, _MOST_PROCESSES)
    if count < 2:
        return
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        for part, remarks in pool.map(_read_elsewhere, (files[n::count] for n in range(count))):
            for remark in remarks:
                warnings.warn(remark, stacklevel=1)
            yield part


def _read_elsewhere(files: list[Path]) -> tuple[Part, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        part = _read(each_readable_run(files))
    return part, [str(warning.message) for warning in caught]
