"""Results as tables of text, for the terminal and the page alike."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from hwbench.analysis.columns import columns_for
from hwbench.analysis.notes import notes_on
from hwbench.grouping import grouped
from hwbench.results.columns import Row, Table
from hwbench.results.result import DeviceResults, Result
from hwbench.results.topic import Topic
from hwbench.store.schema import FAILURES, Run
from hwbench.topics import topic_of

_ON_VAGUE_FIGURES = "~ marks a figure whose 95% interval spans more than 25%"


def device_tables(device: DeviceResults) -> list[Table]:
    """One table per benchmark. A case that was left out gets a note in place of a row."""
    return [table for _, table in tables_with_topics(device)]


def tables_with_topics(device: DeviceResults) -> Iterator[tuple[Topic, Table]]:
    for benchmark, results in grouped(device.results, lambda r: r.record.benchmark).items():
        topic = topic_of(results[0].built_in)
        table = topic.table(device, benchmark) if topic.table else _by_case(device, results, topic)
        is_vague = any(cell.vague for row in table.rows for cell in row.values)
        notes = [*table.notes, *([_ON_VAGUE_FIGURES] if is_vague else []), *notes_on(results)]
        empty = [
            column
            for index, column in enumerate(table.columns)
            if not any(row.values[index].text for row in table.rows)
        ]
        yield topic, replace(table.without(*empty), notes=notes)


def _by_case(device: DeviceResults, results: list[Result], topic: Topic) -> Table:
    tried = [result for result in results if result.record.status in ("ok", *FAILURES)]
    columns = columns_for(tried, topic)
    rows = [
        Row([c.cell(r) for c in columns], r is group[0], [r], r.record.status in FAILURES)
        for group in grouped(tried, lambda r: (r.record.method_version, r.group)).values()
        for r in group
    ]
    benchmark, imported = results[0].record.benchmark, results[0].values["provenance"] == "imported"
    title = benchmark if imported else f"{benchmark} ({_cache_state(device, benchmark)})"
    return Table(title, columns, rows, [])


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


def _cache_state(device: DeviceResults, benchmark: str) -> str:
    defaults = [run.header.plan.axis_defaults.get(benchmark, {}) for run in device.runs]
    warm = any(axes.get("cache") == "warm" for axes in defaults)
    return "warm cache" if warm else "cold cache unless marked warm"
