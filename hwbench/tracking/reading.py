"""Read a history. Each file of a long one is summarised once, and its summary is cached."""

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from hwbench.collecting import without_collections
from hwbench.errors import InputError
from hwbench.processes import Processes
from hwbench.results.report import all_reports
from hwbench.store.cache import Cache, packed, unpacked
from hwbench.store.folders import (
    LONG_BYTES,
    NewestRuns,
    StoredRuns,
    claims_of,
    fullness,
    lack_of,
    newest_of,
    size_of,
)
from hwbench.store.runfile import bytes_of, run_in
from hwbench.store.schema import Plan, Run
from hwbench.tracking.environments import environment_of, start_of
from hwbench.tracking.series import Gathering, gather, readings_of

# Summarising this many files would not repay the start of other processes.
_FEW_FILES = 6
_PARTS_THAT_SUMMARISE = ("", "store", "results", "tracking")


class Reading(NamedTuple):
    gathered: Gathering
    # The runs that still have something to show. They are only read if this is gone through.
    newest: Iterator[Run]
    # It knows what is missing from them.
    stored: StoredRuns


@without_collections()
def read_history(paths: Sequence[Path], processes: int = 1, *, warns: bool = True) -> Reading:
    stored, newest = StoredRuns(paths, warns=warns), NewestRuns()
    if size_of(stored.files()) < LONG_BYTES:
        gathered = gather(run for run in newest.watching(stored) if _has_a_start(run, stored))
        return Reading(gathered, iter(newest.runs), stored)

    gathered, sources, added = Gathering(), dict[Path, _Source](), list[_Source]()
    with Processes(processes) as pool:
        summaries = _Summaries(stored.files(), pool)
        for source, summary in stored.read_by(summaries.of):
            run, sources[source.path] = summary.run, source
            stored.note(run, summary.fullness, summary.lack)
            newest.note(run, summary.fullness, summary.claims)
            if _has_a_start(run, stored) and not run.header.pair:
                environment = replace(environment_of(run), fullness=summary.fullness)
                gathered.add(environment, summary.cases, summary.rows)
                added.append(source)
    summaries.cache.trim()
    for number in gathered.undescribed():
        gathered.describe(number, readings_of(added[number].run()))

    def in_full() -> Iterator[Run]:
        yield from newest_of(sources[run.file].run() for run in newest.runs)

    return Reading(gathered, in_full(), stored)


def _has_a_start(run: Run, stored: StoredRuns) -> bool:
    """A run whose start is no time counts among the unreadable ones."""
    try:
        start_of(run.header)
    except InputError as error:
        stored.unreadable[run.file] = str(error)
        return False
    return True


class _Source(NamedTuple):
    """A file as it was when it was summarised. A run that is still going may have added to it."""

    path: Path
    size: int
    digest: bytes

    def run(self) -> Run:
        content = bytes_of(self.path)[: self.size]
        if hashlib.sha256(content).digest() != self.digest:
            raise InputError(f"{self.path}: changed while it was being read. Run this again")
        return run_in(content, self.path)


class _Summary(NamedTuple):
    # With neither records nor planned cases.
    run: Run
    fullness: tuple[int, int]
    lack: str | None
    claims: list[str]
    cases: list[str]
    rows: bytes


class _Summaries:
    """Reads ahead. A summary is found by the file's content, and not by its name or its date."""

    def __init__(self, files: Sequence[Path], pool: Processes) -> None:
        self.cache, self._pool, self._misses = Cache("history"), pool, count()
        self._method = _digest_of_the_method()
        self._ahead = {path: pool.threads.submit(self._fetch, path) for path in files}

    def of(self, path: Path) -> tuple[_Source, _Summary]:
        ahead = self._ahead.pop(path, None)
        source, key, entry = ahead.result() if ahead else self._fetch(path)
        header, facts, cases, rows = unpacked(key, entry).split(b"\n", 3)
        full, lack, claims = json.loads(facts)
        names = cases.decode().split("\t") if cases else []
        return source, _Summary(run_in(header, path), tuple(full), lack, claims, names, rows)

    def _fetch(self, path: Path) -> tuple[_Source, str, bytes]:
        content = bytes_of(path)
        source = _Source(path, len(content), hashlib.sha256(content).digest())
        key = hashlib.sha256(self._method + source.digest).hexdigest()
        if (entry := self.cache.get(key)) is None:
            if next(self._misses) < _FEW_FILES:
                entry = _summarise(content, path, key)
            else:
                entry = self._pool.call(_summarise, content, path, key)
            self.cache.put(key, entry)
        return source, key, entry


def _summarise(content: bytes, path: Path, key: str) -> bytes:
    run = run_in(content, path)
    plan, readings = run.header.plan, readings_of(run)
    header = asdict(replace(run.header, plan=Plan(plan.suite, plan.settings, [])))
    claims = [hashlib.blake2b(ascii(c).encode(), digest_size=8).hexdigest() for c in claims_of(run)]
    facts = fullness(run), lack_of(run), claims
    lines = [json.dumps(part, separators=(",", ":")) for part in (header, facts)]
    text = "\n".join([*lines, "\t".join(readings.cases), ""])
    return packed(key, text.encode() + readings.rows)


def _digest_of_the_method() -> bytes:
    """Cover all that a summary depends on besides its file, so that no edit of ours is missed."""
    package = Path(__file__).parent.parent
    files = (f for part in _PARTS_THAT_SUMMARISE for f in sorted((package / part).glob("*.py")))
    declarations = [report.benchmarks for report in all_reports()]
    method = [sys.version, sys.byteorder, declarations, *map(Path.read_bytes, files)]
    return hashlib.sha256(ascii(method).encode()).digest()
