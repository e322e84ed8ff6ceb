"""What a table is made of, and the columns of the metrics that the engine measures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

from hwbench.results import cells
from hwbench.results.cells import Cell
from hwbench.results.result import Result
from hwbench.results.specs import ENGINE_METRICS
from hwbench.results.statement import Statement
from hwbench.store.schema import Better, MetricSpec


@dataclass(frozen=True)
class Heading:
    header: str
    meaning: str
    _: KW_ONLY
    # A narrow terminal drops the columns with the highest rank first, and never those with 0.
    rank: int = 0
    numeric: bool = True
    better: Better = "neither"


@dataclass(frozen=True)
class Column(Heading):
    cell: Callable[[Result], Cell]
    _: KW_ONLY
    # A pattern for the metrics that it shows or stands for. Any other gets a column of its own.
    covers: str = ""
    # For a report's column, the header of the column that it follows.
    after: str = "ULP"


@dataclass(frozen=True)
class Row:
    values: list[Cell]
    starts_group: bool
    # What its figures come from.
    results: Sequence[Result]
    failed: bool = False

    @property
    def cells(self) -> list[str]:
        return [cell.text for cell in self.values]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Heading]
    rows: list[Row]
    notes: list[Statement]
    # All of its benchmark's, also those that got no row.
    results: Sequence[Result] = ()

    def without(self, *columns: Heading) -> "Table":
        kept = [i for i, own in enumerate(self.columns) if all(own is not c for c in columns)]
        rows = [replace(row, values=[row.values[index] for index in kept]) for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)


def metric_column(
    specs: Mapping[str, MetricSpec],
    name: str,
    *,
    rank: int = 0,
    after: str = Column.after,
    covers: str = "",
    cell: Callable[[Result], Cell] | None = None,
) -> Column:
    """The column that a spec describes. For an estimate, `name` has {} as in `with_interval`."""
    spec = specs[name.format("")]
    read = cells.estimate if "{}" in name else cells.metric
    return Column(
        spec.heading or name.format(""),
        spec.meaning,
        cell or partial(read, name=name, format=spec.format),
        rank=rank,
        better=spec.better,
        covers=covers or name.format("(_low|_high)?"),
        after=after,
    )


CASE = Column(
    "case", "The axes, but for those at their default.", lambda r: Cell(r.label), numeric=False
)
_column = partial(metric_column, ENGINE_METRICS)
ENGINE_COLUMNS = (
    _column(
        "median_ms",
        cell=cells.time,
        covers=r"median.*_ms|rounds|(cpu_wait|throttled|host_bound)_pct",
    ),
    Column("±%", "Half the width of the median's 95% interval.", cells.interval, rank=4),
    _column("wall_ms", rank=3),
    _column("speedup{}", cell=cells.speedup),
    Column("interval", "The speed-up's 95% interval.", cells.speedup_interval, rank=9),
    _column("wall_speedup", rank=3, cell=cells.wall_speedup),
    _column("gb_per_s", rank=3),
    _column("tflop_per_s", rank=1),
    _column("ceiling{}_pct", rank=2, covers=r"ceiling.*_(pct|per_s)"),
    _column("vendor_peak_pct", rank=3),
    _column("peak_extra_bytes", rank=6),
    _column("power_w", rank=5, cell=partial(cells.power, name="power_w")),
    _column("energy_per_step_j", rank=5, cell=partial(cells.power, name="energy_per_step_j")),
    _column("sm_clock_mhz", rank=8, covers=r"(loaded_sm|sm|memory)_clock_mhz"),
    replace(
        _column("temperature_c", rank=8, covers="temperature_c|other_processes"), better="neither"
    ),
)
