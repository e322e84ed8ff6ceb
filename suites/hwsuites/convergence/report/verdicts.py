"""For the page: the verdict on each recipe, and why runs died."""

from collections.abc import Iterator
from typing import Any

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.finding import Finding
from hwbench.results.result import DeviceResults, ids_of
from hwsuites.convergence.report import questions, words
from hwsuites.convergence.report.advice import Advice, Candidate, advise
from hwsuites.convergence.report.answer import choice
from hwsuites.convergence.report.evidence import autopsy
from hwsuites.convergence.report.trials import Runs, TaskRuns, tasks_of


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


def deaths_found(device: DeviceResults) -> Iterator[Finding]:
    """Of the user's own models. Ours are meant to die in some recipes."""
    results = [*device.passed("screening"), *device.passed("convergence")]
    died = (r for r in results if r.number("nonfinite") > 0 and words.is_users_model(r))
    ways = grouped(died, lambda r: (words.workload_name(r), words.telling_name(r)))
    for (workload, recipe), own in ways.items():
        text = f"{workload} goes NaN in {recipe}: {autopsy(own[0])}."
        text += f" {own[0].values.get('nan_remedy', '')}"
        yield Finding(text, warning=True, results=tuple(ids_of(own)))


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
