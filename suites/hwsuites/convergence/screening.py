"""Try a recipe for a few steps: does it stay finite, how fast is it, and in how much memory?"""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from hwbench.errors import describe
from hwbench.planning.protocol import Case, RefinedTimed, Timed, Untimed
from hwbench.store.schema import Axes
from hwbench.timing.clocks import synchronised_timer
from hwsuites.convergence import costs
from hwsuites.convergence.cases import (
    described,
    modules_in_fp32,
    require_support,
    surveyed,
    task_of,
    too_slow_to_time,
)
from hwsuites.convergence.forensics import autopsy
from hwsuites.convergence.history import facts_about, sample_of
from hwsuites.convergence.overflow import SURVEYED_STEPS, Survey
from hwsuites.convergence.recipes import Configuration
from hwsuites.convergence.report.metrics import FP16_LIMIT, curve_name
from hwsuites.convergence.task import Task
from hwsuites.convergence.trainer import TimedStep, Trainer, emulates_fp8, in_mode, set_switches
from hwsuites.optimizer.user_optimizer import is_users
from hwsuites.watch.values import all_finite

# A screening takes a dozen steps of each recipe, and its reader is waiting.
_LONGEST_SLOW_STEP_S = 2
_SPARE_ROOM = 1.2
# An operation is named in place of a module if it is this much nearer to fp16's limit.
_CLEARLY = 1.5
_BF16 = "bf16-autocast"
_MOST_STEPS, _AMPLE_HEADROOM = 24, 8


class _Residents:
    """The recipes' models, which stay in memory for as long as there is room for them all.

    Otherwise each is built again for its turn, so that what fits alone is never said not to fit.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._most_needed = task, 0
        self.steps: dict[Configuration, TimedStep] = {}

    def make_room(self, needed: int = 0) -> None:
        self._most_needed = max(self._most_needed, needed)
        if self._task.accelerator.free_memory() < _SPARE_ROOM * self._most_needed:
            self.steps.clear()
            gc.collect()

    def prepare(self, key: Configuration, build: Callable[[], Trainer]) -> None:
        if key not in self.steps:
            self.make_room()
            step = self.steps[key] = TimedStep(build(), from_the_start=False)
            # The first step allocates the optimizer's state.
            step.prepare()
            step.run()
        self.steps[key].prepare()


def screen(case: Case) -> Timed | Untimed:
    configuration = Configuration.of(case.axes)
    require_support(configuration, case.device)
    task, dimensions = task_of(case), costs.workload_size(case)
    residents = case.shared("residents", lambda: _Residents(task))
    residents.make_room(costs.screening_memory(case) if dimensions else 0)

    metrics: dict[str, float] = {"nonfinite": False}
    curves: dict[str, list[float]] = {}
    headroom: Axes = {}
    if configuration == configuration.baseline:
        found, headroom, curves = _headroom(surveyed(case))
        metrics |= found
    in_fp32 = modules_in_fp32(case)
    details = described(task, configuration, in_fp32) | headroom
    if configuration.parts.makes_kernels and too_slow_to_time(case, _LONGEST_SLOW_STEP_S):
        raise NotImplementedError("this precision's matmuls are too slow here to be timed")
    trainer = Trainer(task, configuration, in_fp32)
    details |= facts_about(trainer)
    if configuration.parts.makes_kernels:
        metrics["compile_s"] = _compile_seconds(trainer)
    is_far = configuration.parts.scaled and _is_far_from_overflow(surveyed(case))
    keep = partial(_keep_gradient, case, trainer)
    died_at = _first_bad_loss(trainer, keep, is_far_from_overflow=is_far)
    if configuration.parts.fp8 and not (configuration.parts.makes_kernels or died_at):
        metrics |= _gradient_errors(case)
    if died_at or not all_finite(trainer.params.values()):
        del trainer
        metrics |= {"loss_nan_step": died_at} if died_at else {}
        found, causes = autopsy(
            task, configuration, in_fp32, died_at or SURVEYED_STEPS, _try_briefly
        )
        metrics |= found | {"nonfinite": True}
        return Untimed(check=lambda: metrics, details=details | causes, curves=curves)
    if emulates_fp8(configuration, case.device):
        return Untimed(check=lambda: metrics, details=details, provenance="emulated")
    if times := too_slow_to_time(case, _LONGEST_SLOW_STEP_S):
        metrics["matmul_slowdown"] = times
        if dimensions:
            details["estimated_bytes"] = costs.step_bytes(
                dimensions, configuration.parts, configuration.optimizer
            )
        return Untimed(check=lambda: metrics, details=details, curves=curves)

    set_switches(configuration.mode, task.device, configuration.parts)
    step = residents.steps[configuration] = TimedStep(trainer, from_the_start=False)
    metrics["resident_bytes"] = step.resident_bytes()
    build = partial(Trainer, task, configuration, in_fp32)
    return RefinedTimed(
        run=lambda: residents.steps[configuration].run(),
        before=partial(residents.prepare, configuration, build),
        check=lambda: metrics,
        counts={"samples": task.workload.batch_size * task.workload.accumulation},
        details=details,
        curves=curves,
    )


def _first_bad_loss(
    trainer: Trainer,
    on_gradients: Callable[[], object] = lambda: None,
    *,
    is_far_from_overflow: bool = False,
) -> int | None:
    """Take a few steps, and more while a scaler skips them: it would make a step look fast."""
    parts, scaler = trainer.configuration.parts, trainer.scaler
    # Only fp16 has too little range. The other formats' troubles take whole runs to show.
    is_plain = parts.products != "fp16" and not is_users(trainer.configuration.impl)
    steps = 1 if is_plain or is_far_from_overflow else SURVEYED_STEPS
    with in_mode(trainer.configuration.mode, trainer.task.device, parts):
        for step in range(1, _MOST_STEPS):
            trainer.tell_step(max(step, steps))
            scale, loss = scaler.get_scale(), trainer.passes(trainer.begin_step())
            if not math.isfinite(loss):
                return step
            if step == 1:
                on_gradients()
            trainer.update()
            if step >= steps and scaler.get_scale() >= scale:
                break
    return None


def _is_far_from_overflow(survey: Survey) -> bool:
    """Whether the fp32 steps on the same batches have shown that fp16 has room."""
    return all(
        peak.activation < FP16_LIMIT / _AMPLE_HEADROOM
        for peak in survey.peaks.values()
        if peak.is_fp16
    )


def _gradient(case: Case, recipe: str, trainer: Trainer | None = None) -> Tensor:
    """Sample a recipe's first gradient. A `trainer` has just formed it, and spares a pass."""
    configuration = replace(Configuration.of(case.axes).baseline, recipe=recipe)

    def sampled() -> Tensor:
        own = trainer or Trainer(task_of(case), configuration)
        if trainer is None:
            with in_mode("strict", own.task.device, configuration.parts):
                own.passes(own.begin_step())
        grads = (p.grad.to_dense() for p in own.params.values() if p.grad is not None)
        return torch.cat([sample_of(own, grad).flatten().float().cpu() for grad in grads])

    return case.shared(("gradient", recipe), sampled)


def _keep_gradient(case: Case, trainer: Trainer) -> None:
    """Keep it if `_gradient_errors` will ask for it."""
    own = trainer.configuration
    is_plain = replace(own, recipe="fp32") == own.baseline and not own.parts.makes_kernels
    if is_plain and (own.parts.fp8 or own.recipe in ("fp32", _BF16)):
        _gradient(case, own.recipe, trainer)


def _gradient_errors(case: Case) -> dict[str, float]:
    """Say how far its first gradient is from fp32's, and how far bf16's is."""
    exact, recipes = _gradient(case, "fp32"), {"": case["recipe"], "bf16_": _BF16}
    misses = {prefix: (_gradient(case, name) - exact).norm() for prefix, name in recipes.items()}
    return {f"{prefix}gradient_error": float(x / exact.norm()) for prefix, x in misses.items()}


def _compile_seconds(trainer: Trainer) -> float:
    """Time what a first pass takes beyond a second, with nothing in the compiler's cache."""
    from torch._inductor.utils import fresh_cache

    start_s = _compilers_start(trainer.task.accelerator.spec)
    # As its timed steps will be, or they would compile again.
    trainer.products, trainer.pairs_dropout = "native", False
    configuration, moments = trainer.configuration, [synchronised_timer()]
    with in_mode(configuration.mode, trainer.task.device, configuration.parts), fresh_cache():
        batch = trainer.begin_step()
        for _ in range(2):
            trainer.tell_step(1)
            try:
                trainer.passes(batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                raise NotImplementedError(f"torch.compile fails: {describe(error)}") from None
            trainer.model.zero_grad()
            moments.append(synchronised_timer())
    first, second = (end - start for start, end in pairwise(moments))
    return start_s + max(0.0, first - second)


@cache
def _compilers_start(device: str) -> float:
    """Time what only a process's first compiling takes, so that each recipe is charged for it."""
    start = synchronised_timer()
    torch.compile(lambda x: x.sin() + 1)(torch.zeros(64, device=device))
    return synchronised_timer() - start


def _try_briefly(trainer: Trainer) -> str | None:
    is_finite = not _first_bad_loss(trainer) and all_finite(trainer.params.values())
    return f"the first {SURVEYED_STEPS} steps stay finite" if is_finite else None


def _headroom(survey: Survey) -> tuple[dict[str, float], Axes, dict[str, list[float]]]:
    """As metrics, details and curves. Only what autocast narrows can overflow under it."""
    metrics: dict[str, float] = {}
    details: Axes = {}
    for kind in ("activation", "gradient"):
        peaks = {name: getattr(peak, kind) for name, peak in survey.peaks.items() if peak.is_fp16}
        if any(peaks.values()):
            details[f"{kind}_module"] = name = max(peaks, key=peaks.__getitem__)
            metrics[f"{kind}_headroom"] = FP16_LIMIT / peaks[name]
    # A module's output does not show what happens on the way to it.
    inner = max(survey.operations, key=survey.operations.__getitem__, default=None)
    room = metrics.get("activation_headroom", math.inf)
    if (found := survey.zeroing) and found.value:
        metrics["activation_headroom"] = FP16_LIMIT / found.value
        details |= {"activation_module": found.part or "the loss", "zeroed_rows": found.zeroed}
        details |= {"activation_operation": found.place.of(found.operation)}
        details |= {"zeroing_remedy": found.remedy}
    elif inner and survey.operations[inner] > _CLEARLY * FP16_LIMIT / room:
        metrics["activation_headroom"] = FP16_LIMIT / survey.operations[inner]
        details.pop("activation_module", None)
        details["activation_operation"] = inner.place.of(inner.operation)
    curves = {
        curve_name(name): [peak.activation, peak.gradient, float(peak.is_fp16)]
        for name, peak in survey.peaks.items()
    }
    return metrics, details, curves
