"""Results as tables of text, for the terminal and the page alike."""

from collections.abc import Iterator
from dataclasses import replace

from hwbench.analysis.columns import columns_for
from hwbench.grouping import grouped
from hwbench.results.cells import Cell
from hwbench.results.columns import Heading, Row, Table
from hwbench.results.finding import Finding
from hwbench.results.report import Report, report_of
from hwbench.results.result import DeviceResults, Result
from hwbench.store.schema import FAILURES, Run

_DAY = Heading("date", "The day on which its run began, in UTC.", rank=4, numeric=False)
_ON_VAGUE_FIGURES = "~ marks a figure whose 95% interval spans more than 25%"


def device_tables(device: DeviceResults) -> list[Table]:
    """One table per benchmark. A case that was left out has no row."""
    return [table for _, table in tables_with_reports(device)]


def tables_with_reports(device: DeviceResults) -> Iterator[tuple[Report, Table]]:
    for benchmark, results in grouped(device.results, lambda r: r.record.benchmark).items():
        report = report_of(results[0].built_in)
        table = (
            report.table(device, benchmark) if report.table else _by_case(device, results, report)
        )
        table = _dated(table, device.runs[-1].header.started[:10])
        is_vague = any(cell.vague for row in table.rows for cell in row.values)
        notes = [*table.notes, *([Finding(_ON_VAGUE_FIGURES)] if is_vague else [])]
        empty = [
            column
            for index, column in enumerate(table.columns)
            if not any(row.values[index].text for row in table.rows)
        ]
        yield report, replace(table.without(*empty), notes=notes, results=results)


def _dated(table: Table, newest_day: str) -> Table:
    """A figure from before the device's newest run must not pass for a current one."""
    days = [max(result.day for result in row.results) for row in table.rows]
    if set(days) <= {newest_day}:
        return table
    if len(set(days)) == 1:
        return replace(table, notes=[Finding(f"Measured on {days[0]}."), *table.notes])
    pairs = zip(table.rows, days, strict=True)
    rows = [replace(row, values=[*row.values, Cell(day)]) for row, day in pairs]
    note = Finding(f"Measured from {min(days)} to {max(days)}.")
    return replace(table, columns=[*table.columns, _DAY], rows=rows, notes=[note, *table.notes])


def _by_case(device: DeviceResults, results: list[Result], report: Report) -> Table:
    tried = [result for result in results if result.record.status in ("ok", *FAILURES)]
    columns = columns_for(tried, report)
    rows = [
        Row([c.cell(r) for c in columns], r is group[0], [r], r.record.status in FAILURES)
        for group in grouped(tried, lambda r: (r.record.method_version, r.group)).values()
        for r in group
    ]
    benchmark, imported = results[0].record.benchmark, results[0].values["provenance"] == "imported"
    title = benchmark if imported else f"{benchmark} ({_cache_state(device, benchmark)})"
    return Table(title, columns, rows, [])


def run_facts(run: Run) -> list[str]:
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
        facts.append(f"{len(run.pending)} of {len(header.plan.cases)} cases have not run.")
    return facts


def _cache_state(device: DeviceResults, benchmark: str) -> str:
    defaults = [run.header.plan.axis_defaults.get(benchmark, {}) for run in device.runs]
    warm = any(axes.get("cache") == "warm" for axes in defaults)
    return "warm cache" if warm else "cold cache unless marked warm"
