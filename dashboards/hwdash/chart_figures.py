"""Draw the described charts with matplotlib. `web/charts.js` does the same on the page."""

import io
import math
import re
import struct
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT
from matplotlib.ticker import EngFormatter, FixedLocator, LogLocator, MaxNLocator, NullLocator

from hwdash.looks import SHAPES, Chart, with_looks

# Rows of charts, and how many fit in one.
_Sheet = tuple[list[list[Chart]], int]

# So that the same runs give the same files.
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_LONGEST_NAME = 90
# Rows of pixels that are compressed at once.
_STRIP = 32
# In inches.
_WIDTH, _PANEL_WIDTH, _LETTER = 7.5, 4.2, 0.065
_ROW, _TWO_LINE_ROW, _SHEET_HEIGHT = 0.24, 0.32, 14
_MOST_ACROSS, _FEW_ROWS, _LONGEST_LABEL, _LETTERS_ALONG_X = 3, 24, 60, 75
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    # Left to itself, a title measures every tick again to find its place.
    "axes.titley": 1.0,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    # Device names are users' text, and a dollar sign would start a formula.
    "text.parse_math": False,
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    "pdf.fonttype": 42,
    "svg.hashsalt": "hwbench",
}
_GUIDE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8, "linestyle": "--"}
_MINOR_TICKS: dict[str, Any] = {"ls": "", "color": "k", "ms": 2, "mew": 0.6, "zorder": 0.5}
_SLANTED = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}


def draw_figures(
    charts: Sequence[Chart], format: str, dpi: int, each: Callable[..., Iterable[bytes]] = map
) -> dict[str, bytes]:
    """Turn each figure into the content of a file, under a name of its own.

    `each` is like `map`. It is given a list, and may share that among processes.
    """
    sheets, taken = {}, set()
    for wanted, sheet in _sheets(with_looks(charts)):
        stem = re.sub(r"^\W|[^\w.+-]+", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME]
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        sheets[name] = sheet
    contents = each(partial(_file_of, format=format, dpi=dpi), list(sheets.values()))
    return dict(zip(sheets, contents, strict=True))


def chart_figures(charts: Sequence[Chart]) -> Iterator[tuple[str, Figure]]:
    return ((name, _figure(*sheet)) for name, sheet in _sheets(charts))


def _file_of(sheet: _Sheet, format: str, dpi: int) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = _figure(*sheet)
        if format == "png":
            return _png(figure, dpi)
        figure.savefig(file := io.BytesIO(), format=format, dpi=dpi, metadata=_UNDATED[format])
        return file.getvalue()


def _png(figure: Figure, dpi: int) -> bytes:
    """`savefig` would draw it twice, and Pillow would try four filters on each row of pixels."""
    figure.set_dpi(dpi)
    (canvas := FigureCanvasAgg(figure)).draw()
    pixels = np.asarray(canvas.buffer_rgba())
    height, width, _ = pixels.shape
    # A row begins with the number of its filter. 2 takes the difference from the row above.
    rows, packer, parts = np.full((_STRIP, 1 + 4 * width), 2, np.uint8), zlib.compressobj(1), []
    above = np.zeros(4 * width, np.uint8)
    for top in range(0, height, _STRIP):
        strip = pixels[top : top + _STRIP].reshape(-1, 4 * width)
        np.subtract(strip[0], above, out=rows[0, 1:])
        np.subtract(strip[1:], strip[:-1], out=rows[1 : len(strip), 1:])
        parts.append(packer.compress(rows[: len(strip)].data))
        above = strip[-1]
    per_metre = round(dpi / 0.0254)
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, 6),
        b"pHYs" + struct.pack(">IIB", per_metre, per_metre, 1),
        b"".join([b"IDAT", *parts, packer.flush()]),
        b"IEND",
    )
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


def _sheets(charts: Sequence[Chart]) -> Iterator[tuple[str, _Sheet]]:
    """Give each name a figure, or more if it outgrows a sheet. Each device begins a new row.

    Charts that name a `sheet` get a figure of their own, with their rows or their sizes lined up.
    """
    figures: dict[tuple[str, object], dict[object, list[Chart]]] = {}
    for chart in charts:
        devices = figures.setdefault((chart["name"], chart.get("sheet")), {})
        devices.setdefault(chart.get("position"), []).append(chart)
    for (name, sheet), devices in figures.items():
        rows = max(len(chart["y"]["order"]) for panels in devices.values() for chart in panels)
        if sheet is None:
            room = 1 if rows > _FEW_ROWS else 2 if rows else _MOST_ACROSS
        else:
            room = 2 if rows else 1
        most = max(map(len, devices.values()))
        across = 2 if (most, room) == (4, _MOST_ACROSS) else min(room, most)
        sheets: list[list[list[Chart]]] = []
        for panels in devices.values():
            for row in (panels[at : at + across] for at in range(0, len(panels), across)):
                if not sheets or sum(map(_height, [*sheets[-1], row])) > _SHEET_HEIGHT:
                    sheets.append([])
                sheets[-1].append(row)
        yield from ((name, (grid, across)) for grid in sheets)


def _labels(axis: dict[str, Any]) -> list[tuple[float, str]]:
    """List the ticks that are given, or those of text values."""
    if isinstance(axis["ticks"], str):
        return [(at, _fitted(name, _LONGEST_LABEL, 1)) for at, name in enumerate(axis["order"])]
    return [(at, _fitted(text, _LONGEST_LABEL, 2)) for at, text in axis["ticks"]]


def _height(row: Sequence[Chart]) -> float:
    names = max(len(chart["y"]["order"]) for chart in row)
    wraps = any("\n" in text for chart in row for _, text in _labels(chart["y"]))
    return 1.2 + (_TWO_LINE_ROW if wraps else _ROW) * names if names else 3.4


def _letters(column: Iterable[Chart]) -> int:
    lengths = (len(text) for chart in column for _, text in _labels(chart["y"]))
    return min(max(lengths, default=0), _LONGEST_LABEL)


def _figure(rows: Sequence[Sequence[Chart]], across: int) -> Figure:
    charts, heights = [chart for row in rows for chart in row], list(map(_height, rows))
    letters = sum(_letters(row[at] for row in rows if at < len(row)) for at in range(across))
    width = max(_WIDTH, across * _PANEL_WIDTH + _LETTER * letters)
    figure = Figure(figsize=(width, 1.3 + sum(heights)), layout="constrained")
    devices = {chart.get("device", "") for chart in charts}
    shared = devices.pop() if len(devices) == 1 else ""
    heading = [charts[0]["title"], *charts[0]["note"].split("\n"), shared]
    figure.suptitle("\n".join(_fitted(text, int(12 * width), 3) for text in heading if text))
    grid = figure.subplots(len(rows), across, squeeze=False, height_ratios=heights)
    for row, panels in zip(rows, grid, strict=True):
        for chart, panel in zip(row, panels, strict=False):
            _draw(panel, chart)
            source = "" if chart["provenance"] == "measured" else f"({chart['provenance']})"
            names = "" if shared else chart.get("device", ""), f"{chart['part']} {source}".strip()
            title = "\n".join(_fitted(name, int(12 * width / across), 2) for name in names if name)
            warning = "\n(!) Disturbed by other work" if chart["disturbed"] else ""
            panel.set_title((title + warning).strip())
        for unused in panels[len(row) :]:
            unused.remove()

    every = [series for chart in charts for series in _drawn(chart) if series["name"]]
    looks = {(s["name"], s["colour"], s["shape"], s["line"]) for s in every}
    named = {look[0] for look in looks}
    if len(charts) == 1 or len(looks) == len(named) == len({look[1:] for look in looks}):
        _add_legend(figure)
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
                "ms": 12 if series["marker"] == "ring" else 6,
                # A legend would leave out a name that begins with an underscore.
                "label": re.sub("^_", "\N{HAIR SPACE}_", _fitted(series["name"], 50, 2)),
            }
            panel.plot(x, y, color=colour, lw=1.2, **look)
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
    axis.set_label_text(_fitted(described["title"], _LONGEST_LABEL, 2) + better)
    for value, label in described["guides"]:
        if side == "x":
            panel.axvline(value, **_GUIDE)
            panel.text(value, 0.98, f" {label}", transform=panel.get_xaxis_transform(), va="top")
        else:
            panel.axhline(value, label=label, **_GUIDE)
    limits = described["limits"]
    if names:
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
    _set_ticks(panel, side, described)


def _set_ticks(panel: Any, side: str, described: dict[str, Any]) -> None:
    axis, ticks = getattr(panel, f"{side}axis"), described["ticks"]
    low, high = axis.get_view_interval()
    if labels := _labels(described):
        places, texts = zip(*labels, strict=True)
        gap = min((later - place for place, later in pairwise(places)), default=math.inf)
        room = _LETTERS_ALONG_X * gap / (high - low)
        is_crowded = side == "x" and not described["order"] and max(map(len, texts)) >= room
        axis.set_ticks(places, texts, **(_SLANTED if is_crowded else {}))
    elif described["log"]:
        _plain_log_ticks(axis, most=8 if side == "y" else 6)
    match ticks:
        case "bytes":
            axis.set_major_locator(FixedLocator(LogLocator(4).tick_values(low, high)))
            axis.set_major_formatter(_bytes)
        case "count":
            axis.set_major_formatter(EngFormatter(sep=""))
        case "exponent":
            axis.set_major_formatter("{x:.3g}")
        case "change":
            (panel.axvline if side == "x" else panel.axhline)(0, color="k", linewidth=0.6)
            axis.get_major_locator().set_params(nbins=5)
            axis.set_major_formatter(lambda value, _: f"{value:+,g}%" if value else "0")
    _merge_minor_ticks(panel, side)


def _merge_minor_ticks(panel: Any, side: str) -> None:
    """Draw them as one line's marks. As ticks, each has five parts that every layout measures."""
    axis = getattr(panel, f"{side}axis")
    low, high = sorted(axis.get_view_interval())
    if places := [place for place in axis.get_minorticklocs() if low <= place <= high]:
        axis.set_minor_locator(NullLocator())
        edge = [0] * len(places)
        x, y = (places, edge) if side == "x" else (edge, places)
        mark: Any = TICKDOWN if side == "x" else TICKLEFT
        marks = Line2D(x, y, marker=mark, **_MINOR_TICKS)
        marks.set_transform(getattr(panel, f"get_{side}axis_transform")())
        panel.add_artist(marks).set(clip_on=False, in_layout=False)


def _bytes(size: float, _position: object) -> str:
    power = 1 + (size >= 2**20) + (size >= 2**30)
    return f"{size / 1024**power:.4g} {'KMG'[power - 1]}iB"


def _plain_log_ticks(axis: Any, most: int) -> None:
    """Write ticks without exponents, and between the powers of ten where those are few."""
    low, high = axis.get_view_interval()
    multiples = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
    ticks = [t for t in LogLocator(subs=multiples).tick_values(low, high) if low <= t <= high]
    if len(ticks) > 1:
        axis.set_major_locator(FixedLocator(ticks[:: math.ceil(len(ticks) / most)]))
    else:
        axis.set_major_locator(MaxNLocator(most - 2))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter("")


def _add_legend(figure: Figure) -> None:
    """Add a legend, in as many columns as fit across the figure."""
    lines = [line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]]
    handles = {line.get_label(): line for line in lines}
    for across in range(min(4, len(handles)), 0, -1):
        legend = figure.legend(handles=handles.values(), loc="outside lower center", ncols=across)
        if across == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()


def _fitted(text: str, width: int, most_lines: int) -> str:
    """Wrap a user's text. If it is too long it loses its middle, as names differ at their ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    lines, half = textwrap.wrap(text, width), (width * most_lines - 1) // 2
    if len(lines) > most_lines:
        text = f"{text[:half]}…{text[-half:]}" if len(text) > width * most_lines else text
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    return "\n".join(lines)
