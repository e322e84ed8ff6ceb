"""The figures of what a device delivers, and of several devices' ceilings side by side."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hwdash.colours import colour_of, device_colour
from hwdash.style import (
    GUIDE,
    add_legend,
    device_panels,
    impl_style,
    plain_log_ticks,
    speedup_whiskers,
)

_CURVES: dict[str, dict[str, Any]] = {
    "median": {"label": "median", "color": "#999999", "marker": ".", "linewidth": 1},
    "fast": {"label": "fastest tenth of samples", "color": "#0072B2", "marker": "."},
    "step": {"label": "measured step", "color": "#D55E00", "marker": "D", "linestyle": ""},
}
# How the columns begin that hold a band's lower edge, its ceiling and its upper edge.
_LEVELS = ("low_", "", "high_")
_ACROSS = 3


def bandwidth_by_size(data: pd.DataFrame) -> Figure:
    figure, panels = device_panels(data, "Read bandwidth against working-set size")
    for panel, rows in panels:
        for kind, own in rows.sort_values("bytes").groupby("kind", sort=False):
            if kind in _CURVES:
                panel.plot(own["bytes"], own["gb_per_s"], **_CURVES[kind])
            else:
                size = own["bytes"].iloc[0]
                panel.axvline(size, label="reported cache", **GUIDE)
                place = panel.get_xaxis_transform()
                panel.text(1.06 * size, 0.98, f"{kind}: {_bytes(size)}", transform=place, va="top")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(lambda size, _: _bytes(size))
        panel.set_ylim(0, 1.15 * rows["gb_per_s"].max())
        panel.set(xlabel="Working set (one thread on a CPU)", ylabel="GB/s (higher is better)")
        panel.grid()
    add_legend(figure)
    return figure


def _bytes(size: float) -> str:
    power = int(np.clip(np.log2(size) // 10, 1, 3))
    return f"{size / 1024**power:.4g} {'KMG'[power - 1]}iB"


def roofline(data: pd.DataFrame) -> Figure:
    title = (
        "Roofline, from measured ceilings (a band shows how they drifted)\n"
        "A point above its roof has beaten the probe"
    )
    figure, panels = device_panels(data, title, height=4.8)
    for panel, rows in panels:
        rows = rows.assign(intensity=1e3 * rows["tflop_per_s"] / rows["gb_per_s"])
        left, right = min(0.1, rows["intensity"].min() / 2), 4 * rows["intensity"].max()
        _roofs(panel, rows[rows["kind"] == "roof"], left, right)
        _kernels(panel, rows[rows["kind"] != "roof"])
        panel.set(xscale="log", yscale="log", xlim=(left, right))
        # Room for the names below the optimizers' columns.
        low, high = panel.get_ylim()
        panel.set_ylim(bottom=low * (low / high) ** 0.22)
        panel.set(xlabel="Operations per byte", ylabel="TFLOP/s (higher is better)")
        plain_log_ticks(panel.xaxis, panel.yaxis)
        panel.grid()
    add_legend(figure)
    return figure


def _roofs(panel: Any, roofs: pd.DataFrame, left: float, right: float) -> None:
    def draw(span: list[float], rates: list[Any], colour: str, label: str) -> None:
        low, ceiling, high = rates
        panel.plot(span, ceiling, color=colour, label=label)
        panel.fill_between(span, low, high, color=colour, alpha=0.12, linewidth=0)

    span = [left, roofs["intensity"].max()]
    memory = [roofs[f"{end}gb_per_s"].iloc[0] for end in _LEVELS]
    draw(span, [np.array(span) * rate / 1e3 for rate in memory], "#777777", "memory")
    panel.text(0.02, 0.97, f"Memory: {memory[1]:,.0f} GB/s", transform=panel.transAxes, va="top")
    for roof in roofs.to_dict("records"):
        name, peaks = roof["precision"], [[roof[f"{end}tflop_per_s"]] * 2 for end in _LEVELS]
        draw([roof["intensity"], right], peaks, colour_of(name), f"{name} GEMM peak")


def _kernels(panel: Any, kernels: pd.DataFrame) -> None:
    for kind, own in kernels.groupby("kind", sort=False):
        points = own["intensity"], own["tflop_per_s"]
        if kind == "gemm":
            colours = [colour_of(name) for name in own["precision"]]
            panel.scatter(*points, s=14, facecolors="none", edgecolors=colours)
            panel.scatter([], [], s=14, facecolors="none", edgecolors="#777777", label="a GEMM")
        else:
            style = impl_style(kind, set(kernels["kind"]) - {"gemm"}) | {"label": f"{kind} AdamW"}
            panel.plot(*points, linestyle="", zorder=4 if kind == "hwoptim" else 3, **style)
    steps = kernels[kernels["kind"] != "gemm"]
    for intensity, own in steps.groupby(steps["intensity"].round(2)):
        place, names = (intensity, own["tflop_per_s"].min()), ", ".join(own["precision"].unique())
        upright = {"rotation": 90, "ha": "center", "va": "top", "size": 8}
        panel.annotate(names, place, xytext=(0, -6), textcoords="offset points", **upright)


def precision_ratios(data: pd.DataFrame) -> Figure:
    figure, panels = device_panels(data, "Peak GEMM rate as a ratio to fp32", height=2.6)
    for panel, rows in panels:
        ratios = rows["speedup"]
        idle = rows["effect"] == "no effect"
        panel.barh(
            rows["precision"],
            ratios - 1,
            left=1,
            height=0.6,
            color=np.where(idle, "#cccccc", [colour_of(name) for name in rows["precision"]]),
            **speedup_whiskers(rows),
        )
        for row, (ratio, rate) in enumerate(rows[["speedup", "tflop_per_s"]].to_numpy()):
            text = f"{ratio:.3g}×, {rate:.3g} TFLOP/s"
            if idle.iloc[row]:
                text += ", no effect"
            panel.text(1.01, row, text, transform=panel.get_yaxis_transform(), va="center")
        panel.axvline(1, **GUIDE)
        panel.set(xscale="log", xlim=(data["speedup"].min() / 2, data["speedup"].max() * 2))
        panel.set_xlabel("Times the rate of fp32, with 95% interval (higher is better)")
        plain_log_ticks(panel.xaxis)
        panel.invert_yaxis()
    return figure


def pace_under_load(data: pd.DataFrame) -> Figure:
    figure, panels = device_panels(data, "Peak GEMM under unbroken load", height=2.8)
    for panel, rows in panels:
        for name, own in rows.groupby("precision", sort=False):
            panel.plot(own["seconds"], own["percent"], label=name, color=colour_of(name))
        panel.axhline(100, label="burst rate", **GUIDE)
        panel.set(xlabel="Seconds", ylabel="% of the burst rate")
        panel.set_ylim(bottom=0)
        panel.grid()
    add_legend(figure)
    return figure


def devices_side_by_side(data: pd.DataFrame) -> Figure:
    ceilings = data.groupby("name", sort=False)
    devices = list(data["device"].unique())
    down = math.ceil(len(ceilings) / _ACROSS)
    across = math.ceil(len(ceilings) / down)
    size = max(7.5, 2.6 + 2.3 * across), 0.7 + down * (0.9 + 0.36 * len(devices))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle("Measured ceilings (higher is better)", fontweight="bold")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
    panels[0].set_yticks(range(len(devices)), [textwrap.fill(name, 34) for name in devices])
    panels[0].set_ylim(len(devices) - 0.5, -0.5)
    for panel, (name, rows) in zip(panels, ceilings, strict=False):
        places = [devices.index(device) for device in rows["device"]]
        colours = [device_colour(position) for position in rows["position"]]
        bars = panel.barh(places, rows["value"], height=0.6, color=colours)
        panel.bar_label(bars, list(map(_label, rows.itertuples())), padding=3)
        for place in set(range(len(devices))) - set(places):
            panel.text(0, place, " none measured", va="center", color="#666666")
        panel.margins(x=0.7 if data["probe"].any() else 0.3)
        title = "Memory bandwidth" if name == "memory" else f"{name} GEMM"
        panel.set(title=title, xlabel=rows["unit"].iloc[0])
    for unused in panels[len(ceilings) :]:
        unused.set_visible(False)
    if data["disturbed"].any():
        figure.supxlabel("(!) Disturbed by other work", size=9)
    return figure


def _label(row: Any) -> str:
    number = f"{row.value:,.0f}" if row.value >= 100 else f"{row.value:.3g}"
    return f"{'(!) ' if row.disturbed else ''}{number}{' (probe)' if row.probe else ''}"
