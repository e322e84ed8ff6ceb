"""Print results to stdout, and everything else to stderr."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from hwbench.analysis.findings import findings, fleet_findings
from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.tables import device_tables, run_facts
from hwbench.results.cells import EMPTY
from hwbench.results.columns import CASE, Heading, Row, Table
from hwbench.results.finding import Finding
from hwbench.store.folders import command_to_finish
from hwbench.store.schema import Run

_WIDTH_IN_A_PIPE = 200
_GAP = 2
_NO_MARKUP: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}

stdout = Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE, **_NO_MARKUP)
stderr = Console(stderr=True, **_NO_MARKUP)


def literal(text: str, style: str = "") -> Text:
    """Text from a file, which must act neither as markup nor as an escape sequence."""
    return Text("".join(char if char.isprintable() else " " for char in text), style)


def say(text: str, style: str = "") -> None:
    stdout.print(literal(text, style), soft_wrap=True)


def remark(text: str, style: str = "") -> None:
    stderr.print(literal(text, style), soft_wrap=True)


def print_grid(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = _empty_table()
    for header in headers:
        grid.add_column(literal(header), overflow="fold")
    for row in rows:
        grid.add_row(*map(literal, row))
    stdout.print(grid)


def print_runs(runs: Sequence[Run], to_finish: Callable[[Run], str] = command_to_finish) -> None:
    devices = latest_by_device(runs)
    for device in devices:
        say(device.name, "bold")
        for run in device.runs:
            for fact in run_facts(run, to_finish):
                say(fact)
        for table in device_tables(device):
            _print_table(_naming_each_group_once(table))
        if found := findings(device):
            say("")
            say("Findings", "bold")
        _print_findings(found)
    if fleet := list(fleet_findings(devices)):
        say("Fleet", "bold")
        _print_findings(fleet)


def _print_findings(found: Iterable[Finding]) -> None:
    for finding in found:
        if finding.warning:
            say(f"- Warning: {finding.text}", "yellow")
        else:
            say(f"- {finding.text}")
    say("")


def _naming_each_group_once(table: Table) -> Table:
    if CASE not in table.columns[:1]:
        return table
    rows = [r if r.starts_group else replace(r, values=[EMPTY, *r.values[1:]]) for r in table.rows]
    return replace(table, rows=rows)


def _print_table(table: Table) -> None:
    say("")
    say(table.title, "bold")
    shown, dropped = _narrowed(table)
    if any(column.rank == 1 for column in dropped) and CASE in table.columns:
        # To make room for the main figures, the case column becomes a heading above each group.
        shown, dropped = _narrowed(table.without(CASE))
        starts = [index for index, row in enumerate(table.rows) if row.starts_group]
        for start, stop in pairwise([*starts, len(table.rows)]):
            say(table.rows[start].cells[table.columns.index(CASE)], "underline")
            _print_rows(shown, shown.rows[start:stop], with_header=start == 0)
    elif table.rows:
        _print_rows(shown, shown.rows, with_header=True)
    for note in table.notes:
        say(note)
    if dropped:
        say(f"On the page and in wider terminals: {', '.join(c.header for c in dropped)}", "dim")


def _narrowed(table: Table) -> tuple[Table, list[Heading]]:
    """As many columns as fit, and the others, the most important first."""
    dropped: list[Heading] = []
    while sum(_widths(table)) + _GAP * (len(table.columns) - 1) > stdout.width:
        worst = max(table.columns, key=lambda column: column.rank)
        if not worst.rank:
            break
        dropped.insert(0, worst)
        table = table.without(worst)
    return table, dropped


def _print_rows(table: Table, rows: Sequence[Row], *, with_header: bool) -> None:
    grid = _empty_table()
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


def _empty_table() -> RichTable:
    return RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)


def _widths(table: Table) -> list[int]:
    lines = [[column.header for column in table.columns], *(row.cells for row in table.rows)]
    return [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
