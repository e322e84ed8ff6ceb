"""The Lion rule on SIMD lanes."""

from typing import Any

from hwoptim.cpu.compiling import inlined
from hwoptim.cpu.lanes import multiply_add, sign


@inlined
def prepare(
    _step: float, grad_factor: float, lr: float, beta1: float, beta2: float, weight_decay: float
) -> tuple[float, ...]:
    decay = 1 - lr * weight_decay
    return decay, lr, beta1, (1 - beta1) * grad_factor, beta2, (1 - beta2) * grad_factor


@inlined
def update(_w: Any, g: Any, slots: Any, factors: tuple[float, ...]) -> tuple[Any, Any]:
    _, _, beta1, direction_weight, beta2, grad_weight = factors
    m = multiply_add(slots[0], beta2, g * grad_weight)
    return sign(multiply_add(slots[0], beta1, g * direction_weight)), (m,)
