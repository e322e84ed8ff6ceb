"""`hwbench compare` and `hwbench track`."""

import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import typer

from hwbench.cli.terminal import print_grid, remark, say, stdout
from hwbench.collecting import without_collections
from hwbench.errors import InputError, choose, quote
from hwbench.hardware.host import usable_threads
from hwbench.processes import MOST_PROCESSES
from hwbench.store.folders import StoredRuns
from hwbench.tracking.comparison import Comparison, compare
from hwbench.tracking.history import (
    ACKNOWLEDGED,
    OPEN,
    Acknowledgement,
    TrackedSeries,
    histories,
    read_acknowledgements,
    require_a_sound_history,
    write_acknowledgements,
)
from hwbench.tracking.outcome import outcome_of, outcome_of_history
from hwbench.tracking.reading import read_history
from hwbench.tracking.reports import (
    GateReport,
    ReportTable,
    comparison_report,
    history_report,
    to_json,
    to_markdown,
)

_FORMATS = ("table", "markdown", "json")
_GAP = 2


@dataclass
class Judging:
    threshold: float | None
    format: str
    fails_inconclusive: bool = False

    def __post_init__(self) -> None:
        if (threshold := self.threshold) is not None and not 0 <= threshold < math.inf:
            raise InputError(f"--threshold must be a percentage of 0 or more, not {threshold:g}")
        self.format = choose(self.format, _FORMATS, "format")


@without_collections()
def compare_runs(base: Path, new: Path, judging: Judging) -> int:
    """Return the exit status."""
    olds, news = StoredRuns([base], warns=False), StoredRuns([new], warns=False)
    # A run file is of one device, so it cannot be said to lack the others.
    comparison = compare(olds, news, judging.threshold, every_device=new.is_dir())
    comparison.is_of_one_folder |= base.samefile(new)
    newest = min(sides.new[-1].started for sides in comparison.sides if sides.new)
    news.require_the_newest(newest, if_undated=True)
    judged = {run.run_id for sides in comparison.sides for run in (*sides.base, *sides.new)}
    gaps = list(dict.fromkeys([*news.gaps(judged), *olds.gaps(judged)]))
    return print_comparison(comparison, gaps, judging)


def print_comparison(
    comparison: Comparison, gaps: list[str], judging: Judging, more: Sequence[ReportTable] = ()
) -> int:
    """Return the exit status."""
    outcome = outcome_of(comparison, strict=judging.fails_inconclusive, has_gaps=bool(gaps))
    report = comparison_report(comparison, outcome, gaps)
    report.tables.extend(more)
    print_report(report, judging.format)
    return outcome.status


@without_collections()
def track_history(path: Path, judging: Judging, ids: Sequence[str], reason: str | None) -> int:
    """Return the exit status."""
    if reason is not None and not ids:
        raise InputError("--reason explains an acknowledgement: add --acknowledge ID")
    folder = path if path.is_dir() else path.parent
    acknowledged = read_acknowledgements(folder)
    gathered, _, stored = read_history([path], usable_threads(MOST_PROCESSES), warns=False)
    found = histories(gathered, judging.threshold, acknowledged)
    if not found:
        raise InputError(
            f"{path}: none of its runs has a case and a start time, and those of `run --against` "
            "are no history. Add one of a plain `run`"
        )
    require_a_sound_history(found, stored)
    if ids:
        added = _acknowledgements_of(ids, found, reason or "")
        write_acknowledgements(folder, [*acknowledged, *added])
        remark(f"Acknowledged {len(added)} series in {folder / ACKNOWLEDGED}")
        found = [series.acknowledged_by(added) for series in found]
    outcome = outcome_of_history(found)
    print_report(history_report(found, outcome, stored.gaps(stored.shortfalls)), judging.format)
    return outcome.status


def _acknowledgements_of(
    ids: Sequence[str], found: Sequence[TrackedSeries], reason: str
) -> list[Acknowledgement]:
    def having(*standings: str) -> dict[str, TrackedSeries]:
        return {h.id: h for h in found if any(point.standing in standings for point in h.points)}

    new, known = having(*OPEN), having(*OPEN, "old", "acknowledged")
    chosen: dict[str, TrackedSeries] = {}
    for given in (part.strip().casefold() for listed in ids for part in listed.split(",")):
        if given == "all":
            chosen |= new
        elif given in known:
            chosen[given] = new.get(given, known[given])
        else:
            raise InputError(
                f"no regression has the id {quote(given)}. Give `all`, or an id that "
                f"`hwbench track` lists; the new ones are: {', '.join(list(new)[:20]) or 'none'}"
            )
    return [
        Acknowledgement(
            id, h.latest.started, reason, f"{h.metric} of {h.newest.label} on {h.case.device}"
        )
        for id, h in chosen.items()
    ]


def print_report(report: GateReport, format: str) -> None:
    """An outcome is the last line, to stay in sight. A report without one leads with its answer."""
    if not sys.stdout.isatty():
        # Whoever watches the terminal does not see this report.
        for gap in report.listed_gaps:
            warnings.warn(gap, stacklevel=1)
    if format != "table":
        text = to_json(report) if format == "json" else to_markdown(report)
        typer.echo(text.encode(errors="replace"), nl=False)
        return
    leads = not report.last_line
    closing = [(sentence, "") for sentence in report.remarks]
    closing += [(f"Incomplete: {gap}", "yellow") for gap in report.listed_gaps]
    for line in [(report.headline, "bold"), *closing] if leads else []:
        say(*line)
    for table in (table for table in report.tables if table.rows):
        if leads:
            say("")
        say(" on ".join(filter(None, [table.title, table.device])), "bold")
        _print_table(*table.without_empty_columns())
        if not leads:
            say("")
    for line in [] if leads else [*closing, (report.last_line, "bold")]:
        say(*line)


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Where a row does not fit on a line, folding its cells would tear figures and ids apart."""
    widths = [max(map(len, column)) + _GAP for column in zip(headers, *rows, strict=True)]
    if sum(widths) <= stdout.width or len(headers) == 1:
        print_grid(headers, rows)
        return
    split = headers.index("before") if "before" in headers else 1
    for row in rows:
        say("  ".join(filter(None, row[:split])))
        pairs = zip(headers[split:], row[split:], strict=True)
        say("    " + "; ".join(f"{header} {cell}" for header, cell in pairs if cell))
