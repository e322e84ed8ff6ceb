"""What training runs show, once their seeds are taken together."""

from hwbench.results.report import Report
from hwbench.store.schema import Declaration
from hwsuites.convergence.report.answer import training_answer
from hwsuites.convergence.report.charts import training_charts
from hwsuites.convergence.report.metrics import FROM_TIMING, RUN_METRICS
from hwsuites.convergence.report.page import (
    advice_in_full,
    deaths_by_task,
    deaths_found,
    training_summaries,
)
from hwsuites.convergence.report.table import training_table
from hwsuites.convergence.report.trials import configuration_name, incidences
from hwsuites.gemm.report import OVER_STRICT

REPORT = Report(
    benchmarks={
        "convergence": Declaration(
            RUN_METRICS | FROM_TIMING | OVER_STRICT,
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
    findings=deaths_found,
    charts=training_charts,
    frames={"training": training_summaries},
    page={"advice": advice_in_full, "tasks": deaths_by_task},
    exported=incidences,
)
