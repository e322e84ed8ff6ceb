"""Row-wise Adagrad: its speed against FBGEMM and against touching the same rows."""

from collections.abc import Iterator
from functools import partial

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.columns import Cell, Column, estimate_cell, metric_column
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults, Result
from hwbench.results.specs import unjudged, with_interval
from hwbench.results.statement import Priority, Section, Statement
from hwbench.store.schema import Declaration, MetricSpec
from hwbench.wording import counted, percent, times

METRICS = common.REL_ERROR | common.STATE_SIZE

_BARE_KERNEL = "fbgemm-kernel default"
# By variant, what is timed.
_PEERS = {
    "fbgemm default": "FBGEMM's whole embedding backward",
    "fbgemm-loop default": "FBGEMM's whole embedding backward with its plain loop",
    "torch-sparse default": "torch's sparse Adagrad",
    _BARE_KERNEL: "FBGEMM's bare one-thread kernel",
}


def _ratio(name: str, heading: str, meaning: str, format: str = "") -> dict[str, MetricSpec]:
    return with_interval(name, unjudged("x", "higher", heading, meaning, format))


_FROM_TIMING = {
    **_ratio(
        "loop_speedup",
        "vs plain loop",
        "The speed-up over FBGEMM's plain loop, which has no generated code and one thread.",
        "times",
    ),
    **_ratio(
        "kernel_speedup",
        "vs bare kernel",
        "The speed-up over FBGEMM's kernel alone, which has no sort, no autograd and one thread.",
        "times",
    ),
    **_ratio(
        "prefetch_speedup",
        "vs default",
        "The speed-up over the default prefetch distance.",
        "times",
    ),
    **_ratio(
        "random_rows",
        "random rows",
        "Share of the speed of touching the same rows in the order given, with no arithmetic.",
    ),
    **_ratio(
        "sorted_rows",
        "sorted rows",
        "The same share, where the probe is handed its rows already sorted.",
    ),
    "lookups_per_s": unjudged(
        "1/s", "higher", "Mindex/s", "Millions of indices applied per second.", "millions"
    ),
}


def _share_column(name: str, rank: int) -> Column:
    cell = partial(estimate_cell, name=name, format=lambda share: percent(100 * share))
    return metric_column(_FROM_TIMING, name, rank=rank, after="ceiling", cell=cell)


def _kernel_cell(result: Result) -> Cell:
    cell = estimate_cell(result, "kernel_speedup", "times")
    is_inflated = cell.text and result.values.get("baseline_stalls")
    return cell.marked(after="*") if is_inflated else cell


def _remarks(result: Result) -> Iterator[str]:
    if result.values.get("stalls"):
        yield "its generated code stalls on this CPU, which inflates the speed-ups marked *"
        if result.case.variant == _BARE_KERNEL:
            yield "its stalls inflate every figure under `vs bare kernel`"
    if result.number("random_rows_low") > 1 and "row_order" not in result.values:
        yield "over 100% of random rows, which sorting the indices allows: sorted rows is the limit"


def _answer(device: DeviceResults) -> Iterator[Statement]:
    """Set ours against the peers alone: a probe does no arithmetic, and so beats any kernel."""

    def fair(variant: str, ratio: str) -> list[Result]:
        cold = filter(common.is_cold, device.paired("rowwise_adagrad", ratio))
        own = (r for r in cold if r.case.variant == variant and not r.disturbed)
        return [r for r in own if r.number(ratio) > 0 and _meets_fbgemm_at_its_best(r, ratio)]

    if over_loop := fair("hwoptim default", "loop_speedup"):
        yield _speed_against("fbgemm-loop default", "RowwiseAdagrad", "loop_speedup", over_loop)
    summed = (result for result in fair("hwoptim default", "speedup") if not result.is_base)
    for base, results in grouped(summed, lambda result: str(result.values.get("baseline"))).items():
        yield _speed_against(base, "RowwiseAdagrad", "speedup", results)
    stalls = any(result.values.get("stalls") for result in device.paired("rowwise_adagrad"))
    if (in_order := fair("hwoptim-in-order default", "kernel_speedup")) and not stalls:
        yield _speed_against(_BARE_KERNEL, "rowwise_adagrad_", "kernel_speedup", in_order)


def _speed_against(peer: str, ours: str, ratio: str, results: list[Result]) -> Statement:
    gains = sorted(result.number(ratio) for result in results)
    span = " to ".join(dict.fromkeys(map(times, (gains[0], gains[-1]))))
    text = (
        f"hwoptim's {ours} against {_PEERS.get(peer, peer)}: "
        f"{span} its speed in fp32, over {counted(len(results), 'case')}."
    )
    return Statement(text, Section.KERNELS, Priority.MINOR).based_on(*results)


def _meets_fbgemm_at_its_best(result: Result, ratio: str) -> bool:
    """Its generated code is for fp32 without weight decay. Where that stalls, its loop is best."""
    values = result.values
    is_plain = values.get("dtype") == "fp32" and values.get("decay", "off") == "off"
    return is_plain and bool(values.get("baseline_stalls")) == (ratio == "loop_speedup")


REPORT = Report(
    benchmarks={
        "rowwise_adagrad": Declaration(
            METRICS | _FROM_TIMING, inputs=("distribution",), baseline_flags=("stalls",)
        )
    },
    view="optimizers",
    columns=[
        metric_column(_FROM_TIMING, "loop_speedup", rank=2, after="wall speed-up"),
        metric_column(
            _FROM_TIMING, "kernel_speedup", rank=1, after="wall speed-up", cell=_kernel_cell
        ),
        metric_column(_FROM_TIMING, "prefetch_speedup", rank=1, after="wall speed-up"),
        _share_column("random_rows", rank=1),
        _share_column("sorted_rows", rank=2),
        metric_column(
            _FROM_TIMING, "lookups_per_s", rank=7, after="ceiling", covers="lookups(_per_s)?"
        ),
    ],
    remarks=_remarks,
    answer=_answer,
)
