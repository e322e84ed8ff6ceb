"""A model, its optimizer and its loss scaler, stepped as a configuration says."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import tell_progress
from hwbench.running.switches import current_switches, seed_generators, switched_to
from hwbench.store.schema import Axes, AxisValue
from hwbench.timing.clocks import synchronised_timer
from hwoptim.formats import FORMATS
from hwsuites.convergence.batches import Batch
from hwsuites.convergence.costs import product_rates
from hwsuites.convergence.cpu_arithmetic import Widened, WidenedEverywhere, cudas_autocast_rules
from hwsuites.convergence.dropout import paired_dropout
from hwsuites.convergence.fp8 import emulate_fp8, layers_for_fp8
from hwsuites.convergence.pretrained.adapting import (
    endings,
    every_linear_layer,
    is_conv1d,
    set_checkpointing,
)
from hwsuites.convergence.recipes import (
    FP8_MODES,
    RECIPES,
    RELEASING,
    Configuration,
    Recipe,
    SetUpStep,
)
from hwsuites.convergence.set_up import Loop, set_up_steps
from hwsuites.convergence.task import Task
from hwsuites.floats import DTYPES
from hwsuites.gemm.emulation import emulate, linear_layers_in_fp8
from hwsuites.optimizer.model import state_bytes, tensors_in
from hwsuites.optimizer.user_optimizer import UserOptimizer, is_users, make_optimizer
from hwsuites.peers import require_inductor

Products = Literal["native", "widened", "emulated"]
Context = AbstractContextManager[object]

# Products that take this many times as long as fp32's are not the hardware's own.
SLOW_PRODUCTS = 2
_WARM_UP_SHARE, _LAST_LR_SHARE = 0.05, 0.1
_UNWATCHED = nullcontext()


def products_for(configuration: Configuration, task: Task) -> Products:
    """How a run's matrix products are formed while it trains. Timed steps are always native."""
    if configuration.emulates_a_card:
        return "emulated"
    if configuration.parts.makes_kernels or not task.accelerator.is_host:
        return "native"
    if configuration.mode != "strict":
        return "emulated"
    dtype = configuration.parts.products
    if not FORMATS[dtype].is_narrow:
        return "native"
    # A pretrained model is worth the CPU's own 16-bit units, where it has any.
    is_fast = task.is_fine_tuning and slowdown(dtype, task.accelerator.spec) < SLOW_PRODUCTS
    return "native" if is_fast else "widened"


def emulates_fp8(configuration: Configuration, device: str | torch.device) -> bool:
    return bool(configuration.parts.fp8) and not accelerator_of(device).has_fp8


@cache
def slowdown(dtype: str, device: str) -> float:
    """Estimate how many times as long as fp32's its products take."""
    fp32, rate = product_rates(dtype, device)
    return fp32 / rate


def lr_share(step: int, steps: int) -> float:
    """A linear rise, and a linear fall, which steadies the final loss. Steps count from 1."""
    falling = 1 - (1 - _LAST_LR_SHARE) * min(step, steps) / steps
    return min(step / (_WARM_UP_SHARE * steps), falling)


def _emulation_of(configuration: Configuration, *, for_muon: bool = False) -> Context:
    mode, gpu = configuration.mode, configuration.gpu
    if for_muon:
        # Its products are in bf16, which neither fp8 nor fp16's accumulation reaches.
        mode = "strict" if mode in FP8_MODES else {"16-bit-accumulation": "reduced"}.get(mode, mode)
    if mode in FP8_MODES:
        return linear_layers_in_fp8(FP8_MODES[mode], gpu)
    return emulate(mode, gpu=gpu if configuration.emulates_a_card else None)


def _allow_compiling(task: Task, recipe: Recipe) -> None:
    require_inductor(task.accelerator.spec, recipe.products)
    # A worker compiles one forward for many cases. Past this limit torch would run it uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def _require_a_use(recipe: Recipe, loop: Loop, task: Task) -> None:
    if recipe.base and all(param.requires_grad for param in task.untrained.parameters()):
        raise NotImplementedError("no weight is frozen, so there is no base")
    if recipe.fp8 and not loop.fp8_layers:
        raise NotImplementedError("fp8 needs plain linear layers whose sides are multiples of 16")


def loop_settings(task: Task, configuration: Configuration, in_fp32: Sequence[str]) -> Axes:
    """Give the fields of a `Loop` that are set, as a record's details hold them."""
    workload, parts, model = task.workload, configuration.parts, task.untrained
    is_narrow = FORMATS[parts.frozen].is_narrow
    in_fp8 = layers_for_fp8(model) if parts.fp8 else []
    decay = None if configuration.has_unknown_rule else workload.weight_decay
    settings: dict[str, AxisValue | None] = {
        "fp32_modules": " ".join(in_fp32) or None,
        "accumulation": workload.accumulation if workload.accumulation > 1 else None,
        # One of NumPy's floats would not be printed as a number.
        "max_grad_norm": workload.max_grad_norm and float(workload.max_grad_norm),
        "weight_decay": None if decay is None else float(decay),
        "has_schedule": bool(workload.schedule) or None,
        "has_param_groups": bool(workload.param_groups) or None,
        "has_3d_weights": (configuration.is_muon and task.has_3d_weights) or None,
        "loss_scale": task.loss_scales.get(configuration),
        "fp32_tensors": (is_narrow and " ".join(task.left_in_fp32(DTYPES[parts.frozen]))) or None,
        "fp8_layers": " ".join(endings(in_fp8, every_linear_layer(model))) or None,
        "has_conv1d": any(is_conv1d(model.get_submodule(name)) for name in in_fp8) or None,
    }
    return task.facts | {name: value for name, value in settings.items() if value is not None}


class Trainer:
    def __init__(
        self,
        task: Task,
        configuration: Configuration,
        in_fp32: Sequence[str] = (),
        *,
        recomputes: bool = True,
    ) -> None:
        """`in_fp32` has patterns for the names of the modules that autocast must leave alone.

        Without `recomputes` a pretrained model does no checkpointing, which changes no result.
        """
        self._recomputes = recomputes
        self.task, self.configuration, self.in_fp32 = task, configuration, tuple(in_fp32)
        self.products = products_for(configuration, task)
        # A step that is timed has torch's own dropout. Our own models have none.
        self.pairs_dropout = not task.is_built_in
        # Only in our own models is every product known to pass through `Widened`.
        self.widens_quickly = task.is_built_in
        if configuration.parts.makes_kernels:
            _allow_compiling(task, configuration.parts)
        self._begin()

    def begin_again(self, loss_scale: float) -> None:
        """Go back to the untrained model, with a scaler that starts here."""
        self.task.loss_scales[self.configuration] = loss_scale
        del self.model, self.params, self.optimizer
        self._begin()

    def _begin(self) -> None:
        task, configuration = self.task, self.configuration
        parts, emulated = configuration.parts, emulates_fp8(configuration, task.device)
        loop = Loop.of(loop_settings(task, configuration, self.in_fp32))
        _require_a_use(parts, loop, task)
        *steps, last = set_up_steps(
            configuration, task.device.type, loop, seeded=True, with_fp8=not emulated
        )
        model = task.copy()
        for step in steps:
            step.apply(model=model)
        if not self._recomputes:
            set_checkpointing(model, on=False)
        if emulated:
            emulate_fp8(model, str(parts.fp8))
        # Only now, as a card may have room for it only in 16 bits.
        self.model = model.to(task.device)
        self.params = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self._finite_buffers = {n for n, b in self.model.named_buffers() if b.isfinite().all()}
        self.optimizer = self._new_optimizer(last)
        if configuration.is_muon and self.products == "emulated":
            # A card's Muon multiplies in bf16, whatever this CPU's would.
            self.optimizer.defaults["ns_dtype"] = torch.bfloat16
        self.peak_rates = list(map(self._peak_rate, self.optimizer.param_groups))
        stepped = {id(param) for group in self.optimizer.param_groups for param in group["params"]}
        self.in_no_optimizer = [name for name, p in self.params.items() if id(p) not in stepped]
        self.scaler = torch.amp.GradScaler(task.device.type, loop.loss_scale, enabled=parts.scaled)
        self.steps_begun = 0
        self._batches = task.batches(DTYPES[parts.frozen])
        # Those of a step that accumulates, after the one that `begin_step` returned.
        self.further_batches: list[Batch] = []
        # For dropout, and for a Dataset that draws random numbers.
        seed_generators(task.seed)

    def _new_optimizer(self, step: SetUpStep) -> Any:
        configuration, workload = self.configuration, self.task.workload
        params = self._groups() if workload.param_groups else [*self.params.values()]
        if is_users(configuration.impl):
            options = configuration.options
            if workload.weight_decay is not None:
                options["weight_decay"] = workload.weight_decay
            if configuration.has_unknown_rule:
                options["lr"] = workload.lr
            return make_optimizer(UserOptimizer.of(configuration.impl), params, options, self.model)
        is_clipped_or_summed = workload.max_grad_norm or workload.accumulation > 1
        if configuration.impl == RELEASING and is_clipped_or_summed:
            raise NotImplementedError("released gradients cannot be clipped or accumulated")
        try:
            names = step.apply(model=self.model, lr=configuration.lr, param_groups=lambda _: params)
        except ValueError:
            if configuration.is_muon and not configuration.is_ours and self.task.has_3d_weights:
                raise NotImplementedError(
                    "torch's Muon takes no convolutions or stacks of experts"
                ) from None
            raise
        return names["optimizer"]

    def _groups(self) -> list[dict[str, Any]]:
        """A group's own rate keeps its ratio to the workload's, at whatever rate this run is."""
        factor = self.configuration.lr / self.task.workload.lr
        groups = self.task.param_groups(self.model)
        if self.configuration.has_unknown_rule:
            return [{key: value for key, value in g.items() if key != "lr"} for g in groups]
        return [g | {"lr": g["lr"] * factor} if "lr" in g else g for g in groups]

    def _peak_rate(self, group: dict[str, Any]) -> float | None:
        """None for an optimizer that chooses its own."""
        if (rate := group.get("lr", self.configuration.lr)) is None:
            return None
        if not self.configuration.has_unknown_rule:
            return float(rate)
        # It was built at its own rate, which stands for the workload's.
        workload, first = self.task.workload, next(iter(group["params"]), None)
        groups = self.task.param_groups(self.model) if workload.param_groups else []
        given = next((g for g in groups if any(param is first for param in g["params"])), {})
        share: float = given.get("lr", workload.lr) / workload.lr
        return float(rate) * share * self.configuration.lr / workload.lr

    def tell_step(self, steps: int) -> None:
        name = f"{self.configuration.recipe} {self.configuration.impl}"
        tell_progress(f"{name}: step {self.steps_begun + 1:,} of {steps:,}")

    def begin_step(self) -> Batch:
        self.steps_begun += 1
        workload, steps = self.task.workload, self.task.steps
        if workload.schedule:
            # Timed steps go on past the end of the run.
            share = workload.schedule(min(self.steps_begun, steps) - 1)
        else:
            share = lr_share(self.steps_begun, steps)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            if peak is None:
                continue
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(peak * share)
            else:
                group["lr"] = peak * share
        first, *self.further_batches = islice(self._batches, workload.accumulation)
        return first

    def forward(self, batch: Batch, watcher: Context = _UNWATCHED) -> Tensor:
        autocast = self.configuration.parts.autocast
        dtype = DTYPES[self.configuration.parts.products]
        with (
            torch.autocast(self.task.device.type, dtype) if autocast else nullcontext(),
            self._autocast_rules(),
            Widened(dtype) if self._is_widened else self._emulation(),
            self._dropout(),
            watcher,
        ):
            return self.task.workload.loss(self.model, *batch)

    def backward(self, loss: Tensor, watcher: Context = _UNWATCHED) -> None:
        accumulation = self.task.workload.accumulation
        # Checkpointing runs parts of the forward pass again.
        with self._autocast_rules(), self._emulation(), self._dropout(), watcher:
            self.scaler.scale(loss / accumulation if accumulation > 1 else loss).backward()

    def passes(self, batch: Batch) -> Tensor:
        """Forwards and backwards over each batch of the step. It returns their mean loss."""
        losses = []
        for part in (batch, *self.further_batches):
            self.backward(loss := self.forward(part))
            losses.append(loss.detach())
        return torch.stack(losses).float().mean() if losses[1:] else losses[0]

    def update(self) -> None:
        limit = self.task.workload.max_grad_norm
        if limit and not self.configuration.clips_in_the_step:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.params.values(), limit)
        # A card's mode applies to Muon's products too.
        emulates = self.configuration.is_muon and self.products == "emulated"
        with _emulation_of(self.configuration, for_muon=True) if emulates else nullcontext():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.in_no_optimizer:
            # They get gradients too.
            self.model.zero_grad()

    def step(self, batch: Batch) -> Tensor:
        loss = self.passes(batch)
        self.update()
        return loss

    @property
    def _is_widened(self) -> bool:
        return self.products == "widened" and self.widens_quickly

    def _autocast_rules(self) -> Context:
        is_emulated = self.configuration.parts.autocast and self.products != "native"
        return cudas_autocast_rules() if is_emulated else nullcontext()

    def _emulation(self) -> Context:
        if self.products == "emulated":
            return _emulation_of(self.configuration)
        return (
            nullcontext() if self.products == "native" or self._is_widened else WidenedEverywhere()
        )

    def _dropout(self) -> Context:
        return paired_dropout(self.task.device) if self.pairs_dropout else nullcontext()

    def buffers(self) -> dict[str, Tensor]:
        """Those that began finite, which a mask need not."""
        return {n: b for n, b in self.model.named_buffers() if n in self._finite_buffers}

    def states(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each floating-point tensor of the optimizer, with its parameter's name and its key."""
        for name, param in self.params.items():
            for key, value in tensors_in(getattr(self.optimizer, "state", {}).get(param)):
                if value.is_floating_point():
                    yield name, key, value


@contextmanager
def in_mode(mode: str, device: torch.device, recipe: Recipe = RECIPES["fp32"]) -> Iterator[None]:
    """With the device's real switches. A CPU stays strict, and its modes are emulated."""
    with switched_to(current_switches()), warnings.catch_warnings():
        # Showing what that warning foretells is the purpose of the pure fp16 recipe.
        warnings.filterwarnings("ignore", "Optimizer state in fp16")
        set_switches(mode, device, recipe)
        yield


def set_switches(mode: str, device: torch.device, recipe: Recipe) -> None:
    # Any model may hold batched products, as attention does.
    narrow = FORMATS[recipe.products].is_narrow
    accelerator = accelerator_of(device)
    accelerator.set_gemm_mode("strict" if accelerator.is_host else mode, batched_16_bit=narrow)
    # A user's convolutions and RNNs would otherwise run in TF32, even in the fp32 baseline.
    torch.backends.cudnn.allow_tf32 = mode == "tf32"


_PHASES = ("forward", "backward", "optimizer")
_SPLIT_STEPS = 5


class TimedStep:
    """A step to time: unwatched, in the device's own arithmetic, and ending with a wait for it."""

    def __init__(self, trainer: Trainer, *, from_the_start: bool) -> None:
        self._trainer = trainer
        self._batch: Batch = []
        # Weights that a recipe has ruined would mislead: NaNs cost less power, and a scaler skips.
        self._from_the_start = from_the_start

    def prepare(self) -> None:
        trainer = self._trainer
        trainer.products, trainer.pairs_dropout = "native", False
        if self._from_the_start:
            trainer.task.reset(trainer.model)
        self._batch = trainer.begin_step()
        synchronised_timer()

    def run(self) -> None:
        self._trainer.step(self._batch)
        synchronised_timer()

    def split(self) -> dict[str, float]:
        """Each phase's percentage of a step, from a few steps that wait after each phase."""
        steps = [self._phase_seconds() for _ in range(_SPLIT_STEPS)]
        medians = list(map(statistics.median, zip(*steps, strict=True)))
        return {f"{n}_pct": 100 * m / sum(medians) for n, m in zip(_PHASES, medians, strict=True)}

    def resident_bytes(self) -> int:
        trainer = self._trainer
        tensors = [*trainer.model.parameters(), *trainer.model.buffers()]
        return sum(tensor.nbytes for tensor in tensors) + state_bytes(trainer.optimizer)

    def _phase_seconds(self) -> list[float]:
        self.prepare()
        trainer, forward, backward = self._trainer, 0.0, 0.0
        for batch in (self._batch, *trainer.further_batches):
            start = synchronised_timer()
            loss = trainer.forward(batch)
            turn = synchronised_timer()
            trainer.backward(loss)
            end = synchronised_timer()
            forward, backward = forward + turn - start, backward + end - turn
        trainer.update()
        return [forward, backward, synchronised_timer() - end]
