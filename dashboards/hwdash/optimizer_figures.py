"""The figures of the optimizer suite. Each device has its own panel."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from hwdash.colours import colour_of
from hwdash.style import (
    GUIDE,
    Paging,
    add_legend,
    impl_style,
    name_panel,
    plain_log_ticks,
    speedup_whiskers,
    warning,
)

# More would not fit the width of a page.
_PANELS_ACROSS = 2
_BY_MODEL = Paging(together=["optimizer", "shapes"], row="case", most_rows=36)


def optimizer_figures(steps: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Those that have data, by name."""
    naming = steps[["optimizer", "shapes", "dtype", "state"]].to_numpy()
    steps = steps.assign(case=[_case_name(*row) for row in naming])
    models = steps[~steps["sweep"]]
    paired = models[models["slowdown"] > 0]
    # Where the base is the only rival, the speed-ups have said it all.
    paired = paired if (paired["impl"] != paired["baseline"]).any() else paired[:0]
    own = models[~models["peer"]].dropna(subset="speedup")
    names = own["case"].where(own["impl"] == "hwoptim", own["case"] + ": " + own["impl"])
    yield from _BY_MODEL.figures("speedup", own.assign(case=names), _speedups)
    yield from _BY_MODEL.figures("slowdown", paired, _slowdowns)
    streaming = models[models["ceiling_tflop_per_s"].isna()].dropna(subset="ceiling_pct")
    yield from _BY_MODEL.figures("ceiling", streaming, _ceiling_shares)
    sweep = steps[steps["sweep"] & (steps["state"] == steps["dtype"])]
    if not sweep.empty:
        yield "sweep", _size_sweep(sweep)


def _case_name(optimizer: str, shapes: str, dtype: str, state: str) -> str:
    return f"{optimizer} {shapes} {dtype}, {state} state"


def _panels(data: pd.DataFrame, title: str) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    """A row per case and a panel per device. A case that a device lacks leaves its row empty."""
    in_order = data.sort_values(["optimizer", "shapes"], key=lambda s: pd.Series(s.factorize()[0]))
    cases = in_order["case"].unique()
    data = data.assign(row=data["case"].map({case: row for row, case in enumerate(cases)}))
    devices = data.groupby("device", sort=False)
    across = min(_PANELS_ACROSS, len(devices))
    down = math.ceil(len(devices) / across)
    size = (1.5 + 0.07 * max(30, *map(len, cases)) + 4 * across, down * (2 + 0.26 * len(cases)))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).flatten()
    panels = grid[: len(devices)]
    for unused in grid[len(devices) :]:
        unused.remove()
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    for panel, (device, rows) in zip(panels, devices, strict=True):
        name_panel(panel, device, rows)
        panel.tick_params(labelbottom=True)
    return figure, zip(panels, (rows for _, rows in devices), strict=True)


def _speedups(data: pd.DataFrame) -> Figure:
    baselines = data["baseline"].unique()
    against = baselines[0] if len(baselines) == 1 else "the peer named"
    plain = data["impl"] == "hwoptim"
    whose = "hwoptim's step" if plain.all() else "hwoptim's step, or the one named,"
    figure, panels = _panels(data, f"Speed-up of {whose} over {against}")
    for panel, rows in panels:
        bars = panel.barh(
            rows["row"],
            rows["speedup"],
            height=0.7,
            color=[colour_of(dtype) for dtype in rows["dtype"]],
            **speedup_whiskers(rows),
        )
        names = [f" {name}" if len(baselines) > 1 else "" for name in rows["baseline"]]
        labels = [f"{x:.2f}×{name}" for x, name in zip(rows["speedup"], names, strict=True)]
        panel.bar_label(bars, labels, padding=4)
        panel.axvline(1, zorder=0.6, **GUIDE)
        panel.margins(x=0.15 if len(baselines) == 1 else 0.5)
        panel.set_xlabel("Times as fast in device time, with 95% interval (higher is better)")
    return figure


def _slowdowns(data: pd.DataFrame) -> Figure:
    figure, panels = _panels(data, "Time of each step as a ratio to plain hwoptim's")
    for panel, rows in panels:
        for impl, own in rows.groupby("impl", sort=False):
            style = impl_style(impl, data["impl"])
            panel.plot(own["slowdown"], own["row"], linestyle="", **style)
            ends = own["slowdown_low"], own["slowdown_high"]
            panel.hlines(own["row"], *ends, color=style["color"], linewidth=0.6)
        panel.axvline(1, **GUIDE)
        panel.set(xscale="log", xlabel="Times as slow, with 95% interval (lower is better)")
        plain_log_ticks(panel.xaxis)
        panel.grid()
    add_legend(figure)
    return figure


def _ceiling_shares(data: pd.DataFrame) -> Figure:
    figure, panels = _panels(data, "Share of the measured bandwidth ceiling")
    for panel, rows in panels:
        for impl, own in rows.groupby("impl", sort=False):
            style = impl_style(impl, data["impl"])
            panel.plot(own["ceiling_pct"], own["row"], linestyle="", **style)
        ceiling = rows["ceiling_gb_per_s"].median()
        panel.axvline(100, **GUIDE)
        panel.set_xlim(0, max(105, data["ceiling_pct"].max() + 5))
        label = f"% of the ceiling, typically {ceiling:,.0f} GB/s (higher is better)"
        beaten = "\nOver 100%: it is level with the probe, or has beaten it"
        panel.set_xlabel(label + beaten * bool(rows["ceiling_pct"].max() >= 100.5))
        panel.grid()
    add_legend(figure)
    return figure


def _size_sweep(data: pd.DataFrame) -> Figure:
    sweeps = data.groupby(["device", "optimizer"], sort=False)
    dtypes = list(data["dtype"].unique())
    size = (max(7.5, 3 * len(dtypes)), 0.8 + 2.7 * len(sweeps))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle("One tensor, from a cold cache", fontweight="bold")
    bands = figure.subfigures(len(sweeps), 1, squeeze=False)[:, 0]
    for band, ((device, optimizer), sweep) in zip(bands, sweeps, strict=True):
        panels = band.subplots(1, len(dtypes), sharex=True, sharey=True, squeeze=False)[0]
        panels[0].set_ylabel("GB/s (higher is better)")
        on_device = sweep.sort_values("params", kind="stable")
        band.suptitle(f"{optimizer} on {device}{warning(on_device)}", fontsize=9)
        for panel, dtype in zip(panels, dtypes, strict=True):
            rows = on_device[on_device["dtype"] == dtype]
            for impl, own in rows.groupby("impl", sort=False):
                panel.plot(own["params"], own["gb_per_s"], **impl_style(impl, data["impl"]))
            ceilings = rows.groupby("params")["ceiling_gb_per_s"].first()
            panel.plot(ceilings, marker="_", label="ceiling", **GUIDE)
            title = f"{dtype}: not run" if rows.empty else f"{dtype}, {dtype} state"
            panel.set(xscale="log", xlabel="Parameters", title=title)
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
            panel.xaxis.set_minor_formatter("")
            panel.grid()
        panels[0].set_ylim(bottom=0)
    add_legend(figure)
    return figure
