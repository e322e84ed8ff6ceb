"""Train a run to its end or its death, and judge it against its fp32 run. None of this is timed."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hwbench.results.common import has_unknown_rule
from hwbench.store.schema import Axes
from hwbench.wording import first_few
from hwoptim.rules import LOW_BITS
from hwsuites.convergence.batches import Batch
from hwsuites.convergence.report import trials
from hwsuites.convergence.trainer import Trainer, in_mode
from hwsuites.optimizer.user_optimizer import UserOptimizer, facts_of, is_users
from hwsuites.watch.values import all_finite, peak_of

_EVALUATIONS = 10
# A pretrained model's held-out loss costs as much as three steps.
_STEPS_FOR_AN_EVALUATION = 12
# Of a pretrained model's weights, each 61st is watched for lost updates. No width divides by that.
_WATCHED_EVERY = 61
_PARAMETERS_NAMED = 3
# Fixed for every workload, before any run.
_MARGIN_OF_THE_LOSS, _MARGIN_OF_THE_FALL = 0.01, 0.05
RUNAWAY_WEIGHT = 10
# The share of its steps that a run may lose to its scaler.
_SKIPPABLE = 0.002
_SHARE_OF_THE_FALL = 0.9
# Second moments that underflow give larger steps, which can pass for a better optimizer.
_NOTABLE_UNDERFLOW = 0.01


@dataclass
class History:
    # The steps after which the held-out loss was taken, from 0.
    steps: list[int] = field(default_factory=list)
    held_out_loss: list[float] = field(default_factory=list)
    # The mean since the evaluation before, in the run's own precision.
    train_loss: list[float] = field(default_factory=list)
    # The step at which the training or held-out loss stopped being finite.
    died_at: int | None = None
    # Whether the loss, the weights, the buffers and the optimizer's state all stayed finite.
    finite: bool = True
    skipped_steps: int = 0
    updates_due: int = 0
    updates_lost: int = 0
    largest_weight: float = math.nan
    # Of the elements that have a first moment, the share whose second moment is 0.
    underflowed_share: float | None = None
    # What its record says of a user's optimizer, and of the parameters that no optimizer has.
    facts: Axes = field(default_factory=dict)

    @property
    def final_loss(self) -> float:
        return math.nan if self.died_at else self.held_out_loss[-1]


def train(trainer: Trainer) -> History:
    """Train a whole run. A user's begins again, on a lower loss scale, if skipped steps would tell.

    A scaler skips a few steps to find its scale, which a real job never notices.
    """
    while (history := _train(trainer)) is None:
        trainer.begin_again(trainer.scaler.get_scale() / 2)
    return history


def _is_warming_up(trainer: Trainer, history: History) -> bool:
    scaler, task = trainer.scaler, trainer.task
    is_early = trainer.steps_begun < scaler.get_growth_interval() and scaler.get_scale() >= 2
    return not task.is_built_in and is_early and history.skipped_steps > _SKIPPABLE * task.steps


def _train(trainer: Trainer) -> History | None:
    task, history = trainer.task, History(facts=facts_about(trainer))
    affordable = max(2, task.steps // _STEPS_FOR_AN_EVALUATION)
    parts = min(affordable, _EVALUATIONS) if task.is_fine_tuning else _EVALUATIONS
    stops = {round(task.steps * (part + 1) / parts) for part in range(parts)}
    _evaluate(trainer, history, [])
    for stop in sorted(stops):
        losses = []
        with in_mode(trainer.configuration.device_mode, task.device, trainer.configuration.parts):
            while trainer.steps_begun < stop:
                trainer.tell_step(task.steps)
                losses.append(_step(trainer, history, watched=trainer.steps_begun + 1 == stop))
                if not math.isfinite(losses[-1]):
                    history.died_at, history.finite = trainer.steps_begun, False
                    return history
                if history.skipped_steps and _is_warming_up(trainer, history):
                    return None
        _evaluate(trainer, history, losses)
        if not math.isfinite(history.held_out_loss[-1]):
            history.died_at, history.finite = stop, False
            return history
    weights = [*trainer.params.values(), *trainer.buffers().values()]
    history.finite = all_finite([*weights, *(value for *_, value in trainer.states())])
    history.largest_weight = largest_weight(trainer)
    history.underflowed_share = underflowed_share(trainer)
    return history


def facts_about(trainer: Trainer) -> Axes:
    impl = trainer.configuration.impl
    facts = facts_of(UserOptimizer.of(impl), trainer.optimizer) if is_users(impl) else {}
    if names := trainer.in_no_optimizer:
        facts["in_no_optimizer"] = first_few(names, _PARAMETERS_NAMED)
    if trainer.configuration.has_unknown_rule and (rate := trainer.peak_rates[0]):
        facts["own_lr"] = float(f"{rate:.6g}")
    return facts


def largest_weight(trainer: Trainer) -> float:
    return max(map(peak_of, trainer.params.values()))


def _evaluate(trainer: Trainer, history: History, losses: list[float]) -> None:
    history.steps.append(trainer.steps_begun)
    history.train_loss.append(sum(losses) / len(losses) if losses else math.nan)
    task, parts = trainer.task, trainer.configuration.parts
    known = task.first_losses if task.is_fine_tuning and not losses else {}
    if (formats := (parts.weights, parts.frozen)) not in known:
        with in_mode("strict", task.device):
            known[formats] = task.held_out_loss(trainer.model)
    history.held_out_loss.append(known[formats])


def _step(trainer: Trainer, history: History, *, watched: bool) -> float:
    batch, scale = trainer.begin_step(), trainer.scaler.get_scale()
    loss, due, lost = _watched_step(trainer, batch) if watched else (trainer.step(batch), 0, 0)
    if trainer.scaler.get_scale() < scale:
        history.skipped_steps += 1
    else:
        history.updates_due += due
        history.updates_lost += lost
    return float(loss)


def _watched_step(trainer: Trainer, batch: Batch) -> tuple[Tensor, int, int]:
    """Also count the weights that had a gradient, and those of them that did not move."""
    loss = trainer.passes(batch)
    stepped = (p for name, p in trainer.params.items() if name not in trainer.in_no_optimizer)
    params = [param for param in stepped if param.grad is not None]
    due = [sample_of(trainer, p.grad.to_dense()).float() != 0 for p in params if p.grad is not None]
    before = [_tracked(trainer, param) for param in params]
    trainer.update()
    still = (_tracked(trainer, param) == old for param, old in zip(params, before, strict=True))
    lost = sum(
        int((has_gradient & unmoved).sum())
        for has_gradient, unmoved in zip(due, still, strict=True)
    )
    return loss, sum(int(has_gradient.sum()) for has_gradient in due), lost


def _tracked(trainer: Trainer, param: Tensor) -> Tensor:
    """The weight with the bits that the optimizer keeps for it."""
    state = getattr(trainer.optimizer, "state", {}).get(param, {})
    master = sample_of(trainer, state.get(LOW_BITS["master"].key, param.detach()))
    weight, remainder = master.to(torch.float64, copy=True), state.get(LOW_BITS["kahan"].key)
    return weight if remainder is None else weight.add_(sample_of(trainer, remainder))


def sample_of(trainer: Trainer, tensor: Tensor) -> Tensor:
    """Take as much of a tensor as is watched."""
    return tensor.reshape(-1)[::_WATCHED_EVERY] if trainer.task.is_fine_tuning else tensor


def underflowed_share(trainer: Trainer) -> float | None:
    if trainer.configuration.parts.int8_state:
        # Only the small tensors' moments are in sight.
        return None
    moments = {(name, key): sample_of(trainer, value) for name, key, value in trainer.states()}
    pairs = [
        (moments[name, "exp_avg"] != 0, value == 0)
        for (name, key), value in moments.items()
        if key == "exp_avg_sq" and (name, "exp_avg") in moments
    ]
    moving = sum(int(first.sum()) for first, _ in pairs)
    return sum(int((first & zero).sum()) for first, zero in pairs) / moving if moving else None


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
    first = run.held_out_loss[0]
    # Where fp32 stands still, a slight rise is noise.
    stands_still = not trials.has_learnt(baseline.held_out_loss[0], baseline.final_loss)
    unlearnt = not run.final_loss <= first + stands_still * trials.PLAIN_RISE * abs(first)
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
