"""Follow the hosts' events: keep a command's run files, and show its progress and findings."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hwbench.analysis.answer import settled_by
from hwbench.cli.answer import print_known
from hwbench.cli.details import print_stage
from hwbench.cli.terminal import literal, remark, stderr, stdout
from hwbench.device_kinds import kind_of
from hwbench.planning.protocol import REGISTRY
from hwbench.results.statement import Priority
from hwbench.running.events import (
    Advanced,
    Begun,
    Event,
    GroupStarted,
    Measured,
    Notice,
    Quiet,
    Setback,
)
from hwbench.store.files import write_whole
from hwbench.store.folders import each_readable_run, run_files_in
from hwbench.store.runfile import (
    DEFAULT_OUT,
    append_records,
    create_run_file,
    mend_last_line,
    read_run,
    sole_writer,
)
from hwbench.store.schema import FAILURES, NOT_YET_TIMED, SUFFIX, CaseKey, PlannedCase, Record, Run
from hwbench.wording import counted

_BETWEEN_LOG_LINES_S = 15


class RunFiles(ExitStack):
    """Holds each file's lock until it is closed."""

    def __init__(self, out: Path | None) -> None:
        super().__init__()
        self._out = out
        self._progress = RunProgress()
        self.callback(self._progress.close)
        # Those that were begun or reopened, by run id.
        self.runs: dict[str, Run] = {}
        self.begun: list[str] = []
        self.had_setback = False

    def reopen(self, path: Path) -> Run:
        self.enter_context(sole_writer(path))
        # Only now, because the run that held the lock may have added to the file.
        run = read_run(path)
        self.runs[run.header.run_id] = run
        return run

    def take(self, event: Event) -> None:
        match event:
            case Begun():
                self._begin(event)
            case GroupStarted(run_id, group):
                self._progress.group_started(self.runs[run_id], group)
            case Advanced(run_id, text):
                self._progress.advanced(self.runs[run_id], text)
            case Measured(run_id, records):
                self._store(self.runs[run_id], records)
            case Notice(text):
                warnings.warn(text, stacklevel=2)
            case Setback(text):
                self.had_setback = True
                remark(f"error: {text}", "red")
            case Quiet():
                self._progress.refresh()

    def _store(self, run: Run, records: list[Record]) -> None:
        append_records(run.file, records)
        for record in records:
            run.add(record)
        self._progress.stored(run, records)
        if ended := {r.benchmark for r in records} - {case.benchmark for case in run.pending}:
            self._tell(run, ended)

    def _tell(self, run: Run, ended: set[str]) -> None:
        """Print what these benchmarks have settled.

        The answer repeats it, so it is progress. But the answer lacks the table of a benchmark that
        outlasts the budget, which goes to stdout now, with its statements and their code.
        """
        stages = [benchmark for benchmark in ended if REGISTRY[benchmark].outlasts_budget]
        if not (stages or any(each.pending for each in self.runs.values())):
            return
        statements, title = settled_by(run, ended), "Known so far"
        if len(self.runs) > 1 and not stages:
            statements = [s for s in statements if s.priority <= Priority.MAIN]
            title += f" of {self._progress.place_of(run)}"
        with self._progress.paused():
            for benchmark in stages:
                print_stage(run, benchmark)
            console, code_for = (stdout, kind_of(run.header.device)) if stages else (stderr, None)
            print_known(title, statements, console, code_for)

    def _begin(self, event: Begun) -> None:
        run_id = event.header.run_id
        if run_id in self.runs:
            mend_last_line(self.runs[run_id].file)
        else:
            self.reopen(create_run_file(output_folder(self._out), event.header))
        self.begun.append(run_id)
        run, device = self.runs[run_id], event.device
        place = " ".join(filter(None, [event.node, device.spec]))
        remark(
            f"{counted(len(run.pending), 'case')} on {device.device_class} "
            f"({place}, #{device.id[:6]}), into {run.file}"
        )
        self._progress.add(run, place)


def output_folder(out: Path | None) -> Path:
    if out is None and not DEFAULT_OUT.exists():
        DEFAULT_OUT.mkdir()
        write_whole(DEFAULT_OUT / ".gitignore", b"*\n")
    return out or DEFAULT_OUT


def unfinished_beside(run: Run) -> list[Path]:
    """Find the unfinished files, in its folder, of the runs that began with this one.

    A file counts only if it is named after its run id, so that no copy of a run is appended to.
    """
    launch = run.header.started, run.header.plan
    others = [
        other.file
        for other in each_readable_run(run_files_in(run.file.parent))
        if other.pending
        and other.header.run_id != run.header.run_id
        and (other.header.started, other.header.plan) == launch
        and other.file.name == other.header.run_id + SUFFIX
    ]
    return [run.file, *others] if run.pending else others


class RunProgress:
    """A progress bar on a terminal, and a line per group in a log. Both count over all devices."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}
        # The share of each case that is done. A case is stored only after its last pass, and until
        # then each pass counts for a part of it.
        self._shares: dict[tuple[str, CaseKey], float] = {}
        self._visits = Counter[tuple[str, str]]()
        self._current: dict[str, list[PlannedCase]] = {}
        self._names: dict[str, str] = {}
        self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            # A thread that redraws ten times a second would disturb the measurements.
            auto_refresh=False,
            transient=True,
            disable=not stderr.is_terminal,
        )
        self._task = self._bar.add_task("", start=False)

    @property
    def _done(self) -> int:
        return int(math.fsum(self._shares.values()))

    def add(self, run: Run, place: str) -> None:
        run_id = run.header.run_id
        self._places[run_id] = place
        self._shares |= {(run_id, case.key): 1.0 for case in run.header.plan.cases}
        self._shares |= {(run_id, case.key): 0.0 for case in run.pending}
        self._bar.update(self._task, total=len(self._shares), completed=self._done)
        self._bar.start_task(self._task)
        self._bar.start()

    def close(self) -> None:
        if stderr.is_terminal and self._places:
            self._bar.stop()

    def group_started(self, run: Run, group: list[PlannedCase]) -> None:
        first, run_id, passes = group[0], run.header.run_id, run.header.plan.settings.passes
        self._current[run_id] = group
        self._visits[run_id, first.group] += 1
        name = f"{self._prefix(run)}{first.benchmark} {run.header.plan.label(first)}".strip()
        if passes > 1:
            name += f" (pass {self._visits[run_id, first.group]} of {passes})"
        self._names[run_id] = name
        self._show(name)

    def advanced(self, run: Run, text: str) -> None:
        if stderr.is_terminal:
            # The group's name could push the step off the line.
            self._show(f"{self._prefix(run)}{text}")
        elif time.monotonic() - self._last_line >= _BETWEEN_LOG_LINES_S:
            self._show(f"{self._names[run.header.run_id]}, {text}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the bar, which would draw over what is printed meanwhile."""
        self.close()
        yield
        self._bar.start()

    def _show(self, name: str) -> None:
        self._last_line = time.monotonic()
        if not stderr.is_terminal:
            remark(f"[{self._done}/{len(self._shares)}] {name}")
        self._bar.update(self._task, description=literal(name).plain, refresh=True)

    def refresh(self) -> None:
        self._bar.refresh()

    def stored(self, run: Run, records: list[Record]) -> None:
        run_id, plan = run.header.run_id, run.header.plan
        for case in self._current.get(run_id, []):
            if case.key not in run.records:
                passes = min(plan.settings.passes - 1, self._visits[run_id, case.group])
                self._shares[run_id, case.key] = passes / plan.settings.passes
        for record in records:
            if record.kind == "case" and record.reason != NOT_YET_TIMED:
                self._shares[run_id, record.key] = 1.0
            if record.kind == "case" and record.status in FAILURES:
                variant = next(case.variant for case in plan.cases if case.key == record.key)
                remark(f"{self._prefix(run)}{record.status}: {variant}: {record.reason}", "red")
        self._bar.update(self._task, completed=self._done, refresh=True)

    def place_of(self, run: Run) -> str:
        return self._places[run.header.run_id]

    def _prefix(self, run: Run) -> str:
        return f"{self.place_of(run)}: " if len(self._places) > 1 else ""
