"""Judge a run against its paired fp32 run."""

import math

from hwsuites.convergence.history import History
from hwsuites.convergence.report import trials
from hwsuites.optimizer.own.naming import has_unknown_rule, is_users

# Fixed for every workload, before any run.
_MARGIN_OF_THE_LOSS, _MARGIN_OF_THE_FALL = 0.01, 0.05
RUNAWAY_WEIGHT = 10
_SHARE_OF_THE_FALL = 0.9
# Second moments that underflow give larger steps, which can pass for a better optimizer.
_NOTABLE_UNDERFLOW = 0.01


def margin_pct(baseline: History) -> float:
    """Where fp32 learns little, a share of its loss alone would let a run that learns less pass."""
    fall = (baseline.held_out_loss[0] - baseline.final_loss) / (
        abs(baseline.final_loss) or math.nan
    )
    return 100 * min(_MARGIN_OF_THE_LOSS, _MARGIN_OF_THE_FALL * abs(fall))


def excess_pct(run: History, baseline: History) -> float:
    return 100 * (run.final_loss - baseline.final_loss) / (abs(baseline.final_loss) or math.nan)


def outcome_of(run: History, baseline: History, impl: str = "") -> str:
    """A loss far below fp32's is no match either: such a run follows another update rule.

    That is a fault in a precision or in a kernel of ours. A user's optimizer may be meant to.
    """
    if not run.finite:
        return "non-finite"
    unlearnt = not run.final_loss <= run.held_out_loss[0]
    ran_away = run.largest_weight > RUNAWAY_WEIGHT * baseline.largest_weight
    if unlearnt or (ran_away and not has_unknown_rule(impl)):
        return "diverged"
    excess, margin = excess_pct(run, baseline), margin_pct(baseline)
    if baseline.finite and abs(excess) <= margin:
        return "matches"
    is_sound = (run.underflowed_share or 0) < _NOTABLE_UNDERFLOW
    return "better" if excess < 0 and is_users(impl) and is_sound else "degraded"


def target_loss(baseline: History) -> float:
    first = baseline.held_out_loss[0]
    return first - _SHARE_OF_THE_FALL * (first - baseline.final_loss)


def steps_to(target: float, run: History) -> float:
    return trials.steps_to(target, run.steps, run.held_out_loss)
