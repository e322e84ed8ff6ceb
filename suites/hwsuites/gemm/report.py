"""Matrix products: their errors, and what each GEMM switch buys and costs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.chart import Axis, Chart, Point, Series
from hwbench.results.columns import Cell, Column, metric_cell, metric_column
from hwbench.results.report import Filter, Report
from hwbench.results.result import LEVEL, DeviceResults, Result, Speed
from hwbench.results.specs import judged, unjudged, with_interval
from hwbench.results.statement import Priority, Section, Statement
from hwbench.store.schema import Declaration
from hwbench.wording import counted, percent, ratio, times
from hwsuites.gemm.generations import FP8_FORMATS

_CHECKS = {
    "torch_tolerance_holds": judged(
        "",
        "higher",
        "assert_close",
        "Whether torch.testing.assert_close accepts the result, at its default tolerance.",
    ),
    "nonfinite_pct": judged(
        "%",
        "lower",
        "non-finite",
        "Results that are NaN or infinite, on large inputs whose exact results are all 0.",
        "percent",
    ),
}
METRICS = common.ERRORS | common.ERROR_PARTS | _CHECKS
OVER_STRICT = with_interval(
    "mode_speedup",
    unjudged(
        "x", "higher", "vs strict", "The speed-up over strict mode in the same dtype.", "times"
    ),
)


def _answer(device: DeviceResults) -> Iterator[Statement]:
    products = [result for result in device.passed("gemm") if result.measured]
    for statement in _default_switch(products, device):
        yield statement.placed(Section.REDUCTION, Priority.SUPPORTING)
    warnings = [finding for finding in _findings(device) if finding.warning] if products else []
    for finding in (*islice(_fp8_findings(products, device), 1), *warnings):
        yield finding.placed(Section.REDUCTION, Priority.DETAIL)


def _at_once(device: DeviceResults) -> Iterable[Statement]:
    """Without a product in torch's default mode, the answer depends on the training runs."""
    has_default = any(result.measured for result in _with(device.passed("gemm"), mode="reduced"))
    return _answer(device) if has_default else ()


def _default_switch(products: list[Result], device: DeviceResults) -> Iterator[Statement]:
    """Say whether reduced-precision reduction, which torch allows by default, matters here."""
    defaults = _with(products, mode="reduced")
    switch = "torch's allow_*_reduced_precision_reduction"
    if changed := _with(defaults, effect="changes results"):
        for dtype in dict.fromkeys(result.values.get("dtype") for result in changed):
            name = f"torch's default, allow_{dtype}_reduced_precision_reduction=True,"
            results = _with(defaults, dtype=dtype)
            yield _switch(f"Matters in {dtype}. {name}", results, products, "False")
    elif defaults:
        shapes = counted(len({result.group for result in defaults}), "matmul shape")
        text = f"Does not matter here: {switch} gave identical results on and off ({shapes})."
        if moved := _only_in_speed(defaults, device):
            text = f"{switch} changed no bit ({shapes}), but gives {_gains(moved)} the speed."
        yield Statement(text, results=defaults)
    elif device.passed("screening"):
        # A job's screening has tried the modes that its device has.
        return
    elif (runs := device.passed("convergence")) and not any(map(common.emulates_a_card, runs)):
        text = f"Does not matter here: {switch} is for NVIDIA's GPUs."
        if device.kind.has_reduction_switches:
            text = "Not measured. `hwbench run gemm` shows whether the switch matters here."
        yield Statement(text)


def _with(results: Iterable[Result], **values: object) -> list[Result]:
    return [result for result in results if values.items() <= result.values.items()]


def _products(device: DeviceResults) -> list[Result]:
    """Leave out those of emulated cards, which have their report in `tensor_cores`."""
    return [result for result in device.passed("gemm") if not common.emulates_a_card(result)]


def _fp8_findings(products: list[Result], device: DeviceResults) -> Iterator[Statement]:
    def when(result: Result) -> object:
        return result.group, result.values["run_id"]

    bf16 = {when(r): r.number("tflop_per_s") for r in _with(products, dtype="bf16", mode="strict")}
    for dtype in FP8_FORMATS:
        if not (results := _with(products, dtype=dtype)):
            continue
        parts = []
        for name, cause in (("quantisation_error", "quantising"), ("accumulation_error", "adding")):
            if errors := [r.number(name) for r in results if r.number(name) >= 0]:
                ends = dict.fromkeys(f"{end(errors):.1e}" for end in (min, max))
                parts.append(f"{' to '.join(ends)} from {cause}")
        text = f"fp8 ({dtype}) has a relative error of {' and '.join(parts)}."
        gains = (r.number("tflop_per_s") / bf16[when(r)] for r in results if when(r) in bf16)
        if not any(result.number("median_ms") > 0 for result in results):
            text += f" This {device.kind.noun} only converts fp8, so it has no fp8 speed."
        elif speeds := _span(gains):
            text += f" It runs at {speeds} the speed of bf16, not counting the quantising."
        yield Statement(text).based_on(*results)


def _findings(device: DeviceResults) -> Iterator[Statement]:
    products = _products(device)
    measured = [result for result in products if result.measured]
    yield from _fp8_findings(measured, device)
    variants = grouped(products, lambda r: (not r.measured, r.values["mode"], r.values["dtype"]))
    idle = []
    for (emulated, mode, dtype), results in sorted(variants.items()):
        name = f"Emulated {dtype} {mode}" if emulated else f"{dtype} {mode}"
        if mode == "strict":
            yield from () if emulated else _strict(dtype, results)
            continue
        if _with(results, effect="changes results"):
            # fp32 needs no emulation to be strict, so the real product stands in.
            bases = measured + variants.get((emulated, "strict", dtype), [])
            yield _switch(name, results, bases, "strict mode")
        elif not emulated:
            idle.append(name)
        if moved := _only_in_speed(results, device):
            yield Statement(
                f"{name} changes no bit of {counted(len(moved), 'product')}, "
                f"but gives {_gains(moved)} the speed of strict mode."
            ).based_on(*moved)
    if idle:
        yield Statement(f"These switches had no effect on any product's bits: {', '.join(idle)}.")


def _only_in_speed(results: list[Result], device: DeviceResults) -> list[Result]:
    """Pick those whose switch changed only their speed. Without such a switch, a gain is noise."""
    same = (r for r in results if r.values.get("effect") != "changes results")
    moved = [result for result in same if not Speed.of(result, "mode_speedup").ties(LEVEL)]
    return moved if device.kind.has_reduction_switches else []


def _strict(dtype: str, results: list[Result]) -> Iterator[Statement]:
    rivals = [result for result in results if not result.is_base and result.number("speedup") > 0]
    if rivals := sorted(rivals, key=lambda result: result.number("speedup")):
        ends = (f"{times(r.number('speedup'))} ({r.label})" for r in (rivals[0], rivals[-1]))
        speeds = " to ".join(dict.fromkeys(ends))
        yield Statement(f"{dtype} products run at {speeds} the speed of fp32.").based_on(*results)
    narrow = [
        result
        for result in results
        if result.values.get("rounded_partials")
        or result.number("nonfinite_pct") > 0
        or result.values.get("accumulator") in ("fp16", "bf16")
    ]
    if narrow:
        yield Statement(
            f"Even in strict mode, {dtype} sums were rounded to 16 bits, or overflowed, in "
            f"{len(narrow)} of {len(results)} products, such as {narrow[0].label}.",
            warning=True,
        )


def _switch(name: str, results: list[Result], bases: list[Result], rival: str) -> Statement:
    """Say what a switch does to the products that it changes, against the strict `bases`."""

    def product(result: Result) -> object:
        return result.group, result.values.get("dtype"), result.values.get("scaling")

    changed = _with(results, effect="changes results")
    # In fp8 the quantisation would hide what the mode does.
    is_fp8 = changed[0].values.get("dtype") in FP8_FORMATS
    error, noun = ("accumulation_error", "accumulation error") if is_fp8 else ("rel_error", "error")
    strict = {product(result): result.number(error) for result in _with(bases, mode="strict")}
    errors = (r.number(error) / base for r in changed if (base := strict.get(product(r), 0)) > 0)
    spans = {"speed": _gains(changed), noun: _span(errors)}
    text = f"{name} changes {len(changed)} of {counted(len(results), 'product')}"
    if against := [f"{span} the {what}" for what, span in spans.items() if span]:
        text += f", to {' and '.join(against)} of {rival}"
    if (overflow := max(result.number("nonfinite_pct") for result in changed)) > 0:
        text += f". With large values, up to {percent(overflow)} of the results are inf or NaN"
    return Statement(f"{text}.").based_on(*changed)


def _gains(results: list[Result]) -> str:
    return _span(result.number("mode_speedup") for result in results)


def _span(ratios: Iterable[float]) -> str:
    known = [value for value in ratios if value > 0]
    if not known:
        return ""
    return "–".join(dict.fromkeys((ratio(min(known)), ratio(max(known))))) + "x"


def _remarks(result: Result) -> Iterator[str]:
    is_untimed = result.record.status == "ok" and "median_ms" not in result.record.metrics
    if is_untimed and result.measured and result.values.get("dtype") in FP8_FORMATS:
        yield "no time, because this device only converts fp8, and multiplies in a wider format"


def _tolerance_holds(result: Result) -> Cell:
    return metric_cell(
        result, "torch_tolerance_holds", lambda holds: "passes" if holds else "fails"
    )


def _sums(result: Result) -> Cell:
    values = result.values
    parts = [str(values["accumulator"])] if "accumulator" in values else []
    if values.get("rounded_partials"):
        parts.append(f"{values.get('splits', 'some')} rounded")
    if inputs := values.get("rounded_inputs"):
        parts.append(f"{inputs} inputs")
    return Cell(", ".join(parts))


def _charts(device: DeviceResults) -> Iterator[Chart]:
    """Chart speed against error. Products that have no speed get a row for each mode."""
    products = _products(device)
    timed = [result for result in products if result.measured and result.number("tflop_per_s") > 0]
    untimed = [r for r in products if r.measured and not r.number("tflop_per_s") > 0]
    effective = [result for result in timed if not common.has_no_effect(result)]
    emulated = [result for result in products if not result.measured]
    note = "A point for each shape, with its error against float64."
    note += " Modes that changed no bit are left out." if 0 < len(effective) < len(timed) else ""
    errors = Axis("Relative error", "lower", log=True, ticks="exponent")
    speeds = Axis("TFLOP/s", "higher", log=True)

    def by_mode(results: list[Result]) -> Iterator[Series]:
        modes = grouped(results, lambda r: (r.values.get("dtype"), str(r.values.get("mode"))))
        for (dtype, mode), alike in modes.items():
            name, is_timed = f"{common.spelt(dtype)} {mode}", alike[0].number("tflop_per_s") > 0
            is_timed &= alike[0].measured
            points = []
            for result in alike:
                height = result.number("tflop_per_s") if is_timed else name
                points.append(Point(result.number("rel_error"), height, [result], result.label))
            colour = common.precision(alike[0])
            yield Series(name if is_timed else "", points, colour=colour, marker=mode)

    title = "GEMM speed against error"
    yield Chart("gemm", title, errors, speeds, [*by_mode(effective or timed)], note=note)
    part = "Without a speed on this device"
    yield Chart("gemm", title, errors, Axis(), [*by_mode(untimed)], note=note, part=part)
    part = "A model of a GPU's rounding, without a speed"
    yield Chart("gemm", title, errors, Axis(), [*by_mode(emulated)], note=note, part=part)


def _filters(device: DeviceResults) -> Iterator[Filter]:
    products = [result for result in device.results if result.record.benchmark == "gemm"]
    for name, axis in {"Precision": "dtype", "Mode": "mode", "Shape": "shapes"}.items():
        values = [(r, common.spelt(r.record.axes.get(axis, "none"))) for r in products]
        yield Filter(name.lower(), name, values)


REPORT = Report(
    benchmarks={
        "gemm": Declaration(
            METRICS | OVER_STRICT, inputs=("distribution", "m", "n", "k", "library")
        )
    },
    view="gemm",
    columns=[
        metric_column(OVER_STRICT, "mode_speedup", rank=2, after="wall speed-up"),
        # The error is a product's main figure, so a narrow terminal keeps it.
        metric_column(METRICS, "rel_error", rank=1, after="extra memory"),
        *(
            metric_column(METRICS, name, rank=2, after="extra memory")
            for name in common.ERROR_PARTS
        ),
        replace(
            metric_column(METRICS, "torch_tolerance_holds", rank=5, cell=_tolerance_holds),
            better="neither",
        ),
        metric_column(METRICS, "nonfinite_pct", rank=3),
        Column(
            "summed in",
            "What crafted inputs showed: the accumulator, about how many partial sums were rounded "
            "to 16 bits, and what the inputs were rounded to.",
            _sums,
            rank=3,
            numeric=False,
        ),
        common.SWITCH,
    ],
    remarks=_remarks,
    answer=_answer,
    at_once=_at_once,
    findings=_findings,
    charts=_charts,
    filters=_filters,
)
