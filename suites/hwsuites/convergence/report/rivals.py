"""How soon a user's optimizer, with a rule of its own, reaches the loss that ours does."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.numbers import times
from hwbench.results.result import Result, ids_of
from hwbench.results.speed import LEVEL, Speed
from hwbench.results.statement import Section, Statement
from hwbench.wording import counted, listed
from hwsuites.convergence.report import words
from hwsuites.convergence.report.advice import Advice, Candidate
from hwsuites.convergence.report.evidence import failure_in_brief
from hwsuites.convergence.report.trials import Runs, steps_to


def on_rivals(advice: Advice) -> Iterator[Statement]:
    for own in grouped(advice.rivals, lambda candidate: candidate.impl).values():
        # In fp32 the rule is all that differs from the run that it is paired with.
        plainest = min(own, key=lambda c: (not c.is_plain_fp32, len(c.name)))
        text = contest(plainest)
        dying = (c.runs.first for c in own if c is not plainest and _has_failed(c.runs))
        if recipes := list(dict.fromkeys(map(words.recipe_name, dying))):
            text += f" It goes NaN or diverges in {listed(recipes)}."
        results = [result for runs in plainest.on_each_task for result in runs.results]
        yield Statement(Section.KERNELS, text, rank=0, results=tuple(ids_of(results)))


class _Contest(NamedTuple):
    """On one task, each side at the rate that suits it best."""

    own: Runs
    # Its runs at our rule's best rate. Their records have the figures of their paired fp32 runs.
    paired: Runs

    @classmethod
    def of(cls, runs: Runs) -> "_Contest":
        def loss(at_a_rate: Runs, name: str) -> float:
            mean = at_a_rate.mean(name)
            return math.inf if math.isnan(mean) else mean

        rates = runs.by_lr()
        own = min(rates, key=lambda each: (_has_failed(each), loss(each, "final_loss")))
        return cls(own, min(rates, key=lambda each: loss(each, "control_loss")))

    def _by_seed(self) -> list[tuple[Result, Result]]:
        theirs = {result.values["seed"]: result for result in self.paired.results}
        return [(r, theirs[seed]) for r in self.own.results if (seed := r.values["seed"]) in theirs]

    @property
    def excesses_pct(self) -> list[float]:
        pairs = ((a.number("final_loss"), b.number("control_loss")) for a, b in self._by_seed())
        return [100 * (x - y) / abs(y) for x, y in pairs if y and math.isfinite(x - y)]

    @property
    def steps_to_target(self) -> float:
        curves = ((a.record.curves, b.number("target_loss")) for a, b in self._by_seed())
        steps = [steps_to(target, own["step"], own["held_out_loss"]) for own, target in curves]
        return statistics.median(steps or [math.inf])

    @property
    def sides(self) -> set[int]:
        """For its seeds: -1 below our rule's loss, 0 within the margin, and 1 above."""
        margin = self.paired.mean("margin_pct")
        sides = {(excess > margin) - (excess < -margin) for excess in self.excesses_pct}
        return {1} if _has_failed(self.own) else sides or {-1}


def contest(candidate: Candidate) -> str:
    first = candidate.runs.first
    rule, name = words.optimizer_name(first.values.get("optimizer")), words.kernel_name(first)
    each = list(map(_Contest.of, candidate.on_each_task))
    sides = {side for own in each for side in own.sides}
    verdict = "neither clearly better nor worse than"
    if 1 not in sides:
        verdict = "better than" if sides == {-1} else "as good as"
    elif sides == {1}:
        verdict = "worse, at the rates tried, than"
    text = f"{name}, in {words.recipe_name(first)}, is {verdict} {rule}. "
    text += " ".join(_on_a_task(own, candidate, rule) for own in each)
    return text + common.sentences_on_its_rule(first)


def _has_failed(runs: Runs) -> bool:
    return bool(runs.having("non-finite") or runs.having("diverged"))


def _on_a_task(both: _Contest, candidate: Candidate, rule: str) -> str:
    runs = both.own
    rate = runs.first.values.get("own_lr", runs.lr)
    seeds = counted(len(runs.results), "seed")
    where = f"On {words.short_model_name(runs.first)} (lr {rate:g}, {seeds})"
    if _has_failed(runs):
        return f"{where}: {failure_in_brief(runs)}."
    if not both.excesses_pct:
        return f"{where} it trains, where {rule} fails."
    excess = statistics.fmean(both.excesses_pct)
    ending = f"ends {abs(excess):.1f}% {'above' if excess > 0 else 'below'} it"
    return f"{where} it {_pace(both, candidate, rule)}, and {ending}."


def _pace(both: _Contest, candidate: Candidate, rule: str) -> str:
    steps, theirs = both.steps_to_target, both.paired.median("control_steps_to_target")
    if not (math.isfinite(steps) and math.isfinite(theirs)):
        return f"never reaches {rule}'s loss"
    counts = f"{steps:.0f} steps against {theirs:.0f}"
    if candidate.speed is None:
        return f"reaches {rule}'s loss in {counts}"
    gain = Speed(*(theirs / steps * part for part in candidate.speed))
    pace = "in a time that is not clearly different"
    if gain.beats(LEVEL):
        pace = f"{times(gain.median)} as fast"
    elif LEVEL.beats(gain):
        pace = f"{times(1 / gain.median)} slower"
    each = f"each {times(candidate.speed.median)} as fast"
    return f"reaches {rule}'s loss {pace} ({counts}, {each})"
