"""Read a history for the dashboard, with a long one shared among the cores."""

import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hwbench.store.folders import StoredRuns, each_readable_run, run_files_in
from hwbench.store.newest import NewestRuns, newest_of
from hwbench.store.schema import Run
from hwbench.tracking.series import Gathering, gather

# Fewer files would not repay a process's start.
_FILES_PER_PROCESS, _MOST_PROCESSES = 200, 8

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
