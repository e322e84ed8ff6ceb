"""`hwbench advise`: print what the training runs recommend."""

from collections.abc import Sequence

from hwbench.analysis.latest import latest_by_device
from hwbench.cli.terminal import say
from hwbench.results.result import DeviceResults
from hwbench.store.schema import Run
from hwbench.topics.training import questions
from hwbench.topics.training.advice import Advice, Candidate, advise
from hwbench.topics.training.table import autocast_caveat
from hwbench.topics.training.trials import tasks_of
from hwoptim.rules import RULES
from hwsuites.convergence.recipes import MODES, RECIPES, Configuration
from hwsuites.convergence.snippet import torch_lines


def print_advice(runs: Sequence[Run]) -> None:
    for device in latest_by_device(runs):
        say(device.name, "bold")
        if not (tasks := tasks_of(device)):
            say("Not enough evidence: it has no training run. Use `hwbench run convergence`.")
        for task in tasks:
            _print_task(advise(task), device)
        say("")


def _print_task(advice: Advice, device: DeviceResults) -> None:
    say("")
    say(advice.task.name, "bold underline")
    say(advice.headline, "bold")
    if best := advice.best:
        say(advice.evidence)
        say(advice.nan_bound)
        if advice.ties:
            say(f"As fast within noise: {', '.join(tie.runs.name for tie in advice.ties)}.")
        if caveat := autocast_caveat(best.runs.first, device):
            say(caveat)
        _print_lines(best, device)
    if advice.faster:
        title = "Faster, but not recommended:" if best else "What the runs show:"
        _print_list(title, list(map(_objection, advice.faster)))
    _print_list(questions.REDUCTION, questions.on_reduction(advice))
    _print_list(questions.SURVIVAL, questions.on_survival(advice, device))


def _print_lines(best: Candidate, device: DeviceResults) -> None:
    configuration = Configuration.of(best.runs.first.record.axes)
    say("")
    known = configuration.recipe in RECIPES and configuration.mode in MODES
    if not (known and configuration.optimizer in RULES):
        say("Upgrade hwbench to see the lines that apply it.")
        return
    for line in torch_lines(configuration, device.kind):
        say(f"    {line}", "cyan")


def _objection(candidate: Candidate) -> str:
    kind, reason = candidate.verdict
    verdict = {"rejected": "Rejected", "undecided": "Not enough evidence", "matches": "Matches"}
    speed = candidate.speed or "no undisturbed speed"
    return f"{candidate.runs.name}, {speed}. {verdict[kind]}: {reason}."


def _print_list(title: str, items: Sequence[str]) -> None:
    say("")
    say(title, "bold")
    for item in items:
        say(f"- {item}")
