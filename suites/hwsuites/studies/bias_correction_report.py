"""What computing Adam's bias correction in float changes."""

from collections.abc import Iterator

from hwbench.grouping import grouped
from hwbench.results.finding import Finding
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults
from hwbench.results.specs import unjudged
from hwbench.results.statement import Section, of_finding
from hwbench.store.schema import Declaration, MetricSpec
from hwsuites.convergence.report.trials import Runs

METRICS = {
    "step_change": unjudged("", "lower"),
    "weight_change": unjudged("", "lower"),
    "loss_change": MetricSpec("", "neither"),
    "final_loss": MetricSpec("", "lower", judged=True),
}
_CHANGES = {
    "float": "Taking Adam's betas and bias correction in float",
    "float-correction-only": "Taking only the bias correction in float",
    "double-nudged": "For scale, moving each initial weight by its last bit (double-nudged)",
}


def _findings(device: DeviceResults) -> Iterator[Finding]:
    studied = device.passed("bias_correction")
    kinds = grouped(studied, lambda r: (r.values.get("beta2"), r.values.get("correction")))
    for (beta2, correction), results in kinds.items():
        step, weights, loss = (
            max(map(abs, Runs(results).numbers(f"{name}_change")), default=float("nan"))
            for name in ("step", "weight", "loss")
        )
        yield Finding(
            f"{_CHANGES.get(str(correction), correction)}, at beta2 = {beta2}, moves a step by at "
            f"most {step:.1e} of itself, the weights by {weights:.1e} of their way, and the loss "
            f"by {loss:.1e}."
        ).based_on(*results)


REPORT = Report(
    benchmarks={"bias_correction": Declaration(METRICS, inputs=("data_digest",))},
    view="convergence",
    answer=lambda device: (of_finding(Section.RESULTS, f, rank=9) for f in _findings(device)),
    findings=_findings,
)
