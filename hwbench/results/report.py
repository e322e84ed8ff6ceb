"""How a suite tells the engine what its results mean: its tables, findings, charts and answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import NamedTuple

from hwbench.results.chart import Chart
from hwbench.results.columns import Column, Table
from hwbench.results.result import DeviceResults, Result
from hwbench.results.statement import Statement
from hwbench.store.schema import CaseKey, Declaration, Plan, Record

# The names that no user's benchmark may take. Their oldest records lack `built_in`.
RESERVED = ("optimizer", "bandwidth")
# The views of the page, in `hwdash/page.py`, that show a report.
VIEWS = ("hardware", "optimizers", "gemm", "convergence", "other")
# This one begins with the device's whole answer.
ANSWERS_VIEW = "convergence"


class Rate(NamedTuple):
    """Work per second, by which devices are compared. NaN for a case that has no speed."""

    per_second: float
    unit: str


class Filter(NamedTuple):
    """A choice on the page. It keeps the results that have its value, and those that have none."""

    # Its key in the page's address.
    name: str
    label: str
    # Each result with a value. The page offers those that earlier filters leave, in this order.
    values: Iterable[tuple[Result, object]]
    # Without it the page opens on the first value.
    offers_all: bool = True


@dataclass(frozen=True, kw_only=True)
class Report:
    """What one subject's results mean. Every part is optional."""

    # Its built-in benchmarks, by their usual names. A new plan stores these declarations, and a
    # run that has none is read with them.
    benchmarks: Mapping[str, Declaration] = field(default_factory=dict)
    # The view of the page that has its tables, findings and charts.
    view: str = "hardware"

    # These apply to the results of its own benchmarks.
    # A column replaces a common one that has its header.
    columns: Sequence[Column] = ()
    # Metrics that get no column.
    hidden: Sequence[str] = ()
    # In place of the table with a row for each case. It is given the benchmark's name.
    table: Callable[[DeviceResults, str], Table] | None = None
    remarks: Callable[[Result], Iterable[str]] = lambda result: ()
    # Names a case within its group, in the notes under a table.
    variant: Callable[[Result], str] = lambda result: result.case.variant
    # The name of a piece of work for which one can ask who is fastest. Its cases do the same work.
    job: Callable[[Result], str | None] = lambda result: None
    # None stands for the usual rate.
    rate: Callable[[Result], Rate | None] = lambda result: None

    # These are given all of a device's results, or all of a run's records.
    answer: Callable[[DeviceResults], Iterable[Statement]] = lambda device: ()
    # A run prints its answer as soon as its own benchmarks, and those that it `also_reads`, have
    # ended. It must name every one that could change a word. With none, it waits for the end.
    also_reads: Sequence[str] = ()
    # What is printed then, in place of its answer.
    at_once: Callable[[DeviceResults], Iterable[Statement]] | None = None
    findings: Callable[[DeviceResults], Iterable[Statement]] | None = None
    charts: Callable[[DeviceResults], Iterable[Chart]] = lambda device: ()
    # Charts that hold every device.
    side_by_side: Callable[[Sequence[DeviceResults]], Iterable[Chart]] = lambda devices: ()
    # Tables that sum up, with which its view opens. The filters keep each whole, or not at all.
    summaries: Callable[[DeviceResults], Iterable[Table]] = lambda device: ()
    # The choices above its view.
    filters: Callable[[DeviceResults], Iterable[Filter]] = lambda device: ()
    # Further columns of the export, for figures that take several records.
    exported: Callable[[Iterable[Record]], Mapping[CaseKey, dict[str, float]]] = lambda records: {}

    @property
    def rests_on(self) -> set[str]:
        return {*self.benchmarks, *self.also_reads}

    def __post_init__(self) -> None:
        if self.view not in VIEWS:
            raise ValueError(f"the page has no view {self.view!r}, only {', '.join(VIEWS)}")
        # The page has a view only where that has a table, and an unclaimed one is in the default.
        has_panels = self.findings or self.charts is not Report.charts
        if has_panels and self.view != Report.view and not self.benchmarks:
            raise ValueError(f"a report in the view {self.view!r} must name its `benchmarks`")


_USERS, _EMPTY, _NOTHING_DECLARED = Report(view="other"), Report(), Declaration()


def all_reports() -> Sequence[Report]:
    """Import the suites' reports on first use: under `--against`, each side has its own suites."""
    reports: Sequence[Report] = import_module("hwsuites.reports").REPORTS
    return reports


@cache
def report_of(built_in: str | None) -> Report:
    if built_in is None:
        return _USERS
    return next((report for report in all_reports() if built_in in report.benchmarks), _EMPTY)


def usual_name(record: Record) -> str | None:
    """Name a record's built-in benchmark, or return None for a user's."""
    return record.built_in or (record.benchmark if record.benchmark in RESERVED else None)


def built_in_declaration(built_in: str | None) -> Declaration:
    return report_of(built_in).benchmarks.get(built_in or "", _NOTHING_DECLARED)


def declaration_in(plan: Plan, record: Record) -> Declaration:
    """Find the declaration that the run has stored, or for an older run its report's."""
    return plan.declarations.get(record.benchmark) or built_in_declaration(usual_name(record))
