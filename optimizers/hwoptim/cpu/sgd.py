"""The SGD rule on SIMD lanes."""

from typing import Any

from hwoptim.cpu.compiling import inlined
from hwoptim.cpu.lanes import multiply_add


@inlined
def prepare(
    step: float,
    grad_factor: float,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: float,
) -> tuple[float, ...]:
    grad_weight = 1.0 if step == 1 else 1 - dampening
    return 1.0, lr, grad_factor, weight_decay, momentum, grad_weight, nesterov


@inlined
def update(w: Any, g: Any, slots: Any, factors: tuple[float, ...]) -> tuple[Any, Any]:
    _, _, grad_factor, weight_decay, momentum, grad_weight, nesterov = factors
    # Without decay, an infinite weight must not reach the buffer as 0 x infinity.
    g = multiply_add(w, weight_decay, g * grad_factor) if weight_decay else g * grad_factor
    if len(slots) == 0:
        return g, (g,)
    b = multiply_add(slots[0], momentum, g * grad_weight)
    return (multiply_add(b, momentum, g) if nesterov else b), (b,)
