"""What training runs show, once their seeds are taken together."""

from hwbench.results import common
from hwbench.results.columns import metric_column
from hwbench.results.report import Rate, Report
from hwbench.results.result import Result
from hwbench.store.schema import Declaration
from hwsuites.convergence.report import metrics, reasons, screening, words
from hwsuites.convergence.report.answer import training_answer
from hwsuites.convergence.report.charts import training_charts
from hwsuites.convergence.report.table import training_table
from hwsuites.convergence.report.trials import configuration_name, incidences
from hwsuites.gemm.report import OVER_STRICT

_TIMED = metrics.FROM_TIMING | OVER_STRICT
_STEP_METRICS = metrics.STEP_METRICS | metrics.STEP_FROM_TIMING | OVER_STRICT


def _job(result: Result, model: str) -> str | None:
    job = f"Training step of {model}, {words.recipe_name(result)}"
    return None if common.has_unknown_rule(result.values.get("impl")) else job


REPORT = Report(
    benchmarks={
        "convergence": Declaration(
            metrics.RUN_METRICS | _TIMED,
            inputs=("data_digest", "autocast"),
            depends_on_host=True,
            # A training run is evidence, which a narrower run of its group must not erase.
            replaced_by_case=True,
        ),
    },
    view="convergence",
    table=training_table,
    variant=configuration_name,
    answer=training_answer,
    also_reads=["screening", "training_step"],
    findings=reasons.deaths_found,
    charts=training_charts,
    summaries=reasons.summaries,
    filters=reasons.filters,
    exported=incidences,
)
# The advice takes its speeds from these two: a few steps of a user's model in each recipe, and
# whole training steps of realistic width.
SCREENING = Report(
    benchmarks={
        "screening": Declaration(
            metrics.SCREENING_METRICS | _TIMED, inputs=("data_digest",), depends_on_host=True
        )
    },
    view="convergence",
    table=screening.screening_table,
    variant=configuration_name,
    remarks=common.remarks_on_its_rule,
    job=lambda result: _job(result, words.workload_name(result)),
    at_once=screening.troubles_and_remedies,
)
STEPS = Report(
    benchmarks={"training_step": Declaration(_STEP_METRICS, depends_on_host=True)},
    view="convergence",
    columns=[
        metric_column(_STEP_METRICS, "mode_speedup", rank=3, after="wall speed-up"),
        metric_column(_STEP_METRICS, "peak_memory_bytes", rank=1, after="wall speed-up"),
        metric_column(_STEP_METRICS, "tokens_per_s", rank=4, covers="tokens(_per_s)?"),
    ],
    hidden=["resident_bytes", "peak_extra_bytes"],
    variant=configuration_name,
    remarks=common.remarks_on_its_rule,
    job=lambda r: _job(r, f"{r.values.get('network')} with {words.rule_name(r)}"),
    rate=lambda result: Rate(result.number("tokens_per_s"), "token"),
)
