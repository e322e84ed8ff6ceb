"""What all figures share, so that a precision or a kernel looks the same in each."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from hwdash.colours import colour_of
from hwdash.markers import KERNEL_SHAPES, OTHER_KERNEL_SHAPES, SHAPES

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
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


GUIDE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8, "linestyle": "--"}


def impl_style(impl: str, among: Iterable[str] = ()) -> dict[str, Any]:
    """A user's optimizer gets a marker that the others in the figure, `among`, do not have."""
    other = sorted({impl, *among} - KERNEL_SHAPES.keys() | {impl}).index(impl)
    shape = KERNEL_SHAPES.get(impl, OTHER_KERNEL_SHAPES[other % len(OTHER_KERNEL_SHAPES)])
    return {
        "label": impl,
        "color": colour_of(impl),
        "marker": SHAPES[shape].matplotlib,
        "markersize": 8 if impl.startswith("hwoptim-") else 5,
    }


def speedup_whiskers(rows: pd.DataFrame) -> dict[str, Any]:
    """The arguments of `barh` that draw each speed-up's interval."""
    spread = [rows["speedup"] - rows["speedup_low"], rows["speedup_high"] - rows["speedup"]]
    return {
        "xerr": [side.clip(lower=0).fillna(0) for side in spread],
        "error_kw": {"ecolor": "#888888", "capsize": 2, "linewidth": 1},
    }


def warning(rows: pd.DataFrame) -> str:
    return "\n(!) Disturbed by other work" if rows["disturbed"].any() else ""


def name_panel(panel: Any, device: str, rows: pd.DataFrame) -> None:
    panel.set_title(textwrap.fill(device, 50) + warning(rows))


def device_panels(
    data: pd.DataFrame, title: str, height: float = 4.2
) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    """A panel per device, one above the other, each with that device's rows."""
    devices = data.groupby("device", sort=False)
    figure = Figure(figsize=(7.5, 0.6 + height * len(devices)), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplots(len(devices), 1, squeeze=False)[:, 0]
    for panel, (device, rows) in zip(panels, devices, strict=True):
        name_panel(panel, device, rows)
    return figure, zip(panels, (rows for _, rows in devices), strict=True)


def plain_log_ticks(*axes: Any) -> None:
    """Without exponents, and with labels between the powers of ten where those are few."""
    for axis in axes:
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")


def add_legend(figure: Figure) -> None:
    """In as many columns as fit across the figure."""
    lines = [line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]]
    handles = {line.get_label(): line for line in lines}
    for across in range(min(4, len(handles)), 0, -1):
        legend = figure.legend(handles=handles.values(), loc="outside lower center", ncols=across)
        if across == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()


class Paging(NamedTuple):
    # The columns whose equal values stay on one page.
    together: list[str]
    # The column that has a value for each row of the figure.
    row: str
    most_rows: int

    def figures(
        self, name: str, data: pd.DataFrame, draw: Callable[[pd.DataFrame], Figure]
    ) -> Iterator[tuple[str, Figure]]:
        """The first page has the plain name, and the others a number after it."""
        pages: list[list[pd.DataFrame]] = []
        room = 0
        for _, block in data.groupby(self.together, sort=False):
            rows = block[self.row].nunique()
            if rows > room:
                pages.append([])
                room = self.most_rows
            pages[-1].append(block)
            room -= rows
        for number, blocks in enumerate(pages, 1):
            yield (f"{name}-{number}" if number > 1 else name), draw(pd.concat(blocks).sort_index())
