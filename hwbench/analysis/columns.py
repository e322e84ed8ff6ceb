"""Choose the columns of a benchmark's table."""

import re
from collections.abc import Iterable, Iterator, Sequence

from hwbench.results import cells, common
from hwbench.results.cells import Cell
from hwbench.results.columns import CASE, ENGINE_COLUMNS, Column
from hwbench.results.report import Report
from hwbench.results.result import Result
from hwbench.store.schema import MetricSpec

_UNDECLARED = MetricSpec("", "neither")


def columns_for(results: Sequence[Result], report: Report) -> list[Column]:
    """What names a case, the known columns, and then one for each metric that those leave out."""
    # A user may mean something else by a name that we know, and says so by describing it.
    described = {
        name
        for result in results
        if not result.built_in
        for name, spec in result.declaration.metrics.items()
        if spec.heading or spec.meaning or spec.format
    }
    shared = [c for c in common.COLUMNS if not any(re.fullmatch(c.covers, n) for n in described)]
    known = _with_columns(_with_columns(ENGINE_COLUMNS, shared), report.columns)
    covered = re.compile("|".join(filter(None, [*(c.covers for c in known), *report.hidden])))
    names = dict.fromkeys(name for result in results for name in result.record.metrics)
    further = (name for name in names if name in described or not covered.fullmatch(name))
    axes = dict.fromkeys(axis for result in results for axis in result.case.compared)
    return [
        CASE,
        *common.AXES_WITH_A_COLUMN.values(),
        *map(_axis_column, axes),
        *(column for column in known if column.covers not in report.hidden),
        *(column for name in further for column in _declared_columns(name, results)),
    ]


def _with_columns(base: Iterable[Column], added: Sequence[Column]) -> list[Column]:
    columns = [column for column in base if all(column.header != own.header for own in added)]
    for column in reversed(added):
        columns.insert([other.header for other in columns].index(column.after) + 1, column)
    return columns


def _axis_column(axis: str) -> Column:
    def cell(result: Result) -> Cell:
        return Cell(str(result.record.axes.get(axis, "")))

    return Column(axis, common.AXIS_MEANINGS.get(axis, ""), cell, numeric=False)


def _declared_columns(name: str, results: Sequence[Result]) -> Iterator[Column]:
    """One for each heading that the runs gave the metric, because a heading may name a unit."""

    def spec_of(result: Result) -> MetricSpec:
        return result.declaration.metrics.get(name, _UNDECLARED)

    examples = {spec_of(r).heading: r for r in results if name in r.record.metrics}
    for heading, example in examples.items():

        def cell(result: Result, heading: str = heading) -> Cell:
            spec = spec_of(result)
            return cells.metric(result, name, spec.format) if spec.heading == heading else Cell()

        metric = example.record.metrics[name]
        unit = f" Unit: {metric.unit}." if metric.unit else ""
        meaning = (spec_of(example).meaning + unit).lstrip()
        yield Column(heading or name, meaning, cell, rank=5, better=metric.better)
