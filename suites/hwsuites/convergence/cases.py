"""Set up one run: it is trained, judged and, if need be, replayed, before its step is timed."""

import gc
import math
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from hwbench.accelerators import accelerator_of
from hwbench.errors import UnavailableError
from hwbench.hardware.host import keeping_freed_memory
from hwbench.planning.protocol import Case, RefinedTimed, Timed, Untimed
from hwbench.store.schema import Axes, AxisValue, Record, Settings
from hwoptim.formats import FORMATS
from hwoptim.rules import STOCHASTIC
from hwsuites.convergence import costs
from hwsuites.convergence.axes import may_emulate
from hwsuites.convergence.forensics import autopsy
from hwsuites.convergence.history import (
    History,
    excess_pct,
    margin_pct,
    outcome_of,
    steps_to,
    target_loss,
    train,
)
from hwsuites.convergence.overflow import Survey, survey
from hwsuites.convergence.recipes import TORCH_FLAGS, Configuration
from hwsuites.convergence.report import trials
from hwsuites.convergence.report.metrics import EMULATED_AUTOCAST, RUN_METRICS
from hwsuites.convergence.task import Task, task_named
from hwsuites.convergence.trainer import (
    SLOW_PRODUCTS,
    TimedStep,
    Trainer,
    emulates_fp8,
    loop_settings,
    products_for,
    set_switches,
    slowdown,
)
from hwsuites.floats import DTYPES
from hwsuites.optimizer.user_optimizer import is_users
from hwsuites.peers import EIGHT_BIT_PEERS, require_eight_bit, require_peer

# More than fit in any vector register.
_TRIAL_WEIGHTS = 100
# Freed blocks that are kept leave gaps.
_SPARE_ROOM = 3


class RunResult(NamedTuple):
    metrics: dict[str, float]
    details: dict[str, AxisValue]
    curves: dict[str, list[float]]


def task_of(case: Case) -> Task:
    steps = None if case["steps"] == "usual" else case["steps"]
    named = case["workload"], case["size"], case.device, case["seed"], steps
    return case.shared("task", lambda: task_named(*named))


def training_run(case: Case) -> Timed | Untimed:
    configuration = Configuration.of(case.axes)
    require_support(configuration, case.device, emulates=may_emulate(case.axes))
    require_survival(case, configuration)
    if configuration.parts.makes_kernels and costs.workload_size(case):
        raise NotImplementedError("compiled, a user's model would not draw fp32's dropout masks")
    _require_an_open_question(case, configuration)
    task, in_fp32 = task_of(case), modules_in_fp32(case)
    if record := trained_before(case, configuration):
        trainer, verdict = None, _recalled(record)
    else:
        trainer, verdict = _trained(case, configuration, in_fp32)

    emulated = products_for(configuration, task) == "emulated"
    emulated |= emulates_fp8(configuration, case.device)
    # A pretrained model's step was timed in its screening.
    is_untimed = emulated or case["size"] == "brief" or task.is_fine_tuning
    if not is_untimed and (times := too_slow_to_time(case, Settings().max_call_s)):
        is_untimed, verdict.metrics["matmul_slowdown"] = True, times
    if is_untimed:
        return Untimed(
            check=lambda: verdict.metrics,
            details=verdict.details,
            curves=verdict.curves,
            provenance="emulated" if emulated else "measured",
        )

    set_switches(configuration.mode, task.device, configuration.parts)
    ruined = verdict.details["outcome"] in ("diverged", "non-finite")
    step = TimedStep(trainer or Trainer(task, configuration, in_fp32), from_the_start=ruined)
    return RefinedTimed(
        run=step.run,
        before=step.prepare,
        check=lambda: verdict.metrics | step.split() | {"resident_bytes": step.resident_bytes()},
        counts={"samples": task.workload.batch_size * task.workload.accumulation},
        details=verdict.details,
        curves=verdict.curves,
    )


def _trained(
    case: Case, configuration: Configuration, in_fp32: tuple[str, ...]
) -> tuple[Trainer | None, RunResult]:
    task = task_of(case)

    def trained(wanted: Configuration) -> tuple[Trainer | None, History]:
        if record := trained_before(case, wanted):
            return None, history_in(record)
        if task.is_fine_tuning:
            # The last run's model and state are held in reference cycles.
            gc.collect()
        is_roomy, kept = _has_room_to_spare(case, task), in_fp32 if wanted == configuration else ()
        with keeping_freed_memory() if is_roomy and task.accelerator.is_host else nullcontext():
            trainer = Trainer(task, wanted, kept, recomputes=not is_roomy)
            history = train(trainer)
        return None if task.is_fine_tuning else trainer, history

    baseline = case.shared("baseline", lambda: trained(configuration.baseline))
    if configuration != configuration.baseline and not _fp32_runs(case, configuration):
        _require_learning(case, baseline[1])
    trainer, history = (
        baseline if configuration == configuration.baseline else trained(configuration)
    )
    return trainer, _judge(task, configuration, history, baseline[1], in_fp32)


def _has_room_to_spare(case: Case, task: Task) -> bool:
    """Whether a pretrained model's run, which is never timed, can trade memory for speed."""
    if not (task.is_fine_tuning and (dimensions := costs.workload_size(case))):
        return False
    needed = costs.run_memory(case) + dimensions.whole_bytes
    return task.accelerator.free_memory() > _SPARE_ROOM * needed


def _require_an_open_question(case: Case, configuration: Configuration) -> None:
    """Spare a job the runs that cannot change its answer."""
    if not ((dimensions := costs.workload_size(case)) and dimensions.is_a_job):
        return
    if emulates_fp8(configuration, case.device) and not dimensions.trains_fp8:
        raise UnavailableError("not trained, as fp8 is emulated here: name it with --select")
    if earlier := _fp32_runs(case, configuration):
        _require_learning(case, history_in(earlier[0]))
    if trials.is_settled(_seeds_of(case, configuration)):
        raise UnavailableError("not trained, as the seeds before it have ruled it out")


def _require_learning(case: Case, baseline: History) -> None:
    is_a_job = (dimensions := costs.workload_size(case)) and dimensions.is_a_job
    if is_a_job and not trials.has_learnt(baseline.held_out_loss[0], baseline.final_loss):
        raise UnavailableError("not trained, as the job does not learn even in fp32")


def _fp32_runs(case: Case, configuration: Configuration) -> list[Record]:
    return _seeds_of(case, configuration.baseline)


def _recalled(record: Record) -> RunResult:
    metrics = {name: x for name, x in numbers_in(record).items() if name in RUN_METRICS}
    return RunResult(metrics, record.details, record.curves)


def surveyed(case: Case) -> Survey:
    return case.shared("survey", lambda: survey(task_of(case), Configuration.of(case.axes)))


def modules_in_fp32(case: Case) -> tuple[str, ...]:
    """Patterns for their names. Only the guarded recipe has any, and it means nothing without."""
    configuration = Configuration.of(case.axes)
    if not configuration.parts.guarded:
        return ()
    if record := screening_of(case, configuration):
        return tuple(str(record.details["fp32_modules"]).split())
    if not (patterns := surveyed(case).in_fp32):
        raise UnavailableError("found no module that needs to be kept in fp32")
    return patterns


def too_slow_to_time(case: Case, longest_s: float) -> float:
    """If a user's step would take a CPU too long, how many times as slow its products are."""
    dtype = Configuration.of(case.axes).parts.products
    is_narrow_on_a_cpu = FORMATS[dtype].is_narrow and accelerator_of(case.device).is_host
    if not (is_narrow_on_a_cpu and costs.workload_size(case)):
        return 0
    times = slowdown(dtype, case.device)
    return times if times >= SLOW_PRODUCTS and times * costs.step_seconds(case) > longest_s else 0


def described(task: Task, configuration: Configuration, in_fp32: tuple[str, ...]) -> Axes:
    """What was trained, and how. The advised code is written from this."""
    products = products_for(configuration, task)
    details: Axes = {"products": products, "data_digest": task.digest, "weights": task.weight_count}
    if configuration.parts.autocast and task.accelerator.is_host:
        details["autocast"] = "the CPU's own" if products == "native" else EMULATED_AUTOCAST
    return details | loop_settings(task, configuration, in_fp32)


def require_support(configuration: Configuration, spec: str, *, emulates: bool = False) -> None:
    """Raise if the device cannot train it. With `emulates`, a CPU may emulate a GPU's mode."""
    device, mode = accelerator_of(spec), configuration.device_mode
    if mode != "strict" and device.is_host and not emulates:
        raise NotImplementedError("a CPU has no such mode")
    is_emulated = configuration.emulates_a_card or (mode != "strict" and device.is_host)
    if is_emulated and configuration.parts.makes_kernels:
        raise NotImplementedError("compiled kernels cannot be emulated")
    if configuration.parts.fp8 and device.has_fp8:
        require_peer("torchao")
    elif configuration.parts.fp8 and configuration.parts.makes_kernels:
        raise NotImplementedError("emulated fp8 has no speed to gain")
    if mode == "no-split-k" and not device.has_split_k:
        raise NotImplementedError(f"a {device.kind.noun} has no split-K to turn off")
    if configuration.parts.products == "bf16" and not device.has_bf16:
        raise NotImplementedError("this GPU has no bf16")
    if mode == "tf32" and not device.has_tf32:
        raise NotImplementedError("this GPU has no TF32")
    if mode != "strict" and not (device.is_host or device.kind.has_reduction_switches):
        raise NotImplementedError("nothing shows that this mode takes effect in training here")
    if configuration.impl in TORCH_FLAGS and configuration.rule.elementwise:
        _require_torch_to_step(configuration, spec)
    elif configuration.impl in EIGHT_BIT_PEERS:
        require_eight_bit(configuration.impl, spec, configuration.parts.weights)


def _require_torch_to_step(configuration: Configuration, device: str) -> None:
    """A kernel that skips weights would pass for a precision that cannot learn.

    torch 2.13's fused SGD does that to 16-bit weights on a CPU (pytorch/pytorch#191763).
    """
    weight = torch.zeros(_TRIAL_WEIGHTS, dtype=DTYPES[configuration.parts.weights], device=device)
    weight.grad = torch.ones_like(weight)
    make = getattr(torch.optim, configuration.rule.class_name)
    make([weight], **configuration.options | {"lr": 1.0}).step()
    if not weight.all():
        raise NotImplementedError("a fault in this torch's step leaves such weights unchanged")


def _judge(
    task: Task,
    configuration: Configuration,
    run: History,
    baseline: History,
    in_fp32: tuple[str, ...],
) -> RunResult:
    target = target_loss(baseline)
    metrics = {
        "final_loss": run.final_loss,
        "control_loss": baseline.final_loss,
        "loss_excess_pct": excess_pct(run, baseline),
        "margin_pct": margin_pct(baseline),
        "target_loss": target,
        "steps_to_target": steps_to(target, run),
        "steps_planned": task.steps,
        "nonfinite": not run.finite,
        "trivial_loss": task.workload.trivial_loss,
        "largest_weight": None if run.died_at else run.largest_weight,
        "loss_nan_step": run.died_at,
        "skipped_steps": run.skipped_steps if configuration.parts.scaled else None,
        "underflowed_pct": None if run.underflowed_share is None else 100 * run.underflowed_share,
    }
    if is_users(configuration.impl):
        metrics["control_steps_to_target"] = steps_to(target, baseline)
    # What stochastic rounding leaves unmoved, it makes up for on average.
    if run.updates_due and configuration.parts.weight_update not in STOCHASTIC:
        metrics["lost_updates_pct"] = 100 * run.updates_lost / run.updates_due
    details: Axes = {"outcome": outcome_of(run, baseline, configuration.impl)} | run.facts
    details |= described(task, configuration, in_fp32)
    if not run.finite:
        trial = partial(_try_remedy, baseline)
        found, causes = autopsy(task, configuration, in_fp32, run.died_at, trial)
        metrics |= found
        details |= causes
    curves = {
        "step": list(map(float, run.steps)),
        "held_out_loss": run.held_out_loss,
        "train_loss": run.train_loss,
    }
    return RunResult({k: v for k, v in metrics.items() if v is not None}, details, curves)


def _try_remedy(baseline: History, trainer: Trainer) -> str | None:
    run = train(trainer)
    if outcome_of(run, baseline, trainer.configuration.impl) in ("non-finite", "diverged"):
        return None
    excess = excess_pct(run, baseline)
    side = "above" if excess > 0 else "below"
    return f"the whole run trains, and ends {abs(excess):.2f}% {side} fp32's loss"


_OF_A_RECIPE = ("optimizer", "recipe", "impl", "mode", "eps")


def trained_before(case: Case, configuration: Configuration) -> Record | None:
    """Find a run of the case's group in the run file, so that none is trained twice."""
    seeds = _seeds_of(case, configuration)
    return next((record for record in seeds if record.axes["seed"] == configuration.seed), None)


def _seeds_of(case: Case, configuration: Configuration) -> list[Record]:
    """List the stored runs of that configuration on the case's workload, whatever their seed."""
    return [
        record
        for record in case.inputs.stored
        if (record.built_in, record.status) == ("convergence", "ok")
        and all(record.axes[axis] == case[axis] for axis in ("workload", "size", "steps"))
        and Configuration.of(record.axes | {"seed": configuration.seed}) == configuration
    ]


def numbers_in(record: Record) -> dict[str, float]:
    return {name: m.value for name, m in record.metrics.items() if m.value is not None}


def history_in(record: Record) -> History:
    """Read as much of a stored run as other runs are judged against."""
    numbers = numbers_in(record)
    return History(
        steps=list(map(int, record.curves["step"])),
        held_out_loss=record.curves["held_out_loss"],
        died_at=int(numbers.get("loss_nan_step", 0)) or None,
        finite=not numbers["nonfinite"],
        largest_weight=numbers.get("largest_weight", math.nan),
    )


def screening_of(case: Case, configuration: Configuration) -> Record | None:
    wanted = {axis: getattr(configuration, axis) for axis in _OF_A_RECIPE}
    wanted["workload"] = case["workload"]
    screened = (record for record in case.inputs.stored if record.built_in == "screening")
    return next((record for record in screened if wanted.items() <= record.axes.items()), None)


def require_survival(case: Case, configuration: Configuration) -> None:
    if record := screening_of(case, configuration):
        if record.status != "ok":
            raise UnavailableError(f"not trained after its screening: {record.reason}")
        if numbers_in(record)["nonfinite"]:
            raise UnavailableError("not trained, as it did not stay finite in its screening")
    baseline = screening_of(case, configuration.baseline)
    if baseline and (baseline.status != "ok" or numbers_in(baseline)["nonfinite"]):
        raise UnavailableError("not trained, as fp32 did not pass its screening")
