"""Draw the described charts with matplotlib. `web/charts.js` does the same on the page."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, LogLocator

from hwdash.looks import SHAPES, Chart
from hwdash.style import GUIDE, add_legend, fitted, legend_label, plain_log_ticks, warning

# In inches.
_WIDTH, _PANEL_WIDTH, _LETTER, _ROW, _SHEET_HEIGHT = 7.5, 4.2, 0.065, 0.24, 14
_MOST_ACROSS, _FEW_ROWS, _LONGEST_LABEL = 3, 24, 60


def chart_figures(charts: Sequence[Chart]) -> Iterator[tuple[str, Figure]]:
    """Give each name a figure, or more if it outgrows a sheet. Each device begins a new row."""
    for name in dict.fromkeys(chart["name"] for chart in charts):
        devices: dict[object, list[Chart]] = {}
        for chart in (chart for chart in charts if chart["name"] == name):
            devices.setdefault(chart.get("position"), []).append(chart)
        rows = max(len(chart["y"]["order"]) for own in devices.values() for chart in own)
        room = 1 if rows > _FEW_ROWS else 2 if rows else _MOST_ACROSS
        most = max(map(len, devices.values()))
        across = 2 if (most, room) == (4, _MOST_ACROSS) else min(room, most)
        sheets: list[list[list[Chart]]] = []
        for own in devices.values():
            for row in (own[at : at + across] for at in range(0, len(own), across)):
                if not sheets or sum(map(_height, [*sheets[-1], row])) > _SHEET_HEIGHT:
                    sheets.append([])
                sheets[-1].append(row)
        yield from ((name, _figure(sheet, across)) for sheet in sheets)


def _height(row: Sequence[Chart]) -> float:
    names = max(len(chart["y"]["order"]) for chart in row)
    return 1.2 + _ROW * names if names else 3.4


def _figure(rows: Sequence[Sequence[Chart]], across: int) -> Figure:
    charts, heights = [chart for row in rows for chart in row], list(map(_height, rows))
    letters = max((len(name) for chart in charts for name in chart["y"]["order"]), default=0)
    width = max(_WIDTH, across * (_PANEL_WIDTH + _LETTER * min(letters, _LONGEST_LABEL)))
    figure = Figure(figsize=(width, 1.3 + sum(heights)), layout="constrained")
    devices = {chart.get("device", "") for chart in charts}
    shared = devices.pop() if len(devices) == 1 else ""
    heading = [charts[0]["title"], charts[0]["note"], shared]
    figure.suptitle("\n".join(fitted(text, int(12 * width), 3) for text in heading if text))
    grid = figure.subplots(len(rows), across, squeeze=False, height_ratios=heights)
    for row, panels in zip(rows, grid, strict=True):
        for chart, panel in zip(row, panels, strict=False):
            _draw(panel, chart)
            source = "" if chart["provenance"] == "measured" else f"({chart['provenance']})"
            names = "" if shared else chart.get("device", ""), f"{chart['part']} {source}".strip()
            title = "\n".join(fitted(name, int(12 * width / across), 2) for name in names if name)
            panel.set_title((title + warning(chart["disturbed"])).strip())
        for unused in panels[len(row) :]:
            unused.remove()

    every = [own for chart in charts for own in _drawn(chart) if own["name"]]
    looks = {(own["name"], own["colour"], own["shape"], own["line"]) for own in every}
    named = {look[0] for look in looks}
    if len(charts) == 1 or len(looks) == len(named) == len({look[1:] for look in looks}):
        add_legend(figure)
    else:
        for panel in figure.axes:
            panel.legend(fontsize=7, frameon=True, edgecolor="none")
    return figure


def _drawn(chart: Chart) -> list[dict[str, Any]]:
    return [series for series in chart["series"] if not series["on_request"]]


def _draw(panel: Any, chart: Chart) -> None:
    has_rows = bool(chart["y"]["order"])
    for series in _drawn(chart):
        points, colour, shape = series["points"], series["colour"], series["shape"]
        x, y = ([_place(point[side], chart[side]) for point in points] for side in "xy")
        along, across = (x, y) if has_rows else (y, x)
        low, high = (
            [point.get(end, value) for point, value in zip(points, along, strict=True)]
            for end in ("low", "high")
        )
        if chart["has_bars"]:
            panel.barh(y, x, 0.7, color=colour)
        else:
            look = {
                "marker": SHAPES[shape].matplotlib if shape else "",
                "mfc": "none" if series["is_open"] else colour,
                "linestyle": series["line"] or "",
            }
            panel.plot(x, y, color=colour, ms=6, lw=1.2, label=legend_label(series["name"]), **look)
        if series["line"] and not shape:
            panel.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
        else:
            whiskers = panel.hlines if has_rows else panel.vlines
            whiskers(across, low, high, color="#555555" if chart["has_bars"] else colour, lw=0.8)
        for point, *place in zip(points, high if has_rows else x, y, strict=True):
            if text := point.get("text"):
                panel.annotate(text, place, (6, 0), textcoords="offset points", va="center", size=7)
    has_texts = any("text" in point for series in chart["series"] for point in series["points"])
    panel.margins(x=0.35 if has_texts else 0.05)
    for side in "xy":
        _scale(panel, side, chart[side])
    panel.grid(axis="x" if chart["has_bars"] else "both")


def _place(value: float | str, axis: dict[str, Any]) -> float:
    return axis["order"].index(value) if isinstance(value, str) else value


def _scale(panel: Any, side: str, described: dict[str, Any]) -> None:
    axis, names = getattr(panel, f"{side}axis"), described["order"]
    better = "" if described["better"] == "neither" else f" ({described['better']} is better)"
    axis.set_label_text(fitted(described["title"], _LONGEST_LABEL, 2) + better)
    for value, label in described["guides"]:
        if side == "x":
            panel.axvline(value, **GUIDE)
            panel.text(value, 0.98, f" {label}", transform=panel.get_xaxis_transform(), va="top")
        else:
            panel.axhline(value, label=label, **GUIDE)
    limits = described["limits"]
    if names:
        axis.set_ticks(range(len(names)), [fitted(name, _LONGEST_LABEL, 1) for name in names])
        limits = (-0.3, len(names) - 0.2) if side == "x" else (len(names) - 0.4, -0.6)
    elif described["log"]:
        panel.set(**{f"{side}scale": "log"})
        low, high = axis.get_view_interval()
        # Values that hardly differ must not fill the panel.
        limits = limits or ((low / 1.5, high * 1.5) if high < 2 * low else None)
    elif not limits:
        low, high = axis.get_data_interval()
        limits = (
            None if low < 0 or high == 0 else (0, max(axis.get_view_interval()[1], 1.05 * high))
        )
    if limits:
        panel.set(**{f"{side}lim": limits})
    if described["log"]:
        plain_log_ticks(axis, most=8 if side == "y" else 6)
    if described["ticks"] == "bytes":
        axis.set_major_locator(FixedLocator(LogLocator(4).tick_values(*axis.get_view_interval())))
    formats = {"bytes": _bytes, "count": EngFormatter(sep=""), "exponent": "{x:.3g}"}
    if described["ticks"] in formats:
        axis.set_major_formatter(formats[described["ticks"]])


def _bytes(size: float, _position: object) -> str:
    power = 1 + (size >= 2**20) + (size >= 2**30)
    return f"{size / 1024**power:.4g} {'KMG'[power - 1]}iB"
