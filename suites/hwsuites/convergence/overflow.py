"""How near each module comes to fp16's limit, and which must stay in fp32 to keep clear of it."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hwsuites.convergence.batches import Batch, cast
from hwsuites.convergence.recipes import GUARDED, Configuration
from hwsuites.convergence.report.metrics import FP16_LIMIT, SAFE_HEADROOM
from hwsuites.convergence.set_up import keeping_in_fp32
from hwsuites.convergence.task import Task
from hwsuites.convergence.trainer import Context, Trainer, in_mode
from hwsuites.watch import headroom
from hwsuites.watch.diagnosis import Diagnosis, Passes, Repeat, diagnose
from hwsuites.watch.places import boundary
from hwsuites.watch.tracing import Tracer
from hwsuites.watch.values import all_finite, peak_of

SURVEYED_STEPS = 4
_MOST_PATTERNS = 8


@dataclass
class Peak:
    """The largest magnitudes in a module's output, and in the gradients of that and its weights."""

    activation: float = 0.0
    gradient: float = 0.0
    is_fp16: bool = False
    # How many calls of any module had returned when it first came near the limit, and passed it.
    # One that is called early and late, as T5's dropout is, need not be the first to fail.
    near_at: float = math.inf
    overflowed_at: float = math.inf


class Survey(NamedTuple):
    # Of each innermost module in fp32, with whether fp16 autocast would narrow its output.
    peaks: dict[str, Peak]
    # Patterns for the modules to keep in fp32. There are none if none is needed, or none helps.
    in_fp32: tuple[str, ...]
    # Of each operation that fp16 autocast narrows, inside modules and between them.
    operations: dict[headroom.Peak, float]
    # An overflow that leaves the loss finite, as a division turns it into zeros.
    zeroing: Diagnosis | None


def survey(task: Task, configuration: Configuration) -> Survey:
    """Record each module's peaks over the first steps of a run."""
    with in_mode("strict", task.device):
        wide = Trainer(task, configuration.baseline)
        batches = []
        with _watching(wide.model) as peaks:
            for _ in range(SURVEYED_STEPS):
                batches += [first := wide.begin_step(), *wide.further_batches]
                wide.passes(first)
                _note_weight_gradients(wide.model, peaks)
                wide.update()
        innermost = [name for name, part in wide.model.named_modules() if _is_innermost(part)]
        del wide
        narrow = Trainer(task, guarded(configuration))
        # A pretrained model's pass takes long.
        few = batches[: 1 if task.is_fine_tuning else SURVEYED_STEPS]
        dtypes, operations, zeroing = _by_operation(narrow, few)
        is_near = any(_is_near(peak) for peak in peaks.values())
        in_fp32 = _modules_to_keep(narrow, batches) if is_near else ()
    for name, peak in peaks.items():
        peak.is_fp16 = name in dtypes and dtypes[name].is_fp16
    root = type(task.untrained).__name__
    named = {name or root: peaks[name] for name in innermost if name in peaks}
    return Survey(named, in_fp32, operations, zeroing)


def _by_operation(
    narrow: Trainer, batches: list[Batch]
) -> tuple[dict[str, Peak], dict[headroom.Peak, float], Diagnosis | None]:
    """Give the peaks in fp16 of modules and of operations, and any overflow that gives zeros."""
    operations: dict[headroom.Peak, float] = {}
    zeroing = None
    for batch in batches:
        modules, is_finite = _forwards(narrow, [batch], sampled := headroom.Peaks())
        found, may_be_zeroed = sampled.read(list(map(float, sampled.numbers)))
        for peak, value in found.items():
            if peak.is_fp16 and value < math.inf:
                operations[peak] = max(operations.get(peak, 0.0), value)
        if may_be_zeroed and is_finite and not zeroing:
            with narrow.task.accelerator.forked_rng():
                zeroing = diagnose(passes_of(narrow, batch))
    return modules, operations, zeroing if zeroing and zeroing.cause == "overflow" else None


def passes_of(trainer: Trainer, batch: Batch) -> Repeat:
    """Repeat the next passes over a batch, with no loss scale. The trainer trains no further."""
    device = trainer.task.accelerator
    states = device.rng_states()
    trainer.scaler = torch.amp.GradScaler(enabled=False)
    # The same sums, in a form that shows the tracer each product whole.
    trainer.widens_quickly = False

    def repeat(tracer: Tracer) -> Passes:
        device.set_rng_states(states)
        trainer.model.zero_grad()
        tracer.learn_names(trainer.model)
        with torch.compiler.set_stance("force_eager"):
            if all_finite([loss := trainer.forward(batch, tracer)]):
                trainer.backward(loss, tracer)
        return Passes([loss], [p.grad for p in trainer.params.values() if p.grad is not None])

    return repeat


def modules_to_keep_at(
    task: Task, configuration: Configuration, step: int, in_fp32: Sequence[str]
) -> tuple[str, ...]:
    """Find what to keep in fp32, for the weights and batches of a step that overflows fp16."""
    with in_mode(configuration.device_mode, task.device, configuration.parts):
        failing = Trainer(task, configuration, in_fp32)
        for _ in range(step - 1):
            failing.step(failing.begin_step())
        batches = [failing.begin_step(), *failing.further_batches]
        states = task.accelerator.rng_states()
        trainer = Trainer(task, guarded(configuration), in_fp32)
        trainer.model.load_state_dict(failing.model.state_dict())
        task.accelerator.set_rng_states(states)
        return _modules_to_keep(trainer, batches)


def guarded(configuration: Configuration) -> Configuration:
    return replace(configuration, recipe=GUARDED)


def _modules_to_keep(trainer: Trainer, batches: list[Batch]) -> tuple[str, ...]:
    """Add one kind of module after another, until the batches pass with room to spare."""
    kept = list(trainer.in_fp32)
    while len(kept) <= _MOST_PATTERNS:
        try:
            peaks, is_finite = _forwards(trainer, batches)
        except RuntimeError:
            # A module that is given fp16 tensors by keyword cannot do without autocast.
            break
        culprits = [name for name, peak in peaks.items() if peak.is_fp16 and _is_near(peak)]
        culprits.sort(key=lambda name: peaks[name].near_at)
        if not is_finite:
            culprits += _overflowed(peaks)
        elif not culprits:
            return tuple(kept)
        if not (name := _keepable(trainer.model, next(iter(culprits), ""), kept)):
            break
        kept.append(_pattern_for(name))
        keeping_in_fp32(kept[-1:], trainer.task.device.type).apply(model=trainer.model)
    return ()


def _overflowed(peaks: dict[str, Peak]) -> list[str]:
    """List the modules that overflowed, the earliest first."""
    names = (name for name, peak in peaks.items() if peak.activation == math.inf)
    return sorted(names, key=lambda name: peaks[name].overflowed_at)


def _keepable(model: nn.Module, name: str, kept: list[str]) -> str:
    """Go out to the module around one that has no weights or is in fp32 already."""
    while name and (
        any(fnmatch(name, pattern) for pattern in kept)
        or not [*model.get_submodule(name).parameters()]
    ):
        name = name.rpartition(".")[0]
    return name


def _pattern_for(name: str) -> str:
    """Match its like in every layer: other data may take another layer past the limit."""
    within = re.fullmatch(r".*\.\d+\.(\D.*)", name)
    return f"*.{within[1]}" if within else name


def _is_near(peak: Peak) -> bool:
    return peak.activation > FP16_LIMIT / SAFE_HEADROOM


def _is_innermost(module: nn.Module) -> bool:
    has_weights = bool([*module.parameters(recurse=False)])
    return has_weights or not ([*module.children()] or isinstance(module, nn.Dropout))


@boundary
def _forwards(
    trainer: Trainer, batches: list[Batch], watcher: Context | None = None
) -> tuple[dict[str, Peak], bool]:
    """Give the peaks, and whether every loss is finite. Another call drops the same units out."""
    task = trainer.task
    dtype = next(trainer.model.parameters()).dtype
    with task.accelerator.forked_rng(), torch.no_grad(), _watching(trainer.model) as peaks:
        given = (cast(batch, task.device, dtype) for batch in batches)
        losses = [float(trainer.forward(batch, watcher or nullcontext())) for batch in given]
    return peaks, all(map(math.isfinite, losses))


@contextmanager
def _watching(model: nn.Module) -> Iterator[dict[str, Peak]]:
    """Collect the peaks by module, in the order in which the modules return."""
    peaks: dict[str, Peak] = {}
    calls = itertools.count()

    def note_gradient(peak: Peak, gradient: Tensor) -> None:
        peak.gradient = max(peak.gradient, peak_of(gradient))

    def note(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        # What follows in a tuple is often a mask, which holds the dtype's least value on purpose.
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
            peak = peaks.setdefault(name, Peak())
            peak.activation, call = max(peak.activation, peak_of(first)), next(calls)
            if _is_near(peak):
                peak.near_at = min(peak.near_at, call)
            if peak.activation == math.inf:
                peak.overflowed_at = min(peak.overflowed_at, call)
            peak.is_fp16 |= first.dtype == torch.float16
            if first.grad_fn:
                first.register_hook(partial(note_gradient, peak))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield peaks


def _note_weight_gradients(model: nn.Module, peaks: dict[str, Peak]) -> None:
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            if name in peaks and weight.grad is not None and weight.numel():
                peaks[name].gradient = max(peaks[name].gradient, peak_of(weight.grad.to_dense()))
