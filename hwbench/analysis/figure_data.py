"""The numbers behind the figures: for each, a frame that holds every device."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from hwbench.analysis.cache_steps import find_steps, reported_caches, undisturbed_curve
from hwbench.analysis.ceilings import MEMORY, ceilings_of
from hwbench.analysis.latest import DeviceResults, Result, ids_of
from hwbench.analysis.training.frames import training_summaries

Frames = dict[str, pd.DataFrame]
Rows = Iterator[dict[str, Any]]

_TIME = ("median_ms", "median_low_ms", "median_high_ms")
_SPEEDUP = ("speedup", "speedup_low", "speedup_high")
_SLOWDOWN = ("slowdown", "slowdown_low", "slowdown_high")


def figure_frames(devices: Sequence[DeviceResults]) -> Frames:
    """A frame with no rows is left out. A number that is missing or not finite is NaN.

    `results` has the ids of the results that a row comes from, and `position` is its device's.
    """
    frames = {}
    labelled = [({"device": d.name, "position": index}, d) for index, d in enumerate(devices)]
    for name, rows_of in _SOURCES.items():
        if rows := [named | row for named, device in labelled for row in rows_of(device)]:
            frames[name] = pd.DataFrame(rows).replace([math.inf, -math.inf], math.nan)
    return frames


def _row(result: Result, texts: Sequence[str], numbers: Sequence[str]) -> dict[str, Any]:
    return {
        **{name: result.values.get(name) for name in texts},
        **{name: result.number(name) for name in numbers},
        "disturbed": result.disturbed,
        "results": [result.id],
    }


def _cold(device: DeviceResults, benchmark: str) -> list[Result]:
    results = device.passed(benchmark)
    return [r for r in results if r.measured and r.values.get("cache", "cold") == "cold"]


def _optimizer_steps(device: DeviceResults) -> Rows:
    """`sweep` marks the size sweep's single tensors."""
    rates = "gb_per_s", "ceiling_gb_per_s", "ceiling_pct"
    numbers = ("params", *_TIME, *rates, *_SPEEDUP, *_SLOWDOWN)
    seen = set()
    for result in _cold(device, "optimizer"):
        row = _row(result, ("optimizer", "shapes", "dtype", "impl", "baseline"), numbers)
        # For fp32 weights, "param" and "fp32" state are the same thing.
        key = row["optimizer"], row["shapes"], row["dtype"], result.state_dtype, row["impl"]
        if key not in seen:
            seen.add(key)
            sweep = bool(re.fullmatch(r"flat-\d+[kmg]", str(row["shapes"])))
            yield row | {"state": result.state_dtype, "peer": result.record.peer, "sweep": sweep}


def _working_sets(device: DeviceResults) -> Rows:
    """`kind` is "median" or "fast" for a curve, "step" for a measured step, or a cache's level."""
    curve, results = undisturbed_curve(device), device.passed("working_set")
    points = [("median", r.number("working_set_bytes"), r.number("gb_per_s")) for r in results]
    points += [("fast", size, rate) for size, rate in curve]
    points += [
        ("step", s.size, 2 / (1 / s.rate_before + 1 / s.rate_after)) for s in find_steps(curve)
    ]
    points += [(level, size, math.nan) for level, size in reported_caches(device).items()]
    disturbed = any(result.disturbed for result in results)
    for kind, size, rate in points if curve else ():
        own = ids_of(r for r in results if r.number("working_set_bytes") == size)
        point = {"kind": kind, "bytes": size, "gb_per_s": rate}
        yield point | {"disturbed": disturbed, "results": own or ids_of(results)}


def _precisions(device: DeviceResults) -> Rows:
    for result in device.passed("peak_gemm"):
        if result.number("speedup") > 0:
            numbers = ("tflop_per_s", *_SPEEDUP)
            yield _row(result, ("precision", "effect"), numbers)


def _is_plain_adamw(result: Result) -> bool:
    """Lion and the weight updates have nearly its intensity, and would be taken for it."""
    impl = str(result.values.get("impl"))
    return result.values.get("optimizer") == "adamw" and not impl.startswith("hwoptim-")


def _roofline(device: DeviceResults) -> Rows:
    """`kind` is "roof" for a precision's peak beside the bandwidth, and else names the kernel."""
    steps = [r for r in _cold(device, "optimizer") if _is_plain_adamw(r)]
    kernels = [*steps, *_cold(device, "gemm")]
    peaks = {row["name"]: row for row in ceilings_of(device)}
    memory = peaks.pop(MEMORY, None)
    if not (memory and peaks):
        return
    for name, peak in peaks.items():
        products = [r for r in kernels if r.values.get("precision") == name]
        yield {
            "kind": "roof",
            "precision": name,
            **_with_drift("gb_per_s", memory["value"], kernels),
            **_with_drift("tflop_per_s", peak["value"], products),
            "disturbed": peak["disturbed"] or memory["disturbed"],
            "results": list(dict.fromkeys(peak["results"] + memory["results"])),
        }
    for result in kernels:
        row = _row(result, (), ("tflop_per_s", "gb_per_s"))
        if row["tflop_per_s"] > 0 and row["gb_per_s"] > 0:
            values = result.values
            kind = values.get("impl") if result.built_in == "optimizer" else "gemm"
            yield row | {"kind": kind, "precision": values.get("precision", values.get("dtype"))}


def _with_drift(rate: str, ceiling: float, cases: Sequence[Result]) -> dict[str, float]:
    """A ceiling, and the range that it spans with the undisturbed probes beside these cases."""
    probes = (case.number(f"ceiling_{rate}") for case in cases if not case.disturbed)
    rates = [ceiling, *(probe for probe in probes if probe > 0)]
    return {rate: ceiling, f"low_{rate}": min(rates), f"high_{rate}": max(rates)}


def _gemm_errors(device: DeviceResults) -> Rows:
    for result in device.passed("gemm"):
        row = _row(result, ("dtype", "mode", "effect"), ("rel_error", "tflop_per_s"))
        if row["rel_error"] > 0 and (row["tflop_per_s"] > 0 or not result.measured):
            named = {"case": result.label, "precision": result.precision}
            yield row | named | {"emulated": not result.measured}


def _paces(device: DeviceResults) -> Rows:
    """The longest run in each precision, whose start a shorter one would only repeat."""
    by_length = sorted(device.passed("sustained"), key=lambda result: result.number("seconds"))
    for result in {result.precision: result for result in by_length}.values():
        curves, burst = result.record.curves, result.number("burst_tflop_per_s")
        for seconds, rate in zip(
            curves.get("seconds", []), curves.get("tflop_per_s", []), strict=False
        ):
            if burst > 0:
                point = {"seconds": seconds, "percent": 100 * rate / burst}
                yield _row(result, ("precision",), ()) | point


_SOURCES: dict[str, Callable[[DeviceResults], Rows]] = {
    "ceilings": ceilings_of,
    "steps": _optimizer_steps,
    "working_sets": _working_sets,
    "precisions": _precisions,
    "roofline": _roofline,
    "gemm": _gemm_errors,
    "paces": _paces,
    "training": training_summaries,
}
