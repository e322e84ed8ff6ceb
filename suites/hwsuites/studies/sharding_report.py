"""What it costs an optimizer step that its parameters are shards."""

from collections.abc import Iterator

from hwbench.results import common
from hwbench.results.finding import Finding
from hwbench.results.numbers import times
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults
from hwbench.results.statement import Section, of_finding
from hwbench.store.schema import Declaration

METRICS = common.REL_ERROR


def _findings(device: DeviceResults) -> Iterator[Finding]:
    steps = device.passed("sharded_step")
    if ours := [r for r in steps if r.case.variant == "hwoptim" and r.number("slowdown") > 0]:
        costs = ", ".join(f"{times(r.number('slowdown'))} ({r.label})" for r in ours)
        text = f"On two ranks, a step on shards takes {costs} the time of one on local tensors."
        yield Finding(text).based_on(*ours)


REPORT = Report(
    benchmarks={"sharded_step": Declaration(METRICS | common.RATIOS, depends_on_host=True)},
    view="optimizers",
    columns=[common.SLOWDOWN],
    # The ranks' allocations are not the worker's, which is all that this could count.
    hidden=["peak_extra_bytes"],
    answer=lambda device: (of_finding(Section.KERNELS, f, rank=8) for f in _findings(device)),
    findings=_findings,
)
