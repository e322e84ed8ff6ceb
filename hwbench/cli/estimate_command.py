"""`hwbench estimate`: which GPU a model's training step fits on, and how long it would take."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import typer

from hwbench.analysis.latest import latest_by_device
from hwbench.errors import InputError, choose
from hwbench.store.folders import StoredRuns, newest_of
from hwsuites.convergence.pretrained.locating import locate
from hwsuites.gpus.estimate.devices import targets
from hwsuites.gpus.estimate.prices import parse_prices
from hwsuites.gpus.estimate.step import parse_recipes

USUAL_LENGTH = 512
_MOST = {"--batch": 1 << 16, "--length": 1 << 20}


@dataclass(frozen=True)
class Question:
    model: str
    runs: Sequence[Path]
    batch: int
    length: int | None
    recipes: Sequence[str]
    prices: Sequence[str]


def print_estimate(question: Question, format: str, *, details: bool) -> None:
    as_json = choose(format, ("table", "json"), "format") == "json"
    for option, count in (("--batch", question.batch), ("--length", question.length)):
        if count is not None and not 1 <= count <= _MOST[option]:
            raise InputError(f"{option} {count}: give a number from 1 to {_MOST[option]}")
    recipes = parse_recipes(question.recipes)
    devices = targets(latest_by_device(newest_of(StoredRuns(question.runs))))
    prices = parse_prices(question.prices, devices)
    model = locate(question.model)

    # These load torch, for which a mistake above should not have to wait.
    from hwbench.cli.estimate_table import print_answer
    from hwsuites.gpus.estimate.rows import estimate
    from hwsuites.gpus.estimate.tracing import Tracer

    length = question.length or min(USUAL_LENGTH, model.positions or USUAL_LENGTH)
    tracer = Tracer(model, question.batch, length)
    rows = estimate(tracer, devices, recipes, prices)
    if as_json:
        typer.echo(json.dumps(list(map(asdict, rows)), indent=2))
    else:
        print_answer(tracer, devices, rows, prices, details=details)
