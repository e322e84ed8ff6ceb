"""The terminal's tables, in a form whose rows can be sorted and filtered."""

import math
from dataclasses import asdict
from typing import Any

from hwbench.analysis.tables import tables_with_reports
from hwbench.results.cells import Cell
from hwbench.results.columns import Heading, Row
from hwbench.results.result import DeviceResults, ids_of


def sortable_tables(device: DeviceResults) -> list[dict[str, Any]]:
    return [
        {
            "title": table.title,
            "view": report.view,
            "columns": list(map(_column, table.columns)),
            "rows": list(map(_row, table.rows)),
            "notes": list(map(asdict, table.notes)),
            "results": ids_of(table.results),
        }
        for report, table in tables_with_reports(device)
    ]


def _column(heading: Heading) -> dict[str, Any]:
    return {
        "header": heading.header,
        "meaning": heading.meaning,
        "numeric": heading.numeric,
        "better": heading.better,
    }


def _row(row: Row) -> dict[str, Any]:
    return {"cells": row.cells, "keys": list(map(_key, row.values)), "results": ids_of(row.results)}


def _key(cell: Cell) -> float | None:
    """Six digits are enough to sort by, and keep the page small."""
    return float(f"{cell.value:.6g}") if math.isfinite(cell.value) else None
