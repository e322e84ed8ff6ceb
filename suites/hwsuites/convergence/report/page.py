"""For the page: training runs, the verdict on each recipe, and why runs died."""

from collections.abc import Iterator
from typing import Any

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.common import OUTCOMES
from hwbench.results.result import DeviceResults, ids_of
from hwbench.results.statement import Statement
from hwsuites.convergence.report import questions, words
from hwsuites.convergence.report.advice import Advice, Candidate, advise
from hwsuites.convergence.report.answer import choice
from hwsuites.convergence.report.charts import labelled_name
from hwsuites.convergence.report.evidence import autopsy
from hwsuites.convergence.report.trials import Runs, TaskRuns, tasks_of


def training_summaries(device: DeviceResults) -> Iterator[dict[str, Any]]:
    """Count the outcomes of each task, configuration and rate."""
    for task in tasks_of(device):
        for runs in (part for whole in task.configurations for part in whole.by_lr()):
            yield {
                "task": task.name,
                "lr": runs.lr,
                "name": labelled_name(runs),
                "own_rate": runs.at_its_own_rate,
                "precision": common.precision(runs.first),
                "seeds": len(runs.results),
                **{outcome: len(runs.having(outcome)) for outcome in OUTCOMES},
                "results": ids_of(runs.results),
            }


def advice_in_full(device: DeviceResults) -> list[dict[str, Any]]:
    return [_advice(advice, device) for advice in advise(device)]


def deaths_by_task(device: DeviceResults) -> list[dict[str, Any]]:
    return [
        {
            "name": task.name,
            "workload": task.results[0].values.get("workload"),
            "causes": _causes(task),
        }
        for task in tasks_of(device)
    ]


def deaths_found(device: DeviceResults) -> Iterator[Statement]:
    """Of the user's own models. Ours are meant to die in some recipes."""
    results = [*device.passed("screening"), *device.passed("convergence")]
    died = (r for r in results if r.number("nonfinite") > 0 and words.is_users_model(r))
    ways = grouped(died, lambda r: (words.workload_name(r), words.recipe_or_users_name(r)))
    for (workload, recipe), own in ways.items():
        text = f"{workload} goes NaN in {recipe}: {autopsy(own[0])}."
        text += f" {own[0].values.get('nan_remedy', '')}"
        yield Statement(text, warning=True, results=own)


def _advice(advice: Advice, device: DeviceResults) -> dict[str, Any]:
    return {
        "subject": advice.subject,
        "tasks": [task.name for task in advice.tasks],
        "choice": choice(advice),
        "baseline": advice.baseline and advice.baseline.name,
        "timed_on": advice.timed_on and words.model_name(advice.timed_on),
        "candidates": [_candidate(candidate, advice) for candidate in advice.candidates],
        "caveats": list(questions.caveats(advice, device)),
        "questions": questions.questions_on(advice, device),
    }


def _candidate(candidate: Candidate, advice: Advice) -> dict[str, Any]:
    kind = candidate.verdict.kind
    return {
        "name": candidate.name,
        "precision": common.precision(candidate.runs.first),
        "emulated": candidate.runs.emulated,
        "verdict": kind,
        "reason": questions.VERDICTS[kind] + questions.reason_of(candidate, advice),
        "speed": candidate.speed and [x if x > 0 else None for x in candidate.speed],
        "memory": candidate.memory if candidate.memory > 0 else None,
        "timed": ids_of(candidate.timed.results),
        "results": ids_of(candidate.runs.results),
    }


def _causes(task: TaskRuns) -> list[dict[str, Any]]:
    rates = [runs for whole in task.configurations for runs in whole.by_lr()]
    return [
        _cause(runs, Runs(died))
        for runs in rates
        for died in grouped(runs.having("non-finite"), lambda r: r.values.get("nan_cause")).values()
    ]


def _cause(runs: Runs, died: Runs) -> dict[str, Any]:
    return {
        "name": runs.name,
        "precision": common.precision(runs.first),
        "lr": f"{runs.lr:g}",
        "seeds": len(runs.results),
        "autopsy": autopsy(died.first),
        "remedy": str(died.first.values.get("nan_remedy", "")),
        "results": ids_of(died.results),
    }
