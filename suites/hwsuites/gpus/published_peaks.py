"""A published card's best rate in each precision, which is all of its answer."""

from collections.abc import Iterator

from hwbench.results.cells import Cell
from hwbench.results.columns import Column
from hwbench.results.finding import Finding
from hwbench.results.numbers import significant
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults, Result
from hwbench.results.statement import Section, Statement, stated
from hwsuites.gpus.published import DECLARATION, MEAN_TIME, PEAKS, origin_of, remarks, sizes_of

ON_QUANTISING = "The time of a +quant kernel includes quantising its activations."


def best_rates(device: DeviceResults) -> dict[str, float]:
    """TFLOP/s by precision."""
    return {str(r.values["precision"]): r.number("tflop_per_s") for r in device.passed(PEAKS)}


def _answer(device: DeviceResults) -> Iterator[Statement]:
    if rates := best_rates(device):
        listed = ", ".join(f"{name} {significant(rate)}" for name, rate in rates.items())
        text = f"Best published TFLOP/s (imported): {listed}."
        text += f" {ON_QUANTISING}" * any("+quant" in name for name in rates)
        yield stated(Section.HARDWARE, text, *device.passed(PEAKS), rank=0)
        yield stated(Section.HARDWARE, origin_of(device), rank=0)


def _findings(device: DeviceResults) -> Iterator[Finding]:
    for result in device.passed(PEAKS):
        yield Finding(
            f"{result.values['precision']} reaches {significant(result.number('tflop_per_s'))} "
            f"TFLOP/s (imported), the best of {result.number('products'):,.0f} published products. "
            f"The time is that of {result.values.get('kernel')}."
        ).based_on(result)


def _product(result: Result) -> Cell:
    return Cell("×".join(f"{size:.0f}" for size in sizes_of(result)))


REPORT = Report(
    benchmarks={PEAKS: DECLARATION},
    columns=[MEAN_TIME, Column("product", "The fastest m×n×k.", _product, rank=4, numeric=False)],
    remarks=remarks,
    answer=_answer,
    findings=_findings,
)
