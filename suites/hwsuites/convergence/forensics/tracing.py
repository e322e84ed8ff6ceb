"""Find the operation of a pass, or the optimizer's step, that a NaN came from, and say why."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hwoptim.codes import keys_of
from hwoptim.rules import LOW_BITS, RULES
from hwsuites.convergence.history import all_finite, values_of
from hwsuites.convergence.trainer import Trainer

Phase = Literal["forward", "loss", "gradient", "optimizer state", "weight"]

REMEDIES = {
    "non-finite data": "Clean the data, or scale it into the range of the recipe's dtype.",
    "overflow": "Lower the learning rate, or use bf16, which has fp32's range.",
    "partial sum overflow": "The exact product fits, so use strict reduction.",
    "log of a vanishing value": (
        "Use log_softmax or cross_entropy in place of log(softmax), or take the loss in fp32."
    ),
    "division by zero": "Add a term to the divisor that its dtype can hold, or divide in fp32.",
    "invalid operation": "Keep that operation's input within its domain.",
    "gradient overflow": "Average the loss in place of summing it, scale it down, or use bf16.",
    "second moment overflow": "Keep the moments in fp32, or clip the gradients.",
    "state overflow": "Keep the optimizer's state in fp32.",
    "eps rounded to zero": (
        "Keep the moments in fp32: use autocast, or master weights. "
        "A larger eps only hides that they underflow."
    ),
    "second moment underflow": "Keep the moments in fp32: use autocast, or master weights.",
    "weight overflow": "Lower the learning rate, or keep the weights in a wider dtype.",
    "not reproduced": "The replay stayed finite, so something in the run is not deterministic.",
}
# For an overflow that no update has led to.
AT_THE_FIRST_STEP = "Use bf16, which has fp32's range, or compute that part in fp32."
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_LOGARITHMS = ("log", "log2", "log10")
_SECOND_MOMENTS = {
    key
    for rule in RULES.values()
    for slot in rule.slots
    if slot.role == "second moment"
    for key in (slot.key, keys_of(slot.key).scales)
}
# They stand for the weight, and fail with it.
_PARTS_OF_THE_WEIGHT = {low_bits.key for low_bits in LOW_BITS.values()}


class Fault(NamedTuple):
    phase: Phase
    tensor: str
    cause: str


class Tracer(TorchDispatchMode):
    """An infinity that an operation was given, such as a mask's, is not one that it made."""

    def __init__(self) -> None:
        super().__init__()
        self._faults: list[Fault] = []
        # For each block of memory that holds a bad number, its fault's place in that list.
        self._origins: dict[int, int | None] = {}
        self._modules: list[str] = []

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Know which of the model's modules each operation is in."""
        names = {module: name or type(module).__name__ for name, module in model.named_modules()}

        def leave(*_: object) -> None:
            self._modules.pop()

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: self._modules.append(names[m]))
                )
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        # Read first, because an operation in place overwrites its input.
        given, origin = _worst(args, kwargs), self._origin(args, kwargs)
        result = func(*args, **kwargs)
        if "empty" in name:
            return result
        if origin is None and _worst(result) > given:
            phase, place = self._place()
            cause = _cause(func, name, args, result, place)
            if cause == "overflow" and phase == "gradient":
                cause = "gradient overflow"
            origin = len(self._faults)
            self._faults.append(Fault(phase, f"{name.lstrip('_')} in {place}", cause))
        self._origins |= dict.fromkeys(_bad_blocks(result), origin)
        return result

    def fault_behind(self, *tensors: Tensor | None) -> Fault | None:
        """Many an infinity is harmless, and never reaches the loss or a gradient."""
        origin = self._origin(tensors)
        return None if origin is None else self._faults[origin]

    def _origin(self, *values: Any) -> int | None:
        origins = map(self._origins.get, _bad_blocks(values))
        return max((origin for origin in origins if origin is not None), default=None)

    def _place(self) -> tuple[Phase, str]:
        if (node := torch._C._current_autograd_node()) is not None:
            return "gradient", node.name()
        return ("forward", self._modules[-1]) if self._modules else ("loss", "the loss")


def _bad_blocks(values: Any) -> list[int]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [values_of(t).untyped_storage().data_ptr() for t in tensors if _worst(t)]


def _worst(*values: Any) -> int:
    """2 if any number is NaN, 1 if any is infinite, and else 0."""
    worst = 0
    for value in tree_leaves(values):
        if isinstance(value, float) and not math.isfinite(value):
            worst = max(worst, 1 + math.isnan(value))
        elif isinstance(value, Tensor) and value.is_floating_point():
            numbers = values_of(value)
            if not numbers.isfinite().all():
                worst = max(worst, 1 + bool(numbers.isnan().any()))
    return worst


def _cause(func: Any, name: str, args: Any, result: Any, place: str) -> str:
    if name in _PRODUCTS and _worst(args) == 0:
        exact = func(*(arg.double() for arg in args))
        return "partial sum overflow" if exact.to(result.dtype).isfinite().all() else "overflow"
    makes_nan = _worst(result) == 2
    if (name in _LOGARITHMS and not makes_nan) or place.lower().startswith(
        tuple(f"{logarithm}backward" for logarithm in _LOGARITHMS)
    ):
        return "log of a vanishing value"
    divisor = args[1] if name == "div" else args[0] if name in ("reciprocal", "rsqrt") else None
    if divisor is not None and (torch.as_tensor(divisor) == 0).any():
        return "division by zero"
    return "invalid operation" if makes_nan else "overflow"


def fault_of_update(trainer: Trainer, old_weights: dict[str, Tensor]) -> Fault | None:
    for name, key, value in trainer.states():
        if key not in _PARTS_OF_THE_WEIGHT and not all_finite([value]):
            cause = "second moment overflow" if key in _SECOND_MOMENTS else "state overflow"
            return Fault("optimizer state", f"{key} of {name}", cause)
    for name, weight in trainer.params.items():
        if not all_finite([weight]):
            return Fault("weight", name, _cause_in_weight(trainer, name, old_weights[name]))
    return None


def _cause_in_weight(trainer: Trainer, name: str, old_weight: Tensor) -> str:
    state = {key: value for owner, key, value in trainer.states() if owner == name}
    first, second = state.get("exp_avg"), state.get("exp_avg_sq")
    bad = ~trainer.params[name].isfinite()
    if first is None or second is None or not first.shape == second.shape == bad.shape:
        return "weight overflow"
    if trainer.configuration.has_unknown_rule or not (second[bad] == 0).any():
        return "weight overflow"
    # With no second moment, eps alone is the divisor. Would the true eps have given a finite step?
    configuration = trainer.configuration
    correction = 1 - configuration.options["betas"][0] ** trainer.steps_begun
    step_size = trainer.optimizer.param_groups[0]["lr"] / correction
    exact = old_weight.double() - step_size * first.double() / configuration.eps
    survives = exact[bad & (second == 0)].to(old_weight.dtype).isfinite().any()
    vanishes = torch.tensor(configuration.eps, dtype=second.dtype) == 0
    return "eps rounded to zero" if vanishes and survives else "second moment underflow"
