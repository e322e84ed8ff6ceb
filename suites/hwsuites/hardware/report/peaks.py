"""The most that a device delivered: its ceilings and roofline, and each precision's peak product.

A peak is also held under load, and says what its precision is good for.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.chart import Axis, Chart, Point, Series
from hwbench.results.columns import EMPTY, Cell, Column, metric_column, rate_with_spread, text_cell
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults, Result, Speed
from hwbench.results.specs import judged, unjudged, with_interval
from hwbench.results.statement import Priority, Section, Statement
from hwbench.store.schema import Declaration
from hwbench.wording import percent, ratio, significant
from hwsuites.hardware.report.memory import best_bandwidth

_MEMORY = "memory"
_PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "fp16-accumulation", "bf16", "e4m3", "e5m2")
PEAK_METRICS = common.ERRORS | common.ERROR_PARTS
SUSTAINED_METRICS = {
    "burst_tflop_per_s": unjudged(
        "TFLOP/s", "higher", "burst TFLOP/s", "Just after a rest.", "significant"
    ),
    "sustained_tflop_per_s": judged(
        "TFLOP/s",
        "higher",
        "sustained TFLOP/s",
        "Over the second half of an unbroken load.",
        "significant",
    ),
    **with_interval(
        "sustained_pct",
        unjudged(
            "%", "higher", "of burst", "The sustained rate as a share of the burst rate.", "percent"
        ),
    ),
}
_INPUTS = ("distribution", "m", "n", "k", "layout")

# Rates as ratios to fp32. fp64 runs at a half on hardware that is built for it, and else at 1/32.
_TRAP_BELOW = {"fp64": 1 / 8}
_NARROW_TRAP_BELOW = 2 / 3
# A wait for a core can double one product's time, and spare the next.
_DISTURBED_TRAP_BELOW = 1 / 3
_WORTHWHILE_FROM = 1.2


class _Ceiling(NamedTuple):
    result: Result
    metric: str

    @property
    def value(self) -> float:
        return self.result.number(self.metric)

    @property
    def is_a_probe(self) -> bool:
        return self.metric.startswith("ceiling")


def _ceilings(device: DeviceResults) -> dict[str, _Ceiling]:
    """Find each ceiling. Without its benchmark, the probe that ran beside other cases stands in."""
    found, best = {}, best_bandwidth(device)
    if best and best.measured:
        found[_MEMORY] = _Ceiling(best, "gb_per_s")
    elif probed := _typical_probe(device.results, "ceiling_gb_per_s"):
        found[_MEMORY] = probed
    timed = (r for r in device.passed("peak_gemm") if r.measured and r.number("tflop_per_s") > 0)
    # A switch that the device ignores would show fp32's rate under tf32's name.
    peaks = {r.values.get("precision"): r for r in timed if not common.has_no_effect(r)}
    for name in _PRECISIONS:
        products = [r for r in device.passed("gemm") if r.values.get("precision") == name]
        if name in peaks:
            found[name] = _Ceiling(peaks[name], "tflop_per_s")
        elif probed := _typical_probe(products, "ceiling_tflop_per_s"):
            found[name] = probed
    return found


def _summary(device: DeviceResults, *, with_probes: bool = True) -> Iterator[Statement]:
    peaks = {name: c for name, c in _ceilings(device).items() if with_probes or not c.is_a_probe}
    parts = []
    shown = {ceiling.result.id for ceiling in peaks.values()}
    if memory := peaks.pop(_MEMORY, None):
        parts.append(f"Memory: {significant(memory.value)} GB/s.")
    if peaks:
        is_small = max(peak.value for peak in peaks.values()) < 1
        unit, factor = ("GFLOP/s", 1e3) if is_small else ("TFLOP/s", 1)
        rates = (f"{name} {significant(factor * peak.value)}" for name, peak in peaks.items())
        parts.append(f"Peak {unit}: {', '.join(rates)}.")
    if parts:
        sources = (result for result in device.results if result.id in shown)
        yield Statement(" ".join(parts), Section.HARDWARE, Priority.MAIN).based_on(*sources)


def _typical_probe(results: list[Result], metric: str) -> _Ceiling | None:
    probed = [result for result in results if result.measured and result.number(metric) > 0]
    probed.sort(key=lambda result: result.number(metric))
    return _Ceiling(probed[len(probed) // 2], metric) if probed else None


def _unit(name: str) -> str:
    return "GB/s" if name == _MEMORY else "TFLOP/s"


def _side_by_side(devices: Sequence[DeviceResults]) -> Iterator[Chart]:
    bars: dict[str, list[Series]] = {}
    for at, device in enumerate(devices):
        for name, ceiling in _ceilings(device).items():
            text = significant(ceiling.value) + (" (probe)" if ceiling.is_a_probe else "")
            text = f"(!) {text}" if ceiling.result.disturbed else text
            point = Point(ceiling.value, device.name, [ceiling.result], text=text)
            bars.setdefault(name, []).append(Series("", [point], colour=at))
    if len({bar.colour for series in bars.values() for bar in series}) < 2:
        return
    for name, series in bars.items():
        part = "Memory bandwidth" if name == _MEMORY else f"{name} GEMM"
        axes = Axis(_unit(name), "higher"), Axis()
        yield Chart(
            "devices", "Measured ceilings", *axes, series, part=part, has_bars=True, only="plot"
        )


def _roofline(device: DeviceResults) -> Iterator[Chart]:
    """Chart each precision's roof, with its products and its plain AdamW steps."""
    steps = [
        result
        for result in common.measured_cold(device, "optimizer")
        if result.values.get("optimizer") == "adamw"
        and result.case.variant in ("hwoptim", "torch-fused")
    ]
    kernels = [*steps, *common.measured_cold(device, "gemm")]
    peaks = _ceilings(device)
    if not (memory := peaks.pop(_MEMORY, None)):
        return
    bandwidths = _with_drift("gb_per_s", memory, kernels)
    label = f"{significant(memory.value)} GB/s"
    for name, peak in peaks.items():
        cases = [r for r in kernels if _computed_in(r) == name and r.number("gb_per_s") > 0]
        roofs = list(zip(bandwidths, _with_drift("tflop_per_s", peak, cases), strict=True))
        corners = [1e3 * rate / bandwidth for bandwidth, rate in roofs]
        reach = [x for x in (*corners, *map(_intensity, cases)) if x > 0]
        roof = []
        for x in sorted({min(0.1, min(reach) / 2), *corners, 4 * max(reach)}):
            low, height, high = (min(x * bandwidth / 1e3, rate) for bandwidth, rate in roofs)
            roof.append(Point(x, height, label=label, low=low, high=high))
        sources = [peak.result, memory.result]
        series = [Series(f"{name} roof", roof, colour=name, line="solid", results=sources)]

        by_kernel = grouped(cases, lambda r: "" if r.built_in == "gemm" else r.case.variant)
        for impl, alike in by_kernel.items():
            points = [Point(_intensity(r), r.number("tflop_per_s"), [r], r.label) for r in alike]
            if impl:
                series.append(Series(f"{impl} AdamW", points, colour=impl, marker=impl))
            else:
                series.append(
                    Series(f"{name} GEMM", points, colour=name, marker="circle", is_open=True)
                )
        yield Chart(
            "roofline",
            "Roofline",
            Axis("Operations per byte", log=True),
            Axis("TFLOP/s", "higher", log=True),
            series,
            note="From measured ceilings. The band shows how far they drifted between probes. "
            "A point above it has beaten them, so the true roof is higher.",
            part=name,
        )


def _computed_in(result: Result) -> object:
    """A step computes in fp32, however narrow its weights are."""
    precision = result.values.get("precision", result.values.get("dtype"))
    return precision if result.built_in == "gemm" or precision == "fp64" else "fp32"


def _intensity(result: Result) -> float:
    return 1e3 * result.number("tflop_per_s") / result.number("gb_per_s")


def _with_drift(rate: str, ceiling: _Ceiling, cases: Sequence[Result]) -> list[float]:
    """Put a ceiling between the ends of its range with the undisturbed probes beside the cases."""
    probes = (case.number(f"ceiling_{rate}") for case in cases if not case.disturbed)
    rates = [ceiling.value, *(probe for probe in probes if probe > 0)]
    return [min(rates), ceiling.value, max(rates)]


CEILINGS_REPORT = Report(
    answer=_summary,
    also_reads=["bandwidth", "peak_gemm"],
    # A probe that stands in is the median of those beside all other cases.
    at_once=partial(_summary, with_probes=False),
    charts=_roofline,
    side_by_side=_side_by_side,
)


def _findings(device: DeviceResults) -> Iterator[Statement]:
    for result in device.paired("peak_gemm"):
        yield _precision(result).based_on(result)
    for result in device.passed("sustained"):
        yield _pace(result).based_on(result)


def _answer(device: DeviceResults) -> Iterator[Statement]:
    for result in device.paired("peak_gemm"):
        may_be_noise = result.disturbed and result.number("speedup") > _DISTURBED_TRAP_BELOW
        if _is_a_trap(result) and not (may_be_noise or common.has_no_effect(result)):
            name, slower = result.case.variant, 1 / result.number("speedup")
            autocast = ", under autocast too" if name in ("fp16", "bf16") else ""
            text = f"{name} matmuls{autocast}: {slower:.1f}x slower than fp32's here."
            priority = Priority.MINOR if name == "fp64" else Priority.MAIN
            yield Statement(text, Section.AVOID, priority).based_on(result)
    for result in device.passed("sustained"):
        yield _pace(result).based_on(result).placed(Section.HARDWARE, Priority.ASIDE)


def _job(result: Result) -> str | None:
    name = common.spelt(result.case.variant)
    return f"Matrix product in {name}" if result.built_in == "peak_gemm" else None


def _is_a_trap(result: Result) -> bool:
    return 0 < result.number("speedup") < _TRAP_BELOW.get(result.case.variant, _NARROW_TRAP_BELOW)


def _precision(result: Result) -> Statement:
    name, speedup = result.case.variant, result.number("speedup")
    if common.has_no_effect(result):
        return Statement(f"{name} has no effect on this device: the results are unchanged.")
    peak = f"{name} peaks at {rate_with_spread(result, 'tflop_per_s', 'TFLOP/s')}"
    if result.is_base or not speedup > 0:
        return Statement(f"{peak}.")
    if _is_a_trap(result):
        remedy = "Store in it, but multiply large matrices in fp32"
        remedy = "Avoid it" if name == "fp64" else remedy
        slower = f"{1 / speedup:.1f}x slower than fp32, even in its best layout"
        return Statement(f"{peak}. It is a trap: {slower}. {remedy}.", warning=True)
    compared = f"{peak}, {ratio(speedup)}x fp32"
    if name in ("fp16", "bf16") and speedup < _WORTHWHILE_FROM:
        return Statement(f"{compared}. It is storage-only: it saves memory, and no arithmetic.")
    return Statement(f"{compared}.")


def _pace(result: Result) -> Statement:
    kept, (low, high) = result.number("sustained_pct"), result.interval("sustained_pct")
    text = (
        f"Under {result.values.get('seconds')} s of load, {result.case.variant} keeps "
        f"{percent(kept)} of its burst rate ({low:.0f}–{high:.0f}%)"
    )
    if low > 100:
        return Statement(f"{text}. The bursts were the slower, so they cannot show a slowdown.")
    if not high < 100:
        return Statement(f"{text}, so no slowdown shows.")
    cause = result.values.get("throttle_reasons", "none")
    return Statement(f"{text}." if cause == "none" else f"{text}, held back by: {cause}.")


def _product_size(result: Result) -> Cell:
    if "layout" not in result.values:
        return EMPTY
    sizes = "×".join(text_cell(result, name).text for name in "mnk")
    return Cell(f"{sizes} {result.values['layout']}")


def _charts(device: DeviceResults) -> Iterator[Chart]:
    bars = []
    for result in (r for r in device.paired("peak_gemm") if r.number("speedup") > 0):
        (speedup, low, high), name = Speed.of(result), common.precision(result)
        text = f"{significant(speedup)}×, {significant(result.number('tflop_per_s'))} TFLOP/s"
        colour = name
        if common.has_no_effect(result):
            text, colour = f"{text}, no effect", "grey"
        bar = Point(speedup, common.spelt(name), [result], text=text, low=low, high=high)
        bars.append(Series("", [bar], colour=colour))
    axes = Axis("Times the rate of fp32", "higher", guides=[(1, "")]), Axis()
    note = "Each precision's peak GEMM over fp32's, with the 95% interval."
    yield Chart("precisions", "Precision ratios", *axes, bars, note=note, has_bars=True)

    # A shorter load would only repeat the start of the longest one.
    by_length = sorted(device.passed("sustained"), key=lambda result: result.number("seconds"))
    paces = []
    for name, result in {common.precision(result): result for result in by_length}.items():
        curves, burst = result.record.curves, result.number("burst_tflop_per_s")
        curve = zip(curves.get("seconds", []), curves.get("tflop_per_s", []), strict=False)
        points = [Point(seconds, 100 * rate / burst) for seconds, rate in curve if burst > 0]
        paces.append(Series(name, points, colour=name, line="solid", results=[result]))
    axes = Axis("Seconds"), Axis("% of burst", "higher", guides=[(100, "burst rate")])
    note = "The peak GEMM, against its rate just after a rest."
    yield Chart("sustained", "Under unbroken load", *axes, paces, note=note)


REPORT = Report(
    benchmarks={
        "peak_gemm": Declaration(PEAK_METRICS, inputs=_INPUTS),
        "sustained": Declaration(SUSTAINED_METRICS, inputs=_INPUTS),
    },
    columns=[
        Column(
            "product",
            "The fastest m×n×k and layout.",
            _product_size,
            rank=4,
            numeric=False,
            after="vendor peak",
        ),
        metric_column(SUSTAINED_METRICS, "burst_tflop_per_s", after="vendor peak"),
        metric_column(SUSTAINED_METRICS, "sustained_tflop_per_s", after="vendor peak"),
        metric_column(SUSTAINED_METRICS, "sustained_pct", after="vendor peak"),
        *(metric_column(PEAK_METRICS, name, rank=6) for name in common.ERROR_PARTS),
        common.SWITCH,
    ],
    job=_job,
    answer=_answer,
    findings=_findings,
    charts=_charts,
)
