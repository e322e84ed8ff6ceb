"""The Adam rule on SIMD lanes: AdamW's, on a gradient that the decay has joined."""

from typing import Any

from hwoptim.cpu import adamw
from hwoptim.cpu.compiling import inlined
from hwoptim.cpu.lanes import multiply_add


@inlined
def prepare(
    step: float,
    grad_factor: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    l2_decay: float,
    decoupled_decay: float,
) -> tuple[float, ...]:
    shared = adamw.prepare(step, 1.0, lr, beta1, beta2, eps, decoupled_decay, 0.0, 1.0)
    return (*shared, grad_factor, l2_decay)


@inlined
def update(w: Any, g: Any, slots: Any, factors: tuple[float, ...]) -> tuple[Any, Any]:
    grad_factor, l2_decay = factors[-2:]
    # Without decay, an infinite weight must not reach the moments as 0 x infinity.
    g = multiply_add(w, l2_decay, g * grad_factor) if l2_decay else g * grad_factor
    found: tuple[Any, Any] = adamw.update(w, g, slots, factors[:-2])
    return found
