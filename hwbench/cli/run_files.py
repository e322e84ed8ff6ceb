"""Keep the run files of one command, as the hosts' events arrive."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from hwbench.cli.details import print_stage
from hwbench.cli.progress import RunProgress
from hwbench.cli.terminal import remark
from hwbench.planning.protocol import REGISTRY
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
from hwbench.store.folders import each_readable_run, run_files_in
from hwbench.store.runfile import (
    SUFFIX,
    append_records,
    create_run_file,
    mend_last_line,
    read_run,
    sole_writer,
)
from hwbench.store.schema import Record, Run
from hwbench.wording import counted


class RunFiles(ExitStack):
    """Holds each file's lock until it is closed."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        super().__init__()
        self._folder = folder
        self._progress = RunProgress()
        self.callback(self._progress.close)
        # Those that were begun or reopened, by run id.
        self.paths: dict[str, Path] = {}
        self.runs: dict[str, Run] = {}
        self.begun: list[str] = []
        self.had_setback = False

    def reopen(self, path: Path) -> Run:
        self.enter_context(sole_writer(path))
        # Only now, because the run that held the lock may have added to the file.
        run = read_run(path)
        self.paths[run.header.run_id], self.runs[run.header.run_id] = path, run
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
                append_records(self.paths[run_id], records)
                for record in records:
                    self.runs[run_id].add(record)
                self._progress.stored(self.runs[run_id], records)
                self._print_first_stage(self.runs[run_id], records)
            case Notice(text):
                warnings.warn(text, stacklevel=2)
            case Setback(text):
                self.had_setback = True
                remark(f"error: {text}", "red")
            case Quiet():
                self._progress.refresh()

    def _print_first_stage(self, run: Run, records: list[Record]) -> None:
        """As soon as its last case is in."""
        ended = {record.benchmark for record in records} - {case.benchmark for case in run.pending}
        for benchmark in ended:
            if REGISTRY[benchmark].outlasts_budget:
                with self._progress.paused():
                    print_stage(run, benchmark)

    def _begin(self, event: Begun) -> None:
        run_id = event.header.run_id
        if run_id in self.runs:
            mend_last_line(self.paths[run_id])
        else:
            self.reopen(create_run_file(self._folder(), event.header))
        self.begun.append(run_id)
        run, device = self.runs[run_id], event.device
        place = " ".join(filter(None, [event.node, device.spec]))
        remark(
            f"{counted(len(run.pending), 'case')} on {device.device_class} "
            f"({place}, #{device.id[:6]}), "
            f"into {self.paths[run_id]}"
        )
        self._progress.add(run, place)


def unfinished_beside(path: Path, run: Run) -> list[Path]:
    """Of the runs that began with this one, the unfinished files in its folder.

    A file counts only if it is named after its run id, so that no copy of a run is appended to.
    """
    launch = run.header.started, run.header.plan
    others = [
        other.path
        for other in each_readable_run(run_files_in(path.parent))
        if other.pending
        and other.header.run_id != run.header.run_id
        and (other.header.started, other.header.plan) == launch
        and other.path
        and other.path.name == other.header.run_id + SUFFIX
    ]
    return [path, *others] if run.pending else others
