"""A progress bar on a terminal, and a line per group in a log. Both count over all devices."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hwbench.cli.terminal import literal, remark, stderr
from hwbench.store.schema import FAILURES, PlannedCase, Record, Run


class RunProgress:
    def __init__(self) -> None:
        self._places: dict[str, str] = {}
        self._done = self._total = 0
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

    def add(self, run: Run, place: str) -> None:
        self._places[run.header.run_id] = place
        self._total += len(run.header.plan.cases)
        self._done += len(run.header.plan.cases) - len(run.pending)
        self._bar.update(self._task, total=self._total, completed=self._done)
        self._bar.start_task(self._task)
        self._bar.start()

    def close(self) -> None:
        if stderr.is_terminal and self._places:
            self._bar.stop()

    def group_started(self, run: Run, group: list[PlannedCase]) -> None:
        first = group[0]
        name = f"{self._prefix(run)}{first.benchmark} {run.header.plan.label(first)}".strip()
        if not stderr.is_terminal:
            remark(f"[{self._done}/{self._total}] {name}")
        self._bar.update(self._task, description=literal(name).plain, refresh=True)

    def refresh(self) -> None:
        self._bar.refresh()

    def stored(self, run: Run, records: list[Record]) -> None:
        cases = [record for record in records if record.kind == "case"]
        self._done += len(cases)
        self._bar.update(self._task, completed=self._done, refresh=True)
        for record in cases:
            if record.status in FAILURES:
                variant = next(c.variant for c in run.header.plan.cases if c.key == record.key)
                remark(f"{self._prefix(run)}{record.status}: {variant}: {record.reason}", "red")

    def _prefix(self, run: Run) -> str:
        return f"{self._places[run.header.run_id]}: " if len(self._places) > 1 else ""
