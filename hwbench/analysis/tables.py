"""Results as tables of text, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hwbench.analysis import columns
from hwbench.analysis.columns import Column, Heading
from hwbench.analysis.latest import DeviceResults, Result
from hwbench.analysis.notes import notes_on
from hwbench.analysis.training.table import HEADINGS, training_notes, training_rows
from hwbench.grouping import grouped
from hwbench.store.schema import FAILURES, Run


@dataclass(frozen=True)
class Row:
    cells: list[str]
    starts_group: bool
    # What its figures come from.
    results: Sequence[Result]
    failed: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Heading]
    rows: list[Row]
    notes: list[str]
    # Its usual name, if it is one of hwbench's own benchmarks.
    built_in: str | None

    def without(self, column: Heading) -> "Table":
        kept = [index for index, other in enumerate(self.columns) if other is not column]
        rows = [replace(row, cells=[row.cells[index] for index in kept]) for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)


def device_tables(device: DeviceResults) -> list[Table]:
    """One table per benchmark. A case that was left out gets a note in place of a row."""
    tables = []
    for benchmark, results in grouped(device.results, lambda r: r.record.benchmark).items():
        if results[0].built_in == "convergence":
            tables.append(_training_table(device, results))
            continue
        tried = [r for r in results if r.record.status in ("ok", *FAILURES)]
        every = [*columns.naming_columns(tried), *columns.value_columns(tried)]
        shown = _in_use(every, tried)
        rows = [
            Row(_cells(shown, result, first), first, [result], result.record.status in FAILURES)
            for result, first in _with_group_starts(tried)
        ]
        imported = results[0].values["provenance"] == "imported"
        title = benchmark if imported else f"{benchmark} ({_cache_state(device, benchmark)})"
        tables.append(Table(title, shown, rows, notes_on(results), results[0].built_in))
    return tables


def _training_table(device: DeviceResults, results: list[Result]) -> Table:
    rows = [Row(*row) for row in training_rows(device)]
    notes = [*training_notes(device), *notes_on(results, marks_intervals=False)]
    title = f"{results[0].record.benchmark} (seeds taken together)"
    table = Table(title, HEADINGS, rows, notes, "convergence")
    for index, heading in enumerate(HEADINGS):
        if not any(row.cells[index] for row in rows):
            table = table.without(heading)
    return table


def run_facts(run: Run, to_finish: Callable[[Run], str]) -> list[str]:
    header = run.header
    facts = [f"Run {header.run_id}: {' '.join(header.command)}"]
    software = [f"{name} {version}" for name, version in header.packages.items()]
    if header.commit:
        software.append(f"commit {header.commit.name()}")
    facts.append(", ".join(software))
    if run.noise:
        values = [run.noise.metrics.get(f"speedup{part}") for part in ("", "_low", "_high")]
        if len(found := [metric.value for metric in values if metric and metric.value]) == 3:
            facts.append(
                "Noise floor: one case against itself read {:.2f}x ({:.2f}–{:.2f})".format(*found)
            )
    if run.pending:
        facts.append(
            f"{len(run.pending)} of {len(header.plan.cases)} cases have not run. "
            f"To go on: {to_finish(run)}"
        )
    return facts


def _in_use(candidates: Sequence[Column], results: list[Result]) -> list[Column]:
    return [column for column in candidates if any(map(column.cell, results))]


def _with_group_starts(results: list[Result]) -> list[tuple[Result, bool]]:
    groups = grouped(results, lambda result: (result.record.method_version, result.group))
    return [(result, result is group[0]) for group in groups.values() for result in group]


def _cells(shown: Sequence[Column], result: Result, starts_group: bool) -> list[str]:
    repeats = () if starts_group else (columns.CASE,)
    return ["" if column in repeats else column.cell(result) for column in shown]


def _cache_state(device: DeviceResults, benchmark: str) -> str:
    defaults = [run.header.plan.axis_defaults.get(benchmark, {}) for run in device.runs]
    warm = any(axes.get("cache") == "warm" for axes in defaults)
    return "warm cache" if warm else "cold cache unless marked warm"
