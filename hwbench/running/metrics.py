"""Turn readings and declared work into a record's metrics and samples."""

import statistics
from collections.abc import Sequence

from hwbench.planning.protocol import Timed
from hwbench.store.schema import Better, Metric
from hwbench.timing.sampling import Reading
from hwbench.timing.statistics import Estimate, median_with_interval, paired_ratio

Metrics = dict[str, Metric]
Readings = Sequence[Reading]


def samples_of(readings: Readings) -> dict[str, list[float]]:
    """Each series, in round order. One with a gap is left out: missing must not read as 0."""
    series: dict[str, list[float | None]] = {
        "time_ms": [_milliseconds(r.seconds) for r in readings],
        "wall_ms": [_milliseconds(r.wall_seconds) for r in readings],
        "host_bound": [r.host_bound for r in readings],
        "throttled": [r.throttled for r in readings],
        "sm_clock_mhz": [r.sm_clock_mhz for r in readings],
    }
    return {
        name: [float(value) for value in values if value is not None]
        for name, values in series.items()
        if None not in values
    }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else float(f"{seconds * 1e3:.7g}")


def time_metrics(samples: dict[str, list[float]], timed: Timed) -> Metrics:
    time = median_with_interval(samples["time_ms"])
    seconds = time.median / 1e3
    metrics = _with_interval("median{}_ms", time, "ms", "lower")
    metrics["rounds"] = Metric(len(samples["time_ms"]), "", "neither")
    if timed.bytes_moved:
        metrics["gb_per_s"] = Metric(timed.bytes_moved / seconds / 1e9, "GB/s", "higher")
    if timed.flops:
        metrics["tflop_per_s"] = Metric(timed.flops / seconds / 1e12, "TFLOP/s", "higher")
    for name, count in timed.counts.items():
        metrics[name] = Metric(float(count), "", "neither")
        metrics[f"{name}_per_s"] = Metric(count / seconds, "1/s", "higher")

    if "wall_ms" in samples:
        metrics["wall_ms"] = Metric(statistics.median(samples["wall_ms"]), "ms", "lower")
    if "sm_clock_mhz" in samples:
        clock = statistics.median(samples["sm_clock_mhz"])
        metrics["sm_clock_mhz"] = Metric(clock, "MHz", "neither")
    for flag in ("throttled", "host_bound"):
        if flag in samples:
            metrics[f"{flag}_pct"] = Metric(100 * statistics.mean(samples[flag]), "%", "lower")
    return metrics


def speedup_metrics(own: dict[str, list[float]], baseline: dict[str, list[float]]) -> Metrics:
    ratio = paired_ratio(baseline["time_ms"], own["time_ms"])
    metrics = _with_interval("speedup{}", ratio, "x", "higher")
    if "wall_ms" in own:
        wall = paired_ratio(baseline["wall_ms"], own["wall_ms"]).median
        metrics["wall_speedup"] = Metric(wall, "x", "higher")
    return metrics


def ceiling_metrics(samples: dict[str, list[float]], bytes_moved: int) -> Metrics:
    """Paired by round, because a shared machine's bandwidth changes from second to second."""
    ceilings = samples["ceiling_gb_per_s"]
    percents = [100 * bytes_moved / (ms * 1e6) for ms in samples["time_ms"]]
    return {
        "ceiling_gb_per_s": Metric(statistics.median(ceilings), "GB/s", "higher"),
        **_with_interval("ceiling{}_pct", paired_ratio(percents, ceilings), "%", "higher"),
    }


def _with_interval(name: str, estimate: Estimate, unit: str, better: Better) -> Metrics:
    parts = zip(("", "_low", "_high"), estimate, strict=True)
    return {name.format(part): Metric(value, unit, better) for part, value in parts}
