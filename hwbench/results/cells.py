"""One value of a result, as a table shows it and sorts by it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from hwbench.results.numbers import ratio, significant, written
from hwbench.results.result import Result

_WIDEST_INTERVAL = 1.25


@dataclass(frozen=True, slots=True)
class Cell:
    text: str = ""
    # The number that the text stands for, before rounding and scaling. NaN if there is none.
    value: float = math.nan
    # Whether it is marked ~ for its wide interval.
    vague: bool = False

    def marked(self, before: str = "", after: str = "") -> "Cell":
        return replace(self, text=before + self.text + after)


EMPTY, BASE = Cell(), Cell("baseline", 1.0)


def metric(result: Result, name: str, format: str | Callable[[float], str]) -> Cell:
    found = result.record.metrics.get(name)
    if found is None:
        return EMPTY
    if found.value is None:
        return Cell("n/a")
    shown = written(found.value, format) if isinstance(format, str) else format(found.value)
    # An emulation's row names its provenance once, in place of a time.
    plain = found.provenance in ("measured", _in_place_of_a_time(result))
    return Cell(shown if plain else f"{shown} ({found.provenance})", found.value)


def estimate(result: Result, name: str, format: str | Callable[[float], str]) -> Cell:
    """`name` has {} where the names of its interval's ends have _low and _high."""
    cell = metric(result, name.format(""), format)
    low, high = (result.number(name.format(end)) for end in ("_low", "_high"))
    # "<1%" is vague enough without a mark.
    if high > _WIDEST_INTERVAL * low > 0 and not cell.text.startswith("<"):
        return replace(cell.marked("~"), vague=True)
    return cell


def text(result: Result, name: str) -> Cell:
    return Cell(str(result.values.get(name, "")))


def time(result: Result) -> Cell:
    if (stand_in := _in_place_of_a_time(result)) is not None:
        return Cell(stand_in)
    cell = metric(result, "median_ms", "significant")
    return cell.marked("(!) ") if result.disturbed else cell


def _in_place_of_a_time(result: Result) -> str | None:
    """None for a case that has a time."""
    if result.record.status != "ok":
        return result.record.status
    median = result.record.metrics.get("median_ms")
    if median and median.value is not None:
        return None
    return "" if result.measured else str(result.values["provenance"])


def interval(result: Result) -> Cell:
    low, median, high = (result.number(f"median{part}_ms") for part in ("_low", "", "_high"))
    if not (low > 0 and median > 0 and high > 0):
        return EMPTY
    spread = 50 * (high - low) / median
    return Cell(f"{spread:.1f}", spread)


def rate_with_spread(result: Result, name: str, unit: str) -> str:
    """For a sentence, which has no column of intervals beside it."""
    rate, spread = f"{significant(result.number(name))} {unit}", round(interval(result).value, 1)
    return f"{rate} ±{spread:.0f}%" if spread >= 5 else rate


def speedup(result: Result) -> Cell:
    if result.is_base:
        return BASE
    cell = estimate(result, "speedup{}", "times")
    flags = result.declaration.baseline_flags
    is_inflated = any(result.values.get(f"baseline_{flag}") for flag in flags)
    return cell.marked(after="*") if is_inflated else cell


def speedup_interval(result: Result) -> Cell:
    low, high = result.number("speedup_low"), result.number("speedup_high")
    if result.is_base or not (low > 0 and high > 0):
        return EMPTY
    return Cell(f"{ratio(low)}–{ratio(high)}", low)


def wall_speedup(result: Result) -> Cell:
    return EMPTY if result.is_base else metric(result, "wall_speedup", "times")


def power(result: Result, name: str) -> Cell:
    cell = metric(result, name, "significant")
    return cell.marked("?") if cell.text and result.values.get("power_reliable") is False else cell
