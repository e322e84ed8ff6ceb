"""Whether hwoptim's 8-bit state ends as near to fp32's loss as a peer's does."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from hwbench.grouping import grouped
from hwbench.results.result import Result, ids_of
from hwbench.results.statement import Section, Statement
from hwbench.wording import counted, listed
from hwsuites.convergence.report import words
from hwsuites.convergence.report.advice import Advice
from hwsuites.convergence.report.trials import TaskRuns
from hwsuites.eight_bit import PEERS


class _Contest(NamedTuple):
    """Runs of one task in pairs, ours and a peer's, that share their recipe, seed and rate."""

    pairs: list[tuple[Result, Result]]

    def distance(self, side: int) -> float:
        return statistics.fmean(_distance(pair[side]) for pair in self.pairs)

    @property
    def is_lost(self) -> bool:
        return self.distance(0) > self.distance(1)

    def __str__(self) -> str:
        ours, theirs = (
            "NaN" if math.isinf(distance) else f"{distance:.2g}%"
            for distance in map(self.distance, (0, 1))
        )
        model = words.short_model_name(self.pairs[0][0])
        return f"{model} ({ours} against {theirs} on average, in {counted(len(self.pairs), 'run')})"


def on_eight_bit_peers(advice: Advice) -> Iterator[Statement]:
    for peer in PEERS:
        contests = [own for task in advice.tasks if (own := _contest(task, peer)).pairs]
        sides = grouped(contests, lambda contest: contest.is_lost)
        parts = [
            f"{'further' if is_lost else 'no further'} from fp32's loss than {peer} on "
            + listed(list(map(str, sides[is_lost])))
            for is_lost in sorted(sides, reverse=True)
        ]
        if parts:
            text = f"With 8-bit state, hwoptim ends {'; and '.join(parts)}."
            results = (result for own in contests for pair in own.pairs for result in pair)
            rank = 2 if True in sides else 6
            yield Statement(Section.SURE, text, rank=rank, results=tuple(ids_of(results)))


def _contest(task: TaskRuns, peer: str) -> _Contest:
    def setting(result: Result) -> tuple[object, ...]:
        return tuple(map(result.values.get, ("recipe", "mode", "eps", "gpu", "lr", "seed")))

    # Where fp32 itself died there is nothing to be near.
    judged = [result for result in task.results if math.isfinite(result.number("control_loss"))]
    ours = {setting(r): r for r in judged if r.values.get("impl") == "hwoptim"}
    theirs = (r for r in judged if r.values.get("impl") == peer and setting(r) in ours)
    return _Contest([(ours[setting(result)], result) for result in theirs])


def _distance(result: Result) -> float:
    excess = result.number("loss_excess_pct")
    return math.inf if math.isnan(excess) else abs(excess)
