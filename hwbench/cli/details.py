"""Print tables and findings as wide as the terminal allows, during a run or after it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from rich.cells import cell_len
from rich.console import JustifyMethod

from hwbench.analysis.answer import findings
from hwbench.analysis.fleet import fleet_findings
from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.rankings import MAIN_JOBS, device_rankings
from hwbench.analysis.tables import device_tables, notes_on, run_facts
from hwbench.cli.terminal import empty_table, literal, paragraph, say, stdout
from hwbench.grouping import grouped
from hwbench.results.columns import CASE, EMPTY, Heading, Row, Table
from hwbench.results.ranking import Ranking
from hwbench.results.result import DeviceResults
from hwbench.results.statement import Statement, age_of
from hwbench.store.schema import Run

_GAP = 2


def print_details(
    devices: Sequence[DeviceResults], to_finish: Callable[[Run], str], *, whole: bool = True
) -> None:
    """Print each device's tables. Findings speak of a `whole` device, and not of a selection."""
    explained: set[tuple[str, str]] = set()
    for device in devices:
        say("")
        paragraph(device.name, "bold underline")
        for run in device.runs:
            for fact in run_facts(run):
                paragraph(fact)
            if run.pending:
                say(f"To go on: {to_finish(run)}")
        for table in device_tables(device):
            # A column is explained under the first table that has it.
            legend = [(c.header, c.meaning) for c in print_table(table) if c.meaning]
            for header, meaning in (entry for entry in legend if entry not in explained):
                paragraph(f"{header}: {meaning}", "dim")
            explained.update(legend)
        if found := findings(device) if whole else []:
            say("")
            say("Findings", "bold")
        _print_findings(found)
    jobs = grouped(device_rankings(devices) if whole else [], lambda ranking: ranking.job)
    if firsts := [first for first, *_ in jobs.values() if first.subject == MAIN_JOBS]:
        say("Which device is faster", "bold")
        _print_findings(map(_in_words, firsts))
    if whole and (fleet := list(fleet_findings(devices))):
        say("Fleet", "bold")
        _print_findings(fleet)


def _in_words(ranking: Ranking) -> Statement:
    job = ", ".join(filter(None, (ranking.job, ranking.kernel)))
    text = " ".join([f"{job}: {ranking.headline}", *(note.text for note in ranking.notes)])
    return Statement(text + age_of([entry.result for entry in ranking.entries]))


def _print_findings(found: Iterable[Statement]) -> None:
    for finding in found:
        if finding.warning:
            paragraph(f"- Warning: {finding.text}", "yellow")
        else:
            paragraph(f"- {finding.text}")
    say("")


def print_table(table: Table) -> list[Heading]:
    """Return the columns that there was room for."""
    if CASE in table.columns[:1]:
        # Each group is named once.
        rows = [
            r if r.starts_group else replace(r, values=[EMPTY, *r.values[1:]]) for r in table.rows
        ]
        table = replace(table, rows=rows)
    say("")
    say(table.title, "bold")
    shown, dropped = _narrowed(table)
    if any(column.rank == 1 for column in dropped) and CASE in table.columns:
        # To make room for the main figures, the case column becomes a heading above each group.
        shown, dropped = _narrowed(table.without(CASE))
        starts = [index for index, row in enumerate(table.rows) if row.starts_group]
        for start, stop in pairwise([*starts, len(table.rows)]):
            paragraph(table.rows[start].cells[table.columns.index(CASE)], "underline")
            _print_rows(shown, shown.rows[start:stop], with_header=start == 0)
    elif table.rows:
        _print_rows(shown, shown.rows, with_header=True)
    for note in [*(note.text for note in table.notes), *notes_on(table.results)]:
        paragraph(note)
    if dropped:
        paragraph(
            f"On the page and in wider terminals: {', '.join(c.header for c in dropped)}", "dim"
        )
    return list(shown.columns) if table.rows else []


def _narrowed(table: Table) -> tuple[Table, list[Heading]]:
    """Keep as many columns as fit, and list the others, the most important first."""
    dropped: list[Heading] = []
    while sum(_widths(table)) + _GAP * (len(table.columns) - 1) > stdout.width:
        worst = max(table.columns, key=lambda column: column.rank)
        if not worst.rank:
            break
        dropped.insert(0, worst)
        table = table.without(worst)
    return table, dropped


def _print_rows(table: Table, rows: Sequence[Row], *, with_header: bool) -> None:
    grid = empty_table()
    grid.show_header = with_header
    for column, width in zip(table.columns, _widths(table), strict=True):
        justify: JustifyMethod = "right" if column.numeric else "left"
        # Equal widths line the groups up. A whole table may fold its cells instead.
        least = width if len(rows) < len(table.rows) else None
        grid.add_column(literal(column.header), justify=justify, overflow="fold", min_width=least)
    for row in rows:
        style = "red" if row.failed else "bold" if row.starts_group else None
        grid.add_row(*map(literal, row.cells), style=style)
    stdout.print(grid)


def _widths(table: Table) -> list[int]:
    lines = [[column.header for column in table.columns], *(row.cells for row in table.rows)]
    return [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]


def print_stage(run: Run, benchmark: str) -> None:
    """Print the table of a benchmark that has ended."""
    (device,) = latest_by_device([run])
    stage = (result for result in device.results if result.record.benchmark == benchmark)
    device = replace(device, results=[r for r in stage if r.record.status != "unsupported"])
    paragraph(device.name, "bold underline")
    for table in device_tables(device):
        print_table(table)
        say("")
