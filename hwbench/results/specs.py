"""The metrics that the engine measures for any benchmark."""

import re

from hwbench.store.schema import Better, MetricSpec


def unjudged(
    unit: str, better: Better, heading: str = "", meaning: str = "", format: str = ""
) -> MetricSpec:
    """For a metric that repeats one that is judged, or that describes the machine."""
    return MetricSpec(unit, better, heading=heading, meaning=meaning, format=format, judged=False)


def with_interval(name: str, spec: MetricSpec) -> dict[str, MetricSpec]:
    """An estimate and the ends of its interval. `name` has {} where those have _low and _high."""
    end = unjudged(spec.unit, spec.better)
    return {name.format(""): spec, name.format("_low"): end, name.format("_high"): end}


def interval_names(metric: str) -> tuple[str, str]:
    """Name the ends of a metric's interval, which stand before a unit such as `_ms`."""
    pattern = re.sub(r"(_ms|_pct)?$", r"{}\1", metric, count=1)
    return pattern.replace("{}", "_low"), pattern.replace("{}", "_high")


ENGINE_METRICS = {
    **with_interval(
        "median{}_ms",
        MetricSpec(
            "ms",
            "lower",
            heading="ms",
            meaning="Median time of one call; device time on a GPU.",
            judged=True,
        ),
    ),
    "wall_ms": MetricSpec(
        "ms",
        "lower",
        heading="wall ms",
        meaning="Host time, to the end of the work.",
        format="significant",
    ),
    "rounds": MetricSpec("", "neither"),
    **with_interval(
        "speedup{}",
        unjudged(
            "x",
            "higher",
            "speed-up",
            "Times as fast as the baseline: the median of the ratios, round by round.",
        ),
    ),
    **with_interval(
        "wall_speedup{}", unjudged("x", "higher", "wall speed-up", "The same ratio in wall time.")
    ),
    "gb_per_s": unjudged(
        "GB/s",
        "higher",
        "GB/s",
        "The fewest bytes that the work needs, over the time.",
        "significant",
    ),
    "tflop_per_s": unjudged(
        "TFLOP/s",
        "higher",
        "TFLOP/s",
        "Trillions of floating-point operations per second.",
        "significant",
    ),
    "ceiling_gb_per_s": unjudged("GB/s", "higher"),
    "ceiling_tflop_per_s": unjudged("TFLOP/s", "higher"),
    **with_interval(
        "ceiling{}_pct",
        unjudged(
            "%",
            "higher",
            "ceiling",
            "Share of what the device delivered in the same rounds to a probe: a loop that only "
            "streams memory, or the fastest matrix product where that is the limit.",
            "percent",
        ),
    ),
    "vendor_peak_pct": unjudged(
        "%",
        "higher",
        "vendor peak",
        "Share of the rate that NVIDIA publishes for the card, which is not a measurement.",
        "percent",
    ),
    "peak_extra_bytes": unjudged(
        "B", "lower", "extra memory", "Peak memory that one call allocates.", "bytes"
    ),
    "cpu_wait_pct": unjudged("%", "lower"),
    "throttled_pct": unjudged("%", "lower"),
    "host_bound_pct": unjudged("%", "lower"),
    "other_processes": unjudged("", "lower"),
    "power_w": MetricSpec(
        "W",
        "neither",
        heading="W",
        meaning="The card's power while the call is repeated. ? marks an unreliable reading, "
        "and n/a one that the card does not give.",
    ),
    "energy_per_step_j": unjudged("J", "lower", "J", "Energy of one call."),
    "sm_clock_mhz": MetricSpec(
        "MHz", "neither", heading="MHz", meaning="The SM clock after each sample.", format=".0f"
    ),
    "temperature_c": unjudged("°C", "lower", "°C", "The highest temperature.", ".0f"),
}
