"""Runs as one row per case: in a DataFrame, or as CSV or JSON text."""

import csv
import io
import json
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from hwbench.collecting import without_collections
from hwbench.results.report import all_reports
from hwbench.store.folders import StoredRuns, StrPath, fullness
from hwbench.store.runfile import spell_floats
from hwbench.store.schema import LEADING_COLUMNS, Record, Run

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


if TYPE_CHECKING:
    import pandas as pd

# The columns that follow the leading ones, in their order.
_KINDS = ("axes", "metrics", "details")

# Column names, and rows that lack a key where nothing was measured.
Rows = tuple[list[str], list[dict[str, Any]]]


class _Part(NamedTuple):
    """One run's rows, without the samples that make up most of it."""

    when: tuple[str, str]
    fullness: tuple[int, int]
    names: dict[str, list[str]]
    rows: list[dict[str, Any]]


def load(paths: StrPath | Iterable[StrPath]) -> "pd.DataFrame":
    """Read run files, or folders of them, into a DataFrame with one row per case.

    The columns are `run_id, device, benchmark, status, reason, provenance`, then one per axis,
    metric and detail. A file that cannot be read raises a ValueError that says why.
    """
    import pandas as pd

    columns, rows = rows_at([paths] if isinstance(paths, str | os.PathLike) else paths)
    return pd.DataFrame(rows, columns=columns)


@without_collections()
def rows_at(paths: Iterable[StrPath]) -> Rows:
    """Read the rows, oldest first, and warn of each file that is left out or cut short."""
    stored, parts = StoredRuns(paths), dict[str, _Part]()
    for run in stored:
        known = parts.get(run.header.run_id)
        if known is None or known.fullness <= fullness(run):
            parts[run.header.run_id] = _part_of(run)
    for shortfall in stored.shortfalls.values():
        warnings.warn(shortfall, stacklevel=4)

    ordered = sorted(parts.values(), key=lambda part: part.when)
    rows = [row for part in ordered for row in part.rows]
    named = (name for kind in _KINDS for part in ordered for name in part.names[kind])
    return list(dict.fromkeys([*LEADING_COLUMNS, *named, *(n for row in rows for n in row)])), rows


def _part_of(run: Run) -> _Part:
    records = run.in_plan_order()
    names = {
        kind: list(dict.fromkeys(name for record in records for name in getattr(record, kind)))
        for kind in _KINDS
    }
    rows = {record.key: to_row(run, record) for record in records}
    for report in all_reports():
        for key, columns in report.exported(records).items():
            rows[key] |= columns
    return _Part(run.when, fullness(run), names, [*rows.values()])


def to_row(run: Run, record: Record) -> dict[str, Any]:
    return {
        **record.details,
        **{name: metric.value for name, metric in record.metrics.items()},
        **record.axes,
        "run_id": run.header.run_id,
        "device": run.header.device.device_class,
        "benchmark": record.benchmark,
        "status": record.status,
        "reason": record.reason,
        "provenance": record.provenance,
    }


def to_json(table: Rows) -> str:
    columns, rows = table
    cases = [{column: spell_floats(row.get(column)) for column in columns} for row in rows]
    return json.dumps(cases, allow_nan=False, indent=1) + "\n"


def to_csv(table: Rows) -> str:
    columns, rows = table
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    writer.writerows(
        [spell_floats(_as_text(row.get(column))) for column in columns] for row in rows
    )
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """Quote text that looks like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


EXPORTERS = {"csv": to_csv, "json": to_json}
