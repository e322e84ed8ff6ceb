"""The rows behind the figures of training runs."""

import math
import statistics
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.common import OUTCOMES
from hwbench.results.result import DeviceResults, ids_of
from hwsuites.convergence.report import words
from hwsuites.convergence.report.advice import advise
from hwsuites.convergence.report.trials import Runs, tasks_of


def training_summaries(device: DeviceResults) -> Iterator[dict[str, Any]]:
    """One row for each task, configuration and rate. Its curves are lists."""
    advised = {advice.best.name for advice in advise(device) if advice.best}
    for task in tasks_of(device):
        order = _most_telling_first(task.configurations, advised)
        for runs in (part for whole in task.configurations for part in whole.by_lr()):
            yield {
                "task": task.name,
                "lr": runs.lr,
                "name": f"{runs.name} (emulated)" if runs.emulated else runs.name,
                "own_rate": runs.at_its_own_rate,
                "precision": common.precision(runs.first),
                "seeds": len(runs.results),
                **{outcome: len(runs.having(outcome)) for outcome in OUTCOMES},
                "trivial_loss": runs.mean("trivial_loss"),
                "seconds_to_target": runs.median("seconds_to_target"),
                "results": ids_of(runs.results),
                "place": order.index(runs.name),
                "curve": _band(runs),
                "deaths": _deaths(runs),
                "disturbed": runs.disturbed,
            }


def _most_telling_first(configurations: list[Runs], advised: set[str]) -> list[str]:
    """For a chart with room for few: fp32, the advice and the failures, and each recipe once."""

    def standing(runs: Runs) -> tuple[bool, bool, bool, bool, int]:
        is_sound = len(runs.having("matches")) == len(runs.results)
        name = words.recipe_name(runs.first)
        return name != "fp32", runs.name not in advised, is_sound, name == "fp64", len(name)

    ordered = sorted(configurations, key=standing)
    recipes = grouped(ordered, lambda runs: runs.first.values.get("recipe")).values()
    return list(dict.fromkeys(runs.name for runs in [*(own[0] for own in recipes), *ordered]))


def _band(runs: Runs) -> list[tuple[float, float, float, float]]:
    """The step, and the lowest, median and highest loss of the seeds that got there."""
    curves = [result.record.curves for result in runs.results]
    steps = max((curve["step"] for curve in curves), key=len)
    at_each = zip_longest(*(curve["held_out_loss"] for curve in curves), fillvalue=math.nan)
    losses = ([loss for loss in own if math.isfinite(loss)] for own in at_each)
    points = zip(steps, losses, strict=True)
    return [(step, min(x), statistics.median(x), max(x)) for step, x in points if x]


def _deaths(runs: Runs) -> list[tuple[float, float]]:
    """The step at which each run first went bad, and its last held-out loss before that."""
    deaths = []
    for result in runs.having("non-finite"):
        curves = result.record.curves
        known = Runs([result]).numbers
        step = (known("nan_step") or known("loss_nan_step") or curves["step"][-1:])[0]
        points = zip(curves["step"], curves["held_out_loss"], strict=True)
        deaths.append((step, [math.nan, *(loss for at, loss in points if at < step)][-1]))
    return deaths
