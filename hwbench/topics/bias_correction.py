"""What computing Adam's bias correction in float changes."""

from collections.abc import Iterator

from hwbench.grouping import grouped
from hwbench.results.finding import Finding
from hwbench.results.result import DeviceResults
from hwbench.results.specs import unjudged
from hwbench.results.topic import Topic
from hwbench.store.schema import Declaration, MetricSpec
from hwbench.topics.training.trials import Runs

METRICS = {
    "step_change": unjudged("", "lower"),
    "weight_change": unjudged("", "lower"),
    "loss_change": MetricSpec("", "neither"),
    "final_loss": MetricSpec("", "lower", judged=True),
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
            f"Bias correction {correction}, at beta2 = {beta2}, moves a step by at most {step:.1e} "
            f"of itself, the weights by {weights:.1e} of their way, and the loss by {loss:.1e}."
        )


TOPIC = Topic(
    benchmarks={"bias_correction": Declaration(METRICS, inputs=("data_digest",))},
    view="convergence",
    # The page takes the first findings of its view for those of the training tasks.
    order=70,
    findings=_findings,
)
