"""Replay a run that stopped being finite, and say where, why, and what to do."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hwbench.store.schema import Axes
from hwbench.wording import listed
from hwsuites.convergence.batches import Batch, tensors_of
from hwsuites.convergence.forensics.overflow import guarded, overflow_at
from hwsuites.convergence.forensics.tracing import (
    AT_THE_FIRST_STEP,
    REMEDIES,
    Fault,
    Tracer,
    fault_of_update,
)
from hwsuites.convergence.history import (
    RUNAWAY_WEIGHT,
    all_finite,
    largest_weight,
    underflowed_share,
)
from hwsuites.convergence.recipes import Configuration
from hwsuites.convergence.task import Task
from hwsuites.convergence.trainer import Trainer, in_mode

# Trains with a remedy, and says how that went. None means that it failed too.
Trial = Callable[[Trainer], str | None]
_NOTABLE_SHARE = 0.01
_UNTRACED = Fault("loss", "the loss", "non-finite data")


def autopsy(
    task: Task,
    configuration: Configuration,
    in_fp32: tuple[str, ...],
    died_at: int | None,
    trial: Trial,
) -> tuple[dict[str, float], Axes]:
    """Its metrics and its details."""
    if not (diagnosis := diagnose(task, configuration, died_at, in_fp32)):
        return {}, {"nan_cause": "not reproduced", "nan_remedy": REMEDIES["not reproduced"]}
    step, (phase, tensor, cause), origin = diagnosis
    metrics: dict[str, float] = {"nan_step": step}
    details: Axes = {"nan_phase": phase, "nan_tensor": tensor, "nan_cause": cause}
    details["nan_remedy"] = REMEDIES[origin or cause]
    if origin:
        return metrics, details | {"nan_origin": origin}
    if cause != "overflow" or configuration.parts.products != "fp16":
        return metrics, details
    if step == 1:
        details["nan_remedy"] = AT_THE_FIRST_STEP
    # Our own models overflow only once their weights have run away.
    if not task.is_built_in and (overflow := overflow_at(task, configuration, step, in_fp32)):
        metrics["nan_value"] = overflow.value
        details["nan_module"] = overflow.module or type(task.untrained).__name__
        is_new = overflow.in_fp32 and overflow.in_fp32 != in_fp32
        if is_new and (found := trial(Trainer(task, guarded(configuration), overflow.in_fp32))):
            details["remedy_modules"] = " ".join(overflow.in_fp32)
            details["nan_remedy"] = (
                f"Keep {listed(overflow.in_fp32)} in fp32, under fp16 autocast with GradScaler. "
                f"Tried: {found}."
            )
    return metrics, details


class Diagnosis(NamedTuple):
    step: int
    fault: Fault
    # An earlier trouble that left everything finite, and led to the fault.
    origin: str | None


def diagnose(
    task: Task,
    configuration: Configuration,
    died_at: int | None = None,
    in_fp32: tuple[str, ...] = (),
) -> Diagnosis | None:
    """None if the replay stays finite."""
    with in_mode(configuration.device_mode, task.device, configuration.parts):
        trainer = Trainer(task, configuration, in_fp32)
        sane_weight, origin = RUNAWAY_WEIGHT * largest_weight(trainer), None
        while trainer.steps_begun < task.steps:
            trainer.tell_step(died_at or task.steps)
            if fault := _careful_step(trainer):
                return Diagnosis(trainer.steps_begun, fault, origin)
            ran_away = not origin and largest_weight(trainer) > sane_weight
            if ran_away and (underflowed_share(trainer) or 0) > _NOTABLE_SHARE:
                origin = "second moment underflow"
            if trainer.steps_begun == died_at and (fault := _fault_in_held_out(trainer)):
                return Diagnosis(trainer.steps_begun, fault, origin)
    return None


def _careful_step(trainer: Trainer) -> Fault | None:
    first, device = trainer.begin_step(), trainer.task.accelerator
    for batch in (first, *trainer.further_batches):
        # Kept so that a second pass drops the same units out.
        states = device.rng_states()
        loss = trainer.forward(batch)
        trainer.backward(loss)
        grads = {name: p.grad for name, p in trainer.params.items() if p.grad is not None}
        # A loss scaler expects gradients to overflow, and skips those steps.
        checked = [] if trainer.scaler.is_enabled() else list(grads.values())
        if not all_finite([loss, *checked]):
            device.set_rng_states(states)
            return _fault_of_passes(trainer, batch, loss, grads)
    for name, buffer in trainer.buffers().items():
        if not all_finite([buffer]):
            return Fault("forward", name, "overflow")
    old_weights = {name: param.detach().clone() for name, param in trainer.params.items()}
    trainer.update()
    return fault_of_update(trainer, old_weights)


def _fault_of_passes(
    trainer: Trainer, batch: Batch, loss: Tensor, grads: dict[str, Tensor]
) -> Fault:
    if not all_finite(tensors_of(batch)):
        return Fault("forward", "the batch", "non-finite data")
    bad = next((name for name, grad in grads.items() if not all_finite([grad])), "")
    trainer.optimizer.zero_grad()
    # The same sums, in a form that shows the tracer each product whole.
    trainer.widens_quickly = False
    tracer = Tracer()
    with tracer.following(trainer.model):
        traced_loss = trainer.forward(batch, tracer)
        if not all_finite([loss]):
            return tracer.fault_behind(traced_loss) or _UNTRACED
        trainer.backward(traced_loss, tracer)
    untraced = Fault("gradient", f"the gradient of {bad}", "gradient overflow")
    return tracer.fault_behind(trainer.params[bad].grad) or untraced


def _fault_in_held_out(trainer: Trainer) -> Fault | None:
    task, tracer = trainer.task, Tracer()
    with in_mode("strict", task.device), tracer.following(task.judge), tracer:
        losses = task.held_out_losses(trainer.model)
    if all_finite(losses):
        return None
    fault = tracer.fault_behind(*losses) or _UNTRACED
    return fault._replace(tensor=f"{fault.tensor}, on held-out data")
