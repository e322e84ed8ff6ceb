"""A configuration's speed over its runs."""

import statistics

from hwbench.results.speed import LEVEL, NOTABLE_GAIN, Speed
from hwsuites.convergence.report.trials import Runs

# Two equals give the same winner in this many rounds 3% of the time.
_FEWEST_ROUNDS = 6
# Threads that wait for a core can make equal steps look a fifth apart, in every round.
_PLAIN_GAIN = 1.5


def speed_of(
    runs: Runs, metric: str = "speedup", baseline: object = None, *, disturbed: bool = False
) -> Speed | None:
    """None without a trustworthy time: emulations have none, and disturbed ones are kept apart."""
    timed = Runs(
        [
            result
            for result in runs.results
            if result.measured
            and result.disturbed == disturbed
            and baseline in (None, result.values.get("baseline"))
        ]
    )
    if not (ratios := timed.numbers(metric)):
        return None
    # One run has no range, so its own interval stands in.
    ends = ratios if len(ratios) > 1 else [timed.mean(f"{metric}_{e}") for e in ("low", "high")]
    return Speed(statistics.median(ratios), min(ends), max(ends))


def is_probably_faster(runs: Runs, speed: Speed | None) -> bool:
    """By a disturbed speed. A small gain counts only from rounds on the cores that were free."""
    if speed is None:
        return False
    had_free_cores = all("ratio_threads" in result.values for result in runs.results)
    return speed.median >= _PLAIN_GAIN or (had_free_cores and speed.beats(LEVEL))


def wins_every_round(one: Runs, other: Runs) -> bool:
    """A baseline's own noise widens the intervals of both, and is no reason to call them a tie."""
    if not len(one.results) == len(other.results) == 1:
        return False
    own, theirs = (runs.first.record.samples.get("time_ms", []) for runs in (one, other))
    groups = {(runs.first.values["run_id"], runs.first.group) for runs in (one, other)}
    if len(groups) > 1 or len(own) != len(theirs) or len(own) < _FEWEST_ROUNDS:
        return False
    gains = [slow / fast for fast, slow in zip(own, theirs, strict=True) if fast > 0]
    return len(gains) == len(own) and min(gains) > 1 and statistics.median(gains) >= NOTABLE_GAIN
