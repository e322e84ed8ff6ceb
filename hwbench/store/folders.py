"""Read the runs in files and folders one at a time, and keep track of what is missing from them."""

import os
import shlex
import warnings
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from datetime import datetime
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from hwbench.errors import InputError
from hwbench.store.runfile import may_be_a_run_since, read_run
from hwbench.store.schema import OUT_OF_BUDGET, SUFFIX, Run

T = TypeVar("T")
StrPath = str | os.PathLike[str]

# A history of this size is worth a cache. A shorter one takes a second to read.
LONG_BYTES = 32 << 20


class StoredRuns:
    """Each pass over it reads the files again, so that a long history need not fit in memory.

    Runs come in no order, and copies of a run come too. A path that gives no run is an error.
    """

    def __init__(self, paths: Iterable[StrPath], *, warns: bool = True) -> None:
        self._paths, self._warns = list(map(Path, paths)), warns
        # After a pass: the files of the folders that could not be read, and why.
        self.unreadable: dict[Path, str] = {}
        self._shortfalls: dict[str, tuple[tuple[int, int], str | None]] = {}

    def __iter__(self) -> Iterator[Run]:
        return self.read_by(self._read)

    def files(self) -> list[Path]:
        each = (run_files_in(path) if path.is_dir() else [path] for path in self._paths)
        return [file for files in each for file in files]

    def read_by(self, read: Callable[[Path], T]) -> Iterator[T]:
        """Make a pass with another reader, whose caller has to `note` each run."""
        for path in self._paths:
            found, files = False, run_files_in(path) if path.is_dir() else None
            for run in [read(path)] if files is None else self._readable(files, read):
                found = True
                yield run
            if not found:
                causes = [self.unreadable[file] for file in files or []]
                raise InputError(
                    causes[-1]
                    if causes
                    else f"{path}: holds no run file. Make one with `hwbench run --out {path}`"
                )

    def readable(self, files: Iterable[Path]) -> Iterator[Run]:
        return self._readable(files, self._read)

    def _readable(self, files: Iterable[Path], read: Callable[[Path], T]) -> Iterator[T]:
        for path in files:
            try:
                yield read(path)
            except (InputError, OSError) as error:
                if self._warns and path not in self.unreadable:
                    warnings.warn(f"left out {error}", stacklevel=2)
                self.unreadable[path] = str(error)

    def _read(self, path: Path) -> Run:
        run = read_run(path)
        self.note(run, fullness(run), lack_of(run))
        return run

    def note(self, run: Run, fullness: tuple[int, int], lack: str | None) -> None:
        known = self._shortfalls.get(run.header.run_id)
        if not known or known[0] < fullness:
            self._shortfalls[run.header.run_id] = fullness, _with_its_remedy(run, lack)

    @property
    def shortfalls(self) -> dict[str, str]:
        """After a pass: for each run of which no copy is whole, what it lacks."""
        return {run_id: text for run_id, (_, text) in self._shortfalls.items() if text}

    def gaps(self, run_ids: Container[str]) -> list[str]:
        """After a pass: the files that were left out, and what these runs lack."""
        cut_short = (text for run_id, text in self.shortfalls.items() if run_id in run_ids)
        return [*(f"left out {cause}" for cause in self.unreadable.values()), *cut_short]

    def require_the_newest(self, judged: datetime, *, if_undated: bool) -> None:
        """A gate must not pass on older results than those that it was given to judge."""
        for path, cause in self.unreadable.items():
            if may_be_a_run_since(path, judged, if_undated=if_undated):
                raise InputError(
                    f"{cause}. It may be the newest run, so no older one is judged for it"
                )


def shortfall_of(run: Run) -> str | None:
    return _with_its_remedy(run, lack_of(run))


def lack_of(run: Run) -> str | None:
    if not (pending := run.pending):
        return None
    cause = (
        "its budget ran out"
        if all(case.key in run.records for case in pending)
        else "it was interrupted, or its file was cut short"
    )
    return f"lacks {len(pending)} of its {len(run.header.plan.cases)} cases: {cause}"


def _with_its_remedy(run: Run, lack: str | None) -> str | None:
    if lack and run.header.pair:
        return f"{run.path} {lack}. Run it again, with a larger --budget if it had one"
    return lack and f"{run.path} {lack}. To go on: {command_to_finish(run)}"


def command_to_finish(run: Run) -> str:
    if run.header.is_imported:
        return shlex.join([*run.header.command, "--out", str(run.file.parent)])
    return shlex.join(["hwbench", "run", "--resume", str(run.file)])


def run_files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == SUFFIX)


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def each_readable_run(files: Iterable[Path]) -> Iterator[Run]:
    """Read each file in turn. A bad one only gets a warning."""
    return StoredRuns([]).readable(files)


def fullness(run: Run) -> tuple[int, int]:
    """Rank a copy of a run: one that was resumed has more cases, and sorts later."""
    return -len(run.pending), len(run.records)


def once_each(runs: Iterable[Run]) -> list[Run]:
    """Keep the fullest copy of each run, oldest first."""
    by_id = {run.header.run_id: run for run in sorted(runs, key=fullness)}
    return sorted(by_id.values(), key=lambda run: run.when)


def read_runs(paths: Iterable[StrPath]) -> list[Run]:
    """Read a few runs all at once, oldest first."""
    return once_each(StoredRuns(paths))


class _Copy(NamedTuple):
    # Oldest first, and of one run's copies the fullest last.
    rank: tuple[tuple[str, str], tuple[int, int]]
    run: Run


class NewestRuns:
    """The runs of each host that a conclusion may still rest on.

    Those are its first, its newest, and its import of the newest commit; and the newest to have had
    each outcome of each case, to have passed each set of a group's cases, and to name a fleet.
    """

    def __init__(self) -> None:
        self._devices: dict[Hashable, dict[Hashable, _Copy]] = {}
        self._firsts: dict[Hashable, _Copy] = {}
        self._furthest: dict[Hashable, tuple[int, tuple[str, str], _Copy]] = {}

    def watching(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Note each run and yield it, so that the caller need not read the files twice."""
        for run in runs:
            self.note(run, fullness(run), claims_of(run))
            yield run

    def note(self, run: Run, fullness: tuple[int, int], claims: Iterable[Hashable]) -> None:
        copy, identity = _Copy((run.when, fullness), run), run.header.device.identity
        self._firsts[identity] = min(self._firsts.get(identity, copy), copy, key=_age)
        if run.header.is_imported and (commit := run.header.commit) and commit.time:
            furthest = self._furthest.get(identity, (0, run.when, copy))
            self._furthest[identity] = max(
                furthest, (commit.time, run.when, copy), key=itemgetter(0, 1)
            )
        holders = self._devices.setdefault(identity, {})
        for claim in claims:
            if holders.setdefault(claim, copy).rank < copy.rank:
                holders[claim] = copy

    @property
    def runs(self) -> list[Run]:
        """The runs that still have something to show, oldest first."""
        held = [copy for holders in self._devices.values() for copy in holders.values()]
        held += [*self._firsts.values(), *(copy for *_, copy in self._furthest.values())]
        copies = sorted({id(copy): copy for copy in held}.values(), key=lambda copy: copy.rank[1])
        by_id = {copy.run.header.run_id: copy.run for copy in copies}
        return sorted(by_id.values(), key=attrgetter("when"))


def _age(copy: _Copy) -> tuple[object, ...]:
    when, fullness = copy.rank
    return when, [-count for count in fullness]


def claims_of(run: Run) -> Iterator[tuple[object, ...]]:
    """What keeps a run among the newest, until a later one has the same. Equal ones print alike."""
    yield (run.header.names_a_fleet,)
    passed: dict[str, list[tuple[str, bool]]] = {}
    for record in run.records.values():
        if record.reason != OUT_OF_BUDGET:
            case = repr((record.benchmark, sorted(record.axes.items())))
            disturbed = record.disturbed
            yield case, record.status, disturbed
            if record.status == "ok":
                passed.setdefault(record.group, []).append((case, disturbed))
    for group in passed.values():
        cases, disturbed_ones = zip(*sorted(group), strict=True)
        yield cases, any(disturbed_ones)


def newest_of(runs: Iterable[Run]) -> list[Run]:
    newest = NewestRuns()
    for _ in newest.watching(runs):
        pass
    return newest.runs
