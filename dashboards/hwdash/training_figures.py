"""The figures of training runs: how they learn, how often they die, and how soon they arrive."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from hwdash.colours import colour_of
from hwdash.markers import SHAPES, SHAPES_IN_TURN
from hwdash.paging import Paging
from hwdash.style import GUIDE, add_legend, warning

_LINES = ("-", "--", ":", "-.")
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW = 4.6, 2.9, 0.2
_LEGEND_COLUMNS = 3
_HEADROOM = 1.12
_BY_TASK = Paging(together=["device", "task"], row="task", most_rows=4)


def training_figures(data: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    yield from _BY_TASK.figures("loss-curves", data, loss_curves)
    yield from _BY_TASK.figures("nan-incidence", data, nan_incidence)
    yield from _BY_TASK.figures("time-to-target", data, time_against_loss)


def loss_curves(data: pd.DataFrame) -> Figure:
    title = "Held-out loss: the median of the seeds, and a band over their range"
    figure, panels = _task_panels(data, title)
    styles = _styles(data)
    for panel, every in panels:
        if (rows := every[every["curve"].map(bool)]).empty:
            continue
        first = max(curve[0][3] for curve in rows["curve"])
        lowest = min(point[1] for curve in rows["curve"] for point in curve)
        top = lowest + _HEADROOM * ((first - lowest) or abs(first) or 1)
        for number, row in enumerate(rows.to_dict("records")):
            style = styles[row["name"]]
            steps, low, median, high = zip(*row["curve"], strict=True)
            # Curves that coincide show their markers at different steps.
            panel.plot(steps, median, lw=1, ms=4, markevery=(1 + number % 5, 5), **style)
            panel.fill_between(steps, low, high, color=style["color"], alpha=0.12, lw=0)
            for step, loss in row["deaths"]:
                _mark_death(panel, step, min(loss, top))
        if not math.isnan(trivial := rows["trivial_loss"].max()):
            panel.axhline(trivial, label="a trivial predictor", **GUIDE)
        margin = (top - lowest) / 20
        panel.set_ylim(lowest - margin, top + margin)
        panel.set(xlabel="Step", ylabel="Loss (lower is better)")
    add_legend(figure, _LEGEND_COLUMNS, in_order=True)
    return figure


def _mark_death(panel: Any, step: float, loss: float) -> None:
    style = {"color": "#B3261E", "ms": 9, "mec": "white", "clip_on": False, "zorder": 5}
    panel.plot(step, loss, "X", label="a run stops being finite", **style)


def time_against_loss(data: pd.DataFrame) -> Figure:
    figure, panels = _task_panels(data, "Time to the target loss against the final loss")
    styles = _styles(data)
    for panel, rows in panels:
        healthy = (rows["non-finite"] + rows["diverged"]) == 0
        shown = rows[healthy & rows["seconds_to_target"].notna()]
        for row in shown.to_dict("records"):
            style = styles[row["name"]] | {"linestyle": "", "ms": 7, "alpha": 0.8}
            panel.plot(row["seconds_to_target"], row["final_loss"], **style)
        control, margin = rows["control_loss"].median(), rows["margin_pct"].max() / 100
        if not math.isnan(control):
            ends = control * (1 - margin), control * (1 + margin)
            panel.axhspan(*ends, color="#ececec", zorder=0, label="fp32's loss, with the margin")
        panel.set(xlabel="Seconds to target (lower is better)", ylabel="Final loss")
        panel.margins(0.15)
        if len(shown):
            panel.set_xlim(0, 1.1 * shown["seconds_to_target"].max())
        counts = {
            "failed": (~healthy).sum(),
            "never got there": (healthy & rows["timed"] & rows["seconds_to_target"].isna()).sum(),
            "emulated": (healthy & ~rows["timed"]).sum(),
        }
        absent = ", ".join(f"{count} {why}" for why, count in counts.items() if count)
        note = f"\nNot shown: {absent}" if absent else ""
        panel.set_title(panel.get_title() + note + warning(rows))
    add_legend(figure, _LEGEND_COLUMNS, in_order=True)
    return figure


def nan_incidence(data: pd.DataFrame) -> Figure:
    devices = data.groupby("device", sort=False)
    heights = [1.3 + 0.3 * rows["name"].nunique() for _, rows in devices]
    widest = max(len(rows.groupby(["task", "lr"])) for _, rows in devices)
    figure = Figure(figsize=(4.6 + 0.95 * max(widest, 3), 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(
        "NaN incidence: runs that stopped being finite, of all seeds", fontweight="bold"
    )
    panels = figure.subplots(len(devices), 1, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (device, rows) in zip(panels, devices, strict=True):
        image = _heat_map(panel, rows)
        panel.set_title(textwrap.fill(device, 60))
    figure.colorbar(image, ax=list(panels), label="% of runs (lower is better)", fraction=0.04)
    return figure


def _heat_map(panel: Any, rows: pd.DataFrame) -> Any:
    names = list(dict.fromkeys(rows["name"]))
    columns = [(task, lr) for task, own in rows.groupby("task", sort=False) for lr in _rates(own)]
    shares = [[math.nan] * len(columns) for _ in names]
    for row in rows.to_dict("records"):
        y, x = names.index(row["name"]), columns.index((row["task"], row["lr"]))
        shares[y][x] = 100 * row["non-finite"] / row["seeds"]
        # No NaN is not the same as convergence.
        others = [f"{row[kind]} {kind}" for kind in ("diverged", "degraded") if row[kind]]
        text = "\n".join([f"{row['non-finite']}/{row['seeds']}", *others[:1]])
        colour = "white" if shares[y][x] > 55 else "black"
        panel.text(x, y, text, ha="center", va="center", color=colour, size=7, linespacing=1)
    labels = [f"{textwrap.fill(task, 12)}\nlr {lr:g}" for task, lr in columns]
    panel.set_xticks(range(len(columns)), labels, size=8)
    panel.set_yticks(range(len(names)), names)
    panel.set_xlabel("A blank cell was not run")
    return panel.imshow(shares, cmap="OrRd", vmin=0, vmax=100, aspect="auto")


def _rates(rows: pd.DataFrame) -> list[float]:
    return sorted(set(rows["lr"]), reverse=True)


def _styles(data: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """A configuration has its precision's colour, and a marker and a line of its own."""
    styles = {}
    for precision, rows in data.groupby("precision"):
        for index, name in enumerate(rows["name"].unique()):
            lap, turn = divmod(index, len(SHAPES_IN_TURN))
            styles[name] = {
                "label": name,
                "color": colour_of(precision),
                "marker": SHAPES[SHAPES_IN_TURN[turn]].matplotlib,
                "mfc": colour_of(precision) if lap % 2 else "none",
                "linestyle": _LINES[index % len(_LINES)],
            }
    return styles


def _task_panels(
    data: pd.DataFrame, title: str
) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    """A row of panels for each device and task, with a panel per learning rate."""
    tasks = data.groupby(["device", "task"], sort=False)
    across = max(len(_rates(rows)) for _, rows in tasks)
    legend = _LEGEND_ROW * (2 + data["name"].nunique() / _LEGEND_COLUMNS)
    size = _PANEL_WIDTH * max(across, 2), 0.4 + legend + _PANEL_HEIGHT * len(tasks)
    figure = Figure(figsize=size, layout="constrained")
    one_device = data["device"].nunique() == 1
    heading = f"{title}\n{data['device'].iloc[0]}" if one_device else title
    figure.suptitle(heading, fontweight="bold")
    panels = []
    for down, ((device, task), rows) in enumerate(tasks):
        for column, lr in enumerate(_rates(rows)):
            panel = figure.add_subplot(len(tasks), across, down * across + column + 1)
            name = f"{task}, lr {lr:g}"
            panel.set_title(name if one_device else f"{name}\n{textwrap.fill(device, 55)}")
            panel.grid()
            panels.append((panel, rows[rows["lr"] == lr]))
    return figure, iter(panels)
