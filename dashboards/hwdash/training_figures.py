"""The figures of training runs: how they learn, how often they die, and how soon they arrive."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from hwdash.colours import colour_of, device_colour
from hwdash.style import GUIDE, Paging, warning

# Curves that match lie on each other, so every other one is dashed.
_LINES = ("-", "--")
_PANEL_WIDTH, _PANEL_HEIGHT = 4.8, 3.1
_MOST_CURVES, _MOST_BARS = 5, 8
_HEADROOM = 1.12
_BY_TASK = Paging(together=["device", "task"], row="task", most_rows=4)


def training_figures(data: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    yield from _BY_TASK.figures("loss-curves", data, loss_curves)
    yield from _BY_TASK.figures("nan-incidence", data, nan_incidence)
    timed = data.groupby(["device", "task"])["seconds_to_target"].transform("count") > 0
    yield from _BY_TASK.figures("time-to-target", data[timed], time_to_target)


def loss_curves(data: pd.DataFrame) -> Figure:
    title = "Held-out loss: the median of the seeds, and a band over their range"
    figure, panels = _task_panels(data, title)
    for panel, every in panels:
        rows = every[every["curve"].map(bool)].nsmallest(_MOST_CURVES, "place")
        if rows.empty:
            continue
        if len(rows) < len(every):
            panel.set_title(f"{panel.get_title()}\n{len(rows)} of {len(every)} configurations")
        first = max(curve[0][3] for curve in rows["curve"])
        lowest = min(point[1] for curve in rows["curve"] for point in curve)
        top = lowest + _HEADROOM * ((first - lowest) or abs(first) or 1)
        for number, row in enumerate(rows.to_dict("records")):
            steps, low, median, high = zip(*row["curve"], strict=True)
            colour, label = device_colour(number), row["name"]
            # A run that died at once has no line, so its cross bears its name.
            if len(steps) > 1:
                panel.plot(steps, median, _LINES[number % 2], color=colour, lw=1.3, label=label)
            panel.fill_between(steps, low, high, color=colour, alpha=0.1, lw=0)
            if row["deaths"]:
                at, losses = zip(*row["deaths"], strict=True)
                style = {"color": colour, "ms": 9, "mec": "white", "clip_on": False, "zorder": 5}
                heights = [min(loss, top) for loss in losses]
                panel.plot(at, heights, "X", label=f"{label}: NaN", **style)
        if not math.isnan(trivial := rows["trivial_loss"].max()):
            panel.axhline(trivial, label="guessing by frequency", **GUIDE)
        margin = (top - lowest) / 20
        panel.set_ylim(lowest - margin, top + margin)
        panel.set(xlabel="Step", ylabel="Loss (lower is better)")
        panel.grid()
        panel.legend(loc="upper right", fontsize=7, frameon=True, edgecolor="none")
    return figure


def time_to_target(data: pd.DataFrame) -> Figure:
    figure, panels = _task_panels(data, "Time until the loss has made 90% of fp32's fall")
    for panel, rows in panels:
        healthy = (rows["non-finite"] + rows["diverged"]) == 0
        arrived = rows[healthy & rows["seconds_to_target"].between(0, math.inf, "neither")]
        shown = arrived.nsmallest(_MOST_BARS, "seconds_to_target")
        colours = [colour_of(precision) for precision in shown["precision"]]
        bars = panel.barh(
            shown["name"] + shown["own_rate"], shown["seconds_to_target"], 0.7, color=colours
        )
        labels = [
            f"{seconds:.3g}" + (", worse final loss" if degraded else "")
            for seconds, degraded in zip(shown["seconds_to_target"], shown["degraded"], strict=True)
        ]
        panel.bar_label(bars, labels, padding=3, size=7)
        panel.tick_params(axis="y", labelsize=7)
        panel.margins(x=0.45)
        panel.set(xlabel="Seconds (lower is better)", ylim=(_MOST_BARS - 0.4, -0.6))
        counts = {
            "slower": len(arrived) - len(shown),
            "failed": (~healthy).sum(),
            "without a time": healthy.sum() - len(arrived),
        }
        absent = ", ".join(f"{count} {why}" for why, count in counts.items() if count)
        note = f"\nNot shown: {absent}" if absent else ""
        panel.set_title(panel.get_title() + note + warning(rows), size=8)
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


def _task_panels(
    data: pd.DataFrame, title: str
) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    """A row of panels for each device and task, with a panel per learning rate."""
    tasks = data.groupby(["device", "task"], sort=False)
    across = max(len(_rates(rows)) for _, rows in tasks)
    size = _PANEL_WIDTH * max(across, 2), 0.6 + _PANEL_HEIGHT * len(tasks)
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
            panels.append((panel, rows[rows["lr"] == lr]))
    return figure, iter(panels)
