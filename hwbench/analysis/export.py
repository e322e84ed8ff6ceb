"""Runs as CSV or JSON text."""

import csv
import io
import json
from typing import Any

from hwbench.analysis.frame import Rows
from hwbench.store.codec import spell_floats

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
    """A spreadsheet would run text that looks like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


EXPORTERS = {"csv": to_csv, "json": to_json}
