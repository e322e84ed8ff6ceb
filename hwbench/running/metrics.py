"""Turn readings and declared work into a record's metrics and samples."""

import statistics
from collections.abc import Sequence

from hwbench.planning.protocol import Timed
from hwbench.results.specs import ENGINE_METRICS
from hwbench.store.schema import Metric, MetricSpec
from hwbench.timing.sampling import Estimate, Reading, median_with_interval, paired_ratio

Metrics = dict[str, Metric]
Readings = Sequence[Reading]
Samples = dict[str, list[float]]


def measured(name: str, value: float) -> Metrics:
    """One of the engine's own metrics, with the unit and the direction that its spec has."""
    spec = ENGINE_METRICS[name]
    return {name: Metric(value, spec.unit, spec.better)}


def samples_of(readings: Readings) -> Samples:
    """Each series, in round order. One with a gap is left out: missing must not read as 0."""
    series: dict[str, list[float | None]] = {
        "time_ms": [_milliseconds(r.seconds) for r in readings],
        "wall_ms": [_milliseconds(r.wall_seconds) for r in readings],
        "host_bound": [r.host_bound for r in readings],
        "throttled": [r.throttled for r in readings],
        "sm_clock_mhz": [r.sm_clock_mhz for r in readings],
        "cpu_wait_pct": [r.cpu_wait_pct and round(r.cpu_wait_pct, 1) for r in readings],
    }
    return {
        name: [float(value) for value in values if value is not None]
        for name, values in series.items()
        if None not in values
    }


def with_control(samples: Samples, control: Readings) -> Samples:
    """Add the control's times, if it has any. A round's wait is the longer of the two."""
    if not control:
        return samples
    beside = samples_of(control)
    added = {"control_ms": beside["time_ms"]}
    if "cpu_wait_pct" in samples.keys() & beside.keys():
        added["cpu_wait_pct"] = list(map(max, samples["cpu_wait_pct"], beside["cpu_wait_pct"]))
    return samples | added


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else float(f"{seconds * 1e3:.7g}")


def time_metrics(samples: Samples, timed: Timed) -> Metrics:
    time = median_with_interval(samples["time_ms"])
    seconds = time.median / 1e3
    metrics = _with_interval("median{}_ms", time, ENGINE_METRICS["median_ms"])
    metrics |= measured("rounds", len(samples["time_ms"]))
    for rate, amount in work_of(timed).items():
        metrics |= measured(rate, amount / seconds)
    for name, count in timed.counts.items():
        metrics[name] = Metric(float(count), "", "neither")
        metrics[f"{name}_per_s"] = Metric(count / seconds, "1/s", "higher")

    for name in ("wall_ms", "sm_clock_mhz"):
        if name in samples:
            metrics |= measured(name, statistics.median(samples[name]))
    for flag in ("throttled", "host_bound"):
        if flag in samples:
            metrics |= measured(f"{flag}_pct", 100 * statistics.mean(samples[flag]))
    return metrics


def times_per(samples: Samples, work: float) -> Samples:
    return {name: [v / work for v in values] for name, values in samples.items() if "_ms" in name}


def ratio_metrics(name: str, spec: MetricSpec, own: Samples, baseline: Samples) -> Metrics:
    """How many times as fast as the baseline; or as slow, for a ratio that is better lower."""
    above, below = (own, baseline) if spec.better == "lower" else (baseline, own)
    metrics = _with_interval(name + "{}", paired_ratio(above["time_ms"], below["time_ms"]), spec)
    if name == "speedup" and "wall_ms" in own:
        wall = paired_ratio(baseline["wall_ms"], own["wall_ms"]).median
        metrics |= measured("wall_speedup", wall)
    return metrics


def work_of(timed: Timed) -> dict[str, float]:
    """The declared work, under the name of the rate that it gives when divided by seconds."""
    work = {"gb_per_s": timed.bytes_moved / 1e9, "tflop_per_s": timed.flops / 1e12}
    return {rate: amount for rate, amount in work.items() if amount}


def ceiling_metrics(samples: Samples, timed: Timed) -> Metrics:
    """The share of the roofline, paired by round: a shared machine changes from second to second.

    The call can be no faster than the slower of its bytes and its operations allow.
    """
    metrics: Metrics = {}
    floors = []
    for rate, amount in work_of(timed).items():
        if ceilings := samples.get(f"ceiling_{rate}"):
            metrics |= measured(f"ceiling_{rate}", statistics.median(ceilings))
            floors.append([1e3 * amount / ceiling for ceiling in ceilings])
    if not floors:
        return {}
    percents = [100 * max(in_round) for in_round in zip(*floors, strict=True)]
    share = paired_ratio(percents, samples["time_ms"])
    return metrics | _with_interval("ceiling{}_pct", share, ENGINE_METRICS["ceiling_pct"])


def _with_interval(name: str, estimate: Estimate, spec: MetricSpec) -> Metrics:
    parts = zip(("", "_low", "_high"), estimate, strict=True)
    return {name.format(part): Metric(value, spec.unit, spec.better) for part, value in parts}
