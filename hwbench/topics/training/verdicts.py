"""For each task of a device: the advice, the evidence for it, and why runs died."""

from typing import Any

from hwbench.grouping import grouped
from hwbench.results.result import DeviceResults, ids_of
from hwbench.topics import common
from hwbench.topics.training import questions
from hwbench.topics.training.advice import Advice, Candidate, advise
from hwbench.topics.training.evidence import autopsy
from hwbench.topics.training.trials import Runs, TaskRuns, tasks_of


def task_verdicts(device: DeviceResults) -> list[dict[str, Any]]:
    return [_task(advise(task), device) for task in tasks_of(device)]


def _task(advice: Advice, device: DeviceResults) -> dict[str, Any]:
    best = advice.best
    return {
        "name": advice.task.name,
        "headline": advice.headline,
        "decided": best is not None,
        "bound": advice.nan_bound if best else "",
        "ties": [tie.runs.name for tie in advice.ties],
        "results": ids_of(best.runs.results) if best else [],
        "baseline": advice.baseline,
        "candidates": list(map(_candidate, advice.candidates)),
        "questions": [
            (questions.REDUCTION, questions.on_reduction(advice)),
            (questions.SURVIVAL, questions.on_survival(advice, device)),
        ],
        "causes": _causes(advice.task),
    }


def _candidate(candidate: Candidate) -> dict[str, Any]:
    return {
        "name": candidate.runs.name,
        "precision": common.precision(candidate.runs.first),
        "verdict": candidate.verdict.kind,
        "reason": candidate.verdict.reason,
        "speed": candidate.speed and [x if x > 0 else None for x in candidate.speed],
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
