"""The most that a device delivered, in bandwidth and in each precision, and its roofline."""

from collections.abc import Iterator, Sequence

from hwbench.hardware.catalogue import cards
from hwbench.results import common
from hwbench.results.numbers import significant
from hwbench.results.report import FrameRow, Report, frame_row
from hwbench.results.result import DeviceResults, Result
from hwbench.results.statement import Section, Statement, stated
from hwsuites.hardware.report.memory import best_bandwidth

MEMORY = "memory"
PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "fp16-accumulation", "bf16", "e4m3", "e5m2")


def _ceilings(device: DeviceResults) -> Iterator[FrameRow]:
    """Without the benchmark of a ceiling, the probe that ran beside other cases stands in."""
    best = best_bandwidth(device)
    if best and best.measured:
        yield _measured(MEMORY, best, "gb_per_s")
    elif probed := _typical_probe(device.results, "ceiling_gb_per_s"):
        yield _measured(MEMORY, probed, "ceiling_gb_per_s")

    peaks = {r.values.get("precision"): r for r in _effective_peaks(device)}
    for name in PRECISIONS:
        products = [r for r in device.passed("gemm") if r.values.get("precision") == name]
        if name in peaks:
            yield _measured(name, peaks[name], "tflop_per_s")
        elif probed := _typical_probe(products, "ceiling_tflop_per_s"):
            yield _measured(name, probed, "ceiling_tflop_per_s")


def _answer(device: DeviceResults) -> Iterator[Statement]:
    rows = {row["name"]: row for row in _ceilings(device)}
    shown = {key for row in rows.values() for key in row["results"]}
    parts = []
    if memory := rows.pop(MEMORY, None):
        parts.append(f"Memory: {significant(memory['value'])} GB/s.")
    if rows:
        is_small = max(row["value"] for row in rows.values()) < 1
        unit, factor = ("GFLOP/s", 1e3) if is_small else ("TFLOP/s", 1)
        peaks = (f"{name} {significant(factor * row['value'])}" for name, row in rows.items())
        parts.append(f"Peak {unit}: {', '.join(peaks)}.")
    if parts:
        sources = (result for result in device.results if result.id in shown)
        yield stated(Section.HARDWARE, " ".join(parts), *sources, rank=2)


def vendors_ceilings() -> Iterator[FrameRow]:
    """Describe each card of the catalogue, with its vendor's peaks as ceilings."""
    for card in cards():
        peaks = {name: card.tflop_per_s[name] for name in PRECISIONS if name in card.tflop_per_s}
        facts = {name: getattr(card, name) for name in ("name", "architecture", "tdp_w", "source")}
        rows = [_row(name, value) for name, value in ({MEMORY: card.gb_per_s} | peaks).items()]
        yield facts | {"ceilings": rows}


def _effective_peaks(device: DeviceResults) -> Iterator[Result]:
    """A switch that the device ignores would show fp32's rate under tf32's name."""
    for result in device.passed("peak_gemm"):
        if (
            result.measured
            and result.number("tflop_per_s") > 0
            and not common.has_no_effect(result)
        ):
            yield result


def _typical_probe(results: list[Result], metric: str) -> Result | None:
    probed = [result for result in results if result.measured and result.number(metric) > 0]
    probed.sort(key=lambda result: result.number(metric))
    return probed[len(probed) // 2] if probed else None


def _row(name: str, value: float) -> FrameRow:
    return {"name": name, "value": value, "unit": "GB/s" if name == MEMORY else "TFLOP/s"}


def _measured(name: str, result: Result, metric: str) -> FrameRow:
    source = {"disturbed": result.disturbed, "results": [result.id]}
    return _row(name, result.number(metric)) | source | {"probe": metric.startswith("ceiling")}


def _is_plain_adamw(result: Result) -> bool:
    """Lion and the weight updates have nearly its intensity, and would be taken for it."""
    impl = str(result.values.get("impl"))
    return result.values.get("optimizer") == "adamw" and not impl.startswith("hwoptim-")


def _roofline(device: DeviceResults) -> Iterator[FrameRow]:
    """`kind` is "roof" for a precision's peak beside the bandwidth, and else names the kernel."""
    steps = [r for r in common.measured_cold(device, "optimizer") if _is_plain_adamw(r)]
    kernels = [*steps, *common.measured_cold(device, "gemm")]
    peaks = {row["name"]: row for row in _ceilings(device)}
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
        row = frame_row(result, (), ("tflop_per_s", "gb_per_s"))
        if row["tflop_per_s"] > 0 and row["gb_per_s"] > 0:
            values = result.values
            kind = values.get("impl") if result.built_in == "optimizer" else "gemm"
            yield row | {"kind": kind, "precision": values.get("precision", values.get("dtype"))}


def _with_drift(rate: str, ceiling: float, cases: Sequence[Result]) -> dict[str, float]:
    """A ceiling, and the range that it spans with the undisturbed probes beside these cases."""
    probes = (case.number(f"ceiling_{rate}") for case in cases if not case.disturbed)
    rates = [ceiling, *(probe for probe in probes if probe > 0)]
    return {rate: ceiling, f"low_{rate}": min(rates), f"high_{rate}": max(rates)}


REPORT = Report(answer=_answer, frames={"ceilings": _ceilings, "roofline": _roofline})
