"""The columns of a results table: what each means, and how its values are written."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hwbench.analysis.latest import Result

_WIDEST_INTERVAL = 1.25
# Metrics that have a column below, or that only explain one.
_COVERED = re.compile(
    r"median.*_ms|rounds|wall_ms|(wall_)?speedup.*|(ceiling_)?gb_per_s|tflop_per_s|params(_per_s)?"
    r"|(ceiling.*|cpu_wait|throttled|host_bound)_pct|state_bytes_per_param|peak_extra_bytes"
    r"|rel_error|max_error_ulp"
)


@dataclass(frozen=True)
class Column:
    header: str
    meaning: str
    cell: Callable[[Result], str]
    numeric: bool = True
    # A narrow terminal drops the columns with the highest rank first, and never those with 0.
    rank: int = 0


def significant(value: float) -> str:
    """Three significant digits, or all the whole ones, without an exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{significant(count / factor)} {unit}"
    return f"{count:.0f} B"


def _metric(name: str, write: Callable[[float], str]) -> Callable[[Result], str]:
    def cell(result: Result) -> str:
        metric = result.record.metrics.get(name)
        if metric is None or metric.value is None:
            return ""
        source = "" if metric.provenance == "measured" else f" ({metric.provenance})"
        return write(metric.value) + source

    return cell


def _time(result: Result) -> str:
    if result.record.status != "ok":
        return result.record.status
    return "(!) " * result.disturbed + _metric("median_ms", significant)(result)


def _interval(result: Result) -> str:
    low, median, high = (result.values.get(f"median{part}_ms") for part in ("_low", "", "_high"))
    return f"{50 * (high - low) / median:.1f}" if low and median and high else ""


def _speedup(result: Result) -> str:
    if _is_base(result):
        return "base"
    return _if_vague(result, "speedup{}") + _metric("speedup", "{:.2f}x".format)(result)


def _ceiling(result: Result) -> str:
    text = _metric("ceiling_pct", _percent)(result)
    return text if text.startswith("<") else _if_vague(result, "ceiling{}_pct") + text


def _if_vague(result: Result, name: str) -> str:
    low, high = (result.values.get(name.format(part)) for part in ("_low", "_high"))
    return "~" if low and high and high > _WIDEST_INTERVAL * low else ""


def _speedup_interval(result: Result) -> str:
    low, high = result.values.get("speedup_low"), result.values.get("speedup_high")
    return f"{low:.2f}–{high:.2f}" if low and high and not _is_base(result) else ""


def _wall_speedup(result: Result) -> str:
    return "" if _is_base(result) else _metric("wall_speedup", "{:.2f}x".format)(result)


def _is_base(result: Result) -> bool:
    return bool(result.values.get("baseline") == result.impl)


def other_metrics(results: Iterable[Result]) -> list[Column]:
    """Columns for what a benchmark declared itself."""
    metrics = {name: m for result in results for name, m in result.record.metrics.items()}
    return [
        Column(
            name,
            f"Unit: {m.unit or 'none'}. Better: {m.better}.",
            _metric(name, "{:.4g}".format),
            rank=4,
        )
        for name, m in metrics.items()
        if not _COVERED.fullmatch(name)
    ]


def _percent(value: float) -> str:
    return f"{value:.0f}%" if value >= 1 or value == 0 else "<1%"


CASE = Column("case", "The axes, but for those at their default.", lambda r: r.label, False)
STATE = Column("state", "The dtype of the optimizer's moments.", lambda r: r.state_dtype, False)
IMPL = Column("impl", "The implementation.", lambda r: r.impl, False)
TIME = Column("ms", "Median time of one call; device time on a GPU. Lower is better.", _time)
RATE = Column(
    "GB/s",
    "The fewest bytes that the work needs, over the time. Higher is better.",
    _metric("gb_per_s", significant),
    rank=2,
)
CEILING = Column(
    "ceiling",
    "Median of the per-round ratios to the best bandwidth probe. ~ is as for the speed-up.",
    _ceiling,
    rank=1,
)
SPEEDUP = Column(
    "speed-up",
    "Median of the per-round ratios to the row marked base, which has the same state dtype. "
    "~ marks one whose interval spans more than 25%.",
    _speedup,
)

COLUMNS = (
    CASE,
    STATE,
    IMPL,
    TIME,
    Column("±%", "Half the width of the median's 95% interval.", _interval, rank=3),
    Column(
        "wall ms", "Host time, to the end of the work.", _metric("wall_ms", significant), rank=2
    ),
    SPEEDUP,
    Column("interval", "The speed-up's 95% interval.", _speedup_interval, rank=8),
    Column("wall speed-up", "The same ratio in wall time.", _wall_speedup, rank=2),
    RATE,
    CEILING,
    Column("TFLOP/s", "Higher is better.", _metric("tflop_per_s", significant), rank=1),
    Column(
        "Gparam/s",
        "Billions of parameters updated per second.",
        _metric("params_per_s", lambda value: significant(value / 1e9)),
        rank=7,
    ),
    Column(
        "state B",
        "Bytes of optimizer state per parameter.",
        _metric("state_bytes_per_param", "{:.1f}".format),
        rank=6,
    ),
    Column(
        "extra",
        "Peak memory that one call allocates.",
        _metric("peak_extra_bytes", size),
        rank=5,
    ),
    Column(
        "error",
        "Error of the update against float64, relative to the update's norm. Lower is better.",
        _metric("rel_error", "{:.1e}".format),
        rank=4,
    ),
)
