"""The figures of any benchmark's times: by size or by case, alone or as before and after."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from hwdash.looks import REGRESSION_COLOUR, SHAPES, SHAPES_IN_TURN, device_colour
from hwdash.style import GUIDE, add_legend, fitted, legend_label, plain_log_ticks, warning

_LINES_BY_SIZE, _LINES_BY_CASE = 6, 40
_UNITS = (("s", 1e3), ("ms", 1.0), ("µs", 1e-3), ("ns", 1e-6))
_TIMES = ["ms", "low", "high", "base_ms", "base_low", "base_high"]
_MOST_TICKS, _LONGEST_NAME = 16, 80
# Times that lie within this factor of one another get a linear axis from 0.
_LINEAR_WITHIN = 5
_ALWAYS_SHOWN_PCT = 50
_GREY = "#777777"
_BEFORE: dict[str, Any] = {"mfc": "white", "linestyle": ":"}
_RING: dict[str, Any] = {"marker": "o", "ms": 11, "mfc": "none", "mec": REGRESSION_COLOUR, "ls": ""}
# Gives a page its title, and the lines below that.
_Heading = Callable[[pd.DataFrame], tuple[str, str]]


def time_figures(kind: str, data: pd.DataFrame, *, briefly: bool) -> Iterator[tuple[str, Figure]]:
    """Draw each benchmark on each device. `briefly` draws only the first page of each."""
    for (benchmark, _), rows in data.groupby(["benchmark", "device"], sort=False):
        most, draw = (
            (_LINES_BY_SIZE, _by_size) if rows["axis"].iloc[0] else (_LINES_BY_CASE, _by_case)
        )
        if "percent" in rows and rows["line"].nunique() > most:
            rows = rows.sort_values(["regression", "percent"], ascending=False, ignore_index=True)
        pages = [page for _, page in rows.groupby(rows["line"].factorize()[0] // most)]
        for page in pages[: 1 if briefly else None]:
            name = f"{kind}-{benchmark[-_LONGEST_NAME:]}"
            yield name, draw(page, partial(_heading, rows, briefly))


def _by_size(rows: pd.DataFrame, heading: _Heading) -> Figure:
    is_change, (rows, unit) = "percent" in rows, _in_a_unit(rows)
    lines = rows.groupby("line", sort=False)
    labels = [fitted(line, 36, 2) for line, _ in lines]
    heights = [3.4, 2.2] if is_change else [3.8]
    figure = _figure(*heading(rows), 7.5, sum(heights) + sum(map(len, labels)) / 250)
    panels = figure.subplots(len(heights), 1, sharex=True, squeeze=False, height_ratios=heights)
    times, last = panels[0, 0], panels[-1, 0]
    sizes = rows.drop_duplicates("place").sort_values("place")
    span = sizes["place"].max() - sizes["place"].min() or 1
    # Changes at one size stand side by side, so that their intervals do not hide one another.
    step = min(span / 60, span / len(sizes) / (len(lines) + 1))
    for index, (line, own) in enumerate(lines):
        own = own.sort_values("place")
        colour, marker = device_colour(index), SHAPES[SHAPES_IN_TURN[index]].matplotlib
        look = {"color": colour, "marker": marker, "ms": 4.5, "lw": 1.2}
        if is_change:
            times.plot(own["place"], own["base_ms"], **look | _BEFORE)
            times.vlines(own["place"], own["base_low"], own["base_high"], color=colour, alpha=0.5)
            places = own["place"] + step * (index - (len(lines) - 1) / 2)
            _changes_at(last, places, own, look)
        times.plot(own["place"], own["ms"], label=legend_label(line), **look)
        times.vlines(own["place"], own["low"], own["high"], color=colour)
    _time_axis(times, "y", rows, unit)
    if is_change:
        times.plot([], [], color=_GREY, marker="o", ms=4.5, label="before", **_BEFORE)
        times.plot([], [], color=_GREY, marker="o", ms=4.5, label="after")
        _change_axis(last, "y", rows)
    _size_ticks(last, sizes, span)
    add_legend(figure)
    return figure


def _changes_at(panel: Any, places: pd.Series, rows: pd.DataFrame, look: dict[str, Any]) -> None:
    panel.plot(places, rows["percent"], linestyle="", **look)
    panel.vlines(places, rows["percent_low"], rows["percent_high"], color=look["color"], lw=1.2)
    lacking, worse = rows["percent"].isna(), rows["regression"]
    if (worse & ~lacking).any():
        panel.plot(places[worse], rows["percent"][worse], label="regression", **_RING)
    edge = {"transform": panel.get_xaxis_transform(), "clip_on": False}
    for place, row in zip(places[lacking], rows[lacking].itertuples(), strict=True):
        colour = REGRESSION_COLOUR if row.regression else look["color"]
        panel.text(place, 0.02, row.verdict, color=colour, size=7, rotation=90, ha="center", **edge)


def _size_ticks(panel: Any, sizes: pd.DataFrame, span: float) -> None:
    ticks: dict[float, str] = {}
    for place, size in zip(sizes["place"], sizes["tick"], strict=True):
        if place - max(ticks, default=-math.inf) >= span / _MOST_TICKS:
            ticks[place] = f"{int(size):,}" if size.isdecimal() else fitted(size, 24, 1)
    is_crowded = (
        len(ticks) > 1
        and min(later - place for place, later in zip(ticks, [*ticks][1:], strict=False))
        < span * (max(map(len, ticks.values())) + 1) / 70
    )
    slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    panel.set_xticks(list(ticks), list(ticks.values()), **slanted)
    panel.set_xlim(sizes["place"].min() - span / 14, sizes["place"].max() + span / 14)
    panel.set_xlabel(fitted(sizes["axis"].iloc[0], 80, 1))


def _by_case(rows: pd.DataFrame, heading: _Heading) -> Figure:
    is_change, (rows, unit) = "percent" in rows, _in_a_unit(rows)
    labels = [fitted(line, 36, 3) for line in rows["line"]]
    heights = pd.Series([0.22 + 0.13 * label.count("\n") for label in labels], rows.index)
    figure = _figure(*heading(rows), 9 if is_change else 7.5, 0.4 + 0.4 * is_change + heights.sum())
    panels = figure.subplots(1, 1 + is_change, squeeze=False)[0]
    times, last = panels[0], panels[-1]
    places = heights.cumsum() - heights / 2
    look = {"color": device_colour(0), "marker": "o", "ms": 4.5, "linestyle": ""}
    apart = 0.04 * is_change
    if is_change:
        before = look | {"color": _GREY, "mfc": "white"}
        times.plot(rows["base_ms"], places - apart, label="before", **before)
        times.hlines(places - apart, rows["base_low"], rows["base_high"], color=_GREY)
        colours = [REGRESSION_COLOUR if worse else look["color"] for worse in rows["regression"]]
        last.scatter(rows["percent"], places, s=20, c=colours, zorder=3)
        last.hlines(places, rows["percent_low"], rows["percent_high"], colors=colours)
        _change_axis(last, "x", rows)
        last.yaxis.tick_right()
        last.set_yticks(places, list(map(_outcome, rows.itertuples())), size=8)
        for label, worse in zip(last.get_yticklabels(), rows["regression"], strict=True):
            label.set(color=REGRESSION_COLOUR if worse else "k", weight=700 if worse else 400)
    times.plot(rows["ms"], places + apart, label="after", **look)
    times.hlines(places + apart, rows["low"], rows["high"], color=look["color"])
    times.set_yticks(places, labels, size=8)
    _time_axis(times, "x", rows, unit)
    for panel in panels:
        panel.set_ylim(heights.sum() + 0.05, -0.05)
        panel.tick_params(axis="y", length=0)
    if is_change:
        add_legend(figure)
    return figure


def _outcome(row: Any) -> str:
    return row.verdict if math.isnan(row.percent) else f"{row.percent:+,.1f}%, {row.verdict}"


def _heading(whole: pd.DataFrame, briefly: bool, page: pd.DataFrame) -> tuple[str, str]:
    """Say what was measured, and for a comparison what came of it."""
    first, is_change = page.iloc[0], "percent" in page
    title = fitted(first["benchmark"], 60, 1) + (": before and after" if is_change else "")
    facts = ["; ".join(filter(None, [first["device"], first["fixed"]]))]
    if is_change:
        if first["base_commit"] and first["commit"]:
            facts.append(f"Before: {first['base_commit']}. After: {first['commit']}")
        counts = whole["verdict"].value_counts().items()
        facts.append("Times: " + ", ".join(f"{number} {verdict}" for verdict, number in counts))
    if len(page) < len(whole):
        more = ", worst first" if is_change else ""
        more += ". hwbench plot draws them all" if briefly else ""
        facts.append(f"{len(page)} of {len(whole)} cases{more}")
    return title, "\n".join(fitted(fact, 95, 2) for fact in facts) + warning(
        page["disturbed"].any()
    )


def _figure(title: str, text: str, width: float, height: float) -> Figure:
    above = 0.5 + 0.15 * text.count("\n")
    height += above + 0.6
    layout = ConstrainedLayoutEngine(rect=(0, 0, 1, 1 - above / height))
    figure = Figure(figsize=(width, height), layout=layout)
    figure.text(0.5, 1 - 0.08 / height, title, ha="center", va="top", size="large", weight="bold")
    figure.text(0.5, 1 - 0.32 / height, text, ha="center", va="top")
    return figure


def _in_a_unit(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    times = rows.filter(_TIMES)
    longest = times.max(axis=None)
    unit, ms = next((pair for pair in _UNITS if longest >= 2 * pair[1]), _UNITS[-1])
    return rows.assign(**{name: times[name] / ms for name in times}), unit


def _time_axis(panel: Any, along: str, rows: pd.DataFrame, unit: str) -> None:
    times, axis = rows.filter(_TIMES), getattr(panel, f"{along}axis")
    least, most = times.min(axis=None), times.max(axis=None)
    if most > _LINEAR_WITHIN * least > 0:
        panel.set(**{f"{along}scale": "log"})
        plain_log_ticks(axis, most=5 if along == "x" else 9)
    else:
        panel.set(**{f"{along}lim": (0, 1.1 * most or 1)})
    interval = ", with 95% interval" if rows["low"].notna().any() else ""
    axis.set_label_text(f"Median time in {unit}{interval}")
    panel.grid()


def _change_axis(panel: Any, along: str, rows: pd.DataFrame) -> None:
    """Mark no change and the threshold. An interval that dwarfs every change runs off the edge."""
    across = panel.axhline if along == "y" else panel.axvline
    across(0, color="k", linewidth=0.6)
    thresholds = rows["threshold"].dropna().unique()
    for threshold in thresholds:
        across(threshold, label=f"threshold, +{threshold:g}%", **GUIDE)
    marks = pd.Series([-1, 1, *thresholds, *rows["percent"]])
    reach = max(2 * (marks.max() - marks.min()), _ALWAYS_SHOWN_PCT)
    ends = pd.concat([marks, rows["percent_low"], rows["percent_high"]])
    low, high = max(ends.min(), marks.min() - reach), min(ends.max(), marks.max() + reach)
    panel.set(**{f"{along}lim": (low - 0.1 * (high - low), high + 0.1 * (high - low))})
    axis = getattr(panel, f"{along}axis")
    axis.get_major_locator().set_params(nbins=5)
    axis.set_major_formatter(lambda value, _: f"{value:+,g}%" if value else "0")
    what = "Change against the control" if rows["control"].any() else "Change"
    axis.set_label_text(f"{what}\n(above 0 is slower)")
    panel.grid()
