"""The times of any benchmark as a figure needs them: along its size, with a line for the rest."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd

from hwbench.grouping import grouped
from hwbench.results.report import usual_name
from hwbench.results.result import DeviceResults
from hwbench.store.schema import Axes, AxisValue, Record, Run

Frames = dict[str, pd.DataFrame]

_TIMES = {"ms": "median_ms", "low": "median_low_ms", "high": "median_high_ms"}
_FACTOR = re.compile(r"(\d{1,30}(?:\.\d+)?) ?([kmg]?)(i?)b?")
_BETWEEN_FACTORS = re.compile(r"\s*[x×*,]\s*")
# Sizes are spaced evenly if two would be this close, as a share of the mean gap, on a log scale.
_CROWDED = 0.4
# Imported cases have this one axis.
_PARAM = "param"


class Point(NamedTuple):
    """A timed case."""

    run: Run
    record: Record
    # What its row of the frame holds beside its place and its labels.
    columns: Mapping[str, Any]


def times_of(record: Record | None) -> dict[str, float]:
    """Read a case's median and the ends of its interval. Each is NaN if the case has none."""
    metrics = record.metrics if record and record.status == "ok" else {}
    found = {end: metrics[name].value for end, name in _TIMES.items() if name in metrics}
    finite = {end: ms for end, ms in found.items() if ms is not None and 0 <= ms < math.inf}
    return dict.fromkeys(_TIMES, math.nan) | finite


def is_timed(record: Record | None) -> bool:
    return not math.isnan(times_of(record)["ms"])


def time_frames(devices: Sequence[DeviceResults], drawn: Collection[str] = ()) -> Frames:
    """Make the frame `time` of users' and imported benchmarks.

    A benchmark is left out if all its results are from the runs with the ids `drawn`.
    """
    rows: list[dict[str, Any]] = []
    for device in devices:
        runs = {run.header.run_id: run for run in device.runs}
        points = [
            Point(runs[r.values["run_id"]], r.record, times_of(r.record))
            for r in device.results
            if not r.built_in and is_timed(r.record)
        ]
        for name, own in by_figure(points).items():
            if any(point.run.header.run_id not in drawn for point in own):
                rows += rows_of(device.name, name, own)
    return {"time": pd.DataFrame(rows)} if rows else {}


def by_figure(points: Sequence[Point]) -> dict[str, list[Point]]:
    """Give each benchmark a figure. Imported tests of one case share that of their program."""
    benchmarks = grouped(points, lambda point: point.record.benchmark)

    def name(point: Point) -> str:
        header, benchmark = point.run.header, point.record.benchmark
        is_alone = header.is_imported and len(benchmarks[benchmark]) == 1
        return header.plan.suite if is_alone else benchmark

    return grouped(points, name)


def rows_of(device: str, name: str, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
    """Place and label the cases of one figure. Without a size, each is a line of its own."""
    first = points[0]
    every = _axes_of([point.record for point in points], name)
    names = dict.fromkeys(axis for axes in every for axis in axes)
    values = {axis: list(dict.fromkeys(axes.get(axis) for axes in every)) for axis in names}
    varying = [axis for axis, own in values.items() if len(own) > 1]
    is_sweep = not usual_name(first.record) and "benchmark" not in names
    size, places = _size_axis({axis: values[axis] for axis in varying if is_sweep})
    defaults = first.run.header.plan.axis_defaults.get(first.record.benchmark, {})
    plain = {*varying} - defaults.keys()

    def label(axes: Axes, shown: Collection[str]) -> str:
        return " ".join(
            value if isinstance(value, str) and axis in plain else f"{axis}={value}"
            for axis, value in axes.items()
            if axis in shown and (axis in varying or value != defaults.get(axis))
        )

    # The only case of a figure has all its axes beside it.
    others = {*(varying or names)} - {size}
    for point, axes in zip(points, every, strict=True):
        yield {
            "device": device,
            "benchmark": name,
            "fixed": label(axes, names.keys() - others - {size}),
            "line": (label(axes, others) or name) + (" (peer)" if point.record.peer else ""),
            "axis": size,
            "tick": str(axes.get(size, "")),
            "place": places.get(axes.get(size), math.nan),
            "disturbed": point.record.disturbed,
            **point.columns,
        }


def _axes_of(records: Sequence[Record], name: str) -> list[Axes]:
    """Take an imported case's parameters as its axes, if they tell the cases apart."""
    if any(record.benchmark != name for record in records):
        return [{"benchmark": record.benchmark, **record.axes} for record in records]
    split = list(map(_with_parameters, records))
    are_apart = len({frozenset(axes.items()) for axes in split}) == len(records)
    return split if are_apart else [record.axes for record in records]


def _with_parameters(record: Record) -> Axes:
    axes, prefix = dict(record.axes), f"{_PARAM}_"
    if record.provenance != "imported" or _PARAM not in axes:
        return axes
    # Google Benchmark has them only in the name, as in 1024/threads:8.
    parts = (part.rpartition(":") for part in str(axes.pop(_PARAM)).split("/"))
    spelt: Axes = {
        own or f"argument {number}": int(value) if _is_whole(value) else value
        for number, (own, _, value) in enumerate(parts, 1)
    }
    stored = {k.removeprefix(prefix): v for k, v in record.details.items() if k.startswith(prefix)}
    return (stored or spelt) | axes


def _is_whole(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,30}", text))


def _size_axis(
    values: Mapping[str, Sequence[AxisValue | None]],
) -> tuple[str, dict[AxisValue | None, float]]:
    """Choose the axis with the most sizes, then the widest, and give each of its values a place."""
    every = {axis: {value: _size_of(value) for value in own} for axis, own in values.items()}
    logs = {
        axis: {value: math.log2(size) for value, size in sizes.items()}
        for axis, sizes in every.items()
        if all(0 < size < math.inf for size in sizes.values())
    }
    if not logs:
        return "", {}
    axis = max(logs, key=lambda a: (len(logs[a]), max(logs[a].values()) - min(logs[a].values())))
    places = logs[axis]
    ordered = sorted(places, key=places.__getitem__)
    gaps = [places[larger] - places[smaller] for smaller, larger in pairwise(ordered)]
    if min(gaps) <= _CROWDED * sum(gaps) / len(gaps):
        places = {value: float(rank) for rank, value in enumerate(ordered)}
    return axis, places


def _size_of(value: AxisValue | None) -> float:
    """Read a number, or text such as 4096x1024, (8, 512) or 64KiB. Anything else is NaN."""
    if not isinstance(value, str):
        return math.nan if value is None or isinstance(value, bool) else value
    size = 1.0
    for part in _BETWEEN_FACTORS.split(value.lower().strip("()[], ")):
        if not (factor := _FACTOR.fullmatch(part)):
            return math.nan
        number, prefix, binary = factor.groups()
        size *= float(number) * (1024 if binary else 1000) ** ["", "k", "m", "g"].index(prefix)
    return size
