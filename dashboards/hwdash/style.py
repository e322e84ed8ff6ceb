"""What all plots share."""

import math
import re
import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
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
GUIDE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8, "linestyle": "--"}


def warning(is_disturbed: bool) -> str:
    return "\n(!) Disturbed by other work" if is_disturbed else ""


def plain_log_ticks(axis: Any, most: int) -> None:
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


def legend_label(name: str) -> str:
    """Keep a name that begins with an underscore, which a legend would leave out."""
    return re.sub("^_", "\N{HAIR SPACE}_", fitted(name, 50, 2))


def add_legend(figure: Figure) -> None:
    """In as many columns as fit across the figure."""
    lines = [line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]]
    handles = {line.get_label(): line for line in lines}
    for across in range(min(4, len(handles)), 0, -1):
        legend = figure.legend(handles=handles.values(), loc="outside lower center", ncols=across)
        if across == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()


def fitted(text: str, width: int, most_lines: int) -> str:
    """Wrap a user's text. If it is too long it loses its middle, as names differ at their ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    lines, half = textwrap.wrap(text, width), (width * most_lines - 1) // 2
    if len(lines) > most_lines:
        text = f"{text[:half]}…{text[-half:]}" if len(text) > width * most_lines else text
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    return "\n".join(lines)
